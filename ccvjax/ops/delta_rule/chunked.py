"""The gated delta rule a chunk of tokens at a time, in matrix products.

Let `S` be the state before a chunk, `γᵢ` the decay from there through token i, and `Γᵢⱼ` the decay
after token j through token i. The updates then solve a triangular system, and give the outputs:

    δᵢ + βᵢ Σ_{j<i} ⟨kᵢ, Γᵢⱼ kⱼ⟩ δⱼ = βᵢ (vᵢ − S γᵢ kᵢ)
    yᵢ = S γᵢ qᵢ + Σ_{j≤i} ⟨qᵢ, Γᵢⱼ kⱼ⟩ δⱼ

Each decay is the exponential of a sum over its own tokens alone. The usual `γᵢ / γⱼ` overflows
under strong decay, and a difference of running sums loses the weak decays after a strong one.
Masks are factors here, because XLA's CPU back end is slow to select by a broadcast mask.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from ccvjax.ops.sharding import varying_like

CHUNK = 32
_INVERSE = "ccvjax_delta_inverse"
# Its exponential is 0 in any type, and unlike −∞ it can be multiplied by a mask.
_LEAST_LOGARITHM = -1e4
# Stands in for a decay of 0, whose logarithm would carry no gradient.
_LEAST_DECAY = 1e-15

Rows = Float[Array, "heads size width"]
Pairs = Float[Array, "heads size size"]
Matmul = Callable[[Array, Array], Array]
# From the first state and the chunks of q, k, v, log decay and beta to the last state and y.
Walk = Callable[[Array, tuple[Array, ...]], tuple[Array, Array]]

# The state must not be rounded to the 16 or 19 bits that accelerators multiply in by default.
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def by_chunk(
    walk: Walk,
    chunk: int,
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    beta: Array,
    state: Array,
    *,
    log_decay: bool,
) -> tuple[Array, Array]:
    """Equals `by_token`. The backward pass keeps one state for each chunk, not for each token."""
    if not log_decay:
        # Turning a column of the state over at each negative decay leaves only positive ones.
        sign = 1 - 2 * (jnp.cumsum(decay < 0, axis=1) % 2)
        decay = jnp.where(decay < 0, -decay, decay)
        decay += lax.stop_gradient(jnp.maximum(_LEAST_DECAY - decay, 0))
        y, state = by_chunk(
            walk, chunk, q * sign, k * sign, v, jnp.log(decay), beta, state, log_decay=True
        )
        return y, state * sign[:, -1, :, None]

    batch, time, heads, value = v.shape
    size = min(chunk, 1 << max(time - 1, 1).bit_length())
    count = -(-time // size)

    def chunks(x: Array) -> Float[Array, "chunks heads size width"]:
        x = jnp.pad(x, [(0, 0), (0, count * size - time), (0, 0), (0, 0)])
        x = x.reshape(batch, count, size, heads, x.shape[3]).transpose(1, 0, 3, 2, 4)
        return x.reshape(count, batch * heads, size, x.shape[4])

    tokens = tuple(map(chunks, (q, k, v, jnp.maximum(decay, _LEAST_LOGARITHM), beta[..., None])))
    first = state.reshape(batch * heads, *state.shape[2:]).mT
    last, y = walk(varying_like(first, tokens), tokens)
    y = y.reshape(count, batch, heads, size, value).transpose(1, 0, 3, 2, 4)
    return y.reshape(batch, count * size, heads, value)[:, :time], last.mT.reshape(state.shape)


def in_turn(first: Array, tokens: tuple[Array, ...]) -> tuple[Array, Array]:
    """The `Walk` that does all the work of one chunk, within a CPU's cache, before the next."""
    policy = jax.checkpoint_policies.save_only_these_names(_INVERSE)
    return lax.scan(jax.checkpoint(_chunk, prevent_cse=False, policy=policy), first, tokens)


