"""The chunks of a head in the forms that suit a GPU or a TPU."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from ccvjax.ops.arrays import widen
from ccvjax.ops.head.chunked import Chunked, Softmax
from ccvjax.ops.products import wide_matmul

# Only long chunks fill the device. A chunk's logits and exponentials take this much together.
_FEWEST_ROWS, _CHUNK_BYTES = 1024, 2**29
# Products are fast only if each row of logits begins at an aligned address.
_CLASS_STEP = 128


@dataclasses.dataclass(frozen=True)
class LongChunks(Chunked):
    """Reads the kernel as a padded table with a row for each class, as a tied embedding is.

    Its gradient is summed as the parameter lies, or XLA would transpose the optimizer's state.
    """

    is_table: bool

    def stored(self, kernel: Array, bias: Any, dtype: Any) -> tuple[Array, Any]:
        extra = (0, -self.classes % _CLASS_STEP)
        table = jnp.pad(kernel.T, [extra, (0, 0)]).astype(dtype)
        return table, None if bias is None else jnp.pad(bias, extra)

    def as_summed(self, kernel: Array) -> Array:
        return kernel if self.is_table else kernel.T

    def as_given(self, kernel: Array, bias: Any) -> tuple[Array, Any]:
        kernel = kernel.T if self.is_table else kernel
        return kernel[:, : self.classes], None if bias is None else bias[: self.classes]

    def logits(self, rows: Array, kernel: Array, bias: Any) -> Array:
        z = widen(jnp.einsum("rf,cf->rc", rows, kernel))
        return z if bias is None else z + bias

    def times_transposed(self, exps: Array, kernel: Array) -> Array:
        return wide_matmul(exps, kernel)

    def added(self, totals: Any, rows: Array, exps: Array, scale: Array) -> Any:
        (to_kernel, to_bias), scaled = totals, (rows * scale).astype(rows.dtype)
        to_kernel += wide_matmul(exps.T, scaled) if self.is_table else wide_matmul(scaled.T, exps)
        to_bias = None if to_bias is None else to_bias + (exps * scale).sum(0)
        return to_kernel, to_bias

    def longest_chunk(self, rows: int, dtype: Any) -> int:
        longest = self._most_rows(dtype)
        # Chunks that divide the rows save a padded copy of them and of their gradient.
        sizes = range(longest - longest % 16, max(longest // 2, _FEWEST_ROWS - 1), -16)
        return next((size for size in sizes if rows > longest and rows % size == 0), longest)

    def _most_rows(self, dtype: Any) -> int:
        return max(_CHUNK_BYTES // (2 * self.classes * dtype.itemsize), _FEWEST_ROWS)


@dataclasses.dataclass(frozen=True)
class OnHopper(LongChunks):
    """The product's kernel gives the exponentials, so there are no logits. It cannot smooth."""

    interpret: bool

    def softmax(self, rows: Array, kernel: Array, bias: Any, ids: Array) -> Softmax:
        from ccvjax.pallas.products.epilogues import exponentials

        bias = jnp.zeros(self.classes) if bias is None else bias[: self.classes]
        target = (widen(rows) * kernel[ids]).sum(-1) + bias[ids]
        exps, total, shift = exponentials(rows, kernel, bias, target, interpret=self.interpret)
        return Softmax(shift - target + jnp.log(total), exps, jnp.exp(target - shift), total)

    def _most_rows(self, dtype: Any) -> int:
        return 2 * super()._most_rows(dtype)
