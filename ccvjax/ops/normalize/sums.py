"""The sums that norms take, in the forms that XLA runs well."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import widen
from ccvjax.ops.dispatch import unless_cpu
from ccvjax.ops.products import LIBRARY_SUM, unfused
from ccvjax.ops.windows import MANY_CHANNELS

# While a mean is within this many standard deviations of 0, the mean of the squares gives the
# variance to a few parts in a million, which is cheaper than subtracting the mean first.
OFFSET = 3
# With fewer elements, the calls cost more than the passes that they save.
SMALL = 2**16
# A sum over an outer axis is fast only from this many terms on.
LONG_SUM = 32
# In a term of several arrays, starting a row takes the library as long as this many elements.
LONG_ROW = 128
# Lengths of a sum that is unrolled, so that the loop around it is the one to be vectorised.
UNROLLED = (8, 7, 9, 10, 6, 11, 5, 4)


def unless_large(x: Array) -> str | None:
    """The `slower` of a lowering that gives each sum a call of its own."""
    if jax.export.is_symbolic_dim(x.size):
        return "its size is not known"
    return unless_cpu() or ("the input is small" if x.size < SMALL else None)


def unless_tiny(x: Array) -> str | None:
    """The `slower` of a lowering that saves steps, at some cost for each element."""
    is_tiny = not jax.export.is_symbolic_dim(x.size) and 0 < x.size < LIBRARY_SUM
    return unless_cpu() or (None if is_tiny else "the input is not tiny")


def summed(axes: tuple[int, ...], term: Callable[..., Array], *arrays: Array) -> Array:
    """The sum over `axes` of a term of the widened arrays.

    On a CPU it is one call of XLA's kernel library. Left among other code, it would have its terms
    stored, or take in loops and run them slowly.
    """

    def run(term: Callable[..., Array], axes: tuple[int, ...], *arrays: Array) -> Array:
        return term(*map(widen, arrays)).sum(axes, keepdims=True)

    if unless_cpu():
        return run(term, axes, *arrays)
    shape = jnp.broadcast_shapes(*(array.shape for array in arrays))
    outer = tuple(axis for axis in axes if shape[axis] > 1)[:-1]
    # The library takes neighbouring axes that are both summed as one row.
    joined = {len(shape) - 2, len(shape) - 1} <= set(axes)
    short = shape[-1] < (LONG_ROW if len(arrays) > 1 else MANY_CHANNELS)
    if short and not joined and math.prod(shape[axis] for axis in outer) >= LONG_SUM:
        # Leaving one axis for later keeps the rows long enough to fill a vector.
        arrays, term = (unfused(functools.partial(run, term, outer))(*arrays),), lambda x: x
    return unfused(functools.partial(run, term, axes))(*arrays)


def summed_together(
    axes: tuple[int, ...], terms: Sequence[Callable[..., Array]], *arrays: Array
) -> list[Array]:
    """`summed` of each term. On a CPU one loop over the arrays first shortens all of the sums."""
    shape = jnp.broadcast_shapes(*(array.shape for array in arrays))
    runs = ((axis, n) for n in UNROLLED for axis in axes if shape[axis] % n == 0)
    axis, run = next(((a, n) for a, n in runs if math.prod(shape[a:]) >= n * LONG_ROW), (0, 0))
    # Cutting an axis that is divided among devices would gather it.
    is_divided = not jax.typeof(arrays[0]).sharding.mesh.empty
    if unless_cpu() or is_divided or not run or len(terms) == 1:
        return [summed(axes, term, *arrays) for term in terms]

    def shortened(*arrays: Array) -> Any:
        split = (*shape[:axis], run, shape[axis] // run, *shape[axis + 1 :])
        return sum_each([term(*map(widen, arrays)).reshape(split) for term in terms], axis)

    sums = [summed(axes, lambda x: x, part) for part in unfused(shortened)(*arrays)]
    # If a caller dropped one sum, XLA would store the terms of the other.
    return list(lax.optimization_barrier(jnp.stack(sums)))


def sum_each(terms: list[Array], axis: int) -> list[Array]:
    """One reduction of several operands fuses with their terms. Separate ones would store them."""
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(terms, zeros, lambda a, b: list(map(operator.add, a, b)), (axis,))


def moments(average: Callable[..., Array], x: Array) -> tuple[Array, Array]:
    """The mean and the biased variance, where `average(term, *arrays)` is a mean of terms."""
    mean = average(lambda x: x, x)
    variance = average(jnp.square, x) - mean**2

    def about_the_mean() -> Array:
        return average(lambda x, m: jnp.square(x - m), x, mean)

    # A GPU would wait for its host at a conditional. The difference cancels, but loses less than
    # rounding to bfloat16 has already.
    if unless_cpu():
        return mean, jnp.maximum(variance, 0) if x.dtype == jnp.bfloat16 else about_the_mean()
    precise = (mean**2 <= OFFSET**2 * variance) & (variance < jnp.inf)
    return mean, lax.cond(
        precise.all(), lambda: variance, lambda: jnp.where(precise, variance, about_the_mean())
    )
