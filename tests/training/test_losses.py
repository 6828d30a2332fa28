import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import losses
from tests.support.checks import assert_close

LOGITS = np.log(np.array([[0.75, 0.25], [0.5, 0.5]], np.float32))


def test_smoothing_leaves_out_ignored_labels():
    loss = losses.softmax_cross_entropy(LOGITS, [0, -100], label_smoothing=0.2)
    assert loss.mean() == pytest.approx(0.3975, abs=1e-4)
    assert (3 * loss).mean() == pytest.approx(3 * 0.3975, abs=1e-3)


@pytest.mark.parametrize(
    "labels",
    [[1, 0], np.array([1, 0], np.uint8), np.array([1.0, 0.0]), [[0, 1], [1, 0]], np.eye(2)[::-1]],
    ids=["list", "uint8", "float ids", "integer one-hot", "reversed float64 one-hot"],
)
@pytest.mark.parametrize("traced", [False, True])
def test_labels_in_any_form_give_the_same_loss(labels, traced):
    loss = losses.softmax_cross_entropy
    values, _ = jax.jit(loss)(LOGITS, np.asarray(labels)) if traced else loss(LOGITS, labels)
    assert_close(values, np.log([4, 2]))


@pytest.mark.parametrize("label", [2, -1, 0.5])
def test_a_bad_label_raises_or_under_jit_gives_nan(label):
    for function in (losses.softmax_cross_entropy, cx.metrics.accuracy):
        with pytest.raises(ValueError, match=f"class label {label}"):
            function(LOGITS, [0, label])
        assert np.isnan(jax.jit(function)(LOGITS, np.array([0, label])).values).tolist() == [0, 1]


def test_an_unsigned_label_is_not_mistaken_for_the_ignored_one():
    labels = np.array([156], np.uint8)
    assert jax.jit(losses.softmax_cross_entropy)(np.zeros((1, 200)), labels).weights == 1


def test_ignored_rows_and_classes_without_mass_do_not_leak():
    logits = jnp.array([[0, 0, -jnp.inf], [jnp.nan] * 3])
    for rows, labels in [(2, np.array([1, -100])), (1, np.array([[0.0, 1.0, 0.0]]))]:
        value, grad = jax.value_and_grad(
            lambda z, labels=labels: losses.softmax_cross_entropy(z, labels).mean()
        )(logits[:rows])
        assert value == pytest.approx(math.log(2))
        assert grad.tolist() == [[0.5, -0.5, 0], [0, 0, 0]][:rows]


def test_a_probability_of_zero_without_mass_costs_nothing():
    p = jnp.array([[0.0, 1.0]])
    for loss in (losses.categorical_cross_entropy, losses.binary_cross_entropy):
        value, grad = jax.value_and_grad(lambda q, loss=loss: loss(q, p).mean())(p)
        assert value == 0
        assert np.isfinite(grad).all()


def test_all_labels_ignored_gives_zero():
    assert losses.softmax_cross_entropy(LOGITS, [-100, -100]).mean() == 0


@pytest.mark.parametrize("name", losses.__all__)
def test_targets_are_never_broadcast(name):
    with pytest.raises(ValueError, match="never broadcast"):
        getattr(losses, name)(np.ones((4, 3)), np.zeros((4, 1), np.int32))


def test_hand_worked_values():
    assert_close(
        losses.sigmoid_binary_cross_entropy([-200.0, 0.0], [1, 1], 2), np.array([400, math.log(4)])
    )
    assert losses.mse([[1, 2]], [[0, 0]], reduce="sum").tolist() == [5]
    assert losses.smooth_l1([[0.5, 2]], [[0, 0]]).tolist() == [[0.125, 1.5]]
    assert losses.smooth_l1([[0.5, 2]], [[0, 0]], per_row=True).tolist() == [2]


def test_accuracy_ignores_rows_and_does_not_hide_nan():
    assert cx.metrics.accuracy([[1, 0], [1, 0], [0, 1]], [0, 1, -100]).mean() == 0.5
    assert np.isnan(cx.metrics.accuracy([[np.nan, 0]], [0]).mean())
    with pytest.raises(ValueError, match="one score per row"):
        cx.metrics.accuracy([[1.0]], [[1]])
