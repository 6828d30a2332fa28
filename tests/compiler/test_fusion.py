import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close, normal
from tests.support.programs import KEY, started

CLASSES = 4200
IDS, LABELS = np.random.default_rng(0).integers(0, CLASSES, (2, 4, 125))
LABELS[:, ::7] = -100


class LanguageModel(nn.Module):
    tied: bool

    @nn.compact
    def __call__(self, ids):
        embedding = L.Embedding(CLASSES, 8)
        hidden = 30 * embedding(ids)
        return embedding.attend(hidden) if self.tied else L.Dense(CLASSES)(hidden)


@pytest.mark.parametrize(("tied", "devices"), [(True, None), (False, 3)])
def test_a_large_head_fuses_with_its_loss_and_gives_the_same_step(tied, devices):
    def loss(logits, labels):
        return cx.losses.softmax_cross_entropy(logits, labels, label_smoothing=0.1 * tied)

    options = {
        "loss": loss,
        "optimizer": optax.sgd(10.0),
        "metrics": {"accuracy": cx.metrics.accuracy},
    }
    labels = np.where(LABELS % 2, IDS, LABELS)
    fused, state = started(LanguageModel(tied), IDS, devices=devices, **options)
    plain, same = started(
        cx.Sequential([LanguageModel(tied), jnp.negative, jnp.negative]), IDS, **options
    )
    same = plain.init(KEY, {"params": {"LanguageModel_0": jax.device_get(state.params)}})
    assert "run as linear_cross_entropy" in fused.explain()
    assert "linear_cross_entropy" not in plain.explain()
    (new, metrics), (expected, expected_metrics) = (
        fused.step(state, IDS, labels),
        plain.step(same, IDS, labels),
    )
    assert_close((new.params, metrics), (expected.params["LanguageModel_0"], expected_metrics))
    assert np.isnan(fused.step(state, IDS, np.where(IDS[0, 1] == IDS, CLASSES, labels))[1]["loss"])


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_a_head_of_40000_classes_needs_under_a_tenth_of_its_logits(dtype):
    hidden = jax.ShapeDtypeStruct((8, 1024, 128), np.float32)
    program = cx.compile(
        L.Dense(40_000),
        hidden,
        loss=cx.losses.softmax_cross_entropy,
        optimizer=optax.adam(0.1),
        metrics={"accuracy": cx.metrics.accuracy},
        dtype=dtype,
    )
    assert program.memory() < 8 * 1024 * 40_000 * 4 / 10


@pytest.mark.parametrize(
    ("squash", "loss", "targets", "expected"),
    [
        (L.Softmax(), cx.losses.categorical_cross_entropy, [1], 200),
        (L.Sigmoid(), cx.losses.binary_cross_entropy, [[0.0, 1.0]], 100),
    ],
)
def test_a_squashing_layer_and_its_loss_become_the_stable_form(squash, loss, targets, expected):
    logits = np.array([[100, -100]], np.float32)
    program, state = started(cx.Sequential([squash]), logits, loss=loss)
    assert program.step(state, logits, targets)[1]["loss"] == pytest.approx(expected)


def test_fusion_does_not_reach_past_what_stands_between():
    program, state = started(
        cx.Sequential([L.Softmax(), lambda p: p / 2]),
        normal(0, 1, 2),
        loss=cx.losses.categorical_cross_entropy,
    )
    assert program.step(state, [[0.0, 0.0]], [0])[1]["loss"] == pytest.approx(np.log(4))
