"""Grouped convolution as a loop of ordinary ones, each wide enough to fill a vector."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import widen
from ccvjax.ops.convolution.common import Convolve, Source, tuned
from ccvjax.ops.dispatch import Lowering, unless_cpu
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.windows import Window

# Narrow groups are merged, with zeros between them, up to this many input channels.
MERGED_CHANNELS = 32


def lowering(x: Array, kernel: Array, window: Window, ungrouped: Convolve) -> Lowering:
    *size, inputs, features = kernel.shape
    groups = x.shape[-1] // inputs
    most = max(MERGED_CHANNELS // inputs, 1)
    merged = max(n for n in range(1, most + 1) if groups % n == 0)

    def run(x: Array, kernel: Array, *source: Any) -> Array:
        kernel = kernel.reshape(*size, 1, inputs, -1, merged, features // groups)
        joined = np.eye(merged, dtype=bool)[:, None, None, :, None]
        kernel = jnp.where(joined, kernel, 0).reshape(*size, merged * inputs, features)
        return tuned(*_passes(ungrouped), window)(x, kernel, *source)

    cannot = None if groups > 1 else "it is for several groups"
    return Lowering("xla", "loop over groups", run, cannot=cannot, slower=unless_cpu())


# Cached, so that `tuned` traces equal layers once.
@functools.cache
def _passes(ungrouped: Convolve) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(source: Source, kernel: Array, window: Window) -> Array:
        return _over_groups(lambda x, k: ungrouped(x, k, window), source.read(), kernel)

    def backward(source: Source, kernel: Array, g: Array, window: Window) -> tuple[Array, Array]:
        def gradients(x: Array, kernel: Array, g: Array) -> tuple[Array, Array]:
            return jax.vjp(lambda x, k: ungrouped(x, k, window), x, kernel)[1](g)

        return _over_groups(gradients, source.read(), kernel, g)

    return forward, backward


def _over_groups(fn: Callable[..., Any], x: Array, kernel: Array, *others: Array) -> Any:
    """Runs `fn` on each group's share of the last axes, and joins its results along theirs."""
    arrays, groups = [widen(a) for a in (x, kernel, *others)], x.shape[-1] // kernel.shape[-2]
    fn = jax.jit(fn)

    def shares(i: Any) -> list[Array]:
        widths = (a.shape[-1] // groups for a in arrays)
        return [
            lax.dynamic_slice_in_dim(a, i * n, n, -1) for a, n in zip(arrays, widths, strict=True)
        ]

    def step(i: Array, joined: Any) -> Any:
        def put(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, i * part.shape[-1], -1)

        return jax.tree.map(put, joined, fn(*shares(i)))

    parts = jax.eval_shape(lambda: fn(*shares(0)))
    zeros = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], a.shape[-1] * groups), a.dtype), parts)
    return lax.fori_loop(0, groups, step, varying_like(zeros, arrays))
