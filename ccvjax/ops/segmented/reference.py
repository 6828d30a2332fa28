"""The plain definitions: one masked product of all rows for each expert."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.sharding import varying_like
from ccvjax.tiling import gating
from ccvjax.tiling.runs import Runs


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

    zeros = varying_like(jnp.zeros((len(x), kernels.shape[2]), x.dtype), x, kernels, runs)
    return lax.scan(add_expert, zeros, (jnp.arange(len(kernels)), kernels))[0]


def swiglu(
    x: Float[Array, "rows inputs"],
    gate_kernels: Float[Array, "experts inputs features"],
    up_kernels: Float[Array, "experts inputs features"],
    weights: Float[Array, "rows 1"],
    runs: Runs,
    clamp: float | None,
) -> Float[Array, "rows features"]:
    return gating.swiglu(matmul(x, gate_kernels, runs), matmul(x, up_kernels, runs), weights, clamp)
