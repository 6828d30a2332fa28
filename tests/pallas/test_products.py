"""The dense products' kernel, and the GPU's other forms of the head and the feed-forward pair."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import context, ops
from ccvjax import layers as L
from ccvjax.ops.feed_forward import feed_forward
from ccvjax.ops.head import accelerated
from ccvjax.ops.pointwise import TANH_GELU, Activated
from tests.support.checks import assert_transforms, normal
from tests.support.kernels import (
    GPU,
    ON_GPU,
    XLA_FOR_GPU,
    assert_compiles_for_h100,
    assert_near,
    every_backend,
)

# Rows and two widths. Tiles stick out, and each block takes several. Only a device shows what
# becomes of a chunk beyond an array that is one chunk wide.
SIZES = [(136, 128, 320)] + [(5000, 320, 2752), (8, 64, 64), (4096, 1024, 4096)] * ON_GPU


def narrow(seed, *shape, dtype=jnp.bfloat16):
    return normal(seed, *shape).astype(dtype)


@every_backend(XLA_FOR_GPU, GPU)
@pytest.mark.parametrize(("rows", "inputs", "hidden"), SIZES)
def test_feed_forward(backend, rows, inputs, hidden):
    assert_near(
        functools.partial(backend.bind(feed_forward), activation=TANH_GELU),
        lambda x, up, bias, down: jax.nn.gelu(x @ up + bias) @ down,
        narrow(0, rows, inputs),
        narrow(1, inputs, hidden) / jnp.bfloat16(inputs**0.5),
        normal(2, hidden),
        narrow(3, hidden, inputs),
    )


@pytest.mark.kernel
@pytest.mark.parametrize("layer", [L.GELU(), L.GELU(tanh=True), L.Swish(0.5)])
def test_the_series_of_an_activation_follows_it(layer):
    from ccvjax.pallas.products.epilogues import value_and_slope

    x = np.concatenate([np.linspace(-30, 30, 601), [-1e4, 1e4]]).astype(np.float32)
    with context.taking_notes():
        series = context.origin_of(layer.apply({}, x), Activated).activation.series
    value, slope = jax.jvp(lambda x: layer.apply({}, x), (x,), (np.ones_like(x),))
    np.testing.assert_allclose(value_and_slope(series, x)[0], value, atol=4e-5)
    np.testing.assert_allclose(value_and_slope(series, x)[1], slope, atol=2e-4)


def test_feed_forward_transformations():
    assert_transforms(
        functools.partial(XLA_FOR_GPU.bind(feed_forward), activation=TANH_GELU),
        lambda x, up, bias, down: jax.nn.gelu(x @ up + bias) @ down,
        (normal(0, 4, 2), normal(1, 2, 3), normal(2, 3), normal(3, 3, 2)),
        (True, False, False, False),
    )


@every_backend(XLA_FOR_GPU, GPU)
@pytest.mark.parametrize(("rows", "features", "classes"), SIZES)
def test_the_head_with_labels_near_and_far_below_the_peak(
    backend, rows, features, classes, monkeypatch
):
    monkeypatch.setattr(accelerated, "_CHUNK_BYTES", 0)
    monkeypatch.setattr(accelerated, "_FEWEST_ROWS", max(rows // 3, 16))
    # Only the last chunk has a label whose exponentials would overflow.
    labels, bias = np.arange(rows) % (classes - 2), normal(2, classes - 1)
    labels[-1], bias[-1] = classes - 2, -200

    def formula(hidden, kernel, bias):
        return -jax.nn.log_softmax(hidden @ kernel + bias)[np.arange(rows), labels]

    assert_near(
        lambda h, k, b: backend.bind(ops.linear_cross_entropy)(h, k, labels, bias=b),
        formula,
        narrow(0, rows, features),
        normal(1, features, classes - 1) / features**0.5,
        bias,
    )


@pytest.mark.kernel
def test_a_step_compiles_for_an_h100():
    model = cx.Sequential([L.Dense(960), L.GELU(), *map(L.Dense, (192, 3001))])
    x, y = jax.ShapeDtypeStruct((4, 1002, 192), jnp.bfloat16), np.zeros((4, 1002), np.int32)
    program = cx.compile(model, x, loss=cx.losses.softmax_cross_entropy, optimizer=optax.sgd(1.0))
    state = jax.eval_shape(program.init, jax.random.key(0))
    assert_compiles_for_h100(program.step, state, x, y, kernels=3)
