"""Files from each version of each format. They are never written again: a new version adds its own.

Version 1 holds the model below after one step of `fit`, which moved no weight.
"""

import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L

FOLDER = Path(__file__).parent / "data" / "v1"
MODEL = cx.Sequential([L.Dense(2, name="fc"), L.BatchNorm(momentum=1.0, epsilon=0.0)])
VARIABLES = {
    "params": {
        "fc": {"kernel": np.float32([[1, 2], [3, 4]]), "bias": np.float32([5, 6])},
        "BatchNorm_0": {"scale": np.float32([2, 3]), "bias": np.float32([-1, 1])},
    },
    "batch_stats": {"BatchNorm_0": {"mean": np.float32([1, 2]), "var": np.float32([4, 16])}},
}
DATA = np.float32([[0, 1], [2, 5], [3, -1], [7, 4], [-2, 1], [6, 6]]), np.arange(6) % 2
# For the input [1, 10]: (36 − 1) / 2 · 2 − 1, and (48 − 2) / 4 · 3 + 1.
X, Y = np.float32([[1, 10]]), [[34, 35.5]]


@pytest.fixture(scope="module")
def program():
    loss, optimizer = cx.losses.softmax_cross_entropy, optax.sgd(0.0, momentum=0.5)
    return cx.compile(MODEL, X, loss=loss, optimizer=optimizer)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.sqlite3", "run"])
def test_weights_and_states(program, name):
    state = cx.load(FOLDER / name, like=program.init(jax.random.key(1)), model=MODEL)

    np.testing.assert_allclose(program.predict(state, X), Y, rtol=1e-6)
    assert state.step == (name == "run")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_goes_on(program, tmp_path):
    run = shutil.copytree(FOLDER / "run", tmp_path / "run")

    state, history = program.fit(
        program.init(jax.random.key(1)), DATA, batch_size=3, checkpoint=run
    )

    assert state.step == 2 and history.report_steps == [1, 2] and len(history.steps["loss"]) == 2


def test_an_export():
    exported = jax.export.deserialize(bytearray((FOLDER / "model.jaxexport").read_bytes()))

    np.testing.assert_allclose(exported.call(X), Y, rtol=1e-6)
