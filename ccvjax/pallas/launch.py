"""Launches kernels on the device, or in an interpreter in which a data race raises.

A backward pass is traced outside the context. So an operation reads `context.current().interpret`
at its entry, and hands it to its kernels as a static argument.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

Kernel = Callable[..., Any]

H100_CORES = 132


def core_count(interpret: bool) -> int:
    """The GPU's multiprocessors. The interpreter gets two, and a host with no GPU an H100's."""
    return 2 if interpret else getattr(jax.devices()[0], "core_count", H100_CORES)


def gpu_kernel(body: Callable[..., None], *, interpret: bool, **options: Any) -> Kernel:
    """`plgpu.kernel(body, **options)`, interpreted if asked."""
    if not interpret:
        return plgpu.kernel(body, **options)
    params = plgpu.InterpretGPUParams(detect_races=True)  # type: ignore[attr-defined]
    return plgpu.kernel(body, interpret=params, **options)


def tpu_kernel(body: Callable[..., None], *, interpret: bool, **options: Any) -> Kernel:
    """`pl.pallas_call(body, **options)`, interpreted if asked."""
    if not interpret:
        return pl.pallas_call(body, **options)
    return pl.pallas_call(body, interpret=pltpu.InterpretParams(detect_races=True), **options)


def probe_operands(*operands: Any, interpret: bool) -> None:
    """Shows the race detector that a `wgmma` reads these shared-memory references.

    The interpreter runs `wgmma` at once and does not track its reads, so a buffer that is awaited
    late or released early goes unnoticed. Call this just before the `wgmma`, and again after the
    wait for its result, before the buffer is released. Pass references that are not transposed.
    On a device it does nothing.
    """
    if interpret:
        for operand in operands:
            operand[...]
        # Orders these plain reads before the copy that refills the buffer.
        plgpu.commit_smem()
