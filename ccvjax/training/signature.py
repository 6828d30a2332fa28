"""Reads a call's inputs and targets, in whatever form they come."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ccvjax.ops.arrays import as_host_array, describe

_READY = (jax.Array, jax.ShapeDtypeStruct)


def as_leaf(value: Any) -> Any:
    """An array that `jit` takes as it is. Host data stays on the host."""
    if isinstance(value, _READY):
        return value
    return as_host_array(value)


def spec_of(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True)), tree
    )


def rows_of(tree: Any) -> int:
    """The batch size: the length of the first array that has one."""
    return next((x.shape[0] for x in jax.tree.leaves(tree) if x.ndim), 1)


def arrays_in(tree: Any, convert: Callable[[Any], Any] = as_leaf) -> Any:
    """Converts each array in a pytree, where a list of numbers counts as an array."""
    if hasattr(tree, "shape"):
        return convert(tree)
    return jax.tree.map(convert, tree, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return (
        not value
        or isinstance(value[0], numbers.Number | np.bool_)
        or _is_list_of_numbers(value[0])
    )


def _are_arrays(values: tuple[Any, ...]) -> bool:
    return all(hasattr(x, "shape") for x in values)


class Signature:
    """The form of a model's inputs, taken from examples."""

    def __init__(self, examples: Sequence[Any]) -> None:
        if len(examples) == 1 and type(examples[0]) is tuple:
            examples = examples[0]
        self.specs = spec_of(arrays_in(tuple(examples)))
        self._structure: Any = jax.tree.structure(self.specs)
        # How many inputs there are, unless one of them is a pytree.
        self.arrays = len(self.specs) if _are_arrays(self.specs) else None

    def arguments(self, inputs: Any, convert: Callable[[Any], Any] = as_leaf) -> tuple[Any, ...]:
        """`inputs` as the model's positional arguments."""
        if self.arrays == 1 and hasattr(inputs, "shape"):
            return (convert(inputs),)
        if type(inputs) is tuple and len(inputs) == self.arrays and _are_arrays(inputs):
            return tuple(map(convert, inputs))
        several = type(inputs) is tuple or (type(inputs) is list and len(self.specs) != 1)
        try:
            leaves = self._structure.flatten_up_to(tuple(inputs) if several else (inputs,))
            if any(isinstance(leaf, dict) for leaf in leaves):
                raise ValueError
        except ValueError:
            raise ValueError(
                f"The model was compiled for the inputs {jax.tree.map(describe, self.specs)}, got "
                f"{jax.tree.map(describe, arrays_in(inputs))}. Pass several inputs as a tuple."
            ) from None
        return self._structure.unflatten([convert(leaf) for leaf in leaves])
