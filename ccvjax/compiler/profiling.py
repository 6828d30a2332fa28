"""Measured time for each layer, from JAX's profiler."""

import collections
import pathlib
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ccvjax.compiler.reports import layer_name
from ccvjax.compiler.scopes import LOSS, UPDATE, layer_finder
from ccvjax.compiler.survey import Survey
from ccvjax.compiler.tables import Report, report

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?([\w.\-]+) = ")
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.\-]+) \(.*\{$")
# The time of these is that of the instructions inside them.
_CONTROL_FLOW = re.compile(r" (?:while|conditional|call)\(")


def profile(survey: Survey, hlo: str, run: Callable[[], Any], repeats: int) -> Report:
    """Times `run`, which calls the executable whose text is `hlo`."""
    find = layer_finder(call.path for call in survey.calls)
    scopes = _scopes_by_instruction(hlo)
    times: collections.Counter[Any] = collections.Counter()
    for instruction, nanoseconds in _events(run, repeats):
        if (scope := scopes.get(instruction)) is not None:
            times[find(scope), "transpose(" in scope] += round(nanoseconds)
    kinds = {call.path: call.kind for call in survey.calls} | {LOSS: "", UPDATE: ""}
    rows = [
        {
            "layer": layer_name(path),
            "kind": kind,
            "forward ms": times[path, False] / repeats / 1e6,
            "backward ms": times[path, True] / repeats / 1e6,
        }
        for path, kind in kinds.items()
    ]
    footer = [
        f"Total: {times.total() / repeats / 1e6:,.3f} ms, the mean of {repeats} steps.",
        "Fused work counts for its last layer. Work done in parallel adds up.",
    ]
    return report(rows, footer)


def _events(run: Callable[[], Any], repeats: int) -> Iterator[tuple[str, float]]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    jax.block_until_ready(run())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(repeats):
                jax.block_until_ready(run())
        data = jax.profiler.ProfileData.from_file(
            str(next(pathlib.Path(folder).rglob("*.xplane.pb")))
        )
    for plane in data.planes:
        for line in plane.lines:
            for event in line.events:
                if instruction := dict(event.stats).get("hlo_op"):
                    yield instruction, event.duration_ns


def _scopes_by_instruction(hlo: str) -> dict[str, str]:
    scopes: dict[str, str] = {}
    last_inside: dict[str, str] = {}
    computation = ""
    for line in hlo.splitlines():
        if match := _COMPUTATION.match(line):
            computation = match[1]
        elif (match := _INSTRUCTION.match(line)) and not _CONTROL_FLOW.search(line):
            own, called = (
                re.search(r'op_name="([^"]*)"', line),
                re.search(r"calls=%?([\w.\-]+)", line),
            )
            scopes[match[1]] = own[1] if own else last_inside.get(called[1], "") if called else ""
            if own:
                last_inside[computation] = own[1]
    return scopes
