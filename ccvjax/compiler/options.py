"""The options that a program's executables are compiled with."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from ccvjax import context

# glibc maps a block of over 32 MiB afresh on every call, and each of its pages then faults. Smaller
# blocks come from the heap, so a workspace in such pieces keeps its pages from step to step.
WORKSPACE_PIECE = 30 * 2**20


_OPTIONS = {
    # An order for concurrency runs recomputation early, which undoes all that it saves.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Exponentials and their like run twice as fast on a CPU with vectors this wide.
    "xla_cpu_prefer_vector_width": 512,
}
# For the executables that train.
_TRAINING_OPTIONS = {
    # A batch's products suit cuBLAS, and Triton's candidates would each be built and timed.
    "xla_gpu_enable_triton_gemm": False,
    # The results of a merged product are copied apart again.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
# What the user has set for the whole process stays as they set it.
OPTIONS, TRAINING_OPTIONS = (
    {name: x for name, x in ours.items() if name not in os.environ.get("XLA_FLAGS", "")}
    for ours in (_OPTIONS, _OPTIONS | _TRAINING_OPTIONS)
)


class OtherWorkspace(Exception):
    """These shapes are for the executable with the other kind of workspace."""


class TunedJit:
    """`jax.jit` with the compiler options, and on the CPU a workspace in pieces.

    XLA warns about every array that is larger than a piece, so a trace that holds one keeps its
    workspace whole. Each call first tries the kind that the one before it took.
    """

    def __init__(self, function: Callable[..., Any], trains: bool = False, **options: Any) -> None:
        tuning = TRAINING_OPTIONS if trains else OPTIONS
        static = {name: value for name, value in options.items() if name.startswith("static_")}
        # Jitted, so that the check and both executables share one trace.
        shared = jax.jit(function, inline=True, **static)

        def only_if(in_pieces: bool) -> Any:
            def checked(*args: Any) -> Any:
                if _fits_pieces(shared.trace(*args).jaxpr.jaxpr) != in_pieces:
                    raise OtherWorkspace
                return shared(*args)

            pieces = (
                {"xla_multiheap_size_constraint_per_heap": WORKSPACE_PIECE} if in_pieces else {}
            )
            return jax.jit(checked, compiler_options=tuning | pieces, **options)

        self._in_pieces, self._whole = only_if(True), only_if(False)
        # Raises `OtherWorkspace` for shapes of the other kind.
        self.latest = self._in_pieces

    def __call__(self, *args: Any) -> Any:
        latest = self.latest
        try:
            return latest(*args)
        except OtherWorkspace:
            other = self.latest = self._other_than(latest)
        return other(*args)

    def lower(self, *args: Any) -> jax.stages.Lowered:
        latest = self.latest
        with contextlib.suppress(OtherWorkspace):
            return latest.lower(*args)
        return self._other_than(latest).lower(*args)

    def _other_than(self, jitted: Any) -> Any:
        return self._whole if jitted is self._in_pieces else self._in_pieces


def _fits_pieces(jaxpr: core.Jaxpr) -> bool:
    return context.platform() == "cpu" and max(_sizes(jaxpr), default=0) <= WORKSPACE_PIECE


def _sizes(jaxpr: core.Jaxpr) -> Iterator[int]:
    """The bytes of every array that is computed. The CPU holds narrow floats as float32."""
    for equation in jaxpr.eqns:
        arrays = [v.aval for v in equation.outvars if isinstance(v.aval, jax.core.ShapedArray)]
        yield from (array.size * max(array.dtype.itemsize, 4) for array in arrays)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _sizes(inner)
