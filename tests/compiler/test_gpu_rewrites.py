"""The rewrites for a GPU are plain JAX, so their numbers can be checked on any device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import context, ops
from ccvjax import layers as L
from ccvjax.layers import batch_norm, dense
from ccvjax.models.resnet import ResidualBlock
from ccvjax.ops.convolution import gpu
from ccvjax.ops.normalize.projected import normalized_product
from tests.support.checks import assert_close, assert_matches, normal
from tests.support.kernels import (
    ON_GPU,
    REFERENCE,
    XLA_FOR_GPU,
    assert_near,
    compile_for_h100,
)
from tests.support.programs import started


def mixed(x):
    x = L.ReLU()(L.BatchNorm()(L.Dense(4)(x)))
    x = L.ReLU()(x + L.Dense(4)(L.GELU()(L.Dense(9)(L.LayerNorm()(x)))))
    return L.Dense(4, False)(L.Swish(0.5)(L.Dense(9, False)(L.RMSNorm()(x))))


def test_a_step_has_the_numbers_of_the_reference(monkeypatch):
    monkeypatch.setattr(dense, "MANY_ROWS", 1)
    x, y = normal(0, 4, 6, 4), np.arange(24).reshape(4, 6) % 4
    program = assert_same_step(L.Repeat(mixed, 2), x, y, 1e-5)
    assert program.explain().count("feed_forward: ") == 2


def assert_same_step(model, x, y, tolerance):
    """The program for a GPU, whose step must be that of the reference."""
    with XLA_FOR_GPU.context():
        program, state = started(model, x)
    with REFERENCE.context():
        plain = started(model, x)[0]
    assert_close(program.step(state, x, y), plain.step(state, x, y), tolerance)
    return program


def test_a_residual_block_has_the_numbers_of_the_reference(monkeypatch):
    monkeypatch.setattr(batch_norm, "pays", lambda x, features: features > x.shape[-1])
    block = ResidualBlock(6, stride=2, bottleneck=2, groups=1, pooled_shortcut=False)
    program = assert_same_step(
        block, normal(0, 4, 5, 6, 3), np.arange(36).reshape(4, 3, 3) % 6, 1e-4
    )
    assert program.explain().count("statistics from the convolution's input") == 2


def test_projections_of_one_input_share_their_gradient(monkeypatch):
    monkeypatch.setattr(dense, "MANY_ROWS", 1)
    x = normal(0, 2, 5, 8).astype(jnp.bfloat16)

    def joined(x, a, b, bias):
        with XLA_FOR_GPU.context(), context.updated(train=True), context.taking_notes() as notes:
            results = dense.together(dense.project(x, a, bias), dense.project(x, b, None))
        assert len(notes.fusions) == 1
        return results

    arrays = normal(1, 8, 3), normal(2, 8, 6), normal(3, 3)
    assert_near(joined, lambda x, a, b, bias: [x @ a + bias, x @ b], x, *arrays)


@pytest.mark.parametrize("offset", [0, 30])
def test_a_product_is_normalised_by_the_statistics_of_its_input(offset):
    rows, inputs = (100_000, 64) if ON_GPU else (200, 4)
    x = (normal(0, 2, rows, inputs) + normal(1, 2, rows, 1) + offset).astype(jnp.bfloat16)

    def formula(x, kernel, scale, bias):
        y = x @ kernel
        return (y - y.mean((0, 1))) / jnp.sqrt(y.var((0, 1)) + 1e-5) * scale + bias

    arrays = x, normal(2, inputs, 16), normal(3, 16), normal(4, 16)
    assert_near(lambda *args: normalized_product(*args, 1e-5)[0], formula, *arrays)
    y = x.astype(np.float64) @ arrays[1]
    moments = jax.jit(lambda *args: normalized_product(*args, 1e-5)[1])(*arrays)
    assert_close(moments, (y.mean((0, 1)), y.var((0, 1))), 2**-9)


@pytest.mark.parametrize(
    ("size", "strides", "padding"), [(7, 2, 3), ((3, 2), (2, 4), "valid"), (3, 3, "same")]
)
def test_a_strided_convolution_of_few_channels(size, strides, padding, monkeypatch):
    monkeypatch.setattr(gpu, "MANY_OUTPUTS", 1)
    x, kernel = normal(0, 2, 13, 15, 3), normal(1, *np.broadcast_to(size, 2), 3, 5)

    def conv(backend):
        return functools.partial(backend.bind(ops.conv), strides=strides, padding=padding)

    with context.taking_notes() as notes:
        assert_near(conv(XLA_FOR_GPU), conv(REFERENCE), *(a.astype("float16") for a in (x, kernel)))
    assert notes.choices[0].lowering == "blocks of pixels"


def test_memory_reduction_still_keeps_a_relu_as_bits():
    x = np.ones((16, 64), np.float32)
    with XLA_FOR_GPU.context():
        program, state = started(L.ReLU(), x, memory_reduction=True)
    tape = jax.eval_shape(program.forward, state, x)[2]
    assert [(bits.shape, bits.dtype) for bits in jax.tree.leaves(tape.residuals)] == [
        ((16, 8), np.uint8)
    ]


def test_a_padded_max_pool_shares_the_gradient_of_ties():
    def pool(backend):
        return lambda x: backend.bind(ops.max_pool)(x, 3, strides=2, padding=1)

    assert_matches(pool(XLA_FOR_GPU), pool(REFERENCE), normal(0, 2, 5, 6, 16).round())


def test_a_bias_has_its_gradient_summed_in_float32():
    x = np.ones((257, 1), jnp.bfloat16)

    def total(bias):
        with XLA_FOR_GPU.context():
            y = L.Dense(1).apply({"params": {"kernel": x[:1], "bias": bias}}, x)
        return y.astype(jnp.float32).sum()

    # bfloat16 has no 257.
    assert jax.grad(total)(np.zeros(1, np.float32)) == 257


def test_a_gate_takes_a_constant_operand():
    value = normal(0, 8).astype(jnp.bfloat16)

    def gated(gate):
        with XLA_FOR_GPU.context():
            return L.SwishMul().apply({}, value, gate)

    gate = normal(1, 8).astype(jnp.bfloat16)
    assert_matches(gated, lambda gate: value * jax.nn.silu(gate), gate, tolerance=2e-2)


@pytest.mark.parametrize("offset", [0, 50])
def test_batch_statistics_in_one_pass_keep_the_precision_of_bfloat16(offset):
    x = (normal(0, 4096, 3) * [1, 2, 0] + offset).astype(jnp.bfloat16)
    _, mean, variance = jax.jit(XLA_FOR_GPU.bind(ops.batch_norm))(x)
    exact = x.astype(np.float64)
    assert_close((mean, variance), (exact.mean(0), exact.var(0)), 2**-9)


def test_relu_on_a_gpu_keeps_nan_and_has_no_gradient_at_zero():
    x = np.float32([-np.inf, -1, 0, 2, np.inf, np.nan])
    with cx.backend(None, platform="cuda"):
        y, pull_back = jax.vjp(functools.partial(L.ReLU().apply, {}), x)
    np.testing.assert_array_equal(y, [0, 0, 0, 2, np.inf, np.nan])
    assert pull_back(np.ones_like(x))[0].tolist() == [0, 0, 0, 1, 1, 0]


@pytest.mark.kernel
def test_no_relu_is_left_to_cudnn_which_may_drop_nan():
    model, x = cx.Sequential([L.Conv(64, 3), L.ReLU()]), np.zeros((8, 16, 16, 64), np.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    text = compile_for_h100(model.apply, variables, x)[0].as_text()
    assert " select(" in text
    assert "kRelu" not in text
    assert "RELU" not in text
