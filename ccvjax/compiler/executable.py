"""`jit` with the compiler options and placement that a program needs."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import find_top_trace

from ccvjax.compiler.options import TunedJit
from ccvjax.compiler.placement import Placement

with jax.core.eval_context():
    _OUTSIDE_ANY_TRACE = find_top_trace(())


def is_tracing() -> bool:
    return find_top_trace(()) is not _OUTSIDE_ANY_TRACE


class Executable:
    def __init__(
        self,
        function: Callable[..., Any],
        placement: Placement,
        trains: bool = False,
        **options: Any,
    ) -> None:
        self._placement = placement
        self.outermost = TunedJit(function, trains, **options)
        # JAX refuses compiler options on a nested call, and only the outermost can donate.
        options.pop("donate_argnums", None)
        self._nested = jax.jit(function, **options)

    def __call__(self, *args: Any) -> Any:
        if is_tracing():
            return self._nested(*args)
        if self._placement.mesh is None:
            return self.outermost(*args)
        with self._placement.entered():
            return self.outermost(*args)

    def lower(self, *args: Any) -> jax.stages.Lowered:
        with self._placement.entered():
            return self.outermost.lower(*args)
