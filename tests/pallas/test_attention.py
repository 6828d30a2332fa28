"""The attention kernels build for their devices. Their values are checked with the operation's."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax import ShapeDtypeStruct as Spec

from ccvjax import ops
from tests.support.kernels import TPU, assert_compiles_for_h100, assert_lowers


def step(q, k, v, sinks=None, segment_ids=None, q_offset=None, **options):
    def loss(q, k, v, sinks):
        given = {"sinks": sinks, "segment_ids": segment_ids, "q_offset": q_offset}
        out = ops.attention(q, k, v, **given, **options, backend="pallas")
        return jnp.square(out).sum()

    return jax.value_and_grad(loss, (0, 1, 2, 3))(q, k, v, sinks)


def shapes(length, depth, value=None, dtype=jnp.bfloat16):
    sizes = (8, depth), (2, depth), (2, value or depth)
    return [Spec((2, length, *size), dtype) for size in sizes]


def every_option(length):
    ids = Spec((2, length), jnp.int32)
    return Spec((8,), jnp.float32), (ids, ids), ids


@pytest.mark.kernel
@pytest.mark.parametrize("depth", [64, 128])
def test_causal_kernels_compile_for_an_h100(depth):
    causal = functools.partial(step, causal=True)
    assert_compiles_for_h100(causal, *shapes(4096, depth), kernels=3)


@pytest.mark.kernel
@pytest.mark.parametrize("depth", [64, 128])
def test_every_option_compiles_for_two_h100s_in_linear_memory(depth):
    length = 16_001
    executable = assert_compiles_for_h100(
        functools.partial(step, causal=True, window=500),
        *shapes(length, depth, dtype=jnp.float16),
        *every_option(length),
        kernels=3,
        devices=2,
        specs=[P("data")] * 3 + [P()] + [P("data")] * 2,
    )
    queries_bytes = length * 8 * depth * 2
    assert executable.memory_analysis().temp_size_in_bytes < 8 * queries_bytes


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("platform", "length", "depth", "value", "dtype"),
    [
        ("cuda", 1, 40, 128, jnp.float16),
        ("tpu", 77, 40, 256, jnp.float32),
        ("tpu", 4096, 128, 64, jnp.bfloat16),
    ],
)
def test_kernels_lower(platform, length, depth, value, dtype):
    windowed = functools.partial(step, causal=True, window=600)
    assert_lowers(windowed, platform, *shapes(length, depth, value, dtype), *every_option(length))


@pytest.mark.kernel
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_kernels_lower_under_transformations(platform):
    @jax.checkpoint
    def loss(q):
        return jnp.square(ops.attention(q, q, q, causal=True, backend="pallas")).sum()

    curvature = jax.grad(lambda q: jnp.square(jax.grad(loss)(q)).sum())
    assert_lowers(jax.vmap(curvature), platform, Spec((3, 1, 256, 2, 64), jnp.bfloat16))


@pytest.mark.kernel
def test_the_tpu_kernels_refuse_heads_that_overflow_vmem():
    with pytest.raises(ValueError, match="MiB of VMEM"):
        jax.eval_shape(TPU.bind(ops.attention), *shapes(128, 4096))
