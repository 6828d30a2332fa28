"""The rewrites for a GPU are plain JAX, so their numbers can be checked on any device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import layers as L
from ccvjax import ops
from ccvjax.layers import dense
from tests.support.checks import assert_close, assert_matches, assert_transforms, normal
from tests.support.kernels import REFERENCE, XLA_FOR_GPU
from tests.support.programs import started


def mixed(x):
    x = L.ReLU()(L.BatchNorm()(L.Dense(4)(x)))
    x = L.ReLU()(x + L.Dense(4)(L.GELU()(L.Dense(9)(L.LayerNorm()(x)))))
    return L.Dense(4, False)(L.Swish(0.5)(L.Dense(9, False)(L.RMSNorm()(x))))


def test_a_step_has_the_numbers_of_the_reference(monkeypatch):
    monkeypatch.setattr(dense, "MANY_ROWS", 1)
    x, y = normal(0, 4, 6, 4), np.arange(24).reshape(4, 6) % 4
    with XLA_FOR_GPU.context():
        program, state = started(L.Repeat(mixed, 2), x)
    with REFERENCE.context():
        plain = started(L.Repeat(mixed, 2), x)[0]
    assert program.explain().count("feed_forward: ") == 2
    assert "standardised first" in program.explain()
    assert_close(program.step(state, x, y), plain.step(state, x, y), 1e-5)


def test_memory_reduction_still_keeps_a_relu_as_bits():
    x = np.ones((16, 64), np.float32)
    with XLA_FOR_GPU.context():
        program, state = started(L.ReLU(), x, memory_reduction=True)
    tape = jax.eval_shape(program.forward, state, x)[2]
    assert [(bits.shape, bits.dtype) for bits in jax.tree.leaves(tape.residuals)] == [
        ((16, 8), np.uint8)
    ]


def test_the_standardised_norm_under_transformations():
    assert_transforms(
        XLA_FOR_GPU.bind(ops.layer_norm),
        lambda x, scale, bias: jax.nn.standardize(x) * scale + bias,
        (normal(0, 4, 5), normal(1, 5), normal(2, 5)),
        (True, False, False),
    )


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
