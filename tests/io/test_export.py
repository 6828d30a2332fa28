import jax
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from ccvjax import models
from tests.io.support import finished, python, random, state_of
from tests.layers.test_every_layer import arrays, build
from tests.support.catalogue import EXAMPLES

WITHOUT_CCVJAX = """
import sys
sys.modules.update(ccvjax=None, flax=None, optax=None)
import jax, numpy as np
exported = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
np.save(sys.argv[3], exported.call(np.load(sys.argv[2])))
"""


def exported(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_a_process_that_cannot_import_ccvjax_runs_another_batch_size(tmp_path):
    features = [L.Conv(4, 3), L.BatchNorm(), L.ReLU(), L.Conv(4, 3, groups=4), L.MaxPool((2, 2))]
    model = cx.Sequential([*features, L.Flatten(), L.Dropout(0.5), L.Dense(3)])
    x = random(5, 8, 8, 2)
    program, state = cx.compile(model, x[:4], devices=4, shard_params=True), state_of(model, x)
    paths = [tmp_path / name for name in ("model.jaxexport", "x.npy", "y.npy")]
    np.save(paths[1], x)

    cx.export(program, program.init(jax.random.key(0), state.variables), paths[0])
    finished(python("-c", WITHOUT_CCVJAX, *paths, JAX_NUM_CPU_DEVICES="1"))

    expected = jax.jit(model.apply)(state.variables, x)
    np.testing.assert_allclose(np.load(paths[2]), expected, rtol=1e-4, atol=1e-4)
    assert exported(paths[0]).platforms == ("cpu", "cuda", "tpu")
    assert exported(paths[0]).fun_name == "ccvjax_predict_v1"


def test_a_sequence_model_with_two_inputs_and_named_outputs(tmp_path):
    tokens, offset = cx.Input(), cx.Input()
    h = L.Repeat(cx.Sequential([L.LayerNorm(), L.Dense(4)]), 2)(L.Embedding(9, 4)(tokens) + offset)
    attended = L.Attention(causal=True, project_output=True)(h, h, h)
    outputs = {"mixed": L.MixtureOfExperts(3, 4)(attended), "recurrent": L.LSTM(3)(h)}
    model, ids = (
        cx.Model([tokens, offset], outputs),
        np.arange(12, dtype=np.int32).reshape(4, 3) % 9,
    )
    state, path = state_of(model, ids, random(4)), tmp_path / "model"

    cx.export(cx.compile(model, ids, random(4)), state, path, dynamic_batch=[0])

    expected = jax.jit(model.apply)(state.variables, ids, random(4))
    for name, got in exported(path).call(ids[:1], random(4)).items():
        np.testing.assert_allclose(got, expected[name][:1], rtol=1e-4, atol=1e-4)


def test_boxes_stay_with_their_images(tmp_path):
    images, boxes = random(3, 5, 5, 2), np.abs(random(3, 2, 4)) / 3
    program, path = cx.compile(L.ROIAlign(2), images[:2], boxes[:2]), tmp_path / "model"
    state = cx.State({}, {}, None, None, np.array(0), np.zeros(2, np.uint32))

    cx.export(program, state, path, platforms="cpu")

    expected = program.predict(state, (images, boxes))
    np.testing.assert_allclose(exported(path).call(images, boxes), expected, rtol=1e-4, atol=1e-5)


def test_a_model_that_needs_its_batch_size_is_told_how_to_keep_it(tmp_path):
    model = cx.Sequential([L.Conv(2, 1), lambda x: x.reshape(len(x), 18)])
    x, path = random(2, 3, 3, 1), tmp_path / "model"
    program, state = cx.compile(model, x), state_of(model, x)

    with pytest.raises(TypeError, match="pass dynamic_batch=False"):
        cx.export(program, state, path)
    with pytest.raises(ValueError, match="needs dynamic_batch=False and one platform"):
        cx.export(program, state, path, backend=None)
    cx.export(program, state, path, dynamic_batch=False, platforms=["cpu"], backend=None)

    weights = state.params["Conv_0"]
    expected = (x * weights["kernel"][0, 0] + weights["bias"]).reshape(2, 18)
    np.testing.assert_allclose(exported(path).call(x), expected, rtol=1e-5, atol=1e-6)


def free_shapes(model, inputs, path):
    """The outputs' shapes in a file that is exported for any batch size. Nothing compiles."""
    program = cx.compile(model, *inputs)
    shapes = jax.eval_shape(program.init, jax.random.key(0))
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    cx.export(program, state, path, platforms="cpu")
    return [tuple(map(str, x.shape)) for x in exported(path).out_avals]


# Their examples have no batch on the first axis, or call back into Python.
UNBATCHED = {"Debug", "Dynamic", "HyperConnection", "NMS", "ROIAlign"}
UNBATCHED |= {"SegmentedDense", "SegmentedSwiGLU"}


@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() - UNBATCHED))
def test_no_layer_needs_to_know_its_batch_size(name, tmp_path):
    model, inputs = build(name), arrays(EXAMPLES[name].inputs)

    shapes = free_shapes(model, inputs, tmp_path / "model")

    expected = jax.tree.leaves(cx.compile(model, *inputs).output_spec)
    assert list(map(len, shapes)) == [x.ndim for x in expected]


@pytest.mark.parametrize(
    "model",
    [
        models.ResNet(3, depths=[1], widths=[4], stem=[4]),
        models.ViT(3, width=4, depth=1, heads=1, patch=4),
        models.GPT2(3, width=4, depth=1, heads=1),
        models.Decoder(
            3, 4, 2, 1, experts=models.Experts(2, 4), delta=models.Delta(1, 4, layers=[0])
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_the_networks_export_for_any_batch_size(model, tmp_path):
    is_text = hasattr(model, "vocab_size")
    x = np.zeros((2, 5), np.int32) if is_text else random(2, 8, 8, 3)

    shapes = free_shapes(model, [x], tmp_path / "model")

    assert shapes == [("batch", "5", "3") if is_text else ("batch", "3")]
