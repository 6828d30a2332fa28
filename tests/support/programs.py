"""Small models and data for tests of the compiler."""

import jax
import numpy as np
import optax

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import normal

KEY = jax.random.key(0)


def examples(rows=12, features=4, classes=3, seed=0):
    x = normal(seed, rows, features)
    return x, x[:, :classes].argmax(-1).astype(np.int32)


def mlp(*extra):
    return cx.Sequential([L.Dense(8, name="body"), *extra, L.Tanh(), L.Dense(3, name="head")])


def started(model, *inputs, **options):
    """A program with cross-entropy and plain SGD unless told otherwise, and its first state."""
    defaults = {"loss": cx.losses.softmax_cross_entropy, "optimizer": optax.sgd(0.1)}
    program = cx.compile(model, *inputs, **{**defaults, **options})
    return program, program.init(KEY)


def scalar_weight(value=1.0, dtype=np.float32, **options):
    """The model `w · x` with `w = value`, whose loss is the mean output unless told otherwise."""
    options = {"loss": lambda outputs, _: outputs, "optimizer": optax.sgd(1.0), **options}
    program = cx.compile(L.Dense(1, use_bias=False), np.ones((1, 1), np.float32), **options)
    return program, program.init(KEY, {"params": {"kernel": np.full((1, 1), value, dtype)}})


def shapes(tree):
    return {path: x.shape for path, x in cx.get_parameters(tree).items()}


def assert_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def transformer_block(width, head_size=16):
    x = cx.Input()
    normed = L.LayerNorm()(x)
    q, k, v = (
        L.Dense(width)(normed).pipe(lambda x: x.reshape(*x.shape[:2], -1, head_size))
        for _ in range(3)
    )
    y = x + L.Attention(causal=True, project_output=True)(q, k, v)
    return cx.Model(x, y + L.Dense(width)(L.GELU()(L.Dense(4 * width)(L.LayerNorm()(y)))))
