"""Builds the kernels at real sizes, and interprets the schedules that small sizes do not reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from ccvjax import ops
from ccvjax.ops.segmented.routing import run_experts
from tests.support.checks import assert_matches, normal
from tests.support.experts import assert_mixture_is_right
from tests.support.kernels import (
    GPU,
    REFERENCE,
    TPU,
    assert_compiles_for_h100,
    assert_lowers,
    every_backend,
)


def training_step(x, gate_kernels, up_kernels, down_kernels, weights, counts):
    def loss(x, gate_kernels, up_kernels, down_kernels, weights):
        options = {"route_weights": weights, "clamp": 7.0}
        hidden = ops.segmented_swiglu(x, gate_kernels, up_kernels, counts, **options)
        return jnp.square(ops.segmented_matmul(hidden, down_kernels, counts)).sum()

    return jax.grad(loss, range(5))(x, gate_kernels, up_kernels, down_kernels, weights)


def mixture_step(x, gate_kernels, up_kernels, down_kernels, weights, counts):
    chosen = jnp.resize(counts, (len(x), 1))

    def loss(x, weights, *kernels):
        return jnp.square(run_experts(x, chosen, weights[:, None], *kernels, 7.0)).sum()

    return jax.grad(loss, range(5))(x, weights, gate_kernels, up_kernels, down_kernels)


def shapes(rows, width, hidden, experts, dtype):
    widening = (experts, width, hidden)
    operands = (rows, width), widening, widening, (experts, hidden, width)
    return [
        *(jax.ShapeDtypeStruct(shape, dtype) for shape in operands),
        jax.ShapeDtypeStruct((rows,), jnp.float32),
        jax.ShapeDtypeStruct((experts,), jnp.int32),
    ]


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("platform", "sizes"),
    [
        ("cuda", (3, 5, 7, 2, jnp.bfloat16)),
        ("tpu", (3, 5, 7, 2, jnp.float32)),
        ("tpu", (8192, 4096, 14336, 8, jnp.bfloat16)),
        ("tpu", (65536, 2880, 2880, 32, jnp.float32)),
    ],
)
def test_lowering(platform, sizes):
    assert_lowers(training_step, platform, *shapes(*sizes))


@pytest.mark.kernel
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowering_inside_shard_map(platform):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    matmul = jax.shard_map(
        ops.segmented_matmul, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data")
    )
    x, kernels, *_, counts = shapes(32, 128, 128, 2, jnp.bfloat16)
    assert_lowers(jax.grad(lambda *args: matmul(*args).sum(), (0, 1)), platform, x, kernels, counts)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("step", "sizes"),
    [
        (training_step, (1001, 2880, 704, 128, jnp.float16)),
        (mixture_step, (8192, 4096, 14336, 8, jnp.bfloat16)),
    ],
)
def test_h100_compilation(step, sizes):
    assert_compiles_for_h100(step, *shapes(*sizes), kernels=6)


@pytest.mark.kernel
def test_inference_divides_its_rows_among_h100s():
    x, kernels, _, _, weights, counts = shapes(4096, 2048, 768, 64, jnp.bfloat16)

    def swiglu(x, kernels, weights, counts):
        return ops.segmented_swiglu(x, kernels, kernels, counts, route_weights=weights)

    specs = P("data"), P(), P("data"), P()
    assert_compiles_for_h100(swiglu, x, kernels, weights, counts, devices=4, specs=specs)


def assert_equals_reference(backend, inputs, features, counts, dtype):
    x = jnp.asarray(np.sign(normal(0, sum(counts), inputs)), dtype)
    kernels = jnp.asarray(np.sign(normal(1, len(counts), inputs, features)), dtype)

    def on(backend):
        return lambda x, kernels: backend.bind(ops.segmented_matmul)(x, kernels, counts)

    assert_matches(on(backend), on(REFERENCE), x, kernels, tolerance=2e-3)


@every_backend(GPU)
def test_more_row_tiles_than_a_band(backend, monkeypatch):
    monkeypatch.setattr("ccvjax.pallas.segmented.gpu._KERNEL_BYTES", 0)
    monkeypatch.setattr("ccvjax.pallas.segmented.gpu._BAND_BYTES", 0)
    monkeypatch.setattr("ccvjax.pallas.segmented.gpu._LEAST_BAND", 2)
    assert_equals_reference(backend, 64, 704, [5, 1, 10], jnp.float16)


@every_backend(TPU)
def test_a_tight_vmem_budget_cuts_both_axes_of_a_kernel(backend, monkeypatch):
    monkeypatch.setattr("ccvjax.pallas.segmented.tpu.VMEM_BUDGET", 720_000)
    assert_equals_reference(backend, 256, 256, [20, 0, 44], jnp.float32)


@every_backend(GPU)
def test_whole_experts(backend):
    assert_mixture_is_right(backend, 24, 128, 70, 3, 2, None, jnp.bfloat16)
