"""What `model=` tells about the layers that own a state's arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from ccvjax import context
from ccvjax.layers.containers import as_module, call
from ccvjax.layers.linen import modules_in
from ccvjax.layers.spatial import CHANNELS_FIRST
from ccvjax.training.signature import spec_of

# The kinds whose kernels of three or more axes lie differently in other libraries.
LARGE_KERNELS = ("Conv", "ConvTranspose", "SegmentedDense", "SegmentedSwiGLU")


class Seen(NamedTuple):
    kind: str
    channels_first: bool
    # The shapes of its first inputs, if the model was traced.
    inputs: tuple[Any, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Structure:
    model: nn.Module | None
    # By path. A bare model hides the layers that are made as it runs, and a program hides none.
    layers: dict[str, Seen]

    def kind(self, path: str) -> str | None:
        """The name of a layer's class, if that is known or the layer is named after it."""
        if path in self.layers:
            return self.layers[path].kind
        stem, _, count = path.rpartition("/")[2].rpartition("_")
        return stem if count.isdecimal() and stem in LARGE_KERNELS else None

    def has_channels_first(self, path: str) -> bool:
        return path in self.layers and self.layers[path].channels_first


def structure_of(model: Any) -> Structure:
    """`model` is a model, a `Program` or None."""
    if model is None:
        return Structure(None, {})
    if hasattr(type(model), "output_spec"):
        return Structure(model.model, _traced(model.model, model.input_spec))
    model = as_module(model)
    bound = (layer for layer in modules_in(model.bind({})) if layer.scope is not None)
    return Structure(model, {"/".join(layer.path): _seen(layer) for layer in bound})


def _seen(layer: nn.Module, inputs: tuple[Any, ...] | None = None) -> Seen:
    classes = [kind.__name__ for kind in type(layer).__mro__]
    kind = next((name for name in classes if name in LARGE_KERNELS), classes[0])
    return Seen(kind, getattr(layer, "format", None) in CHANNELS_FIRST, inputs)


def _traced(model: nn.Module, specs: tuple[Any, ...]) -> dict[str, Seen]:
    layers: dict[str, Seen] = {}

    def record(method: Callable[..., Any], args: Any, kwargs: Any, about: Any) -> Any:
        if about.method_name != "setup" and about.module.scope is not None:
            inputs = jax.tree.map(lambda x: spec_of(x) if isinstance(x, jax.Array) else x, args)
            layers.setdefault("/".join(about.module.path), _seen(about.module, inputs))
        return method(*args, **kwargs)

    with nn.intercept_methods(record), context.updated(train=True, backend="reference"):
        jax.eval_shape(lambda xs: model.init(jax.random.key(0), *xs, method=call), specs)
    return layers
