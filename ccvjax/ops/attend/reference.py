"""Attention as its formula reads, with the whole matrix of scores in memory."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ccvjax.ops.arrays import widen
from ccvjax.tiling.key_ranges import Pattern


def visible_pairs(
    pattern: Pattern, mask: Array | None, bias: Array | None, queries: int, keys: int
) -> Bool[Array, "#batch #head query key"]:
    visible = jnp.ones((1, 1, queries, keys), bool)
    if pattern.causal:
        offset = keys - queries if pattern.q_offset is None else pattern.q_offset[:, None, :, None]
        distance = jnp.arange(queries)[:, None] + offset - jnp.arange(keys)
        visible &= distance >= 0
        if pattern.window is not None:
            visible &= distance < pattern.window
    if pattern.q_segments is not None:
        q_segments, k_segments = pattern.segments()
        visible &= q_segments[:, None, :, None] == k_segments[:, None, None, :]
    if mask is not None:
        visible &= mask
    if bias is not None:
        visible &= bias != -jnp.inf
    return visible


def has_padding(
    pattern: Pattern, mask: Array | None, bias: Array | None, queries: int, keys: int
) -> bool:
    """Whether a query may see nothing, or a key be seen by nothing. Those may hold NaN."""
    return mask is not None or bias is not None or not pattern.pairs_up(queries, keys)


def softmax(
    scores: Float[Array, "batch head query key"],
    visible: Bool[Array, "#batch #head query key"],
    sinks: Float[Array, " head"] | None,
) -> Float[Array, "batch head query key"]:
    """The weights of the visible keys. A row that has none gives zeros."""
    scores = jnp.where(visible, scores, -jnp.inf)
    sink = -jnp.inf if sinks is None else sinks[:, None, None]
    peak = lax.stop_gradient(jnp.maximum(scores.max(3, keepdims=True, initial=-jnp.inf), sink))
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    weights = jnp.exp(scores - peak)
    total = weights.sum(3, keepdims=True) + (0 if sinks is None else jnp.exp(sink - peak))
    return weights * (1 / jnp.where(total == 0, 1, total))


def reference(
    q: Float[Array, "batch query head depth"],
    k: Float[Array, "batch key kv_head depth"],
    v: Float[Array, "batch key kv_head value"],
    sinks: Float[Array, " head"] | None,
    bias: Float[Array, "#batch #head #query #key"] | None,
    mask: Bool[Array, "#batch #head #query #key"] | None,
    pattern: Pattern,
    dropout_factors: Float[Array, "batch head query key"] | None = None,
    *,
    scale: float,
) -> Float[Array, "batch query head value"]:
    dtype, hiding = q.dtype, (pattern, mask, bias, q.shape[1], k.shape[1])
    visible = visible_pairs(*hiding)
    group = q.shape[2] // k.shape[2]
    q, k, v = (widen(x).swapaxes(1, 2) for x in (q, k, v))
    k, v = (jnp.repeat(x, group, axis=1) for x in (k, v))

    sees: Any = True
    if has_padding(*hiding):
        # A weight of zero would not stop a NaN in the padding.
        sees, seen = visible.any(3)[..., None], visible.any(2)[..., None]
        q, k, v = jnp.where(sees, q, 0), jnp.where(seen, k, 0), jnp.where(seen, v, 0)

    scores = scale * q @ k.mT + (0 if bias is None else bias)
    weights = softmax(scores, visible, sinks)
    out = (weights if dropout_factors is None else weights * dropout_factors) @ v
    return jnp.where(sees, out, 0).swapaxes(1, 2).astype(dtype)
