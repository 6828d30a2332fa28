"""Gives the kernels of a norm over the last axis their gradient."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from ccvjax import context
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.dispatch import Lowering
from ccvjax.ops.normalize.examples import Norm, plain
from ccvjax.ops.sharding import per_device
from ccvjax.pallas.requirements import gpu_obstacle
from ccvjax.tiling.norm_rows import row_tile

# With fewer elements, XLA gains more by fusing the norm with its neighbours.
MANY_ELEMENTS = 2**20


def lowering(norm: Norm, x: Array, cannot: str | None) -> Lowering:
    run = functools.partial(_normalize, norm, context.current().interpret)
    cannot = cannot or _obstacle(norm, x)
    small = None if cannot or x.size >= MANY_ELEMENTS else "the input is small"
    level = None if norm.center else "XLA is as fast where there is no mean"
    # XLA divides the other lowerings among devices by itself.
    divided = per_device(run, (True, False, False))
    return Lowering("pallas", "Hopper kernels", divided, "cuda", cannot, slower=small or level)


def _obstacle(norm: Norm, x: Array) -> str | None:
    if x.ndim < 2 or not isinstance(x.size, int) or not x.size:
        return "it needs a known number of rows"
    if x.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"it needs a type of 16 or 32 bits, got {x.dtype}"
    if row_tile(x.shape[-1]) is None:
        return f"it cannot divide a width of {x.shape[-1]} among its threads"
    if not norm.epsilon > 0:
        return "its rows of padding need a positive epsilon"
    return gpu_obstacle()


def _normalize(norm: Norm, interpret: bool, x: Array, scale: Array, bias: Array) -> Array:
    from ccvjax.pallas import norms

    shape, count = x.shape, math.prod(x.shape[:-1])
    tile: Any = row_tile(shape[-1])

    def in_tiles(x: Array) -> Array:
        return jnp.pad(x.reshape(count, -1), [(0, -count % tile.rows), (0, 0)])

    def forward(x: Array, scale: Array, bias: Array, *, keep: bool = True) -> tuple[Array, Any]:
        operands = in_tiles(x), scale.ravel(), bias.ravel() if norm.center else None
        y, *kept = norms.forward(
            tile, *operands, epsilon=norm.epsilon, keep=keep, interpret=interpret
        )
        return y[:count].reshape(shape), kept

    def inference(*args: Array) -> Array:
        return forward(*args, keep=False)[0]

    def backward(args: Args, kept: Any, g: Array) -> Args:
        scale = args[1]
        to_x, *sums = norms.backward(
            tile, *kept, scale.ravel(), in_tiles(g), center=norm.center, interpret=interpret
        )
        to_affine = (None if total is None else total.reshape(scale.shape) for total in sums)
        return to_x[:count].reshape(shape), *to_affine

    run = with_gradient(functools.partial(plain, norm), forward, backward, inference)
    return run(x, scale, bias)
