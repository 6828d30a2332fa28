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


def test_binary_cross_entropy_has_every_slope_at_hard_and_soft_targets():
    p, t = np.float32([1e-20, 0.3, 0.3, 0.3, 0.999]), np.float32([1, 0, 0.4, 1, 0])

    def total(p, t):
        return losses.binary_cross_entropy(p, t, pos_weight=2).sum()

    to_p, to_t = jax.jit(jax.grad(total, (0, 1)))(p, t)
    mixed = jax.jit(jax.grad(lambda t: jax.grad(total)(p, t)[1:].sum()))(t)
    p, t = np.float64(p), np.float64(t)
    assert_close((to_p, to_t), ((1 - t) / (1 - p) - 2 * t / p, np.log(1 - p) - 2 * np.log(p)))
    assert_close(mixed[1:], (-1 / (1 - p) - 2 / p)[1:])


@pytest.mark.parametrize("target", [0, 0.25, 1])
def test_the_loss_on_logits_keeps_its_relative_precision_in_both_tails(target):
    z = np.float32([-60, -20, -1, 0, 3, 20, 60])

    def loss(z):
        return losses.sigmoid_binary_cross_entropy(z, np.full(z.shape, target), pos_weight=2)

    results = jax.jit(lambda z: jax.jvp(loss, (z,), (jnp.ones_like(z),)))(z)
    z, yes, no = np.float64(z), 2 * target, 1 - target
    values = yes * np.logaddexp(0, -z) + no * np.logaddexp(0, z)
    np.testing.assert_allclose(
        results, (values, no / (1 + np.exp(-z)) - yes / (1 + np.exp(z))), 2e-6
    )


def test_an_infinite_logit_costs_nothing_only_on_the_right_side():
    z, t = [np.inf, -np.inf, np.inf, -np.inf, np.nan], [1, 0, 0, 0.5, 1]
    loss = losses.sigmoid_binary_cross_entropy(z, t)
    np.testing.assert_array_equal(loss, [0, 0, np.inf, np.inf, np.nan])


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
