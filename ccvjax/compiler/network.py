"""A model together with the settings that `compile` was given for it."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze
from jaxtyping import Array

from ccvjax import context
from ccvjax.compiler.placement import Placement
from ccvjax.compiler.scopes import in_layer_scope
from ccvjax.compiler.survey import survey
from ccvjax.layers.containers import as_module, call
from ccvjax.layers.linen import unbound_construction
from ccvjax.layers.reporting import LOSSES, METRICS
from ccvjax.ops.arrays import describe, is_float
from ccvjax.training.objective import Terms, reported_terms
from ccvjax.training.selectors import Selector, by_path, matching, mismatches
from ccvjax.training.signature import rows_of

_TOO_MANY_SHAPES = 8


class Network:
    def __init__(
        self,
        model: Any,
        specs: tuple[Any, ...],
        dtype: Any,
        trainable: Selector | None,
        placement: Placement,
    ) -> None:
        self.model = as_module(model)
        self.specs = specs
        self._placement = placement
        self.dtype = dtype
        self._compiled_under = context.current()
        self._shapes_seen: set[str] = set()
        self._frozen: frozenset[str] | None = None
        self.survey = survey(
            lambda key, inputs: self._initialise(key, inputs, True),
            jax.eval_shape(jax.random.key, 0),
            specs,
        )
        params = by_path(self.survey.variables["params"])
        selected = params if trainable is None else matching(params, trainable)
        self.trainable = frozenset(
            path
            for path in selected
            if is_float(params[path]) and self.survey.owner(path).trainable
        )
        self._frozen = frozenset(params) - self.trainable

    @contextlib.contextmanager
    def tracing(self, train: bool) -> Iterator[None]:
        """The context for the model and its loss. Layers may fuse inside."""
        now = context.current()
        # A `cx.backend` around the call outranks one around `compile`.
        chooser = now if now.backend or now.platform else self._compiled_under
        with (
            context.updated(
                train=train,
                trainable=True,
                dtype=self.dtype,
                mesh=self._placement.mesh,
                frozen=self._frozen,
                backend=chooser.backend,
                platform=chooser.platform,
                interpret=chooser.interpret,
            ),
            context.taking_notes(),
            unbound_construction(),
        ):
            yield

    def init(self, key: Array) -> dict[str, Any]:
        inputs = jax.tree.map(jnp.zeros_like, self.specs)
        variables = self._initialise(key, inputs, False)[1]
        # Test mode leaves statistics and counters at their start, but may skip some layers.
        if by_path(self.survey.variables).keys() - by_path(variables).keys():
            return self._initialise(key, inputs, True)[1]
        return variables

    def _initialise(self, key: Array, inputs: Any, train: bool) -> tuple[Any, dict[str, Any]]:
        with self.tracing(train):
            outputs, variables = self.model.init_with_output(
                _streams(key),
                *inputs,
                method=call,
                mutable=nn.DenyList(["intermediates", LOSSES, METRICS]),
            )
        return outputs, {"params": {}, **unfreeze(variables)}

    def run(
        self,
        params: Any,
        collections: dict[str, Any],
        inputs: tuple[Any, ...],
        key: Array | None,
        mutable: Collection[str],
    ) -> tuple[Any, dict[str, Any], Terms]:
        """The outputs, all collections, and what the model reported. Call it inside `tracing`."""
        self.check_parameters(params)
        inputs = self._placement.divided(inputs)
        rows = rows_of(inputs)
        self._count_shapes(inputs)
        with (
            nn.intercept_methods(self._frozen_statistics),
            nn.override_named_call(False),
            nn.intercept_methods(in_layer_scope),
            self._placement.layer_outputs(rows),
        ):
            outputs, changed = self.model.apply(
                {"params": params, **collections},
                *inputs,
                method=call,
                rngs=None if key is None else _streams(jax.random.fold_in(key, 0)),
                mutable=[*mutable, LOSSES, METRICS],
            )
        changed = unfreeze(changed)
        kept = _carried(collections, changed)
        return outputs, kept, reported_terms(changed, rows)

    def platform(self) -> str:
        with self.tracing(train=False):
            return context.platform()

    def _count_shapes(self, inputs: Any) -> None:
        if len(self._shapes_seen) < _TOO_MANY_SHAPES:
            self._shapes_seen.add(describe(inputs))
            if len(self._shapes_seen) == _TOO_MANY_SHAPES:
                warnings.warn(
                    f"This program is compiling for its {_TOO_MANY_SHAPES}th set of input shapes, "
                    f"{describe(inputs)}. Pad the inputs to a few sizes to compile less often.",
                    stacklevel=1,
                )

    def check_parameters(self, params: Any) -> None:
        if problems := mismatches(by_path(params), by_path(self.survey.variables["params"])):
            raise ValueError("These parameters are not this model's:\n  " + "\n  ".join(problems))

    def _frozen_statistics(
        self, method: Callable[..., Any], args: Any, kwargs: Any, about: Any
    ) -> Any:
        """Makes Flax's own batch norm use its stored statistics when frozen, as ours does."""
        module = about.module
        if isinstance(module, nn.BatchNorm) and about.method_name == "__call__":
            own = {"/".join((*module.path, name)) for name in ("scale", "bias")}
            if own & (self._frozen or set()) and not own & self.trainable:
                object.__setattr__(module, "use_running_average", True)
                args, kwargs = args[:1], {**kwargs, "use_running_average": None}
        return method(*args, **kwargs)


def _streams(key: Array) -> dict[str, Array]:
    # Linen serves every stream that it is not given from "params".
    return {"params": key, "dropout": jax.random.fold_in(key, 1)}


def _carried(old: Any, new: Any) -> Any:
    """The next value of each variable. Training leaves alone the logs that `sow` appends to."""
    if isinstance(old, dict):
        return {name: _carried(value, new.get(name, value)) for name, value in old.items()}
    if by_path(old).keys() != by_path(new).keys():
        return old if context.is_training() else new
    return jax.tree.map(lambda x, y: jnp.asarray(y, x.dtype), old, new)
