"""Both passes of the gated delta rule, in chunks of 64 tokens.

Within a chunk that starts from the state `S`, let `γᵢ` be the decay through token i, `uᵢ` the decay
after it, and `Γᵢⱼ` the decay after j through i. Tokens are rows, and vectors scale rows.

    T = (1 + β (k kᵀ ∘ Γ) below the diagonal)⁻¹      P = q kᵀ ∘ Γ, on and below the diagonal
    δ = T β (v − γ k Sᵀ)      y = γ q Sᵀ + P δ      S ← γ₆₄ S + (u δ)ᵀ k
    Z = Tᵀ (Pᵀ dy + u k dSᵀ)                        dS ← γ₆₄ dS + (γ dy)ᵀ q − (γ β Z)ᵀ k

Only the last two lines go from chunk to chunk. Products take 16-bit operands and sum in float32,
and the state is carried in float32. Nothing is added through global memory, so every run gives the
same bits.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ccvjax.pallas.delta_rule import chunks, gates, walks
from ccvjax.pallas.delta_rule.gates import Sizes
from ccvjax.pallas.delta_rule.tiles import CHUNK


@functools.partial(jax.jit, static_argnames=("training", "interpret"))
def forward(
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    beta: Array,
    state: Array,
    *,
    training: bool,
    interpret: bool,
) -> tuple[tuple[Array, Array], Any]:
    """The outputs and the last state, then what `backward` needs if `training`."""
    sizes, table = _sizes(q, v), gates.table(_rows(decay), _rows(beta))
    q, k = _rows(q), _rows(k)
    inverse, pairs = chunks.pair_tables(q, k, table, sizes, interpret)
    last, (y, *delta), states = walks.walk(
        walks.forward_step,
        walks.Chunk(q, k, _rows(v), inverse, pairs, table),
        state.astype(jnp.float32),
        sizes,
        results=1 + training,
        keep_states=training,
        interpret=interpret,
    )
    results = y[:, : v.shape[1]].reshape(v.shape), last.astype(state.dtype)
    return results, (table, inverse, pairs, delta, states)


@functools.partial(jax.jit, static_argnames="interpret")
def backward(
    args: tuple[Array, ...], saved: Any, cotangents: tuple[Array, Array], *, interpret: bool
) -> tuple[Array, ...]:
    (table, inverse, pairs, delta, states), (dy, dlast) = saved, cotangents
    sizes = _sizes(args[0], args[2])
    q, k, v, dy = map(_rows, (*args[:3], dy))
    dfirst, z, dstates = walks.walk(
        walks.backward_step,
        walks.Chunk(q, k, dy, inverse, pairs, table),
        dlast.astype(jnp.float32),
        sizes,
        results=1,
        keep_states=True,
        interpret=interpret,
    )
    dq, dk, dv, parts = chunks.token_gradients(
        q, k, table, [v, *delta, dy, *z], states + dstates, sizes, interpret
    )
    dq, dk = (
        x.reshape(*x.shape[:2], -1, sizes.group, sizes.key).sum(3, jnp.float32) for x in (dq, dk)
    )
    by_token = zip((dq, dk, dv, *gates.gradients(parts, _rows(args[3]))), args, strict=False)
    return *(g[:, : x.shape[1]].reshape(x.shape) for g, x in by_token), dfirst


def _sizes(q: Array, v: Array) -> Sizes:
    batch, time, heads, value = v.shape
    return Sizes(batch, -(-time // CHUNK), heads, heads // q.shape[2], q.shape[3], value)


def _rows(x: Array) -> Array:
    """One row for each token, with tokens that change nothing up to a whole chunk."""
    return jnp.pad(x.reshape(*x.shape[:2], -1), [(0, 0), (0, -x.shape[1] % CHUNK), (0, 0)])
