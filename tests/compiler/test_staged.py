import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close, normal
from tests.support.programs import assert_equal, examples, mlp, scalar_weight, started

X, Y = examples()
loss_gradient = jax.jit(jax.grad(lambda out, y: cx.losses.softmax_cross_entropy(out, y).mean()))


def penalised(x):
    cx.add_loss("penalty", x**2)
    return x


@pytest.fixture(scope="module")
def noisy():
    return started(mlp(L.BatchNorm(), L.Dropout(0.3), penalised), X, optimizer=optax.sgd(0.1, 0.9))


def test_the_stages_equal_steps_with_noise_statistics_and_added_losses(noisy):
    program, staged = noisy
    whole = staged
    for _ in range(2):
        whole, metrics = program.step(whole, X, Y)
        staged, outputs, tape = program.forward(staged, X)
        staged, _ = program.backward(staged, tape, loss_gradient(outputs, Y))
        staged = program.apply_gradients(staged)
    assert_close(staged, whole, 1e-5)
    assert_close(tape.metrics["penalty"], metrics["penalty"])


def test_gradients_add_up_until_applied():
    program, state = scalar_weight(2.0)
    assert program.apply_gradients(state) is state
    for x in (3.0, 4.0):
        state, _, tape = program.forward(state, [[x]])
        state, input_grads = program.backward(state, tape)
    assert (state.grads["kernel"], input_grads) == (7, 2)
    state = program.apply_gradients(state)
    assert (state.params["kernel"], state.grads, state.step) == (-5, None, 1)
    assert program.apply_gradients(state, {"kernel": [[1.0]]}).params["kernel"] == -6


def test_backward_has_no_second_forward_and_skips_what_is_not_wanted():
    program, state = started(mlp(), X)
    state, outputs, tape = program.forward(state, X)

    def products(**options):
        backward = jax.jit(lambda *args: program.backward(*args, **options))
        return backward.lower(state, tape, outputs).as_text().count("dot_general")

    assert (products(), products(inputs=False), products(params=False)) == (4, 3, 2)
    assert program.backward(state, tape, params=False)[0].grads is None
    kernel = state.params["head"]["kernel"]
    assert tape.params["head"]["kernel"] is kernel
    assert all(x.shape != kernel.shape for x in jax.tree.leaves(tape.residuals))


def test_chosen_inputs_get_gradients_and_integers_none():
    program, state = started(lambda a, b, n: a * b * n, X, X, Y[:, None])
    state, _, tape = program.forward(state, (X, 2 * X, Y[:, None]))
    assert_close(program.backward(state, tape)[1], (2 * X * Y[:, None], X * Y[:, None], None))
    assert_close(program.backward(state, tape, inputs=[1])[1], (None, X * Y[:, None], None))


def test_gradients_of_the_wrong_shape_are_refused(noisy):
    program, state = noisy
    state, _, tape = program.forward(state, X)
    with pytest.raises(
        ValueError, match=r"gave float32\[12, 3\], but output_grads is float32\[5, 3\]"
    ):
        program.backward(state, tape, np.ones((5, 3)))
    with pytest.raises(ValueError, match="missing: head/kernel"):
        program.apply_gradients(state, {"body": state.params["body"]})


def test_apply_is_the_model_as_one_function(noisy):
    program, state = noisy
    outputs, collections = program.apply(state.variables, X, train=True, key=state.key)
    new, expected, _ = program.forward(state, X)
    assert_close((outputs, collections), (expected, new.collections))
    assert_equal(program.apply(state.variables, X), (program.predict(state, X), state.collections))


def test_a_gan_with_a_gradient_penalty_from_two_programs():
    generator, g = started(L.Dense(4), X, loss=None)
    critic, d = started(
        cx.Sequential([L.Dense(6, name="a"), L.Tanh(), L.Dense(1, name="b")]), X, loss=None
    )
    noise = normal(5, 12, 4)

    def critic_loss(score, params, fake):
        slope = jax.grad(lambda x: score(params, x).sum())((X + fake) / 2)
        penalty = ((jnp.linalg.norm(slope, axis=-1) - 1) ** 2).mean()
        return score(params, fake).mean() - score(params, X).mean() + 10 * penalty

    @jax.jit
    def with_programs(g, d):
        g, fake, g_tape = generator.forward(g, noise)
        grads = jax.grad(critic_loss, 1)(
            lambda p, x: critic.apply({"params": p}, x)[0], d.params, fake
        )
        d = critic.apply_gradients(d, grads)
        d, scores, d_tape = critic.forward(d, fake)
        d, to_fake = critic.backward(d, d_tape, -jnp.ones_like(scores) / 12, params=False)
        g, _ = generator.backward(g, g_tape, to_fake, inputs=False)
        return generator.apply_gradients(g).params, d.params

    @jax.jit
    def by_hand(g, d):
        def dense(p, x):
            return x @ p["kernel"] + p["bias"]

        def score(p, x):
            return dense(p["b"], jnp.tanh(dense(p["a"], x)))

        def descend(params, grads):
            return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

        d = descend(d, jax.grad(critic_loss, 1)(score, d, dense(g, noise)))
        return descend(g, jax.grad(lambda g: -score(d, dense(g, noise)).mean())(g)), d

    assert_close(with_programs(g, d), by_hand(g.params, d.params))
