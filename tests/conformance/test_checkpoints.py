"""Files that ccv wrote, against the tensors and outputs that it recorded beside them."""

import contextlib
import json
import sqlite3
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors

import ccvjax as cx
from ccvjax import layers as L
from tests.conformance.cases import data_folder

FOLDER = data_folder("checkpoints")
if not FOLDER.is_dir():
    FOLDER = Path(__file__).parent / "data" / "checkpoints"


def conv_sequential():
    return cx.Sequential(
        [
            *(L.Conv(4, 3, padding=1), L.BatchNorm(0.9, 1e-6), L.ReLU(), L.MaxPool((2, 2))),
            *(L.Conv(6, 3, padding=1, use_bias=False), L.BatchNorm(0.9, 1e-6), L.ReLU()),
            *(L.AvgPool((2, 2)), L.Flatten(), L.Dense(5)),
        ]
    )


def nested_functional():
    def block():
        x = cx.Input()
        n = L.LayerNorm(1e-5, axis=1)(x)
        projections = L.Dense(8, name="q"), L.Dense(8, use_bias=False), L.Dense(8)
        q, k, v = (L.Reshape((1, 6, 2, 4))(dense(n)) for dense in projections)
        attended = L.Attention(0.5, causal=True, project_output=True, name="attn")(q, k, v)
        return cx.Model(x, x + L.Reshape((6, 8))(attended), name="block")

    tokens, inner, shared = cx.Input(), cx.Input(), L.Dense(8, name="shared")
    h = block()(block()(L.Embedding(11, 8, name="embed")(tokens)))
    h = cx.Sequential([L.Dense(12), L.GELU(), L.Dense(8, name="down")])(h)
    h = shared(L.Tanh()(shared(h)))
    h = cx.Model(inner, L.RMSNorm(1e-5, axis=1)(inner))(h)
    last = cx.Sequential([L.Dense(9, use_bias=False)], name="inner")
    h = cx.Sequential([L.Dense(7), L.ReLU(), last], name="head")(h)
    return cx.Model(tokens, L.Dense(11)(h))


def mlp_float16():
    hidden = [L.Dense(9, name="fc"), L.LayerNorm(1e-5, axis=1), L.Swish(), L.Dense(6, name="fc")]
    return cx.Sequential([*hidden, L.ReLU(), L.Dense(4)], name="mlp")


def recorded(name):
    with safetensors.safe_open(FOLDER / f"{name}.safetensors", "numpy") as file:
        case = json.loads((file.metadata() or {}).get("case", "{}"))
        return case, {key: file.get_tensor(key) for key in file.offset_keys()}


def rows(path):
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        return database.execute("SELECT * FROM tensors ORDER BY rowid").fetchall()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", [conv_sequential, nested_functional, mlp_float16])
def test_a_model_gives_ccvs_output_and_writes_ccvs_rows_back(build, tmp_path):
    model, path = build(), FOLDER.resolve() / f"{build.__name__}.sqlite3"
    case, tensors = recorded(build.__name__)
    program = cx.compile(model, tensors["input.0"])
    like = jax.eval_shape(program.init, jax.random.key(0)).replace(key=jax.random.PRNGKey(0))

    state = cx.load(path, like=like, model=model, name=case["key"])

    output = program.predict(state, tensors["input.0"])
    np.testing.assert_allclose(output, tensors["output.0"], rtol=1e-4, atol=1e-4)
    dtype = np.float16 if build is mlp_float16 else None
    for index, described in enumerate([model, program]):
        copy = tmp_path / f"{index}.sqlite3"
        cx.save(copy, state, model=described, name=case["key"], dtype=dtype)
        assert rows(copy) == rows(path)


@pytest.mark.parametrize("name", ["tensors", "codecs"])
def test_loose_tensors_decode_to_the_recorded_bits(name):
    loaded, (_, expected) = cx.load(FOLDER / f"{name}.sqlite3"), recorded(name)

    assert loaded.keys() == expected.keys()
    for key, array in expected.items():
        assert (loaded[key].dtype, loaded[key].shape) == (array.dtype, array.shape), key
        assert loaded[key].tobytes() == array.tobytes(), key
