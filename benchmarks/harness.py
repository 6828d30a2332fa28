"""Times ccvjax and its peers in one run, after checking that their results agree."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

OURS = "ccvjax"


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


def lazy(build: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
    """A contender that is built when it first runs, so that a case left out costs nothing."""
    build = functools.cache(build)
    return lambda: build()()


def finish(run: Callable[[], Any]) -> Any:
    result = jax.block_until_ready(run())
    if jax.default_backend() == "gpu":
        import torch

        torch.cuda.synchronize()
    return result


def check_agreement(case: Case) -> None:
    def arrays(name: str) -> list[np.ndarray]:
        leaves = jax.tree.leaves(finish(case.contenders[name]))
        leaves = [x.detach().cpu().double() if hasattr(x, "detach") else x for x in leaves]
        return [np.asarray(x).astype(np.float64) for x in leaves]

    ours = arrays(OURS)
    for peer in case.contenders.keys() - {OURS}:
        for index, (mine, theirs) in enumerate(zip(ours, arrays(peer), strict=True)):
            limit = case.tolerance * np.abs(theirs).max(initial=0)
            message = f"{case.name}: result {index} differs from that of {peer}"
            np.testing.assert_allclose(mine, theirs, 0, limit, equal_nan=False, err_msg=message)


def measure(case: Case, rounds: int = 3, seconds: float = 0.15) -> dict[str, float]:
    """The median seconds per call. Contenders take turns, so that drift reaches them all."""
    samples: dict[str, list[float]] = {name: [] for name in case.contenders}
    for _ in range(rounds):
        for name, run in case.contenders.items():
            # Lets the previous contender's threads stop spinning.
            time.sleep(0.02)
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                finish(run)
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def compare(case: Case) -> str:
    """One line: our time, then each peer's time and how many times faster we are."""
    check_agreement(case)
    times = measure(case)
    ours = times.pop(OURS)
    peers = [f"{name} {t * 1e3:.4g} ms ({t / ours:.2f}x)" for name, t in times.items()]
    notes = [case.note()] if case.note else []
    return " | ".join([case.name, f"{OURS} {ours * 1e3:.4g} ms", *peers, *notes])
