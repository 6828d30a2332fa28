"""Whole programs on a GPU."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close
from tests.support.kernels import needs_gpu
from tests.support.programs import assert_equal, started, transformer_block

pytestmark = needs_gpu

CLASSES, WIDTH, BATCH, LENGTH = 1001, 128, 16, 512


def sentences(count):
    """Each token is one of two successors of the one before, so the least loss is ln 2."""
    random = np.random.default_rng(0)
    successors = random.integers(0, CLASSES, (CLASSES, 2), np.int32)
    tokens = [random.integers(0, CLASSES, count, np.int32)]
    for _ in range(LENGTH):
        tokens.append(successors[tokens[-1], random.integers(0, 2, count)])
    tokens = np.stack(tokens, 1)
    return tokens[:, :-1], tokens[:, 1:]


def decoder(depth=2, **options):
    embedding = L.Embedding(CLASSES, WIDTH)
    blocks = L.Repeat(transformer_block(WIDTH, 64), depth)
    model = cx.Sequential([embedding, blocks, L.LayerNorm(), embedding.attend])
    return started(model, np.zeros((BATCH, LENGTH), np.int32), **options)


def test_a_decoder_follows_the_reference_for_hundreds_of_steps():
    data = sentences(300 * BATCH)

    def losses(backend, dtype):
        with cx.backend(backend):
            program, state = decoder(optimizer=optax.adamw(1e-3), dtype=dtype, clip_norm=1.0)
        history = program.fit(state, data, batch_size=BATCH, shuffle=False)[1]
        return np.reshape(history.steps["loss"], (-1, 10)).mean(1)

    expected = losses("reference", None)
    assert expected[0] > 6 and np.log(2) - 0.01 < expected[-1] < 1
    for backend in (None, "xla", "pallas"):
        np.testing.assert_allclose(
            losses(backend, jnp.bfloat16), expected, 0.03, err_msg=f"{backend=}"
        )


def test_a_budget_and_microbatches_change_no_number():
    x, y = sentences(BATCH)
    plain, state = decoder(6, dtype=jnp.bfloat16)
    expected = plain.step(state, x, y)
    for options in ({"memory_budget": plain.memory() // 2}, {"microbatches": 4}):
        program, _ = decoder(6, dtype=jnp.bfloat16, **options)
        assert program.memory() <= plain.memory() // 2
        assert_close(program.step(state, x, y), expected, 2e-3)


def test_a_saved_state_evaluates_and_predicts_the_same(tmp_path):
    x, y = sentences(BATCH + 3)
    program, fresh = decoder(dtype=jnp.bfloat16, metrics=[cx.metrics.accuracy])
    state, _ = program.fit(fresh, (x, y), batch_size=BATCH + 3, epochs=3)
    for path in (tmp_path / "run", tmp_path / "weights.safetensors"):
        cx.save(path, state)
        loaded = cx.load(path, like=fresh)
        assert_equal(loaded.params, state.params)
    logits = np.asarray(program.predict(loaded, x), np.float64)
    loss = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, y[..., None], -1)[..., 0]
    expected = {"loss": loss.mean(), "accuracy": (logits.argmax(-1) == y).mean()}
    assert program.evaluate(state, (x, y), batch_size=BATCH) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@pytest.mark.parametrize("layer", [L.Dense(64), L.Conv(64, 3)], ids=["Dense", "Conv"])
def test_nan_passes_a_relu_that_fuses_with_the_product_before_it(layer, dtype):
    x, y = np.ones((8, 16, 16, 64), np.float32), np.zeros(8, np.int32)
    x[0, 0, 0, 0] = np.nan
    model = cx.Sequential([layer, L.ReLU(), L.Flatten(), L.Dense(2)])
    program, state = started(model, x, dtype=dtype)
    assert np.isnan(program.step(state, x, y)[1]["loss"])
    assert np.isnan(program.predict(state, x)[:, 0]).tolist() == [True] + [False] * 7


def test_fit_stops_before_an_id_out_of_range():
    x, y = sentences(3 * BATCH)
    x = x.copy()
    x[-1, -1] = CLASSES
    program, state = decoder(dtype=jnp.bfloat16)
    with pytest.raises(cx.TrainingError, match=f"step 3 .* id {CLASSES}") as stop:
        program.fit(state, (x, y), batch_size=BATCH, shuffle=False)
    assert stop.value.state.step == 2
