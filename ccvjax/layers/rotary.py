"""The parts of rotary embeddings."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.base import Layer
from ccvjax.layers.operands import require_broadcast, require_even_width
from ccvjax.ops.arrays import narrow, widen
from ccvjax.ops.products import unfused, unfused_linear
from ccvjax.ops.views import with_halves_swapped

__all__ = ["Cmul", "RotateHalf"]


def complex_product(
    a: Float[Array, "*#batch width"], b: Float[Array, "*#batch width"], conjugate: bool = False
) -> Float[Array, "*batch width"]:
    """The product of adjacent (re, im) pairs, in at least float32."""
    require_even_width(a)
    if b.shape[-1:] != a.shape[-1:]:
        raise ValueError(f"The second input needs a last axis of size {a.shape[-1]}, as the first.")
    require_broadcast(a.shape, b.shape)
    a, b = widen(a), widen(b)
    if context.platform() == "cpu":
        return _pair_by_pair(conjugate, a, b)
    return _part_by_part(conjugate, a, b)


def _pairs(x: Array) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)


def _part_by_part(conjugate: bool, a: Array, b: Array) -> Array:
    # The gradient then takes one sum of whole rows. Summing each part is ten times slower.
    a, b = jnp.broadcast_arrays(a, b)
    (a_re, a_im), (b_re, b_im) = (jnp.unstack(_pairs(x), axis=-1) for x in (a, b))
    if conjugate:
        b_im = -b_im
    pairs = jnp.stack([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], axis=-1)
    return pairs.reshape(a.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pair_by_pair(conjugate: bool, a: Array, b: Array) -> Array:
    """A CPU vectorises this loop, and not one that stacks the two parts."""
    pairs = unfused(_times_conjugate if conjugate else _times)(_pairs(a), _pairs(b))
    return pairs.reshape(jnp.broadcast_shapes(a.shape, b.shape))


def _times(a: Array, b: Array, negated: int = 0) -> Array:
    b_im = jnp.where(jnp.arange(2) == negated, -b[..., 1:], b[..., 1:])
    return a * b[..., :1] + a[..., ::-1] * b_im


_times_conjugate = functools.partial(_times, negated=1)


@_pair_by_pair.defjvp
def _product_rule(conjugate: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Each tangent is the first factor of its term, whose transpose is then the same fast loop."""
    shape = jnp.broadcast_shapes(*(x.shape for x in primals))
    a, b = map(_pairs, primals)
    to_a, to_b = (_pairs(jnp.broadcast_to(x, shape)) for x in tangents)
    times = _times_conjugate if conjugate else _times
    to_b = jnp.where(jnp.arange(2) == 1, -to_b, to_b) if conjugate else to_b
    # Or else the sum over the broadcast axes would take in rows of two.
    tangent = times(to_a, b) + unfused_linear(_times)(to_b, a)
    return times(a, b).reshape(shape), tangent.reshape(shape)


class Cmul(Layer):
    """The complex product of `a` and `b`, or of `a` and the conjugate of `b`.

    Adjacent pairs of the last axis are (re, im), and the leading axes broadcast. With
    `b = (cos θ₀, sin θ₀, cos θ₁, …)` this is a rotary embedding. The result has the compute type
    of `a`, and a float32 `b` keeps its precision.
    """

    conjugate: bool = False

    converts_inputs: ClassVar[bool] = False

    def forward(
        self, a: Float[Array, "*#batch width"], b: Float[Array, "*#batch width"]
    ) -> Float[Array, "*batch width"]:
        a = self.cast(a)
        return narrow(complex_product(a, b, self.conjugate), a.dtype)


class RotateHalf(Layer):
    """Swaps the two halves of the last axis.

    Nothing is negated, unlike in Hugging Face's `rotate_half`: the sign goes into the sine table.
    """

    def forward(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        require_even_width(x)
        return with_halves_swapped(x)
