"""The options that a program's executables are compiled with."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from ccvjax import context

# glibc maps a block of over 32 MiB afresh on every call, and each of its pages then faults. Smaller
# blocks come from the heap, so a workspace in such pieces keeps its pages from step to step.
WORKSPACE_PIECE = 30 * 2**20


def compiler_options() -> dict[str, Any]:
    # The default order of jax 0.10 runs recomputation early, which undoes all that it saves.
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class _DoesNotFit(Exception):
    pass


class TunedJit:
    """`jax.jit` with the compiler options, and on the CPU a workspace in pieces.

    XLA warns about every array that is larger than a piece. So once a trace holds one, this
    function's workspace stays whole.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        static = {name: value for name, value in options.items() if name.startswith("static_")}
        # Jitted, so that the check and both executables share one trace.
        shared = jax.jit(function, inline=True, **static)

        def checked(*args: Any) -> Any:
            largest = max(_sizes(shared.trace(*args).jaxpr.jaxpr), default=0)
            if context.platform() != "cpu" or largest > WORKSPACE_PIECE:
                raise _DoesNotFit
            return shared(*args)

        pieces = {"xla_multiheap_size_constraint_per_heap": WORKSPACE_PIECE}
        self._whole = jax.jit(shared, compiler_options=compiler_options(), **options)
        self._jit = jax.jit(checked, compiler_options=compiler_options() | pieces, **options)

    def __call__(self, *args: Any) -> Any:
        try:
            return self._jit(*args)
        except _DoesNotFit:
            self._jit = self._whole
        return self._jit(*args)

    def lower(self, *args: Any) -> jax.stages.Lowered:
        try:
            return self._jit.lower(*args)
        except _DoesNotFit:
            self._jit = self._whole
        return self._jit.lower(*args)


def _sizes(jaxpr: core.Jaxpr) -> Iterator[int]:
    """The bytes of every array that is computed. The CPU holds narrow floats as float32."""
    for equation in jaxpr.eqns:
        arrays = [v.aval for v in equation.outvars if isinstance(v.aval, jax.core.ShapedArray)]
        yield from (array.size * max(array.dtype.itemsize, 4) for array in arrays)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _sizes(inner)
