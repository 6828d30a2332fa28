"""Users' own modules, losses and states, in the ways that Flax and JAX allow them."""

import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close
from tests.support.programs import KEY, assert_equal, examples, mlp, scalar_weight, started

X, Y = examples()
entropy = cx.losses.softmax_cross_entropy


def test_a_model_applied_inside_another_has_its_own_settings_and_paths():
    backbone = cx.Sequential([L.Dense(4), L.BatchNorm(), L.Dropout(0.5)], trainable=False)
    variables = jax.jit(backbone.init)(KEY, X)
    features = backbone.apply(variables, X)

    def loss(outputs, _):
        return outputs.sum(-1) + backbone.apply(variables, X).sum(-1)

    model = cx.Sequential([lambda x: backbone.apply(variables, x), L.Dense(1)])
    program, state = started(model, X, loss=loss, optimizer=optax.sgd(1.0))
    kernel = state.params["Dense_0"]["kernel"]
    new, metrics = program.step(state, X)
    assert_close(new.params["Dense_0"]["kernel"], kernel - features.mean(0)[:, None])
    assert_close(metrics["loss"], ((features @ kernel)[:, 0] + features.sum(-1)).mean())


class Told(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return x + (1 if train else 0)

    def encode(self, *xs, train=False):
        return xs[0] + train


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (Told().encode, 1),
        (nn.remat(Told, static_argnums=(2,))(), 1),
        (lambda x, y=0, deterministic=True: x + (not deterministic), 1),
        (functools.partial(lambda x, train: x + train, train=False), 0),
    ],
    ids=["method", "remat", "later argument", "fixed"],
)
def test_the_mode_reaches_every_kind_of_callable(layer, expected):
    assert cx.Sequential([layer]).apply({}, np.zeros(1), train=True) == expected


def test_a_jitted_module_stays_frozen_in_a_second_program():
    model = cx.Sequential([nn.jit(L.Dense)(4, trainable=False, name="a"), L.Dense(3)])
    for _ in range(2):
        assert "15 are trainable" in cx.compile(model, X).summary()


def test_a_loss_that_a_users_scan_would_drop_is_an_error():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            cx.add_loss("size", x**2)
            return nn.Dense(4)(x), None

    loop = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
    program, state = started(lambda x: loop()(x, None)[0], X)
    with pytest.raises(ValueError, match=r'"size" would be lost.*variable_axes'):
        program.step(state, X, Y)


def test_predict_returns_what_was_sown():
    class Probing(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("probe", "x", x)
            return x

    program, state = started(Probing(), X)
    assert_equal(program.predict(state, X, mutable="probe")[1].collections["probe"]["x"][-1], X)


def test_a_partitioning_box_is_no_part_of_a_path():
    init = nn.with_partitioning(nn.initializers.ones, (None, None))
    groups = {"*/kernel": optax.set_to_zero(), "*": optax.sgd(1.0)}
    program, state = started(mlp(nn.Dense(8, kernel_init=init)), X, optimizer=groups)
    new, _ = program.step(state, X, Y)
    assert (cx.get_parameters(new.params)["Dense_0/kernel"] == 1).all()


def test_a_built_in_loss_takes_further_weights_and_arithmetic():
    logits = np.log(np.array([[0.5, 0.5], [0.25, 0.75], [0.1, 0.9]], np.float32))

    def loss(out, labels):
        own = entropy(out, labels)
        return {"masked": (own, jnp.array([1, 3, 1])), "shifted": own / 2 + 1}

    program, state = started(lambda x: x, logits, loss=loss)
    metrics = program.step(state, logits, [0, 0, -100])[1]
    assert_close((metrics["masked"], metrics["shifted"]), (7 * np.log(2) / 4, 0.75 * np.log(2) + 1))
    with pytest.raises(TypeError, match="as a dict"):
        entropy(logits, [0, 0, 0]) + entropy(logits, [1, 1, 1])


def test_microbatches_keep_the_gradient_through_learned_weights():
    def loss(out, _):
        return out[:, 0] ** 2, jax.nn.sigmoid(out[:, 1])

    (whole, state), (parts, _) = (started(L.Dense(2), X, loss=loss, microbatches=n) for n in (1, 3))
    assert_close(parts.step(state, X), whole.step(state, X), 1e-5)


def test_a_norm_that_overflows_is_no_silent_step_of_zero():
    program, state = started(L.Dense(2), X, loss=lambda out, _: out, clip_norm=1.0)
    assert np.isnan(program.step(state, X * 1e30)[0].params["kernel"]).all()


def test_gradients_are_matched_to_outputs_by_name():
    program, state = started(lambda x: {"mean": x, "logvar": 10 * x}, X)
    state, _, tape = program.forward(state, X)
    assert_close(program.backward(state, tape, {"mean": X, "logvar": 0 * X})[1], X)
    with pytest.raises(ValueError, match="same form"):
        program.backward(state, tape, (X, 0 * X))


@pytest.mark.parametrize("devices", [None, 2])
def test_a_state_may_be_given_any_key_step_and_placement(devices):
    program, state = started(mlp(L.Dropout(0.5)), X, devices=devices)
    elsewhere = jax.device_put(jax.device_get(state.params), jax.devices()[-1 if devices else 0])
    changed = state.replace(key=jax.random.wrap_key_data(state.key), step=0, params=elsewhere)
    assert_close(program.step(changed, X, Y), program.step(state, X, Y), 1e-6)
    assert program.apply_gradients(state, elsewhere).step == 1


def test_training_works_in_64_bits():
    with jax.enable_x64():
        program, state = scalar_weight(1.0, np.float64)
        assert program.step(state, [[1e-12]])[0].params["kernel"] == 1 - 1e-12


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_batches_read_before_a_loader_fails_are_not_lost(error):
    def loader():
        yield from [(X, Y)] * 5
        raise error

    program, state = started(mlp(), X)
    try:
        state, _ = program.fit(state, loader())
    except OSError as caught:
        state = caught.state
    assert state.step == 5


def test_single_examples_are_not_taken_for_batches():
    program, state = started(mlp(), X)
    with pytest.raises(ValueError, match="single examples"):
        program.fit(state, list(zip(X, Y, strict=True)), batch_size=4)


def test_fit_accepts_the_budget_that_compile_did_and_its_error_can_be_pickled():
    options = {"optimizer": optax.adam(0.1), "donate": True}
    limit = started(mlp(), X, **options)[0].memory()
    program, state = started(mlp(), X, memory_budget=limit, **options)
    with pytest.raises(cx.TrainingError) as caught:
        program.fit(state, [(X, Y), (X * np.nan, Y)])
    assert pickle.loads(pickle.dumps(caught.value)).state.step == 1
