import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from ccvjax.compiler import budget
from tests.support.checks import assert_close, normal
from tests.support.programs import examples, mlp, started, transformer_block

X, Y = examples(2048, 16)


def block(**options):
    return cx.Sequential([L.Dense(64), L.Tanh(), L.Dense(16), L.Tanh()], **options)


def products(model):
    return started(model, X)[0].lower().as_text().count("dot_general")


def tape_bytes(program, state, x):
    tape = jax.eval_shape(program.forward, state, x)[2]
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tape.residuals))


def test_checkpoints_nest_in_three_states():
    def model(outer, middle, inner):
        parts = [block(), cx.Sequential([L.Dense(16), block(checkpoint=inner)], checkpoint=middle)]
        return cx.Sequential(parts, checkpoint=outer)

    base = products(model(None, None, None))
    settings = [(True, None, None), (True, False, None), (True, False, True), (False, None, True)]
    assert [products(model(*each)) - base for each in settings] == [5, 2, 4, 2]


@pytest.mark.parametrize("options", [{"checkpoint": True}, {}], ids=["by layer", "by budget"])
def test_recomputation_changes_no_number(options):
    def model(**options):
        noisy = [
            cx.Sequential([block(), L.BatchNorm(), L.Dropout(0.2)], **options) for _ in range(4)
        ]
        return cx.Sequential(noisy)

    plain, state = started(model(), X)
    limit = int(0.7 * plain.memory())
    program, _ = started(model(**options), X, memory_budget=None if options else limit)
    assert program.memory() <= limit
    assert "recomputed" in program.explain()
    assert_close(program.step(state, X, Y), plain.step(state, X, Y), 1e-5)


def test_a_recomputed_batch_norm_moves_its_statistics_once():
    x = np.array([[1.0], [3.0]], np.float32)
    program, state = started(L.BatchNorm(checkpoint=True), x, loss=lambda out, _: out**3)
    assert program.step(state, x)[0].collections["batch_stats"]["mean"] == pytest.approx(0.2)


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(12):
            x = x + nn.Dense(16)(jnp.tanh(nn.Dense(64)(x)))
        return x


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (Deep(), X),
        (L.Repeat(transformer_block(32), 12), normal(0, 4, 256, 32)),
    ],
    ids=["plain Flax", "Repeat"],
)
def test_a_budget_of_a_third_is_met_within_four_compilations(model, x, monkeypatch):
    def compiled(**options):
        loss = cx.losses.softmax_cross_entropy
        return cx.compile(model, x, loss=loss, optimizer=optax.sgd(0.1), **options)

    limit, measured, measure = compiled().memory() // 3, [], budget.workspace
    monkeypatch.setattr(budget, "workspace", lambda c: measured.append(c) or measure(c))
    assert compiled(memory_budget=limit).memory() <= limit
    assert 2 <= len(measured) <= 4


def test_an_impossible_budget_names_one_that_works_and_a_loose_one_recomputes_nothing():
    model = cx.Sequential([block(), block(), block()])
    with pytest.raises(ValueError, match="memory_budget=100 cannot be met") as caught:
        started(model, X, memory_budget=100)
    least = int(re.search(r"is (\d+) bytes", str(caught.value))[1])
    assert started(model, X, memory_budget=least)[0].memory() <= least
    assert "recomputed" not in started(model, X, memory_budget=2**30)[0].explain()


def test_a_budget_holds_for_new_shapes_and_under_jit():
    program, state = started(mlp(), X[:4], memory_budget=20_000)
    assert_close(jax.jit(program.step)(state, X[:8], Y[:8]), program.step(state, X[:8], Y[:8]))
    with pytest.raises(ValueError, match="cannot be met"):
        program.step(state, X, Y)


def test_fit_plans_for_the_gradients_that_it_holds_and_warns_if_they_do_not_fit():
    x, y = X[:2], Y[:2]
    model = cx.Sequential([L.Dense(128) for _ in range(5)])
    limit, gradients = started(model, x)[0].memory(), 4 * 4 * 128 * 128
    assert limit < gradients
    program, state = started(model, x, memory_budget=limit)
    with pytest.warns(UserWarning, match=f"fit needs .* over memory_budget={limit}"):
        trained, _ = program.fit(state, (x, y), shuffle=False)
    assert_close(trained.params, program.step(state, x, y)[0].params, 1e-6)


def test_reduction_is_lossless_with_one_bit_masks_and_narrow_originals():
    frozen = L.Repeat(cx.Sequential([L.Dense(64), L.ReLU(), L.Dropout(0.1)]), 12, trainable=False)
    model = cx.Sequential(
        [L.Dense(64), nn.relu, frozen, L.Cast(jnp.float16), L.Cast(jnp.float32), L.Dense(3)]
    )
    (plain, state), (reduced, _) = (started(model, X, memory_reduction=on) for on in (False, True))
    assert_close(reduced.step(state, X, Y), plain.step(state, X, Y), 1e-6)
    values = 2048 * 64
    needed = X.nbytes + 13 * values // 8 + 2 * values
    assert needed <= tape_bytes(reduced, state, X) < 1.05 * needed
    assert reduced.memory() < plain.memory()


def conv_unit():
    return cx.Sequential([L.Conv(8, (3, 3), padding="same"), L.BatchNorm(), L.ReLU()])


@pytest.mark.parametrize("middle", [[], [L.Repeat(conv_unit(), 2)]], ids=["unrolled", "Repeat"])
def test_compression_keeps_the_forward_pass_and_the_gradients_direction(middle):
    x, y = normal(0, 16, 12, 12, 2), Y[:16]
    model = cx.Sequential(
        [conv_unit(), *middle, conv_unit(), L.MaxPool((2, 2)), L.Flatten(), L.Dense(3)]
    )
    (exact, state), (coded, _) = (started(model, x, memory_compression=on) for on in (False, True))
    (expected, metrics), (new, coded_metrics) = exact.step(state, x, y), coded.step(state, x, y)
    assert_close((coded_metrics, new.collections), (metrics, expected.collections), 1e-6)
    assert_close(new.params["Dense_0"], expected.params["Dense_0"], 1e-6)
    start, a, b = (cx.get_parameters(s.params, "*Conv*/kernel") for s in (state, expected, new))
    for path in start:
        true, rough = np.ravel(a[path] - start[path]), np.ravel(b[path] - start[path])
        assert 0.6 < np.corrcoef(true, rough)[0, 1] < 0.9999
        assert 0.5 < np.linalg.norm(rough) / np.linalg.norm(true) < 2
    image = 16 * 12 * 12 * 8 * 4
    assert tape_bytes(coded, state, x) < 1.5 * image