def _chunk(state: Float[Array, "heads key value"], tokens: tuple[Rows, ...]) -> tuple[Array, Rows]:
    q, k, v, logarithm, beta = tokens
    since, until, key_pairs, query_pairs = decays_and_pairs(q, k, logarithm, _matmul)
    delta = _solve(beta * key_pairs, beta * (v - _matmul(k * since, state)))
    y = _matmul(q * since, state) + _matmul(query_pairs, delta)
    return state * since[:, -1, :, None] + _matmul((k * until).mT, delta), y


def decays_and_pairs(
    q: Rows, k: Rows, logarithm: Rows, matmul: Matmul
) -> tuple[Rows, Rows, Pairs, Pairs]:
    """`γ`, the decay after each token, and the two results of `_pairs_by_head`."""
    through = np.tri(q.shape[1], dtype=bool)
    pairs = _pairs_by_head if logarithm.shape[2] == 1 else _pairs_by_column
    return _decay(through, logarithm), _decay(~through, logarithm), *pairs(q, k, logarithm, matmul)


def _decay(spans: np.ndarray, logarithm: Rows) -> Rows:
    """Row i is the decay over the tokens that `spans[i]` marks."""
    shape = (len(logarithm), *spans.shape)
    return jnp.exp(_matmul(jnp.broadcast_to(spans.astype(logarithm.dtype), shape), logarithm))


def _pairs_by_head(q: Rows, k: Rows, logarithm: Rows, matmul: Matmul) -> tuple[Pairs, Pairs]:
    """`⟨kᵢ, Γᵢⱼ kⱼ⟩` for j < i and `⟨qᵢ, Γᵢⱼ kⱼ⟩` for j ≤ i, with zeros elsewhere."""
    through, before = (np.tri(q.shape[1], k=n, dtype=np.float32) for n in (0, -1))
    between = _decay(through, logarithm * before)
    return matmul(k, k.mT) * between * before, matmul(q, k.mT) * between * through


def _pairs_by_column(q: Rows, k: Rows, logarithm: Rows, matmul: Matmul) -> tuple[Pairs, Pairs]:
    """As `_pairs_by_head`, with the decay inside the products.

    Where i and j lie in the two halves of a block, `Γᵢⱼ` is the decay from j to the middle times
    that from the middle to i. So one product serves all the blocks of one size.
    """
    i, m = np.ogrid[: q.shape[1], : q.shape[1]]
    query_pairs = matmul(q, k.mT) * (i == m)
    key_pairs = jnp.zeros_like(query_pairs)
    for level, mask in enumerate(_separated(q.shape[1])):
        same_half = (i ^ m) >> level == 0
        to_middle = _decay(same_half & np.where(i >> level & 1, m <= i, m > i), logarithm)
        keys = k * to_middle
        key_pairs += matmul(keys, keys.mT) * mask
        query_pairs += matmul(q * to_middle, keys.mT) * mask
    return key_pairs, query_pairs


def _separated(size: int) -> list[np.ndarray]:
    """For blocks of 2, 4, 8, … tokens, 1 where i is in a block's second half and j in its first."""
    i, j = np.ogrid[:size, :size]
    levels = range(size.bit_length() - 1)
    return [((i > j) & ((i ^ j) >> level == 1)).astype(np.float32) for level in levels]


def _solve(lower: Pairs, b: Rows) -> Rows:
    """The `x` with `x + lower @ x = b`, where `lower` is strictly lower triangular."""
    # Inverts diagonal blocks of doubling size. A series in powers of `lower` would take fewer
    # products, but its terms grow huge and cancel when keys repeat.
    first, *rest = (lax.stop_gradient(lower) * mask for mask in _separated(lower.shape[1]))
    inverse = jnp.eye(lower.shape[1], dtype=lower.dtype) - first
    for corners in rest:
        inverse -= _matmul(inverse, _matmul(corners, inverse))
    inverse = checkpoint_name(inverse, _INVERSE)
    return lax.custom_linear_solve(
        lambda x: x + _matmul(lower, x),
        b,
        lambda _, b: _matmul(inverse, b),
        lambda _, b: _matmul(inverse.mT, b),
    )
