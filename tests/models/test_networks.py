import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import models
from tests.models import tiny

KEY = jax.random.key(0)
LOSS = cx.losses.softmax_cross_entropy


@pytest.mark.parametrize("name", ["GPT2", "Qwen3Next"])
def test_packed_documents_give_what_they_give_alone(name, tmp_path):
    model, variables = models.from_pretrained(tiny.checkpoint(tmp_path, name))
    ids = np.concatenate([tiny.IDS[0], [-1, 99], tiny.IDS[1]])[None]
    # The same id twice is still two documents.
    segments = np.repeat([4, -1, 4], [19, 2, 19])[None]

    logits = jax.jit(model.apply)(variables, ids, segments)

    np.testing.assert_allclose(logits[0, [18, 39], :12], tiny.recorded(name)["logits"], atol=2e-5)


def test_positions_can_be_given_and_one_out_of_range_is_nan(tmp_path):
    model, variables = models.from_pretrained(tiny.checkpoint(tmp_path, "GPT2"))
    table = np.roll(variables["params"]["positions"]["embedding"], 45, axis=0)
    params = cx.set_parameters(variables["params"], {"positions/embedding": table})
    positions = np.arange(19) + np.array([[45], [46]])

    logits = jax.jit(model.apply)({"params": params}, tiny.IDS, positions=positions)

    np.testing.assert_allclose(logits[0, -1, :12], tiny.recorded("GPT2")["logits"][0], atol=2e-5)
    assert np.isnan(logits[1, -1]).all()


def test_a_decoder_trains_in_bfloat16_on_packed_text():
    experts = models.Experts(2, 8, top_k=1)
    model = models.Decoder(
        40, 16, 2, 2, experts=experts, tied_head=True, repeat=True, checkpoint=True
    )
    inputs = tiny.IDS, np.tile(np.arange(19) // 8, (2, 1))
    program = cx.compile(model, *inputs, loss=LOSS, optimizer=optax.adam(0.03), dtype=jnp.bfloat16)
    state, losses = program.init(KEY), []

    for _ in range(30):
        state, metrics = program.step(state, inputs, np.roll(tiny.IDS, 1))
        losses.append(metrics["loss"])

    assert losses[-1] < losses[0] / 4
    assert metrics["balance"] > 0


@pytest.mark.parametrize("kind", [models.Decoder, models.GPT2])
def test_a_large_head_fuses_with_the_loss(kind):
    model = kind(2**15, width=8, depth=1, heads=2, tied_head=kind is models.GPT2)

    program = cx.compile(model, np.zeros((1, 64), int), loss=LOSS, optimizer=optax.sgd(1))

    assert "linear_cross_entropy" in str(program.explain())


def test_a_bad_token_id_raises():
    with pytest.raises(ValueError, match="id 9 is out of range"):
        models.Decoder(9, width=8, depth=1, heads=2).init(KEY, np.array([[9]]))


def test_one_selector_freezes_a_trunk_and_its_statistics():
    model, x = models.ResNet(3, depths=[1], widths=[4], stem=[4]), tiny.images(8)
    program = cx.compile(model, x, loss=LOSS, optimizer=optax.adamw(0.1), trainable="head/*")
    before = program.init(KEY)

    after, _ = program.step(before, x, np.array([0, 2]))

    same = jax.tree.map(np.array_equal, before.variables, after.variables)
    assert {path for path, x in cx.get_parameters(same).items() if not x} == {
        "params/head/kernel",
        "params/head/bias",
    }


SMALL = {"width": 8, "depth": 2, "heads": 2}


@pytest.mark.parametrize(
    ("build", "x", "message"),
    [
        (models.ResNet, np.zeros((1, 3, 32, 32)), "channels last"),
        (models.ResNet, np.zeros((32, 32, 3)), r"\[batch, height"),
        (lambda: models.ResNet(depths=[1]), None, "widths"),
        (lambda: models.ViT(**SMALL), np.zeros((1, 20, 16, 3)), "multiples of the patch"),
        (lambda: models.GPT2(9, **SMALL, max_length=3), np.zeros((1, 4), int), "at most 3 tokens"),
        (lambda: models.Decoder(9, **SMALL), np.zeros(4, int), r"\[batch, length\]"),
        (lambda: models.Decoder(9, **SMALL, head_size=3), np.array([[1]]), "turn pairs"),
        (lambda: models.Decoder(9, **SMALL, kv_heads=3), None, "kv_heads"),
        (
            lambda: models.Decoder(9, **SMALL, delta=models.Delta(1, 4, layers=[2])),
            None,
            "2 layers",
        ),
        (lambda: models.Rotary(scaling="yarn", factor=2), None, "trained_length"),
        (
            lambda: models.Decoder(9, **SMALL, window=2, window_layers=[0], repeat=True),
            np.array([[1]]),
            "alike",
        ),
    ],
)
def test_bad_arguments_and_inputs_are_named(build, x, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: build().init(KEY, x))
