"""The arithmetic on one tile of scores, for every kernel. Exponentials are in base 2."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

LOG2_E = math.log2(math.e)
# The running peak of a query that has seen nothing. From −∞, a difference would be NaN.
LOWEST = -1e30

PerQuery = Float[Array, "..."]


def first_peaks(sinks: Float[Array, " head"] | None, heads: int) -> Float[Array, "2 head"]:
    """The running peak and total before any key: a sink is a key that has no value."""
    logits = jnp.full(heads, -jnp.inf) if sinks is None else sinks * LOG2_E
    peak = jnp.clip(logits, LOWEST, -LOWEST)
    return jnp.stack([peak, jnp.exp2(jnp.minimum(logits - peak, 0))]).astype(jnp.float32)


def softmax_step(
    scores: Array,
    peak: PerQuery,
    total: PerQuery,
    scale: float,
    key_axis: int,
    spread: Callable[[PerQuery], Array],
) -> tuple[Array, PerQuery, PerQuery, PerQuery]:
    """A tile's weights, the new peak and total, and the factor by which earlier sums shrink.

    `spread` broadcasts a value per query over the tile.
    """
    keep = peak.ndim == scores.ndim
    higher = jnp.maximum(peak, scores.max(key_axis, keepdims=keep) * (scale * LOG2_E))
    weights = weights_of(scores, spread(higher), scale)
    shrink = jnp.exp2(peak - higher)
    return weights, higher, total * shrink + weights.sum(key_axis, keepdims=keep), shrink


def weights_of(scores: Array, shift: Array, scale: float) -> Array:
    return jnp.exp2(scores * (scale * LOG2_E) - shift)


def softmax_end(peak: PerQuery, total: PerQuery) -> tuple[PerQuery, PerQuery]:
    """The factor that normalises a query's sum, and the logarithm of its denominator."""
    empty = total == 0
    return jnp.where(empty, 0, 1 / total), jnp.where(empty, jnp.inf, peak + jnp.log2(total))
