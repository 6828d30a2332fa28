"""Compares a layer's arguments and inputs with what its fields and its `forward` declare."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

Test = Callable[[Any], bool]


def is_flag(value: Any) -> bool:
    return isinstance(value, numbers.Integral | np.bool_) and value in (0, 1)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def are_integers(values: Any) -> bool:
    return isinstance(values, tuple | list | range | np.ndarray) and all(map(is_integer, values))


def is_dtype(value: Any, *kinds: Any) -> bool:
    try:
        return any(jnp.issubdtype(value, kind) for kind in kinds or (jnp.number, jnp.bool_))
    except TypeError:
        return False


_KINDS: list[tuple[Any, Test, str]] = [
    (bool, is_flag, "True or False"),
    (int, is_integer, "an integer"),
    (float, is_number, "a number"),
    (Sequence[int], are_integers, "a list of integers"),
    (int | Sequence[int], lambda x: is_integer(x) or are_integers(x), "one or more integers"),
    (Callable[..., Any], callable, "callable"),
    (Hashable, lambda x: isinstance(x, Hashable), "a name"),
]


@functools.cache
def declared_kinds(layer: type) -> list[tuple[str, Test, str]]:
    """For each field with a simple annotation: its name, a test of its value, and what passes."""
    kinds = []
    for field in dataclasses.fields(layer):
        for annotation, test, expected in _KINDS:
            if field.type == annotation:
                kinds.append((field.name, test, expected))
            elif field.type == annotation | None:
                kinds.append((field.name, _or_none(test), f"{expected}, or None"))
    return kinds


def require_callable_with(forward: Callable[..., Any], inputs: Any, options: Any) -> None:
    """Python's own message for the wrong number of inputs counts `self`, and names none."""
    signature = inspect.signature(forward)
    try:
        signature.bind(*inputs, **options)
    except TypeError as error:
        needed = ", ".join(
            name if parameter.default is parameter.empty else f"{name}={parameter.default!r}"
            for name, parameter in signature.parameters.items()
        )
        raise TypeError(f"It takes the inputs ({needed}): {error}.") from None


def _or_none(test: Test) -> Test:
    return lambda value: value is None or test(value)
