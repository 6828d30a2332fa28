"""Low-rank adapters on the dense layers of any model."""

import fnmatch
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

import ccvjax as cx
from ccvjax import layers as L
from ccvjax.layers.base import uniform
from ccvjax.layers.containers import call
from ccvjax.ops.arrays import widen
from ccvjax.training.selectors import Selector, matching
from ccvjax.training.signature import arrays_in, spec_of
from ccvjax.training.state import State, variables_of

_NAME = "lora"


class Adapter(cx.Layer):
    """`scale · x @ down @ up`. It starts at 0."""

    features: int
    rank: int
    scale: float
    dropout: float

    def forward(self, x: Array) -> Array:
        x, inputs = L.Dropout(self.dropout)(self.cast(x)), x.shape[-1]
        down = self.weight("down", uniform(inputs**-0.5), (inputs, self.rank))
        up = self.weight("up", nn.initializers.zeros, (self.rank, self.features))
        # A variable, so that a saved adapter keeps its own strength wherever it is loaded.
        scale = self.variable("constants", "scale", jnp.float32, self.scale).value
        return (x @ down.astype(x.dtype)) @ (scale * up).astype(x.dtype)


class LoRA(cx.Layer):
    """`model`, frozen, with an adapter on each `Dense` that `selector` picks. See `add_lora`."""

    model: nn.Module
    selector: Selector
    rank: int = 8
    alpha: float | None = None
    dropout: float = 0.0

    takes_wide_indices = True
    converts_inputs = False

    def __post_init__(self) -> None:
        if isinstance(self.selector, list):
            self.selector = tuple(self.selector)
        if self.trainable is None:
            self.trainable = False
        super().__post_init__()

    def check(self) -> None:
        self.require(isinstance(self.model, nn.Module), "model", "a Linen module")
        self.require(not isinstance(self.model, LoRA), "model", "merged before it is adapted again")
        globs = [self.selector] if isinstance(self.selector, str) else self.selector
        are_globs = isinstance(globs, list | tuple) and all(isinstance(x, str) for x in globs)
        self.require(are_globs and globs, "selector", 'a glob like "*/query/*", or a list of them')
        self.require_positive("rank")
        self.require(self.alpha is None or self.alpha > 0, "alpha", "positive")
        self.require(0 <= self.dropout < 1, "dropout", "in [0, 1)")

    def forward(self, *inputs: Any, **options: Any) -> Any:
        globs = [self.selector] if isinstance(self.selector, str) else self.selector
        scale, seen = (self.alpha or self.rank) / self.rank, set()

        def adapted(method: Callable[..., Any], args: Any, kwargs: Any, about: Any) -> Any:
            y, layer = method(*args, **kwargs), about.module
            if about.method_name == "_tied" and args == ("kernel",):
                return _with_change(y, layer)
            is_freed = isinstance(layer, cx.Layer) and layer.trainable and layer.name != _NAME
            if is_freed and not self.trainable:
                raise ValueError(
                    f"{'/'.join(layer.path)} has trainable=True, so it would change, and a saved "
                    "adapter would lack it. Pass trainable=True here, and choose in compile."
                )
            is_dense = isinstance(layer, L.Dense | nn.Dense) and about.method_name == "__call__"
            if not is_dense:
                return y
            path = layer.path[len(self.path) :]
            names = {"/".join(path), "/".join((*path, "kernel"))}
            seen.update(names)
            if not any(fnmatch.fnmatchcase(name, glob) for name in names for glob in globs):
                return y
            adapter = Adapter(
                layer.features, self.rank, scale, self.dropout, trainable=True, name=_NAME
            )
            return y + adapter(*args, *kwargs.values()).astype(y.dtype)

        # In this layer's own scope, the model's variables keep their paths.
        model = self.model.clone(parent=self.scope, name=None, _deep_clone=True)
        with nn.intercept_methods(adapted):
            outputs = call(model, *inputs, **options)
        try:
            matching(seen, self.selector)
        except ValueError as error:
            raise ValueError(f"LoRA adapts Dense layers only. Among those: {error}") from None
        return outputs


def _with_change(kernel: Array, layer: nn.Module) -> Array:
    """A kernel that is tied into another place takes its adapter along, as it will once merged."""
    if not layer.has_variable("params", _NAME):
        return kernel
    held = layer.variables
    change = _change(**held["params"][_NAME], **held["constants"][_NAME])
    return (kernel + change).astype(kernel.dtype)


def _change(down: Array, up: Array, scale: Array) -> Array:
    # Inside a `Repeat`, all three have a leading axis.
    return scale[..., None, None] * jnp.matmul(widen(down), widen(up), precision="highest")


def add_lora(
    model: nn.Module,
    variables: Mapping[str, Any] | State,
    selector: Selector,
    *example_inputs: Any,
    key: Array,
    **options: Any,
) -> tuple[LoRA, dict[str, Any]]:
    """The model with adapters, and its variables with theirs added. At first it computes the same.

    Each `Dense` whose path or kernel `selector` matches gives `x @ (kernel + alpha / rank · down @
    up) + bias`. The model's variables keep their paths and are frozen. The new ones lie under
    `lora/` in each such layer, so `only="*/lora/*"` saves and loads the adapter alone.

    Args:
        example_inputs: as for `compile`. They show which layers are dense.
        key: the randomness for `down`. `up` starts at zero.
        options: `rank=8`, `alpha=rank`, and `dropout=0.0` on an adapter's input. `trainable=True`
            leaves the base unfrozen, for `compile(trainable=...)` to choose from.
    """
    if not example_inputs:
        raise TypeError("add_lora needs an example input after the selector.")
    adapted = LoRA(model, selector, **options)

    @jax.jit
    def new_variables(key: Array) -> dict[tuple[str, ...], Array]:
        zeros = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype), spec_of(arrays_in(example_inputs))
        )
        return {
            path: x
            for path, x in flatten_dict(adapted.init(key, *zeros)).items()
            if path[-2] == _NAME
        }

    variables = variables_of(variables)
    if has_adapters(variables):
        raise ValueError("These variables have adapters already. Merge them with merge_lora first.")
    return adapted, unflatten_dict(flatten_dict(variables) | new_variables(key))


def has_adapters(variables: dict[str, Any]) -> bool:
    return any(path[-2:-1] == (_NAME,) for path in flatten_dict(variables))


def merge_lora(
    model: LoRA, variables: Mapping[str, Any] | State
) -> tuple[nn.Module, dict[str, Any]]:
    """The base model, and its variables with each adapter added into its kernel."""
    if not isinstance(model, LoRA):
        raise TypeError(
            f"merge_lora needs the model that add_lora gave, got {type(model).__name__}."
        )
    flat = flatten_dict(variables_of(variables))
    layers = [path[1:-2] for path in flat if path[-2:] == (_NAME, "down")]
    if not layers:
        raise ValueError("These variables have no adapters to merge.")
    if any(("constants", *layer, _NAME, "scale") not in flat for layer in layers):
        raise ValueError('The adapters\' scales, in "constants", are missing. Pass all variables.')
    for layer in layers:
        down, up = (flat.pop(("params", *layer, _NAME, name)) for name in ("down", "up"))
        change = _change(down, up, flat.pop(("constants", *layer, _NAME, "scale")))
        kernel = ("params", *layer, "kernel")
        flat[kernel] = jax.tree.map(lambda x: (x + change).astype(x.dtype), flat[kernel])  # noqa: B023
    return model.model, unflatten_dict(flat)
