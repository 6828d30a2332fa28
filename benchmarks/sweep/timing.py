"""Times calls of a few microseconds steadily enough to tell a tenth.

Waking one of XLA's threads adds 0 to 50 µs to a call, in spells that last from a few calls to
seconds. So the two contenders in JAX take turns call by call, in random order, and each row is
visited several times. A time is the mean of the fastest tenth of the calls.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.harness import OURS
from benchmarks.sweep.interfaces import Contenders

VISITS, MOST_VISITS = 3, 9
# How closely two halves of the calls must agree on the ratio, whoever is ahead.
AGREEMENT = 0.03


def best_times(rows: Sequence[Contenders], seconds: float) -> list[tuple[float, ...]]:
    """For each row, the seconds of ccvjax, plain JAX and PyTorch."""
    times: list[dict[str, list[float]]] = [{who: [] for who in row} for row in rows]
    for visit in range(MOST_VISITS):
        for row, taken in zip(rows, times, strict=True):
            if visit < VISITS or not _is_settled(taken[OURS], taken["jax"], seconds):
                _take_turns(row, taken, [OURS, "jax"], seconds / VISITS, jax.block_until_ready)
    # PyTorch's threads spin after a call, which would slow the others.
    for _ in range(VISITS):
        for row, taken in zip(rows, times, strict=True):
            _take_turns(row, taken, ["torch"], seconds / VISITS, id)
    return [tuple(_best(taken[who]) for who in (OURS, "jax", "torch")) for taken in times]


def _take_turns(
    row: Contenders,
    taken: dict[str, list[float]],
    names: list[str],
    seconds: float,
    wait: Callable[[Any], Any],
) -> None:
    deadline = time.perf_counter() + seconds * len(names)
    while time.perf_counter() < deadline:
        random.shuffle(names)
        for name in names:
            run, start = row[name], time.perf_counter()
            wait(run())
            taken[name].append(time.perf_counter() - start)


def _best(times: list[float]) -> float:
    return statistics.fmean(sorted(times)[: math.ceil(len(times) / 10)])


def _is_settled(ours: list[float], plain: list[float], seconds: float) -> bool:
    if sum(ours) + sum(plain) > 2 * seconds * MOST_VISITS / VISITS:
        return True
    even, odd = (_best(ours[start::2]) / _best(plain[start::2]) for start in (0, 1))
    return abs(even / odd - 1) < AGREEMENT
