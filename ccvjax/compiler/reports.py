"""`summary` and `explain`."""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax

from ccvjax import context
from ccvjax.compiler.network import Network
from ccvjax.compiler.recomputation import Recomputation
from ccvjax.compiler.scopes import LOSS, Path, layer_finder
from ccvjax.compiler.steps import Batch, Steps
from ccvjax.compiler.tables import Report, report
from ccvjax.compiler.traces import Trace, nested, product_flops, size_in_bytes
from ccvjax.ops.arrays import describe
from ccvjax.training.selectors import by_path, overlaid
from ccvjax.training.state import State


def layer_name(path: Path) -> str:
    return "/".join(path) or "(model)"


def summary(network: Network) -> Report:
    survey = network.survey
    params = by_path(survey.variables["params"])
    owned = collections.defaultdict(list)
    for path in params:
        owned[survey.owner(path).path].append(path)
    rows, seen = [], set()
    for call in survey.calls:
        own = owned[call.path]
        again = bool(own) and call.path in seen
        frozen = [path for path in own if path not in network.trainable]
        seen.add(call.path)
        rows.append(
            {
                "layer": layer_name(call.path),
                "kind": call.kind,
                "output": describe(call.outputs),
                "parameters": 0 if again else sum(params[path].size for path in own),
                "note": "shared" if again else _frozen_note(len(frozen), len(own)),
            }
        )
    total = sum(x.size for x in params.values())
    trainable = sum(params[path].size for path in network.trainable)
    mebibytes = sum(map(size_in_bytes, params.values())) / 2**20
    footer = [
        f"Inputs: {describe(network.specs) or 'none'}",
        f"Parameters: {total:,} ({mebibytes:,.2f} MiB), of which {trainable:,} are trainable",
    ]
    return report(rows, footer)


def _frozen_note(frozen: int, total: int) -> str:
    return "" if not frozen else "frozen" if frozen == total else "partly frozen"


def explain(steps: Steps, state: State, batch: Batch, plan: Recomputation | None) -> Report:
    """`state` and `batch` are shapes. `steps` has a loss only if the batch has targets for it."""
    calls = steps.network.survey.calls
    find = layer_finder(call.path for call in calls)
    notes: dict[Path, list[str]] = collections.defaultdict(list)

    def training(state: State, batch: Batch) -> Trace:
        def forward(trainable: Any) -> Any:
            params = overlaid(state.params, trainable)
            with steps.network.tracing(train=True):
                outputs, _, terms = steps.terms(params, state.collections, state.key, batch, True)
            return terms if steps.objective.loss else (outputs, terms)

        return Trace(forward, steps.trainable(state.params))

    def noted(function: Callable[..., Any]) -> list[tuple[Path, str]]:
        with context.updated(retrace=object()), context.taking_notes() as taken:
            jax.eval_shape(function, state, batch)
        return [(choice.layer, _told(choice)) for choice in taken.choices] + [
            (layer, f"fused: {text}") for layer, text in taken.fusions
        ]

    saved: collections.Counter[Path] = collections.Counter()
    flops: collections.Counter[Path] = collections.Counter()
    in_training = noted(lambda *args: saved.update(_saved(training(*args), find)))
    in_predict = noted(lambda s, b: steps.run(s.params, s.collections, b[0], s.key, False, ()))
    for path, text in dict.fromkeys(in_training + in_predict):
        if (path, text) not in in_training:
            is_explained = any(text == told for _, told in in_training)
            text = "in predict, " + (text.partition("\n")[0] if is_explained else text)
        notes[path].append(text)
    with context.backend("reference"), context.taking_notes(fuse=False):
        jax.eval_shape(lambda *args: flops.update(_flops(training(*args), find)), state, batch)

    recomputed = {call.path for call in calls if call.recomputed}
    recomputed.update(map(find, plan.recomputed_scopes() if plan else ()))
    kinds = {call.path: call.kind for call in calls} | {LOSS: ""}
    rows = [
        {
            "layer": layer_name(path),
            "kind": kind,
            "FLOPs": flops[path],
            "saved bytes": saved[path],
            "backward": "recomputed" if path in recomputed else "",
            "lowering": "\n".join(notes[path]),
        }
        for path, kind in kinds.items()
    ]
    footer = [
        f"For {describe(batch[0])} on {steps.network.platform()}.",
        f"FLOPs: {flops.total():,} in the forward products, as the plain formulas count them.",
        f"Saved for the backward pass: {saved.total():,} bytes, before any memory option.",
    ]
    return report(rows, footer)


def _told(choice: context.Choice) -> str:
    others = "".join(f"\n  not {name}: {reason}" for name, reason in choice.passed_over)
    return f"{choice.op}: {choice.lowering} ({choice.backend}){others}"


def _flops(trace: Trace, find: Callable[[str], Path]) -> collections.Counter[Path]:
    flops: collections.Counter[Path] = collections.Counter()
    for eqn in trace.eqns:
        for inner, times, scope in nested(eqn):
            excess = math.prod(map(int, re.findall(rf"{context.OVERCOUNTED}(\d+)", scope)))
            flops[find(scope)] += times * product_flops(inner) // max(excess, 1)
    return flops


def _saved(trace: Trace, find: Callable[[str], Path]) -> collections.Counter[Path]:
    saved: collections.Counter[Path] = collections.Counter()
    for eqn, size in zip(trace.eqns, trace.saved_bytes(), strict=True):
        saved[_common(find(scope) for _, _, scope in nested(eqn))] += size
    return saved


def _common(paths: Iterable[Path]) -> Path:
    levels = map(set, zip(*paths, strict=False))
    return tuple(names.pop() for names in itertools.takewhile(lambda x: len(x) == 1, levels))
