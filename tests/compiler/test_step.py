import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close, normal
from tests.support.programs import KEY, assert_equal, examples, mlp, scalar_weight, started

X, Y = examples()
ONE = np.ones((1, 1), np.float32)


@pytest.fixture(scope="module")
def plain():
    return started(mlp(), X, metrics={"accuracy": cx.metrics.accuracy})


def test_a_step_is_one_update_worked_in_numpy():
    program, state = started(L.Dense(3), X)
    kernel = np.asarray(state.params["kernel"], np.float64)
    p = np.exp(X @ kernel) / np.exp(X @ kernel).sum(-1, keepdims=True)
    error = (p - np.eye(3)[Y]) / len(X)
    new, metrics = program.step(state, X, Y)
    assert_close(metrics, {"loss": -np.log(p[range(len(X)), Y]).mean()})
    assert_close(new.params, {"kernel": kernel - 0.1 * X.T @ error, "bias": -0.1 * error.sum(0)})
    assert (state.step, new.step) == (0, 1)


def test_arrays_as_users_bring_them_give_the_same_step(plain):
    program, state = plain
    x = np.abs(X * 20).astype(np.uint8)
    expected = program.step(state, x.astype(np.float32), Y)
    forms = [
        (x.astype(np.float64), Y.astype(np.int64)),
        (x, Y.astype(np.uint8)),
        (x.astype(float).tolist(), Y.tolist()),
        (np.asfortranarray(x.astype(">f4")), np.repeat(Y, 2)[::2]),
    ]
    for form in forms:
        assert_close(program.step(state, *form), expected, 1e-6)


def test_bad_batches_name_their_cause(plain):
    program, state = plain
    cases = [
        (X, Y[:5], r"same length.*float32\[12, 4\].*int32\[5\]"),
        (X, Y[:, None], "never broadcast"),
        (X[:0], Y[:0], "batch is empty"),
        (X, None, "no targets came"),
        (X[:, :3], Y, r'Dense "body", given float32\[12, 3\]'),
        ((X, X), Y, "compiled for the inputs"),
        (X, np.full(12, 2**32 + 1), "4294967297 does not fit"),
    ]
    for x, y, message in cases:
        with pytest.raises(ValueError, match=message):
            program.step(state, x, y)
    assert np.isnan(program.step(state, X, Y + 1)[1]["loss"])


def test_a_users_loss_cannot_pair_every_output_with_every_target():
    program, state = started(L.Dense(1), X, loss=lambda out, y: ((out - y) ** 2).mean())
    with pytest.raises(ValueError, match="differ in rank"):
        program.step(state, X, X[:, 0])


def test_methods_work_under_jit_and_new_shapes_keep_the_state(plain):
    program, state = plain

    def whole(key, x, y):
        state, metrics = program.step(program.init(key), x, y)
        return program.predict(state, x[:5]), metrics

    assert_close(jax.jit(whole)(KEY, X, Y), whole(KEY, X, Y))
    assert program.output_spec.shape == (12, 3)
    assert program.predict(state, X[:5]).shape == (5, 3)


def test_predict_keeps_its_checks_once_it_has_seen_jax_arrays():
    a, b = jnp.int32([3, 4]), jnp.int32([1, 1])
    program = cx.compile(lambda a, b: a - b, a, b)
    state = program.init(KEY)
    for _ in range(2):
        assert program.predict(state, (a, b)).tolist() == [2, 3]
    assert jax.jit(lambda: program.predict(state, (b, a)))().tolist() == [-2, -3]
    with pytest.raises(ValueError, match="does not fit int32"):
        program.predict(state, (a, np.int64([2**40, 0])))
    with pytest.raises(ValueError, match="Pass several inputs as a tuple"):
        program.predict(state, a)
    with pytest.raises(TypeError, match="Expected a State"):
        program.predict(state.variables, (a, b))


def test_shapes_that_keep_changing_warn_once():
    program, state = started(jnp.tanh, X)
    with pytest.warns(UserWarning, match="set of input shapes") as caught:
        for rows in [*range(1, 12), 1, 2]:
            program.predict(state, X[:rows])
    assert len(caught) == 1


def test_nothing_is_invalidated_unless_donated(plain):
    program, state = plain
    program.step(state, X, Y)
    assert not any(x.is_deleted() for x in jax.tree.leaves(state))
    donating, _ = started(mlp(), X, donate=True)
    own = donating.init(KEY, state.variables)
    donating.step(own, X, Y)
    assert own.params["head"]["kernel"].is_deleted()
    assert not state.params["head"]["kernel"].is_deleted()


def test_named_and_weighted_terms_are_each_a_mean_and_are_added():
    def loss(out, weights):
        return {"first": (out[:, 0], weights), "second": 2 * out}

    program, state = scalar_weight(loss=loss)
    new, metrics = program.step(state, [[1.0], [5.0], [3.0]], [3.0, 1.0, 0.0])
    assert_close(metrics, {"first": 2.0, "second": 6.0, "loss": 8.0})
    assert_close(new.params["kernel"], np.array([[-7.0]]))


class Reporting(nn.Module):
    @nn.compact
    def __call__(self, x):
        w = self.param("w", nn.initializers.ones, ())
        cx.add_loss("penalty", w**2)
        cx.add_metric("size", x)
        self.sow("log", "x", x)
        return x + 1


