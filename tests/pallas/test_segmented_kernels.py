"""Builds the kernels at real sizes, and interprets the schedules that small sizes do not reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from ccvjax import ops
from ccvjax.ops.segmented.routing import run_experts
from tests.support.checks import assert_matches, normal
from tests.support.kernels import (
    GPU,
    ON_GPU,
    REFERENCE,
    TPU,
    XLA,
    assert_compiles_for_h100,
    assert_lowers,
    every_backend,
    kernel_test,
    needs_gpu,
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


@kernel_test()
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


@kernel_test()
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowering_inside_shard_map(platform):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    matmul = jax.shard_map(
        ops.segmented_matmul, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data")
    )
    x, kernels, *_, counts = shapes(32, 128, 128, 2, jnp.bfloat16)
    assert_lowers(jax.grad(lambda *args: matmul(*args).sum(), (0, 1)), platform, x, kernels, counts)


@kernel_test()
@pytest.mark.parametrize(
    ("step", "sizes"),
    [
        (training_step, (1001, 2880, 704, 128, jnp.float16)),
        (mixture_step, (8192, 4096, 14336, 8, jnp.bfloat16)),
    ],
)
def test_h100_compilation(step, sizes):
    assert_compiles_for_h100(step, *shapes(*sizes), kernels=6)


@kernel_test()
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
    monkeypatch.setattr("ccvjax.pallas.segmented.hopper._BAND", 2)
    assert_equals_reference(backend, 64, 704, [5, 1, 10], jnp.float16)


@every_backend(TPU)
def test_a_tight_vmem_budget_cuts_both_axes_of_a_kernel(backend, monkeypatch):
    monkeypatch.setattr("ccvjax.pallas.segmented.tpu.VMEM_BUDGET", 720_000)
    assert_equals_reference(backend, 256, 256, [20, 0, 44], jnp.float32)


def assert_near_float32(backend, f, arrays, dtype):
    """`f` and its gradients for the last of `arrays`. A GPU repeats them, to show races."""

    def passes(backend, dtype):
        @jax.jit
        def run(*arrays):
            with backend.context():
                y, pull_back = jax.vjp(f, *(x.astype(dtype) for x in arrays[:-1]))
            return y, *pull_back(arrays[-1].astype(dtype))

        return lambda: run(*arrays)

    arrays = [jnp.asarray(x, dtype) for x in arrays]
    with jax.default_matmul_precision("highest"):
        expected = passes(REFERENCE, jnp.float32)()
    run = passes(backend, dtype)
    first = run()
    for mine, wanted in zip(first, expected, strict=True):
        assert _gap(mine, wanted) <= 2 * jnp.finfo(dtype).eps
    for _ in range(20 * ON_GPU):
        assert all(_gap(again, mine) == 0 for again, mine in zip(run(), first, strict=True))


@jax.jit
def _gap(actual, expected):
    """The largest difference, as a share of the largest value. It is NaN if either holds one."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return abs(actual - expected).max() / abs(expected).max()


def assert_mixture_is_right(backend, tokens, width, hidden, experts, top_k, clamp, dtype):
    random = np.random.default_rng(0)
    # Uneven, with nothing for the first expert. Every seventh token is padding that holds NaN.
    scores = random.gumbel(size=(tokens, experts)) + np.array([-99, *normal(0, experts - 1)])
    real = np.arange(tokens)[:, None] % 7 > 0
    chosen = np.where(real, np.argsort(-scores)[:, :top_k], experts).astype(np.int32)
    shapes = (experts, width, hidden), (experts, width, hidden), (experts, hidden, width)
    arrays = [
        np.where(real, normal(1, tokens, width), np.nan),
        random.uniform(size=chosen.shape),
        *(normal(seed, *shape) / shape[1] ** 0.5 for seed, shape in enumerate(shapes, 2)),
        normal(5, tokens, width),
    ]

    def mixture(x, weights, *kernels):
        return run_experts(x, jnp.asarray(chosen), weights.astype(jnp.float32), *kernels, clamp)

    assert_near_float32(backend, mixture, arrays, dtype)


@every_backend(GPU)
def test_whole_experts(backend):
    assert_mixture_is_right(backend, 40, 60, 70, 3, 2, None, jnp.bfloat16)


@needs_gpu
@every_backend(GPU, XLA)
@pytest.mark.parametrize(
    "case",
    [
        (4099, 2048, 768, 16, 4, None, jnp.bfloat16),
        (3000, 328, 1000, 70, 3, 9.0, jnp.float16),
        (5, 1024, 512, 32, 2, None, jnp.bfloat16),
    ],
)
def test_large_mixtures(backend, case):
    assert_mixture_is_right(backend, *case)


@needs_gpu
@every_backend(GPU, XLA)
@pytest.mark.parametrize(
    ("rows", "inputs", "features", "experts", "dtype"),
    [(20001, 1024, 1536, 12, jnp.bfloat16), (9000, 704, 300, 200, jnp.float16)],
)
def test_large_products(backend, rows, inputs, features, experts, dtype):
    """Experts serve several runs or none, and the rows left over hold NaN."""
    random = np.random.default_rng(0)
    counts = random.multinomial(rows - 333, random.dirichlet(np.full(2 * experts, 0.5)))
    indices = random.integers(1, experts, len(counts))
    x, g = normal(0, rows, inputs), normal(1, rows, features)
    x[-333:] = g[-333:] = np.nan
    arrays = x, normal(2, experts, inputs, features) / inputs**0.5, g
    assert_near_float32(
        backend, lambda *a: ops.segmented_matmul(*a, counts, indices=indices), arrays, dtype
    )
