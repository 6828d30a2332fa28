import jax
import jax.numpy as jnp
from jax import lax

from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.dispatch import Lowering, dispatch
from ccvjax.ops.sharding import varying_like
from tests.support.checks import assert_close, assert_transforms, normal


def reference(x, w, count):
    return jnp.tanh(x @ w) * count


def forward(x, w, count):
    y = lax.map(lambda row: jnp.tanh(row @ w), x)
    # A loop of traced length, which JAX cannot differentiate.
    return lax.fori_loop(0, count, lambda _, s: s + y, varying_like(jnp.zeros(y.shape), y)), y


def backward(args, y, g):
    x, w, count = args
    inner = g * count * (1 - y * y)
    return inner @ w.T, x.T @ inner, None


def tuned(x, w):
    lowering = Lowering("xla", "loop", with_gradient(reference, forward, backward))
    args = (x, w, jnp.int32(2))
    return dispatch("toy", [lowering], args, backend=None, batched=(True, False, False))


def test_a_tuned_lowering_works_under_every_transformation():
    args = normal(0, 4, 3), normal(1, 3, 5)
    assert_transforms(tuned, lambda x, w: reference(x, w, 2), args, (True, False))


def test_a_tuned_lowering_differentiates_twice_inside_a_scan():
    def curvature(f):
        def total(w):
            return lax.scan(lambda x, _: (f(x, w), None), normal(0, 4, 3), length=2)[0].sum()

        return jax.jit(jax.grad(lambda w: (jax.grad(total)(w) ** 2).sum()))(normal(1, 3, 3))

    assert_close(curvature(tuned), curvature(lambda x, w: reference(x, w, 2)))


def test_the_backward_pass_keeps_the_precision_of_the_call():
    def square(x):
        op = with_gradient(
            lambda x: x @ x, lambda x: (x @ x, None), lambda a, _, g: (g @ a[0].T + a[0].T @ g,)
        )
        return op(x).sum()

    def precise(x):
        with jax.default_matmul_precision("highest"):
            return square(x)

    with jax.default_matmul_precision("default"):
        text = jax.jit(jax.value_and_grad(precise)).lower(jnp.ones((2, 2))).as_text()
    assert text.count("[HIGHEST, HIGHEST]") == text.count("dot_general") == 3
