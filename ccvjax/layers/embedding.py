"""The embedding table, which can also serve as an output head."""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ccvjax import context
from ccvjax.layers.arguments import is_dtype
from ccvjax.layers.base import Layer, uniform
from ccvjax.layers.dense import project
from ccvjax.layers.symbols import Symbol
from ccvjax.ops.arrays import as_array, is_float
from ccvjax.ops.gather import take_rows

__all__ = ["Embedding"]


class Embedding(Layer):
    """Looks up a row of `features` values for each id.

    The table is stored as `param_dtype` and starts uniform on ±√(6 / (vocab_size + features)). An
    id outside `[0, vocab_size)` raises where its value can be seen, and gives NaN under `jit`.
    """

    vocab_size: int
    features: int
    param_dtype: Any = jnp.float32

    takes_wide_indices = True

    def check(self) -> None:
        self.require_positive("vocab_size", "features")
        self.require(is_dtype(self.param_dtype), "param_dtype", "a numeric type")

    def forward(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch features"]:
        rows = take_rows(self._table(), ids, "id")
        return self.cast(rows) if is_float(rows) else rows

    @nn.nowrap
    def attend(self, x: Any) -> Any:
        """`x @ embeddingᵀ`: an output head tied to this table.

        Call it on a symbol or inside a module, or list `embedding.attend` in a `Sequential`.
        """
        if isinstance(x, Symbol):
            return x.pipe(self.attend)
        self.require_bound()
        with self.entered(x):
            return context.kept(self._attend(as_array(x)))

    @nn.compact
    def _attend(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch vocab"]:
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"attend needs {self.features} features on the last axis.")
        return project(self.cast(x), self._table().T, None, is_transposed=True)

    @nn.nowrap
    def _table(self) -> Array:
        draw = uniform(math.sqrt(6 / (self.vocab_size + self.features)))
        return self.weight(
            "embedding",
            lambda key, shape, dtype: draw(key, shape).astype(dtype),
            (self.vocab_size, self.features),
            self.param_dtype,
        )
