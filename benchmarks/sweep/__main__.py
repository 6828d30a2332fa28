"""Times every public layer, loss and op, and updates benchmarks/results/sweep.csv.

A ratio above 1 means that ccvjax is faster.
"""

import argparse
import fnmatch
import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax
import torch

from benchmarks import harness
from benchmarks.harness import Case
from benchmarks.sweep import families, results
from benchmarks.sweep.interfaces import Interfaces
from benchmarks.sweep.operands import to_numpy
from benchmarks.sweep.results import Row
from benchmarks.sweep.timing import best_times
from benchmarks.sweep.work import Work

TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
# Rows that are compiled and checked before any of them is timed.
BATCH = 64
CORES = os.cpu_count() or 1

Prepared = dict[tuple[str, str, str], Case]


def prepare(work: Work, text: str) -> Prepared:
    """The cases of `work` whose name contains `text`, compiled and known to agree."""
    # Its idle threads would spin while JAX compiles. But one thread sums bfloat16 too roughly.
    torch.set_num_threads(1 if work.dtype == "float32" else CORES)
    interfaces, cases = Interfaces(work), {}
    for interface in interfaces.names():
        name = f"{work.name} {interface} {work.size}"
        if text in name:
            contenders = interfaces.contenders(interface)
            first = {
                who: [work.compared(to_numpy(x)) for x in jax.tree.leaves(run())].copy
                for who, run in contenders.items()
            }
            harness.check_agreement(Case(name, first, work.tolerance or TOLERANCES[work.dtype]))
            cases[work.name, interface, work.size] = Case(name, contenders)
    return cases


def measure(cases: Prepared, seconds: float) -> list[Row]:
    torch.set_num_threads(CORES)
    times = best_times([case.contenders for case in cases.values()], seconds)
    return [Row(*key, *(1e3 * time for time in row)) for key, row in zip(cases, times, strict=True)]


def tables() -> Iterator[tuple[str, Work]]:
    for module in pkgutil.iter_modules(families.__path__):
        for work in importlib.import_module(f"{families.__name__}.{module.name}").works():
            yield module.name, work


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="public names or families, as globs")
    add("-k", default="", help='only the rows whose "name interface size" contains this')
    add("--seconds", type=float, default=0.012, help="at least, for each contender of a row")
    add("--csv", type=Path, default=results.PATH, help="the file to update")
    add("--report", action="store_true", help="print the file's rows, and time nothing")
    arguments = parser.parse_args()

    # glibc keeps freed pages up to the size of the largest block freed so far. Without this, page
    # faults would triple the time of some rows, depending on which ran before them.
    bytes(31 * 2**20)
    everything = list(tables())
    listed = {(work.name, work.size) for _, work in everything}
    works = [
        work
        for family, work in everything
        if any(fnmatch.filter((family, work.name), glob) for glob in arguments.names)
    ]
    if not works:
        parser.error(f"no public name or family matches {' '.join(arguments.names)}")
    if arguments.report:
        names = {work.name for work in works}
        rows = [row for row in results.read(arguments.csv) if row.name in names]
        print(results.report([row for row in rows if arguments.k in " ".join(row[:3])]))
        return

    rows, failed, cases = [], [], {}
    for work in works:
        try:
            cases |= prepare(work, arguments.k)
        except Exception:
            failed.append(f"{work.name} {work.size}")
            print(f"{failed[-1]}: {traceback.format_exc(-3)}", file=sys.stderr)
        if cases and (len(cases) >= BATCH or work is works[-1]):
            timed, cases = measure(cases, arguments.seconds), {}
            results.update(timed, listed, arguments.csv)
            rows += timed
            print(f"{len(rows)} rows timed, up to {work.name}", file=sys.stderr)
    print(results.report(rows))
    if failed:
        sys.exit(f"Failed, and not timed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
