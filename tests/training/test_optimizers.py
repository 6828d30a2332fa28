import jax.numpy as jnp
import optax
import pytest

from ccvjax.training import optimizers


def weights_after_two_steps(optimizer):
    """From w = 8, with a gradient of 4 both times."""
    w, weights = jnp.float32(8), []
    state = optimizer.init(w)
    for _ in range(2):
        update, state = optimizer.update(jnp.float32(4), state, w)
        w = optax.apply_updates(w, update)
        weights.append(float(w))
    return weights


def test_dampening_also_holds_back_the_first_step():
    # m = ¼·(4 + 4) = 2, then ½·2 + ¼·(4 + 3) = 2.75.
    optimizer = optimizers.sgd(1.0, 0.5, dampening=0.75, weight_decay=0.5)

    assert weights_after_two_steps(optimizer) == [6, 3.25]


def test_nesterov_decays_only_through_the_momentum():
    # m = 8 and the step is 4 + 4; then m = 4 + 4 + 0 and the step is the same, at half the rate.
    optimizer = optimizers.sgd(lambda step: 1 / (1 + step), 0.5, weight_decay=0.5, nesterov=True)

    assert weights_after_two_steps(optimizer) == [0, -4]


def test_hyperparameters_can_be_injected():
    injected = optax.inject_hyperparams(optimizers.sgd)(1.0, 0.5, dampening=0.75, weight_decay=0.5)

    assert weights_after_two_steps(injected) == [6, 3.25]


def test_nesterov_refuses_dampening():
    with pytest.raises(ValueError, match=r"needs dampening=0, got 0\.1"):
        optimizers.sgd(1.0, 0.9, dampening=0.1, nesterov=True)


def test_without_dampening_or_nesterov_decay_it_is_optax():
    decayed = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.25, 0.5))
    pairs = [
        (optimizers.sgd(0.25, 0.5, weight_decay=0.5), decayed),
        (optimizers.sgd(0.25, 0.5, nesterov=True), optax.sgd(0.25, 0.5, nesterov=True)),
    ]

    for ours, theirs in pairs:
        assert weights_after_two_steps(ours) == weights_after_two_steps(theirs)
