"""A layer or RMS norm that keeps its standardised values for the gradient, in place of its input.

On a GPU each half of the gradient is then one pass, and the input can be overwritten.
"""

import functools

import jax
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import widen
from ccvjax.ops.normalize.examples import Norm, plain
from ccvjax.ops.pointwise import recomputed


def normalize(norm: Norm, x: Array, scale: Array, bias: Array) -> Array:
    scaled = recomputed(lambda units, scale: widen(units) * scale)(_standardize(norm, x), scale)
    return (scaled + bias).astype(x.dtype)


_standardize = jax.custom_jvp(lambda norm, x: plain(norm, x, 1, 0), nondiff_argnums=(0,))


@_standardize.defjvp
def _standardize_tangent(
    norm: Norm, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # Apart, each is one fused loop over the rows. Neither may be computed again from `x`.
    (x,), (apart,) = primals, lax.optimization_barrier(primals)
    kept = lax.optimization_barrier((_standardize(norm, x), norm.standardizing(apart)[1]))
    return kept[0], recomputed(functools.partial(_projected, norm))(*kept, *tangents)


def _projected(norm: Norm, units: Array, gain: Array, tangent: Array) -> Array:
    """What is left of `tangent` once the mean and the variance have been set right again."""
    wide, moved = widen(units), widen(tangent)
    level = norm.average(moved) if norm.center else 0
    return ((moved - level - wide * norm.average(moved * wide)) * gain).astype(units.dtype)
