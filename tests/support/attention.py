"""Attention and its gradients, a query at a time in NumPy."""

import numpy as np

from tests.support.checks import normal


def operands(batch=1, queries=8, keys=None, heads=1, kv_heads=None, depth=64, value=None):
    keys, kv_heads, value = keys or queries, kv_heads or heads, value or depth
    return (
        normal(0, batch, queries, heads, depth),
        normal(1, batch, keys, kv_heads, depth),
        normal(2, batch, keys, kv_heads, value),
    )


def runs(*lengths):
    """Segment ids for sequences of these lengths."""
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)


def by_hand(
    q,
    k,
    v,
    g,
    scale=None,
    causal=False,
    q_offset=None,
    window=None,
    segment_ids=None,
    mask=True,
    **learned,
):
    """The output, and the gradients of q, k, v and `learned` (bias, sinks) under cotangent `g`."""
    q, k, v, g = (np.asarray(x, np.float64) for x in (q, k, v, g))
    batch, queries, heads, depth = q.shape
    shape = batch, heads, queries, k.shape[1]
    keys = np.arange(k.shape[1])
    scale = depth**-0.5 if scale is None else scale
    offset = np.asarray(len(keys) - queries if q_offset is None else q_offset)
    offset = np.broadcast_to(offset[:, None] if offset.ndim == 1 else offset, (batch, queries))
    if segment_ids is not None and not isinstance(segment_ids, tuple):
        segment_ids = segment_ids, segment_ids
    mask, bias = np.broadcast_to(mask, shape), np.broadcast_to(learned.get("bias", 0.0), shape)
    sinks = np.broadcast_to(learned.get("sinks", -np.inf), heads)

    out, dq, dk, dv = (np.zeros_like(x) for x in (g, q, k, v))
    d_bias, d_sinks = np.zeros(shape), np.zeros(heads)
    for b, h, i in np.ndindex(shape[:3]):
        visible = mask[b, h, i] & (bias[b, h, i] != -np.inf)
        if causal:
            visible &= keys <= i + offset[b, i]
        if window:
            visible &= keys > i + offset[b, i] - window
        if segment_ids is not None:
            visible &= segment_ids[1][b] == segment_ids[0][b, i]
        if not visible.any():
            continue
        seen = b, keys[visible], h * k.shape[2] // heads
        logits = np.append(scale * k[seen] @ q[b, i, h] + bias[b, h, i, visible], sinks[h])
        weights = np.exp(logits - logits.max())
        weights /= weights.sum()
        out[b, i, h] = weights[:-1] @ v[seen]

        d_weights = np.append(v[seen] @ g[b, i, h], 0)
        d_logits = weights * (d_weights - weights @ d_weights)
        dq[b, i, h] = scale * d_logits[:-1] @ k[seen]
        dk[seen] += scale * np.outer(d_logits[:-1], q[b, i, h])
        dv[seen] += np.outer(weights[:-1], g[b, i, h])
        d_bias[b, h, i, visible] = d_logits[:-1]
        d_sinks[h] += d_logits[-1]

    def summed_like(gradient, x):
        padded = (1,) * (gradient.ndim - x.ndim) + x.shape
        return gradient.sum(tuple(np.flatnonzero(np.equal(padded, 1)))).reshape(x.shape)

    gradients = {"bias": d_bias, "sinks": d_sinks}
    return out, (dq, dk, dv, {name: summed_like(gradients[name], x) for name, x in learned.items()})
