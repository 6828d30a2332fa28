"""Computes a head's logits for a chunk of rows at a time, and lets them go."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import narrow
from ccvjax.ops.products import wide_matmul
from ccvjax.ops.sharding import varying_like

# Every chunk reads the kernel and adds to its gradient, so short chunks are slow. Between these
# bounds a chunk is as long as fits the cache, or as stays a small share of all rows.
_FEWEST_ROWS, _MOST_ROWS = 128, 256
_CACHED_LOGITS = 6 * 2**20
_CHUNKS = 40
_KERNEL_PARTS = 4


class Softmax(NamedTuple):
    losses: Array
    numerators: Array
    labels_numerators: Array
    denominators: Array


@dataclasses.dataclass(frozen=True)
class Chunked:
    """The passes of a head with so many classes, in the forms that suit a CPU."""

    classes: int
    smoothing: float

    def losses(self, hidden: Array, kernel: Array, bias: Any, ids: Array) -> Array:
        kernel, bias = self.stored(kernel, bias, hidden.dtype)

        def chunk(_: None, rows: Array, ids: Array) -> tuple[None, Array]:
            return None, self.softmax(rows, kernel, bias, ids).losses

        return self._over_chunks(chunk, None, hidden, ids)[1]

    def best_classes(self, hidden: Array, kernel: Array, bias: Array | None) -> Array:
        kernel, bias = self.stored(kernel, bias, hidden.dtype)

        def chunk(_: None, rows: Array) -> tuple[None, Array]:
            z = self._of_real_classes(self.logits(rows, kernel, bias), -jnp.inf)
            peak = z.max(-1, keepdims=True)
            # Plain reductions are vectorised, and `argmax` is not. As floats, these overwrite `z`.
            ids = lax.broadcasted_iota(z.dtype, z.shape, 1)
            return None, jnp.where(jnp.isnan(z), -1, jnp.where(z == peak, ids, jnp.inf)).min(-1)

        return self._over_chunks(chunk, None, hidden)[1].astype(jnp.int32)

    def losses_and_gradients(
        self, hidden: Array, kernel: Array, bias: Any, ids: Array, weights: Array
    ) -> tuple[Array, tuple[Array, Array, Array | None]]:
        """The losses, and the gradients of `Σ weights · losses` for hidden, kernel and bias."""
        dtype = hidden.dtype
        kernel, bias = self.stored(kernel, bias, dtype)
        # To fit the range of float16, neither factor of a product may lie far from 1.
        has_range = dtype != jnp.float16
        unit = 1 if has_range else abs(weights).max(initial=1e-30)

        def chunk(totals: Any, rows: Array, ids: Array, weights: Array) -> tuple[Any, Any]:
            loss, exps, at_label, total = self.softmax(rows, kernel, bias, ids)
            if not has_range:
                exps, at_label, total = exps / total[:, None], at_label / total, total / total
            # The gradient of the logits is `exps · scale`. Scaling the narrow side of each product
            # instead saves a pass over them.
            scale = (weights / total)[:, None]
            at_label -= total * (1 - self.smoothing + self.smoothing / self.classes)
            if self.smoothing:
                exps -= total[:, None] * (self.smoothing / self.classes)
            labels = narrow(exps, dtype).at[jnp.arange(len(ids)), ids]
            exps = labels.set(at_label.astype(dtype), mode="promise_in_bounds", unique_indices=True)
            to_hidden = narrow(self.times_transposed(exps, kernel) * (scale * unit), dtype)
            return self.added(totals, rows, exps, scale), (loss, to_hidden)

        wide = jnp.promote_types(dtype, jnp.float32)
        totals = jax.tree.map(lambda x: jnp.zeros(x.shape, wide), (self.as_summed(kernel), bias))
        totals, (loss, to_hidden) = self._over_chunks(chunk, totals, hidden, ids, weights / unit)
        return loss, (to_hidden, *jax.tree.map(lambda x: x * unit, self.as_given(*totals)))

    def stored(self, kernel: Array, bias: Any, dtype: Any) -> tuple[Array, Any]:
        """The kernel and the bias as the chunks read them."""
        return kernel.astype(dtype), bias

    def as_summed(self, kernel: Array) -> Array:
        """The stored kernel in the layout in which its gradient is summed."""
        return kernel

    def as_given(self, kernel: Array, bias: Any) -> tuple[Array, Any]:
        """The summed gradients in the layout of the arguments."""
        return kernel, bias

    def logits(self, rows: Array, kernel: Array, bias: Any) -> Array:
        z = wide_matmul(rows, kernel)
        return z if bias is None else z + bias

    def softmax(self, rows: Array, kernel: Array, bias: Any, ids: Array) -> Softmax:
        z = self.logits(rows, kernel, bias)
        target = picked = jnp.take_along_axis(z, ids[:, None], -1, mode="promise_in_bounds")[:, 0]
        if self.smoothing:
            mean = self._of_real_classes(z, 0).sum(-1) / self.classes
            target = (1 - self.smoothing) * picked + self.smoothing * mean
        z = self._of_real_classes(z, -jnp.inf)
        # The target never exceeds the peak. Reading it first lets the exponentials overwrite `z`.
        peak = jnp.maximum(z.max(-1), target)
        exps = jnp.exp(z - peak[:, None])
        total = exps.sum(-1)
        return Softmax(peak - target + jnp.log(total), exps, jnp.exp(picked - peak), total)

    def times_transposed(self, exps: Array, kernel: Array) -> Array:
        """The product that takes a gradient from the logits to the rows."""
        return wide_matmul(exps, kernel.T)

    def added(self, totals: Any, rows: Array, exps: Array, scale: Array) -> Any:
        """`totals` plus the gradients of kernel and bias, if the logits' is `exps · scale`."""
        to_kernel, to_bias = totals
        # A product runs faster on a left side that is already transposed in memory.
        left = lax.optimization_barrier((rows * scale).T.astype(rows.dtype))
        if to_bias is not None:
            to_bias += wide_matmul(scale.T.astype(rows.dtype), exps)[0]
        return _add_product(to_kernel, left, exps), to_bias

    def longest_chunk(self, rows: int, dtype: Any) -> int:
        return min(max(rows // _CHUNKS, _CACHED_LOGITS // self.classes, _FEWEST_ROWS), _MOST_ROWS)

    def _of_real_classes(self, z: Array, fill: float) -> Array:
        is_padded = z.shape[1] > self.classes
        return jnp.where(jnp.arange(z.shape[1]) < self.classes, z, fill) if is_padded else z

    def _over_chunks(
        self, function: Callable[..., tuple[Any, Any]], carry: Any, hidden: Array, *per_row: Array
    ) -> tuple[Any, Any]:
        """Scans `function(carry, rows, *per_row)` over chunks of rows, padded with zeros."""
        batch = hidden.shape[:-1]
        rows = math.prod(batch)
        count = max(1, math.ceil(rows / self.longest_chunk(rows, hidden.dtype)))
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


def _add_product(total: Array, left: Array, right: Array) -> Array:
    """`total + left @ right`, in parts, so that no second array of that size is needed."""
    # Short parts are slow, and one of half the size of `right` adds little to the workspace.
    parts = min(_KERNEL_PARTS, math.ceil(2 * len(total) / max(len(right), 1)))
    size = math.ceil(len(total) / parts)

    def add(total: Array, start: Any, size: int) -> Array:
        part = wide_matmul(lax.dynamic_slice_in_dim(left, start, size), right)
        part += lax.dynamic_slice_in_dim(total, start, size)
        return lax.dynamic_update_slice_in_dim(total, part, start, 0)

    whole, rest = divmod(len(total), size)
    total = lax.fori_loop(0, whole, lambda index, total: add(total, index * size, size), total)
    return add(total, whole * size, rest) if rest else total
