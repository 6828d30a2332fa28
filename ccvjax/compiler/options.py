"""The options that a program's executables are compiled with."""

from typing import Any


def compiler_options() -> dict[str, Any]:
    # The default order of jax 0.10 runs recomputation early, which undoes all that it saves.
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
