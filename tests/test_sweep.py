import csv
import inspect
from pathlib import Path

import ccvjax as cx

RESULTS = Path(__file__).parents[1] / "benchmarks" / "results" / "sweep.csv"


def test_every_public_layer_loss_and_op_has_been_timed():
    with RESULTS.open(newline="") as file:
        header, *rows = csv.reader(file)
    functions = {
        name
        for module in (cx.ops, cx.losses, cx.metrics)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }

    assert header == ["name", "interface", "size", "ours_ms", "jax_ms", "torch_ms"]
    assert {row[0] for row in rows} == functions | set(cx.layers.__all__)
    assert all(float(time) > 0 for row in rows for time in row[3:])
    assert len({tuple(row[:3]) for row in rows}) == len(rows)
