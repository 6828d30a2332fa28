import itertools
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import normal
from tests.support.programs import examples, mlp, started

X, Y = examples()
AWKWARD = '<b>"a" [red]é\\'


def by_layer(report):
    return {row["layer"]: row for row in report.rows}


def test_summary_counts_shared_and_frozen_parameters_once():
    shared = L.Dense(4, name="shared")
    program = cx.compile(
        cx.Sequential([shared, shared, L.Dense(3, name="head")]), X, trainable="head/*"
    )
    summary = program.summary()
    assert [tuple(row.values()) for row in summary.rows] == [
        ("(model)", "Sequential", "float32[12, 3]", 0, ""),
        ("shared", "Dense", "float32[12, 4]", 20, "frozen"),
        ("shared", "Dense", "float32[12, 4]", 0, "shared"),
        ("head", "Dense", "float32[12, 3]", 15, ""),
    ]
    assert re.search(r"Parameters: 35 .* 15 are trainable", summary)


def test_explain_counts_flops_and_saved_bytes_for_each_layer():
    model = cx.Sequential([mlp(), L.Repeat(L.Dense(3, name="again"), 5, checkpoint=True)])
    rows = by_layer(started(model, X)[0].explain())
    assert rows["Sequential_0/body"]["FLOPs"] == 2 * 12 * 4 * 8
    assert rows["Repeat_0/again"]["FLOPs"] == 5 * 2 * 12 * 3 * 3
    assert rows["Sequential_0/Tanh_0"]["saved bytes"] >= 12 * 8 * 4
    assert [name for name, row in rows.items() if row["backward"]] == ["Repeat_0/again"]


def test_explain_counts_one_expert_for_each_choice():
    (row,) = [r for r in cx.compile(L.MixtureOfExperts(8, 5), X).explain().rows if r["FLOPs"]]
    assert row["FLOPs"] == 2 * 12 * 4 * (8 + 2 * 3 * 5)


def test_explain_names_each_lowering_and_why_not_the_others():
    attend = cx.Sequential([lambda x: (x, x, x), L.Attention(causal=True, name="attend")])
    program = cx.compile(attend, normal(0, 1, 77, 2, 40))
    told = by_layer(program.explain())["attend"]["lowering"]
    assert re.search(r"(?s)^attention: .*not tiles: the scores are few", told)
    with cx.backend("reference"):
        assert "(reference)" in by_layer(program.explain())["attend"]["lowering"]


def test_explain_gives_its_reasons_once_and_folds_them_in_a_notebook():
    model = cx.Sequential([L.Conv(4, 3), L.BatchNorm()])
    report = cx.compile(model, normal(0, 2, 8, 8, 3)).explain()
    assert "in predict, conv: " in report
    assert not re.search(r"in predict, conv: .*\n +not ", report)
    assert re.search(r"<summary>conv: [^<\n]*</summary>  not [^<]*</details>", report._repr_html_())


def test_dot_follows_the_data():
    x = cx.Input()
    inner = cx.Sequential([L.Dense(4, name="a"), L.Tanh(name="b")], name="f", checkpoint=True)
    text = cx.compile(cx.Model(x, x + inner(x)), X).dot()
    labels = dict(re.findall(r'(n\d+) \[label="([^\\"]*)', text))
    edges = {(labels[a], labels[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", text)}
    path = ["input 0", "f/a", "f/b", "add", "output 0"]
    assert edges == {*itertools.pairwise(path), ("input 0", "add")}


@pytest.fixture(scope="module")
def awkward():
    return started(cx.Sequential([L.Dense(256, name=AWKWARD), L.Dense(3)]), X, donate=True)


def test_a_layers_name_stays_text(awkward):
    program, _ = awkward
    for report in (program.summary(), program.explain()):
        assert AWKWARD in report
        assert "&lt;b&gt;&quot;a&quot; [red]é\\" in report._repr_html_()
        assert "<b>" not in report._repr_html_()
    assert r'label="<b>\"a\" [red]é\\\nDense' in program.dot()


def test_profile_gives_each_layer_its_time_and_keeps_the_state(awkward):
    program, state = awkward
    rows = by_layer(program.profile(state, X, Y))
    assert (
        min(
            rows[AWKWARD]["forward ms"],
            rows["Dense_0"]["backward ms"],
            rows["(update)"]["forward ms"],
        )
        > 0
    )
    assert not any(x.is_deleted() for x in jax.tree.leaves(state))


def test_paths_are_named_scopes():
    program, _ = started(cx.Sequential([mlp()]), X)
    assert "Sequential_0/head" in program.lower().as_text(debug_info=True)


def test_targets_are_inferred_or_asked_for():
    assert started(mlp(), X, loss=cx.losses.mse)[0].memory() >= 0
    options = {"loss": lambda out, targets: out * targets["scale"]}
    with pytest.raises(ValueError, match="targets="):
        started(mlp(), X, **options)[0].memory()
    assert "head" in started(mlp(), X, **options)[0].explain()
    assert started(mlp(), X, targets={"scale": np.ones((12, 1))}, **options)[0].memory() >= 0


def test_a_second_process_hits_the_persistent_cache(tmp_path):
    script = (
        "import jax\n"
        "from tests.support.programs import examples, mlp, started\n"
        "events = []\n"
        "jax.monitoring.register_event_listener(lambda name, **_: events.append(name))\n"
        "program, state = started(mlp(), examples()[0])\n"
        "events.clear()\n"
        "program.step(state, *examples())\n"
        "print(sum(name.endswith('cache_hits') for name in events))\n"
    )
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    runs = [
        subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(2)
    ]
    assert [int(hits) for hits in runs] == [0, 1]
