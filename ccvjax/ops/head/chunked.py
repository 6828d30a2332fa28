"""Computes a head's logits for a chunk of rows at a time, and lets them go."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import narrow
from ccvjax.ops.products import is_widened, transposed, wide_matmul
from ccvjax.ops.sharding import varying_like

# Every chunk reads the kernel and adds to its gradient, so short chunks are slow. Between these
# bounds a chunk is as long as fits the cache, or as stays a small share of all rows.
_FEWEST_ROWS, _MOST_ROWS = 128, 256
_CACHED_LOGITS = 6 * 2**20
_CHUNKS = 40
_KERNEL_PARTS = 4


def logits(hidden: Array, kernel: Array, bias: Array | None) -> Array:
    z = wide_matmul(hidden, kernel)
    return z if bias is None else z + bias


def losses(hidden: Array, kernel: Array, bias: Any, ids: Array, *, smoothing: float) -> Array:
    kernel = kernel.astype(hidden.dtype)

    def chunk(_: None, rows: Array, ids: Array) -> tuple[None, Array]:
        return None, _softmax_parts(rows, kernel, bias, ids, smoothing)[0]

    return _over_chunks(chunk, None, kernel, hidden, ids)[1]


def best_classes(hidden: Array, kernel: Array, bias: Array | None) -> Array:
    kernel = kernel.astype(hidden.dtype)

    def chunk(_: None, rows: Array) -> tuple[None, Array]:
        z = logits(rows, kernel, bias)
        peak = z.max(-1, keepdims=True)
        # Plain reductions are vectorised, and `argmax` is not. As floats, these overwrite `z`.
        classes = lax.broadcasted_iota(z.dtype, z.shape, 1)
        return None, jnp.where(jnp.isnan(z), -1, jnp.where(z == peak, classes, jnp.inf)).min(-1)

    return _over_chunks(chunk, None, kernel, hidden)[1].astype(jnp.int32)


def losses_and_gradients(
    hidden: Array, kernel: Array, bias: Any, ids: Array, weights: Array, *, smoothing: float
) -> tuple[Array, tuple[Array, Array, Array | None]]:
    """The losses, and the gradients of `Σ weights · losses` for hidden, kernel and bias."""
    kernel = kernel.astype(hidden.dtype)
    classes = kernel.shape[1]
    back = transposed(kernel) if is_widened(kernel) else None
    wide = jnp.promote_types(hidden.dtype, jnp.float32)

    def chunk(totals: Any, rows: Array, ids: Array, weights: Array) -> tuple[Any, Any]:
        to_kernel, to_bias = totals
        loss, exps, total = _softmax_parts(rows, kernel, bias, ids, smoothing)
        # The gradient of the logits is `exps · scale`. Scaling the narrow side of each product
        # instead saves a pass over them.
        scale = (weights / total)[:, None]
        if smoothing:
            exps -= total[:, None] * (smoothing / classes)
        exps = exps.at[jnp.arange(len(ids)), ids].add(
            (smoothing - 1) * total, mode="promise_in_bounds", unique_indices=True
        )
        exps = narrow(exps, rows.dtype)
        to_rows = wide_matmul(exps, kernel.T if back is None else back) * scale
        # A product runs faster on a left side that is already transposed in memory.
        left = lax.optimization_barrier((rows * scale).T.astype(rows.dtype))
        if bias is not None:
            to_bias += wide_matmul(scale.T.astype(rows.dtype), exps)[0]
        return (_add_product(to_kernel, left, exps), to_bias), (loss, to_rows)

    totals = jax.tree.map(lambda x: jnp.zeros(x.shape, wide), (kernel, bias))
    totals, (loss, to_hidden) = _over_chunks(chunk, totals, kernel, hidden, ids, weights)
    return loss, (to_hidden, *totals)


def _softmax_parts(
    rows: Array, kernel: Array, bias: Any, ids: Array, smoothing: float
) -> tuple[Array, Array, Array]:
    """The losses, the softmax's numerators and its denominators."""
    z = logits(rows, kernel, bias)
    target = jnp.take_along_axis(z, ids[:, None], -1, mode="promise_in_bounds")[:, 0]
    if smoothing:
        target = (1 - smoothing) * target + smoothing * z.mean(-1)
    # The target never exceeds the peak. Reading it first lets the exponentials overwrite `z`.
    peak = jnp.maximum(z.max(-1), target)
    exps = jnp.exp(z - peak[:, None])
    total = exps.sum(-1)
    return peak - target + jnp.log(total), exps, total


def _add_product(total: Array, left: Array, right: Array) -> Array:
    """`total + left @ right`, in parts, so that no second array of that size is needed."""
    size = math.ceil(len(total) / _KERNEL_PARTS)

    def add(total: Array, start: Any, size: int) -> Array:
        part = wide_matmul(lax.dynamic_slice_in_dim(left, start, size), right)
        part += lax.dynamic_slice_in_dim(total, start, size)
        return lax.dynamic_update_slice_in_dim(total, part, start, 0)

    whole, rest = divmod(len(total), size)
    total = lax.fori_loop(0, whole, lambda index, total: add(total, index * size, size), total)
    return add(total, whole * size, rest) if rest else total


def _over_chunks(
    function: Callable[..., tuple[Any, Any]],
    carry: Any,
    kernel: Array,
    hidden: Array,
    *per_row: Array,
) -> tuple[Any, Any]:
    """Scans `function(carry, rows, *per_row)` over chunks of rows, which are padded with zeros."""
    batch = hidden.shape[:-1]
    rows = math.prod(batch)
    longest = min(max(rows // _CHUNKS, _CACHED_LOGITS // kernel.shape[1], _FEWEST_ROWS), _MOST_ROWS)
    count = max(1, math.ceil(rows / longest))
    size = 16 * math.ceil(rows / count / 16)
    count = math.ceil(rows / max(size, 1))

    def cut(x: Array) -> Array:
        rest = x.shape[len(batch) :]
        padding = [(0, count * size - rows)] + [(0, 0)] * len(rest)
        return jnp.pad(x.reshape(rows, *rest), padding).reshape(count, size, *rest)

    def join(x: Array) -> Array:
        return x.reshape(count * size, *x.shape[2:])[:rows].reshape(*batch, *x.shape[2:])

    carry, results = lax.scan(
        lambda carry, xs: function(carry, *xs),
        varying_like(carry, hidden),
        [cut(x) for x in (hidden, *per_row)],
    )
    return carry, jax.tree.map(join, results)
