"""Times ccvjax and its peers in one run, after checking that their results agree."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

OURS = "ccvjax"
# Seconds of calls that are queued at once.
GPU_BURST = 0.015


@dataclasses.dataclass
class Case:
    """One piece of work, and a function that does it for each contender, `OURS` among them.

    The first call of each function must return the same arrays, in the same order and layout,
    to within `tolerance` of each array's largest value.
    """

    name: str
    contenders: dict[str, Callable[[], Any]]
    tolerance: float = 1e-3
    # Gives one more figure for the case's line, such as its memory.
    note: Callable[[], str] | None = None
    flops: float | None = None
    # (peer, index) of the results that a peer is known to get wrong. It is timed all the same.
    unchecked: Collection[tuple[str, int]] = ()


def lazy(build: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
    """A contender that is built when it first runs, so that a case left out costs nothing."""
    build = functools.cache(build)
    return lambda: build()()


def finish(run: Callable[[], Any], calls: int = 1) -> Any:
    for _ in range(calls):
        result = run()
    jax.block_until_ready(result)
    if on_gpu():
        import torch

        torch.cuda.synchronize()
    return result


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def check_agreement(case: Case) -> None:
    # A CPU would spend longer compiling the comparison of each shape than making it.
    xp = jnp if on_gpu() else np
    compare = functools.partial(_gap_and_largest, xp=xp)
    compare = jax.jit(compare) if on_gpu() else np.errstate(invalid="ignore")(compare)

    def arrays(name: str) -> list[Any]:
        leaves = jax.tree.leaves(finish(case.contenders[name]))
        return [xp.asarray(_from_torch(x) if hasattr(x, "detach") else x) for x in leaves]

    ours = arrays(OURS)
    for peer in case.contenders.keys() - {OURS}:
        for index, (mine, theirs) in enumerate(zip(ours, arrays(peer), strict=True)):
            what = f"{case.name}: result {index} differs from that of {peer}"
            assert mine.shape == theirs.shape, f"{what}: {mine.shape} and {theirs.shape}"
            gap, largest = compare(mine, theirs)
            is_close = gap <= case.tolerance * largest
            assert is_close or (peer, index) in case.unchecked, f"{what} by {gap} in {largest}"


def _from_torch(x: Any) -> jax.Array:
    # Through DLPack, since NumPy has no bfloat16 and a GPU's results are too large to fetch.
    return jnp.from_dlpack(x.detach().contiguous().clone())


def _gap_and_largest(mine: Any, theirs: Any, xp: Any) -> tuple[Any, Any]:
    mine, theirs = mine.astype(xp.float32), theirs.astype(xp.float32)
    gaps = xp.where(mine == theirs, 0, xp.nan_to_num(abs(mine - theirs), nan=xp.inf))
    return gaps.max(initial=0), xp.where(xp.isfinite(theirs), abs(theirs), 0).max(initial=0)


def measure(
    case: Case,
    rounds: int = 3,
    seconds: float = 0.15,
    rest: float = 0.02,
    statistic: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """The median seconds per call. Contenders take turns, so that drift reaches them all."""
    samples: dict[str, list[float]] = {name: [] for name in case.contenders}
    for _ in range(rounds):
        for name, run in case.contenders.items():
            samples[name] += [_queued(run)] if on_gpu() else _one_by_one(run, seconds, rest)
    return {name: statistic(times) for name, times in samples.items()}


def _one_by_one(run: Callable[[], Any], seconds: float, rest: float) -> list[float]:
    # Lets the previous contender's threads stop spinning.
    time.sleep(rest)
    times, deadline = [], time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        times.append(_timed(run, 1))
    return times


def _queued(run: Callable[[], Any]) -> float:
    """Calls go back to back, as in a training loop, so that launching hides behind running."""
    return _timed(run, max(3, int(GPU_BURST / _timed(run, 1))))


def _timed(run: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    finish(run, calls)
    return (time.perf_counter() - start) / calls


def compare(case: Case) -> str:
    """One line: our time, then each peer's time and how many times faster we are."""
    check_agreement(case)
    times = measure(case)
    ours = times.pop(OURS)
    rate = f", {case.flops / ours / 1e12:.3g} TFLOP/s" if case.flops else ""
    peers = [f"{name} {t * 1e3:.4g} ms ({t / ours:.2f}x)" for name, t in times.items()]
    notes = [case.note()] if case.note else []
    return " | ".join([case.name, f"{OURS} {ours * 1e3:.4g} ms{rate}", *peers, *notes])
