"""Layers made of other layers."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import flax.linen as nn

from ccvjax import context
from ccvjax.layers.base import Layer, as_input, located
from ccvjax.layers.linen import Adopting

__all__ = ["Lambda", "Sequential"]

# How Linen modules commonly ask for the mode, and the value that means training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Lambda(Layer):
    """Any function as a layer. Linen modules that it creates become the layer's children."""

    function: Callable[..., Any]

    def check(self) -> None:
        self.require(callable(self.function), "function", "callable")

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return _told_the_mode(self.function, inputs, options)


def as_module(layer: Any) -> nn.Module:
    """A Linen module as it is, and a plain function as a `Lambda`."""
    if isinstance(layer, nn.Module):
        return layer
    if inspect.isclass(layer) and issubclass(layer, nn.Module):
        raise TypeError(f"{layer.__name__} is a class, not a layer. Write {layer.__name__}(...).")
    if inspect.ismethod(layer) and isinstance(layer.__self__, nn.Module):
        return Method(layer.__self__, layer.__name__)
    if not callable(layer):
        raise TypeError(f"A layer must be a Linen module or a function, got {layer!r}.")
    return Lambda(layer)


def call(module: nn.Module, *inputs: Any, **options: Any) -> Any:
    """Calls a bound module. One that knows nothing of the context is told the mode by argument."""
    if isinstance(module, Layer):
        return module(*inputs, **options)
    with located(module, inputs):
        inputs = context.kept(tuple(map(as_input, inputs)))
        return context.kept(_told_the_mode(module, inputs, options))


def spread(result: Any, consumer: nn.Module) -> tuple[Any, ...]:
    """A layer's result as arguments of the next: several arrays are passed one by one."""
    if type(result) not in (tuple, list):
        return (result,)
    if isinstance(consumer, Lambda):
        code = getattr(consumer.function, "__code__", None)
        if code and code.co_argcount == 1 and not code.co_flags & inspect.CO_VARARGS:
            return (result,)
    return tuple(result)


def _told_the_mode(function: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Calls `function`, with the mode for each argument that asks for it and has no value yet."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Built-in functions may have no signature.
        parameters = []
    options = dict(options)
    for index, parameter in enumerate(parameters):
        name, by_keyword = parameter.name, parameter.kind is parameter.KEYWORD_ONLY
        # Flax's own layers refuse a mode that is given both as a field and as an argument.
        is_fixed = getattr(function, name, None) is not None or name in getattr(
            function, "keywords", ()
        )
        if name not in _MODE_ARGUMENTS or name in options or is_fixed:
            continue
        mode = context.is_training() == _MODE_ARGUMENTS[name]
        if index == len(inputs) and not by_keyword:
            # `nn.remat` and `nn.jit` find a static argument by its position.
            inputs += (mode,)
        elif index > len(inputs) or by_keyword:
            options[name] = mode
    return function(*inputs, **options)


class Container(Layer, Adopting):
    """A layer that holds others in a `layers` or `block` field."""

    converts_inputs: ClassVar[bool] = False
    takes_wide_indices: ClassVar[bool] = True


class Method(Container):
    """A method of a layer, such as `embedding.attend`, as a layer that shares its weights."""

    block: nn.Module
    method: str

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return _told_the_mode(getattr(self.block, self.method), inputs, options)


class Sequential(Container):
    """A chain of layers. The first receives all inputs; each passes all its results on."""

    layers: Sequence[Any]

    def __post_init__(self) -> None:
        self.require(isinstance(self.layers, Sequence), "layers", "a list of layers")
        self.layers = tuple(as_module(layer) for layer in self.layers)
        self.require(self.layers, "layers", "at least one layer")
        super().__post_init__()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        first, *rest = self.layers
        x = call(first, *inputs, **options)
        for layer in rest:
            x = call(layer, *spread(x, layer))
        return x
