"""Functions that return their argument, and make XLA's CPU back end vectorise its loop.

A loop that holds no broadcast runs at under half the speed. These add one: a selection that always
picks the argument, which keeps every bit and which LLVM removes. A product with 1 would be taken
into a sum that follows, and slow that down.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax import context
from ccvjax.ops.arrays import is_float, widen

_LARGE_LOOP = 2**13


def _is_large_loop(y: Any) -> bool:
    is_large = isinstance(y, jax.core.Tracer) and isinstance(y.size, int) and y.size >= _LARGE_LOOP
    return is_large and is_float(y) and context.platform() == "cpu"


def _select(y: Array) -> Array:
    return lax.select(lax.optimization_barrier(jnp.ones((), bool)), y, jnp.zeros_like(y))


# Or the zeros would be kept for the backward pass.
_selected = jax.checkpoint(_select, prevent_cse=False)


def vectorised_copy(y: Array) -> Array:
    """`y`, next to a conversion or a transpose."""
    return _selected(y) if _is_large_loop(y) else y


def vectorised_in_inference(y: Array) -> Array:
    """`vectorised_copy` unless it is differentiated, when the backward pass would hold both."""
    function = jax.custom_jvp(_selected)
    function.defjvp(lambda primals, tangents: (*primals, *tangents))
    return function(y) if _is_large_loop(y) else y


def widened_copy(x: Array) -> Array:
    """`widen(x)` for an array that several sums read."""
    return vectorised_copy(widen(x)) if x.dtype.itemsize < 4 else x
