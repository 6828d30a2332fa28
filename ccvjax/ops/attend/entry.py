"""The checked entry of attention."""

import functools
import math
import numbers
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ccvjax.ops import pointwise
from ccvjax.ops.arrays import as_array, as_float, describe, is_float, widen
from ccvjax.ops.attend.lowerings import lowerings
from ccvjax.ops.attend.reference import reference
from ccvjax.ops.dispatch import Lowering, dispatch
from ccvjax.tiling.key_ranges import Pattern

__all__ = ["attention"]

Segments = Int[ArrayLike, "#batch length"]

# Positions are int32. An offset or window beyond this means the same as this, and sums still fit.
FAR = 2**29


def attention(
    q: Float[ArrayLike, "batch query head depth"],
    k: Float[ArrayLike, "batch key kv_head depth"],
    v: Float[ArrayLike, "batch key kv_head value"],
    *,
    scale: Float[ArrayLike, ""] | None = None,
    causal: bool = False,
    q_offset: Int[ArrayLike, "..."] | None = None,
    mask: Bool[ArrayLike, "*#scores"] | None = None,
    bias: Float[ArrayLike, "*#scores"] | None = None,
    window: int | None = None,
    sinks: Float[ArrayLike, " #head"] | None = None,
    segment_ids: Segments | tuple[Segments, Segments] | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    backend: str | None = None,
) -> Float[Array, "batch query head value"]:
    """Scaled dot-product attention, in memory that is linear in length.

        s[i, j] = scale · ⟨q[i], k[j]⟩ + bias[i, j]
        out[i]  = Σⱼ exp(s[i, j]) · v[j] / (Σⱼ exp(s[i, j]) + exp(sink))    over the visible j

    `scale` defaults to 1/√depth. Consecutive query heads share a key head. A key is visible
    unless one of these hides it:

    - `causal`: query i sees keys up to `i + q_offset`. The offset defaults to `keys − queries`,
      which aligns the last query with the last key, as in ccv; PyTorch and `jax.nn` align the
      first ones. It may be traced, and may be given per example `[B]` or per query `[B, Tq]`.
    - `window`: a causal query sees this many keys, its own included.
    - `segment_ids`: a query sees the keys with its own id. One `[B, T]` array serves both sides,
      and a tuple gives the queries' and the keys' ids.
    - `mask` is False, or `bias` is −∞. Both broadcast to `[B, H, Tq, Tk]`.

    `sinks` holds a logit for each head that takes probability and gives no value.

    `dropout` zeroes each weight with that probability, drawn from `key`, and scales up the rest.
    Only the reference has it, so memory is then quadratic in length.

    A query that sees no key gives zeros. Such a query, and a key that no query sees, reach neither
    the output nor any gradient, even if they hold NaN. The softmax is computed in float32.
    """
    q, k, v = _checked_operands(q, k, v)
    batch, queries, heads, depth = q.shape
    scores = (batch, heads, queries, k.shape[1])
    if scale is None:
        scale = 1 / math.sqrt(max(depth, 1))
    if not (isinstance(scale, numbers.Real) and scale > 0):
        # The lowerings take a positive constant, so any other scale goes into the queries.
        q, scale = _scaled(q, as_float(scale)), 1.0
    sinks = None if sinks is None else _checked_sinks(sinks, heads)
    bias = None if bias is None else _checked_bias(bias, scores)
    mask = None if mask is None else _checked_mask(mask, scores)
    pattern = _checked_pattern(causal, window, q_offset, segment_ids, scores)

    args: tuple[Any, ...] = (q, k, v, sinks, bias, mask, pattern)
    per_example = [x is not None and x.shape[0] == batch for x in (bias, mask)]
    batched: tuple[bool, ...] = (True, True, True, False, *per_example, True)
    if dropout:
        ways = [Lowering("reference", "with dropout", functools.partial(reference, scale=scale))]
        args, batched = (*args, _dropout_factors(dropout, key, scores)), (*batched, True)
    else:
        ways = lowerings(*args, scale=float(scale))
    return dispatch("attention", ways, args, backend=backend, batched=batched)


def _dropout_factors(rate: Any, key: Any, scores: tuple[int, ...]) -> Array:
    if not (isinstance(rate, numbers.Real) and 0 <= float(rate) < 1):
        raise ValueError(f"attention needs dropout to be a number in [0, 1), got {rate!r}.")
    if key is None:
        raise ValueError("attention with dropout needs a key, such as key=jax.random.key(0).")
    return pointwise.dropout(jnp.ones(scores, jnp.float32), key, float(rate), scores)


