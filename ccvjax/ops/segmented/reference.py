"""The plain definitions: one masked product of all rows for each expert."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ccvjax import context
from ccvjax.ops.arrays import widen
from ccvjax.ops.sharding import varying_like
from ccvjax.tiling import gating
from ccvjax.tiling.runs import Runs


@jax.jit
def matmul(
    x: Float[Array, "rows inputs"], kernels: Float[Array, "experts inputs features"], runs: Runs
) -> Float[Array, "rows features"]:
    row_experts = runs.row_experts(len(x))[:, None]

    @jax.checkpoint
    def add_expert(y: Array, scanned: tuple[Array, Array]) -> tuple[Array, None]:
        expert, kernel = scanned
        mine = row_experts == expert
        # Masking both sides keeps a NaN in other rows out of this expert's gradient.
        return jnp.where(mine, jnp.where(mine, x, 0) @ kernel, y), None

    blank = varying_like(runs.blank(len(x), kernels.shape[2], x.dtype), x, kernels, runs)
    with context.overcounted(len(kernels)):
        return lax.scan(add_expert, blank, (jnp.arange(len(kernels)), kernels))[0]


@functools.partial(jax.jit, static_argnames="clamp")
def swiglu(
    x: Float[Array, "rows inputs"],
    gate_kernels: Float[Array, "experts inputs features"],
    up_kernels: Float[Array, "experts inputs features"],
    weights: Float[Array, "rows 1"],
    runs: Runs,
    clamp: float | None,
    down_kernels: Float[Array, "experts features inputs"] | None = None,
    tokens: Int[Array, "rows 1"] | None = None,
) -> Array:
    """With `down_kernels`, whole experts: row r reads `x[tokens[r]]` and adds to that output."""
    rows = x if tokens is None else x[tokens[:, 0]]
    gate, up = matmul(rows, gate_kernels, runs), matmul(rows, up_kernels, runs)
    hidden = gating.swiglu(gate, up, weights, clamp)
    if down_kernels is None or tokens is None:
        return hidden
    y = widen(matmul(hidden, down_kernels, runs))
    return jax.ops.segment_sum(y, tokens[:, 0], len(x)).astype(x.dtype)
