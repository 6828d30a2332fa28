"""Gives the attention kernels their gradient, and keeps padding away from them."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ccvjax.ops.attend.reference import reference, visible_pairs
from ccvjax.ops.attend.tiled import sink_gradient
from ccvjax.ops.derivatives import with_gradient
from ccvjax.pallas.attention.softmax import LOG2_E
from ccvjax.tiling.key_ranges import Pattern, key_ranges, padded


def attend(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    bias: None,
    mask: None,
    pattern: Pattern,
    *,
    module: str,
    head_step: int,
    scale: float,
    interpret: bool,
) -> Array:
    # Imported late, because an old JAX lacks what the kernels use.
    kernels = importlib.import_module(f"ccvjax.pallas.attention.{module}")
    settings = {"scale": scale, "interpret": interpret}

    def forward(q: Array, k: Array, v: Array, sinks: Any, *rest: Any) -> tuple[Array, Any]:
        out, log_total = kernels.forward(q, k, v, sinks, rest[-1], **settings)
        return out, (out, log_total)

    def backward(args: tuple[Any, ...], saved: tuple[Array, Array], g: Array) -> tuple[Any, ...]:
        (q, k, v, sinks, _, _, pattern), (out, log_total) = args, saved
        *gradients, delta = kernels.backward(q, k, v, g, out, log_total, pattern, **settings)
        if sinks is not None:
            sinks = sink_gradient(sinks[:, None] - log_total / LOG2_E, delta)
        return *gradients, sinks, None, None, jax.tree.map(lambda _: None, pattern)

    value, sees = v.shape[3], None
    if not pattern.pairs_up(q.shape[1], k.shape[1]):
        # A weight of zero would not stop a NaN in the padding.
        sees, seen = (x[:, :, None, None] for x in in_use(pattern, q.shape[1], k.shape[1]))
        q, k, v = jnp.where(sees, q, 0), jnp.where(seen, k, 0), jnp.where(seen, v, 0)
    run = with_gradient(functools.partial(reference, scale=scale), forward, backward)
    out = run(*(padded(x, 3, head_step) for x in (q, k, v)), sinks, bias, mask, pattern)
    return (out if sees is None else jnp.where(sees, out, 0))[..., :value]


def in_use(
    pattern: Pattern, queries: int, keys: int
) -> tuple[Bool[Array, "#batch query"], Bool[Array, "#batch key"]]:
    """Which queries see a key, and which keys are seen."""
    one_offset = pattern.q_offset is None or pattern.q_offset.shape[1] == 1
    if pattern.q_segments is None and one_offset:
        start, stop, _ = key_ranges(pattern, queries, keys)
        index = jnp.arange(keys)
        return start < stop, (index >= start.min(1)[:, None]) & (index < stop.max(1)[:, None])
    # On an accelerator XLA fuses the comparison into the reductions, and stores no matrix.
    visible = visible_pairs(pattern, None, None, queries, keys)[:, 0]
    return visible.any(2), visible.any(1)