def _checked_operands(*operands: Any) -> tuple[Array, Array, Array]:
    q, k, v = (as_float(x) for x in operands)
    got = f"got q {describe(q)}, k {describe(k)} and v {describe(v)}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(
            f"attention needs q, k and v as [batch, length, heads, depth], {got}. "
            "For a single head, add its axis with x[:, :, None]."
        )
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(f"attention needs k and v of one batch, length and head count, {got}.")
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(f"attention needs q and k of one batch size and depth, {got}.")
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(
            f"attention needs the query heads to be a multiple of the key heads, {got}. "
            "The layout is [batch, length, heads, depth]: length comes before heads."
        )
    dtype = jnp.result_type(q, k, v)
    return q.astype(dtype), k.astype(dtype), v.astype(dtype)


def _scaled(q: Array, scale: Array) -> Array:
    if scale.size != 1:
        raise ValueError(f"attention needs scale to be one number, got {describe(scale)}.")
    return (widen(q) * scale.reshape(())).astype(q.dtype)


def _checked_sinks(value: Any, heads: int) -> Array:
    sinks = as_float(value)
    if sinks.size not in (1, heads):
        raise ValueError(
            f"attention needs one sink, or one for each of the {heads} query heads, "
            f"got {describe(sinks)}."
        )
    return jnp.broadcast_to(widen(sinks).reshape(-1), (heads,))


def _checked_bias(value: Any, scores: tuple[int, ...]) -> Array:
    bias = as_array(value)
    if bias.dtype == bool:
        raise TypeError(
            f"attention adds bias to the scores, got {describe(bias)}. Pass booleans as mask=."
        )
    return _like_scores("bias", as_float(bias), scores)


def _checked_mask(value: Any, scores: tuple[int, ...]) -> Array:
    mask = as_array(value)
    if is_float(mask):
        raise TypeError(
            f"attention needs a boolean mask, True where a query attends, got {describe(mask)}. "
            "Pass an additive mask as bias=."
        )
    return _like_scores("mask", mask.astype(bool), scores)


def _like_scores(name: str, x: Array, scores: tuple[int, ...]) -> Array:
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise ValueError(
            f"attention needs {name} to broadcast to [batch, heads, queries, keys] = "
            f"{list(scores)}, got {describe(x)}. For one flag per key, use x[:, None, None, :]."
        )
    return x.reshape(shape)


def _checked_pattern(
    causal: Any, window: Any, q_offset: Any, segment_ids: Any, scores: tuple[int, ...]
) -> Pattern:
    batch, _, queries, keys = scores
    for name, value in (("window", window), ("q_offset", q_offset)):
        if value is not None and not causal:
            raise ValueError(f"attention takes {name} only together with causal=True.")
    if window is not None:
        if isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < 1:
            raise ValueError(
                f"attention needs window to be a positive Python integer or None, got {window!r}."
            )
        window = min(int(window), FAR)
    if q_offset is not None:
        q_offset = _checked_offset(q_offset, batch, queries)

    q_segments = k_segments = None
    if _is_pair(segment_ids):
        q_segments = _checked_segments(segment_ids[0], batch, queries, "queries")
        k_segments = _checked_segments(segment_ids[1], batch, keys, "keys")
    elif segment_ids is not None:
        if queries != keys:
            raise ValueError(
                f"attention has {queries} queries and {keys} keys, so it needs segment_ids as a "
                "pair: (ids of the queries, ids of the keys)."
            )
        q_segments = _checked_segments(segment_ids, batch, queries, "queries")
    return Pattern(bool(causal), window, q_offset, q_segments, k_segments)


def _is_pair(segment_ids: Any) -> bool:
    """Tells two arrays from one array of two rows that was written as a list."""
    if not isinstance(segment_ids, tuple | list) or len(segment_ids) != 2:
        return False
    rank = as_array(segment_ids[0]).ndim
    return rank == 2 or (rank == 1 and isinstance(segment_ids, tuple))


def _integers(name: str, value: Any) -> Array:
    x = as_array(value)
    if x.size and not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"attention needs {name} to be integers, got {describe(x)}.")
    return x


def _checked_offset(value: Any, batch: int, queries: int) -> Array:
    offset = _integers("q_offset", value)
    shape = offset.shape + (1,) * (2 - offset.ndim)
    if offset.ndim > 2 or shape[0] not in (1, batch) or shape[1] not in (1, queries):
        raise ValueError(
            f"attention needs q_offset as one integer, or of shape [{batch}] or "
            f"[{batch}, {queries}], got {describe(offset)}."
        )
    limits = jnp.iinfo(offset.dtype)
    offset = offset.clip(max(limits.min, -FAR), min(limits.max, FAR)).astype(jnp.int32)
    return jnp.broadcast_to(offset.reshape(shape), (batch, shape[1]))


def _checked_segments(value: Any, batch: int, length: int, side: str) -> Array:
    ids = _integers("segment_ids", value)
    if ids.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(
            f"attention needs segment_ids of shape [{batch}, {length}] for the {side}, "
            f"got {describe(ids)}."
        )
    return jnp.broadcast_to(ids.astype(int), (batch, length))
