"""The one place that chooses how a hot operation runs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from ccvjax import context
from ccvjax.ops.arrays import describe
from ccvjax.ops.sharding import per_device

# (operation, backend, platform) of the kernels that have passed their tests on real hardware.
PROVEN_KERNELS = frozenset(
    {
        ("attention", "pallas", "cuda"),
        ("attention", "cudnn", "cuda"),
        ("feed_forward", "pallas", "cuda"),
        ("gated_delta", "pallas", "cuda"),
        ("layer_norm", "pallas", "cuda"),
        ("linear_cross_entropy", "pallas", "cuda"),
        ("rms_norm", "pallas", "cuda"),
        ("roi_align", "pallas", "cuda"),
    }
)
_UNPROVEN = "it has not passed its tests on real hardware, so it runs only when asked for"


@dataclasses.dataclass(frozen=True)
class Lowering:
    """One way to run one call of an operation."""

    backend: str
    name: str
    run: Callable[..., Any]
    # The only kind of device that it runs on: set for kernels alone.
    platform: str | None = None
    # Why it cannot serve this call.
    cannot: str | None = None
    # Why it can serve this call but should not be chosen unasked.
    slower: str | None = None


def unless_cpu() -> str | None:
    """The `slower` of a rewrite that works around XLA's CPU back end."""
    return None if context.platform() == "cpu" else "it is tuned for CPUs"


def unless_gpu() -> str | None:
    """The `slower` of a rewrite that works around XLA's GPU back end."""
    if context.platform() != "cuda":
        return "it is tuned for GPUs"
    return "the reference was asked for" if context.current().backend == "reference" else None


def dispatch(
    op: str,
    lowerings: Sequence[Lowering],
    args: Sequence[Any],
    *,
    backend: str | None,
    batched: Sequence[bool] | None = None,
) -> Any:
    """Runs the first of `lowerings` that suits the call. The reference comes last.

    `batched` marks the arguments whose leading axis, like that of every output, holds independent
    examples. Several devices then each take their share.
    """
    context.check_backend(backend)
    chosen, passed_over = _choose(op, lowerings, backend)
    context.note_choice(
        op=op,
        arguments=describe(args),
        backend=chosen.backend,
        lowering=chosen.name,
        passed_over=passed_over,
    )
    run = chosen.run
    if chosen.platform and backend is None and not context.current().interpret:
        run = _guarded(chosen, lowerings)
    return per_device(run, batched)(*args) if batched else run(*args)


def _choose(
    op: str, lowerings: Sequence[Lowering], required: str | None
) -> tuple[Lowering, tuple[tuple[str, str], ...]]:
    wanted = required or context.current().backend
    able = [lowering for lowering in lowerings if not _obstacle(lowering)]
    asked = [lowering for lowering in able if lowering.backend == wanted]
    if asked:
        chosen = min(asked, key=lambda lowering: lowering.slower is not None)
    elif required:
        reasons = [f"{x.name}: {_obstacle(x)}" for x in lowerings if x.backend == required]
        raise ValueError(
            f"{op} cannot run with backend={required!r}: "
            f"{'; '.join(reasons) or 'it has no such backend'}. Use backend=None to choose."
        )
    else:
        chosen = next(lowering for lowering in able if not _objection(op, lowering))

    def why_not(lowering: Lowering) -> str:
        if asked and lowering.backend != wanted:
            return f"backend {wanted!r} was asked for"
        return _obstacle(lowering) or _objection(op, lowering) or f"{chosen.name} is faster"

    return chosen, tuple((x.name, why_not(x)) for x in lowerings if x is not chosen)


def _obstacle(lowering: Lowering) -> str | None:
    if lowering.platform not in (None, context.platform()):
        return f"it needs platform {lowering.platform!r}, and this is {context.platform()!r}"
    if lowering.backend == "cudnn" and context.current().interpret:
        return "cuDNN cannot be interpreted"
    return lowering.cannot


def _objection(op: str, lowering: Lowering) -> str | None:
    if lowering.platform and (op, lowering.backend, lowering.platform) not in PROVEN_KERNELS:
        return _UNPROVEN
    if lowering.platform and context.current().portable:
        return "an exported file takes a kernel only when asked to"
    return lowering.slower


def _guarded(kernel: Lowering, lowerings: Sequence[Lowering]) -> Callable[..., Any]:
    """A kernel, with a portable stand-in for code that ends up on another kind of device."""
    portable = next(x for x in lowerings if not (x.platform or x.cannot or x.slower))
    branches = {str(kernel.platform): kernel.run}
    return lambda *args: lax.platform_dependent(*args, default=portable.run, **branches)