@pytest.mark.parametrize("checkpoint", [None, True])
def test_reports_pass_through_repeat_and_checkpoints(checkpoint):
    model = cx.Sequential([Reporting(), L.Repeat(Reporting(), 2)], checkpoint=checkpoint)
    program, state = started(model, ONE, loss=None)
    new, metrics = program.step(state, ONE)
    assert_close(metrics, {"penalty": 3.0, "loss": 3.0, "size": 2.0})
    assert_close(np.hstack(jax.tree.leaves(new.params)), np.full(3, 0.8))
    assert jax.tree.structure(new) == jax.tree.structure(state)


def test_two_terms_cannot_have_one_name():
    program, state = started(Reporting(), ONE, loss=None, metrics={"size": lambda out, _: out})
    with pytest.raises(ValueError, match=r"\['size'\] are each used for two"):
        program.step(state, ONE)


def test_bfloat16_compute_keeps_parameters_and_losses_in_float32(plain):
    seen = []
    program, state = started(
        mlp(lambda x: seen.append(x.dtype) or x), X, dtype=jnp.bfloat16, optimizer=optax.adam(0.1)
    )
    new, metrics = program.step(state, X, Y)
    assert set(seen) == {jnp.dtype(jnp.bfloat16)}
    floats = [x for x in jax.tree.leaves((new, metrics)) if x.dtype.kind not in "iu"]
    assert {x.dtype.name for x in floats} == {"float32"}
    assert_close(metrics["loss"], plain[0].step(plain[1], X, Y)[1]["loss"], 0.02)


def test_a_16_bit_parameter_does_not_stall_and_can_be_replaced():
    program, state = scalar_weight(1.0, jnp.bfloat16, optimizer=optax.adam(1e-3))
    state, _ = program.fit(state, (np.ones((1000, 1), np.float32), None), batch_size=1)
    assert state.params["kernel"].dtype == jnp.bfloat16
    assert abs(float(state.params["kernel"][0, 0])) < 0.01
    state = state.replace(params=cx.set_parameters(state.params, {"kernel": [[4.0]]}))
    assert program.step(state, ONE)[0].params["kernel"] == 4


def test_microbatches_weigh_rows_and_not_parts():
    program, state = scalar_weight(loss=lambda out, real: (out[:, 0], real), microbatches=2)
    x, real = [[4.0], [0], [9], [0], [9], [0]], [1, 1, 0, 1, 0, 1]
    new, metrics = program.step(state, x, real)
    assert (metrics["loss"], new.params["kernel"]) == (1, 0)


@pytest.mark.parametrize("microbatches", [5, 20])
def test_uneven_microbatches_give_the_whole_batchs_step(microbatches):
    def loss(out, y):
        confident = out.max(-1) > 0.3
        return {
            "sure": (out[:, 0], confident),
            "mean": out.mean(),
            "ce": cx.losses.softmax_cross_entropy(out, y),
        }

    labels = np.where(np.arange(12) % 4, Y, -100)
    options = {"loss": loss, "clip_norm": 0.1, "metrics": {"accuracy": cx.metrics.accuracy}}
    whole, state = started(mlp(Reporting()), X, **options)
    parts, _ = started(mlp(Reporting()), X, microbatches=microbatches, **options)
    assert_close(parts.step(state, X, labels), whole.step(state, X, labels), 1e-5)


def test_clipping_scales_by_one_global_norm():
    optimizers = {"kernel": optax.sgd(1.0), "bias": optax.sgd(2.0)}
    program, _ = started(
        L.Dense(1), ONE, loss=lambda out, _: 3 * out, optimizer=optimizers, clip_norm=1.0
    )
    state = program.init(KEY, {"params": {"kernel": 0 * ONE, "bias": np.zeros(1)}})
    new, metrics = program.step(state, ONE * 4 / 3)
    assert metrics["grad_norm"] == pytest.approx(5)
    assert_close(new.params, {"kernel": -0.8 * ONE, "bias": np.array([-1.2])})


def test_several_inputs_and_pytrees():
    def model(pair, shift):
        return pair["a"] * pair["b"] + shift

    program = cx.compile(model, {"a": X, "b": X}, jax.ShapeDtypeStruct((4,), np.float32))
    out = program.predict(program.init(KEY), ({"a": X, "b": X.tolist()}, [1.0, 2, 3, 4]))
    assert_close(out, X * X + [1, 2, 3, 4])


class Counting(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        seen = self.variable("cache", "seen", jnp.zeros, ())
        if self.is_mutable_collection("cache") and not self.is_initializing():
            seen.value += 1
        return x + seen.value + (nn.Dense(1)(x) if train else 0)


def test_predict_can_update_a_collection_and_training_only_layers_get_weights():
    program, state = started(Counting(), ONE)
    assert "Dense_0" in state.params
    out, new = program.predict(state, ONE, mutable=["cache"])
    assert (out, new.collections["cache"]["seen"], program.predict(state, ONE)) == (2, 1, 1)


def test_each_step_draws_new_noise_and_the_same_state_the_same():
    program, state = started(L.Dropout(0.5), normal(0, 1, 64), loss=lambda out, _: out)
    second, first_metrics = program.step(state, normal(0, 1, 64))
    assert_equal(program.step(state, normal(0, 1, 64))[1], first_metrics)
    assert program.step(second, normal(0, 1, 64))[1]["loss"] != first_metrics["loss"]


def test_a_program_says_what_it_lacks(plain):
    _, state = plain
    with pytest.raises(ValueError, match="optimizer="):
        started(mlp(), X, optimizer=None)[0].step(state, X, Y)
    with pytest.raises(ValueError, match="loss="):
        started(mlp(), X, loss=None)[0].step(state, X, Y)
    with pytest.raises(TypeError, match="optax transformation"):
        started(mlp(), X, optimizer=optax.adam)
