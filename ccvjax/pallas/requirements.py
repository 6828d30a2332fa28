"""Why a kernel cannot run: reasons for a `Lowering.cannot`.

This module does not import Pallas, which is slow to import. An operation's entry imports the
kernel's own module only inside the lowering's `run`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ccvjax import context

# Major compute capabilities.
HOPPER = range(9, 10)
AMPERE_AND_LATER = range(8, 100)
# A core of the smallest TPUs has 16 MiB. The rest is left to the compiler's own temporaries.
VMEM_BUDGET = 12 * 2**20

Buffer = tuple[Sequence[int], Any]


def gpu_obstacle(capabilities: range = HOPPER) -> str | None:
    """Why a Mosaic GPU kernel written for these major compute capabilities cannot run, or None.

    Where there is no GPU, Pallas builds for Hopper.
    """
    settings = context.current()
    device = jax.devices()[0] if settings.mesh is None else settings.mesh.devices.flat[0]
    if settings.interpret or device.platform != "gpu":
        return None
    found = str(device.compute_capability)
    if found.partition(".")[0] in map(str, capabilities):
        return None
    needed = f"{capabilities.start}.0" + (" or later" if len(capabilities) > 1 else "")
    return f"it needs compute capability {needed}, and {device.device_kind} has {found}"


def product_obstacle(dtype: Any, rows: int, *widths: int) -> str | None:
    """Why the dense products' kernel cannot multiply matrices with these sides, or None."""
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, got {dtype}"
    if rows % 8 or any(width % 64 for width in widths) or 0 in (rows, *widths):
        return f"it needs rows in eights and widths in 64s, got {rows} and {list(widths)}"
    return gpu_obstacle()


def tpu_obstacle(vmem: int = 0) -> str | None:
    """Why a TPU kernel that holds `vmem` bytes (see `vmem_bytes`) cannot run, or None.

    Lowering accepts blocks of any size, so the budget has to be checked here.
    """
    if vmem > VMEM_BUDGET:
        return f"it needs {vmem / 2**20:.1f} MiB of VMEM, and the budget is {VMEM_BUDGET >> 20} MiB"
    return None


def vmem_bytes(blocks: Iterable[Buffer] = (), scratch: Iterable[Buffer] = ()) -> int:
    """The VMEM that buffers, each `(shape, dtype)`, take once they are padded to whole tiles.

    `blocks` are the inputs and outputs of a pipeline, which holds two of each. `scratch` is held
    once, and should include the kernel's large intermediate values.
    """

    def padded(shape: Sequence[int], dtype: Any) -> int:
        *outer, rows, lanes = (1, 1, *shape)
        # A tile is 8 rows of 128 words; narrower types pack more rows into a word.
        tile_rows = 32 // min(jnp.dtype(dtype).itemsize, 4)
        elements = math.prod(outer) * (rows + -rows % tile_rows) * (lanes + -lanes % 128)
        return elements * jnp.dtype(dtype).itemsize

    return 2 * sum(padded(*block) for block in blocks) + sum(padded(*x) for x in scratch)
