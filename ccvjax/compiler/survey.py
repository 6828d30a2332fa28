"""What one abstract run of a model shows: its variables, its layers and what is frozen."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from ccvjax import context
from ccvjax.compiler.scopes import Path
from ccvjax.training.selectors import by_path
from ccvjax.training.signature import spec_of


@dataclasses.dataclass
class Call:
    """One application of a layer."""

    path: Path
    kind: str
    depth: int
    trainable: bool
    recomputed: bool
    outputs: Any = None


@dataclasses.dataclass(frozen=True)
class Survey:
    variables: dict[str, Any]
    outputs: Any
    calls: list[Call]

    def owner(self, parameter: str) -> Call:
        """The first application of the innermost layer that holds this parameter."""
        first_calls = self._first_calls
        parts = parameter.split("/")
        prefixes = ("/".join(parts[:length]) for length in reversed(range(len(parts))))
        return next(first_calls[prefix] for prefix in prefixes if prefix in first_calls)

    def rough_flops(self, scale: float) -> float:
        """The order of magnitude of a step's work, on `scale` times the example's rows."""
        weights = by_path(self.variables["params"])
        products = sum(x.size * _positions(self.owner(path).outputs) for path, x in weights.items())
        activations = sum(x.size for call in self.calls for x in call.outputs or [])
        return scale * (6 * products + 50 * activations) + 100 * sum(
            x.size for x in weights.values()
        )

    @functools.cached_property
    def _first_calls(self) -> dict[str, Call]:
        return {"/".join(call.path): call for call in reversed(self.calls)}


def survey(initialise: Callable[..., tuple[Any, Any]], *specs: Any) -> Survey:
    """Traces `initialise(*specs)`, which gives a model's outputs and variables. Nothing runs."""
    calls: list[Call] = []
    open_paths: list[Path] = []

    def record(method: Callable[..., Any], args: Any, kwargs: Any, about: Any) -> Any:
        path = about.module.path if about.module.scope else None
        if about.method_name == "setup" or path is None or open_paths[-1:] == [path]:
            return method(*args, **kwargs)
        # Another model, applied inside this one, has paths of its own.
        if not about.module.is_initializing():
            return method(*args, **kwargs)
        kind = type(about.module).__name__
        settings = context.current()
        call = Call(path, kind, len(open_paths), settings.trainable, bool(settings.recompute))
        calls.append(call)
        open_paths.append(path)
        try:
            result = method(*args, **kwargs)
        finally:
            open_paths.pop()
        call.outputs = _specs(result)
        return result

    with nn.intercept_methods(record), context.updated(retrace=object()):
        outputs, variables = jax.eval_shape(initialise, *specs)
    return Survey(variables, outputs, calls)


def _specs(tree: Any) -> list[Any]:
    return spec_of([x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)])


def _positions(outputs: list[Any] | None) -> int:
    return max((math.prod(x.shape[:-1]) for x in outputs or []), default=1)
