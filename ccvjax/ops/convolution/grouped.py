"""Grouped convolution as a loop of ordinary ones, each wide enough to fill a vector."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ccvjax.ops.dispatch import Lowering, unless_cpu

# Narrow groups are merged, with zeros between them, up to this many input channels.
MERGED_CHANNELS = 32


def lowering(x: Array, kernel: Array, ungrouped: Callable[[Array, Array], Array]) -> Lowering:
    *size, inputs, features = kernel.shape
    groups = x.shape[-1] // inputs
    most = max(MERGED_CHANNELS // inputs, 1)
    merged = max(n for n in range(1, most + 1) if groups % n == 0)
    blocks = groups // merged

    def run(x: Array, kernel: Array, *source: object) -> Array:
        kernel = kernel.reshape(*size, 1, inputs, blocks, merged, features // groups)
        joined = np.eye(merged, dtype=bool)[:, None, None, :, None]
        kernel = jnp.where(joined, kernel, 0).reshape(*size, merged * inputs, blocks, -1)
        x = x.reshape(*x.shape[:-1], blocks, merged * inputs)
        y = lax.map(lambda pair: ungrouped(*pair), [jnp.moveaxis(a, -2, 0) for a in (x, kernel)])
        return jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-1], features)

    cannot = None if groups > 1 else "it is for several groups"
    return Lowering("xla", "loop over groups", run, cannot=cannot, slower=unless_cpu())
