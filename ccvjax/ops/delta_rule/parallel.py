"""The chunks of the gated delta rule side by side, for GPUs.

Each turn of a loop costs a GPU several launches, however little it does. So whatever does
not need the state is done for all chunks at once, before or after a loop of two products.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.delta_rule.chunked import decays_and_pairs

CHUNK = 128
UNROLL = 4
# Products of blocks up to this size are fused sums, which XLA runs faster than a library's.
_SMALL_BLOCK = 8


def side_by_side(in_bfloat16: bool, first: Array, tokens: tuple[Array, ...]) -> tuple[Array, Array]:
    """A `Walk`. With `in_bfloat16`, products round their operands to the type of the tokens."""
    operand = jnp.bfloat16 if in_bfloat16 else first.dtype
    precision = lax.Precision.DEFAULT if in_bfloat16 else lax.Precision.HIGHEST

    def matmul(a: Array, b: Array) -> Array:
        a, b = a.astype(operand), b.astype(operand)
        return jnp.matmul(a, b, precision=precision, preferred_element_type=first.dtype)

    def advance(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        updates, readers, writers, decay = chunk
        delta = (updates - matmul(readers, state)).astype(operand)
        return state * decay + matmul(writers.mT, delta), (state.astype(operand), delta)

    q, k, v, logarithm, beta = tokens
    pairs = jax.checkpoint(jax.vmap(functools.partial(decays_and_pairs, matmul=matmul)))
    since, until, key_pairs, query_pairs = pairs(q, k, logarithm)
    solve = _inverse(beta * key_pairs, lax.Precision.HIGH if in_bfloat16 else precision) * beta.mT
    factors = matmul(solve, v), matmul(solve, k * since), k * until
    chunks = *(x.astype(operand) for x in factors), since[:, :, -1, :, None]
    last, (states, delta) = lax.scan(advance, first, chunks, unroll=UNROLL)
    return last, matmul(q * since, states) + matmul(query_pairs, delta)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _inverse(lower: Float[Array, "*batch size size"], precision: lax.Precision) -> Array:
    """The inverse of `1 + lower`, from the inverses of its two diagonal blocks."""
    half = lower.shape[-1] // 2
    if half == 0:
        return jnp.ones_like(lower)

    def matmul(a: Array, b: Array) -> Any:
        if half > _SMALL_BLOCK:
            return jnp.matmul(a, b, precision=precision)
        return sum(a[..., i, None] * b[..., None, i, :] for i in range(half))

    blocks = jnp.stack([lower[..., :half, :half], lower[..., half:, half:]])
    top, bottom = _inverse(blocks, precision)
    corner = -matmul(bottom, matmul(lower[..., half:, :half], top))
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])


@_inverse.defjvp
def _inverse_slope(precision: lax.Precision, primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = _inverse(primals[0], precision)
    matmul = functools.partial(jnp.matmul, precision=precision)
    return inverse, -matmul(inverse, matmul(tangents[0], inverse))
