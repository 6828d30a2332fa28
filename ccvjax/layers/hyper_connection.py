"""Mixing of several residual streams."""

import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.base import Layer
from ccvjax.layers.operands import operands
from ccvjax.ops.arrays import describe, narrow, widen
from ccvjax.ops.derivatives import with_tangent_of

__all__ = ["HyperConnection"]

_INPUT_COUNTS = {"split": 3, "reduce": 4, "expand": 4}
# Up to this many, a CPU spends a batch of products on starting each of them.
_FEW_STREAMS = 8


class HyperConnection(Layer):
    """Mixes n = `count` residual streams. It has no parameters: `scale` and `base` are inputs.

    | `operation` | inputs | outputs |
    |---|---|---|
    | "split" | `mix […, 2n + n²]`, `scale [3]`, `base [2n + n²]` | `pre`, `post`, `C […, n²]` |
    | "reduce" | those and `residual […, n, E]` | `post`, `C`, `Σᵢ pre[i] · residual[i]` |
    | "expand" | `block […, E]`, `residual`, `post`, `C` | the new residual |

    `mix` and `base` are cut into pieces of n, n and n², and `zₖ = mixₖ · scale[k] + baseₖ`. Then
    `pre = σ(z₀) + epsilon` and `post = 2σ(z₁)`. `C` starts as the softmax of each row of `z₂`,
    plus `epsilon`. Its columns and rows are then divided in turn by their sums plus `epsilon`:
    the columns first and last, `sinkhorn_iterations` times. Stream i of the new residual is
    `post[i] · block + Σⱼ C[j, i] · residual[j]`.

    All of it is worked in at least float32. Weights come back in the compute type of `mix`, and
    streams in that of `residual`.
    """

    count: int
    sinkhorn_iterations: int = 20
    epsilon: float = 1e-6
    operation: str = "split"

    converts_inputs: ClassVar[bool] = False

    def check(self) -> None:
        self.require_positive("count", "sinkhorn_iterations")
        self.require(self.epsilon >= 0, "epsilon", "at least 0")
        names = tuple(_INPUT_COUNTS)
        self.require(self.operation in names, "operation", f"one of {names}")

    def forward(self, *inputs: Any) -> Array | tuple[Array, ...]:
        arrays = operands(inputs, _INPUT_COUNTS[self.operation])
        if self.operation == "expand":
            return self.expand(*arrays)
        mix, scale, base = arrays[:3]
        pre, post, combination = self.split(mix, scale, base)
        dtype = self.cast(mix).dtype
        weights = post.astype(dtype), combination.astype(dtype)
        if self.operation == "split":
            return pre.astype(dtype), *weights
        residual = self.cast(arrays[3])
        _require_shape("residual", residual, *pre.shape, *residual.shape[-1:])
        return *weights, (pre[..., None] * residual).sum(-2).astype(residual.dtype)

    @nn.nowrap
    def split(self, mix: Array, scale: Array, base: Array) -> tuple[Array, Array, Array]:
        n, batch = self.count, mix.shape[:-1]
        _require_shape("mix", mix, *batch, 2 * n + n * n)
        _require_shape("scale", scale, 3)
        _require_shape("base", base, 2 * n + n * n)
        logits = widen(mix) * widen(scale)[np.repeat(range(3), (n, n, n * n))] + base
        pre, post, square = jnp.split(logits, (n, 2 * n), axis=-1)
        combination = _sinkhorn(
            square.reshape(*batch, n, n), self.sinkhorn_iterations, self.epsilon
        )
        return (
            jax.nn.sigmoid(pre) + self.epsilon,
            2 * jax.nn.sigmoid(post),
            combination.reshape(square.shape),
        )

    @nn.nowrap
    def expand(self, block: Array, residual: Array, post: Array, combination: Array) -> Array:
        n, batch, residual = self.count, block.shape[:-1], self.cast(residual)
        _require_shape("residual", residual, *batch, n, *block.shape[-1:])
        _require_shape("post", post, *batch, n)
        _require_shape("combination", combination, *batch, n * n)
        square = widen(combination).reshape(*batch, n, n)
        if context.platform() == "cpu" and n <= _FEW_STREAMS:
            mixed = _mixed_in_one_loop(square, widen(residual))
        else:
            mixed = _mixed(square, widen(residual))
        return narrow(widen(post)[..., None] * block[..., None, :] + mixed, residual.dtype)


def _mixed(square: Float[Array, "*batch n n"], streams: Float[Array, "*batch n width"]) -> Array:
    return jnp.matmul(square.mT, streams, precision=lax.Precision.HIGHEST)


def _unrolled(square: Array, streams: Array) -> Array:
    terms = (square[..., j, :, None] * streams[..., j, None, :] for j in range(square.shape[-1]))
    return functools.reduce(jnp.add, terms)


_mixed_in_one_loop = with_tangent_of(_mixed, _unrolled)


def _sinkhorn(
    logits: Float[Array, "*batch n n"], iterations: int, epsilon: float
) -> Float[Array, "*batch n n"]:
    def balance(matrix: Array, axis: int) -> Array:
        return matrix / (matrix.sum(axis, keepdims=True) + epsilon)

    # With the batch last, its matrices fill the vectors that a row of a few streams cannot.
    first = balance(jnp.moveaxis(jax.nn.softmax(logits), (-2, -1), (0, 1)) + epsilon, 0)
    last = lax.fori_loop(1, iterations, lambda _, matrix: balance(balance(matrix, 1), 0), first)
    return jnp.moveaxis(last, (0, 1), (-2, -1))


def _require_shape(name: str, x: Array, *shape: int) -> None:
    if x.shape != shape:
        raise ValueError(f"The {name} needs the shape {list(shape)}, got {describe(x)}.")
