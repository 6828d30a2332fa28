"""The precision of each hot operation, in float32 and in 16 bits.

A GPU can multiply float32 as TF32. Only products that the user wrote may, if allowed.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import ops
from ccvjax.training.updates import global_norm
from tests.support.checks import normal
from tests.support.kernels import needs_gpu

pytestmark = needs_gpu

# TF32 keeps 11 bits, for an error near 3e-4.
FULL, TF32 = 2e-5, 2e-3
RUNS = 8
IMAGE, HEADS = (4, 24, 24, 64), (2, 384, 4, 64)
CORNERS = np.random.default_rng(0).integers(0, 48, (64, 2, 2)).cumsum(1).reshape(-1, 4) / 4


def lstm(x, input_kernel, hidden_kernel):
    weights = ops.LSTMWeights(input_kernel / 8, hidden_kernel / 8, *np.zeros((2, 256), x.dtype))
    return ops.lstm(x, [weights])[0]


def head(hidden, kernel):
    return ops.linear_cross_entropy(hidden, kernel / 8, np.arange(len(hidden)))


def gated_delta(q, k, v, gates):
    return ops.gated_delta(q, k / 8, v, -(gates**2) / 8, jax.nn.sigmoid(gates))[0]


def roi_align(x):
    return ops.roi_align(x, CORNERS.astype(x.dtype), (4, 4), image_index=np.arange(64) % 4)


WRITTEN_PRODUCTS = {
    "dense": (
        lambda x, kernel: cx.layers.Dense(256, False).apply({"params": {"kernel": kernel}}, x),
        [(256, 256), (256, 256)],
    ),
    "conv": (ops.conv, [IMAGE, (3, 3, 64, 64)]),
    "conv_transpose": (lambda *args: ops.conv_transpose(*args, strides=2), [IMAGE, (2, 2, 64, 64)]),
    "attention": (lambda *args: ops.attention(*args, causal=True), [HEADS] * 3),
    "segmented_matmul": (
        lambda *args: ops.segmented_matmul(*args, np.array([100, 0, 300, 112])),
        [(512, 128), (4, 128, 128)],
    ),
    "linear_cross_entropy": (head, [(2048, 64), (64, 2049)]),
    "lstm": (lstm, [(32, 8, 64), (64, 256), (64, 256)]),
}
OTHER_SUMS = {
    "upsample": (lambda x: ops.upsample(x, (41, 48), "bilinear"), [IMAGE]),
    "avg_pool": (lambda x: ops.avg_pool(x, 3, strides=2, padding=1), [IMAGE]),
    "max_pool": (lambda x: ops.max_pool(x, 3, strides=2, padding=1), [IMAGE]),
    "roi_align": (roi_align, [IMAGE]),
    "walsh_hadamard_transform": (ops.walsh_hadamard_transform, [(64, 1024)]),
    "index_select": (lambda x: ops.index_select(x, np.arange(1024) % 64), [(64, 128)]),
    "scatter_add": (lambda x: ops.scatter_add(x, np.arange(1024) % 64, 64), [(1024, 128)]),
    "layer_norm": (ops.layer_norm, [IMAGE, (64,), (64,)]),
    "rms_norm": (ops.rms_norm, [IMAGE, (64,)]),
    "group_norm": (lambda *args: ops.group_norm(*args, groups=8), [IMAGE, (64,), (64,)]),
    "batch_norm": (lambda *args: ops.batch_norm(*args)[0], [IMAGE, (64,), (64,)]),
    "gated_delta": (gated_delta, [*[(1, 128, 2, 64)] * 3, (1, 128, 2)]),
    "global_norm": (global_norm, [(512, 512)]),
}
OPS = WRITTEN_PRODUCTS | OTHER_SUMS
# XLA's scatters and cuDNN's gradients add atomically, in an order that changes between runs.
ATOMIC = {"index_select", "scatter_add", "conv", "conv_transpose", "attention"}


def passes(function):
    def run(*args):
        y, pull_back = jax.vjp(function, *args)
        return y, *pull_back(jnp.asarray(normal(9, *y.shape, dtype=jnp.bfloat16), y.dtype))

    return jax.jit(run)


def distance(results, exact):
    pairs = zip(*jax.device_get((results, exact)), strict=True)
    return np.max([np.linalg.norm(np.float64(x) - e) / np.linalg.norm(e) for x, e in pairs])


def largest_error(function, shapes, precision):
    """Of the result and the gradients in float32, beside those of the reference in float64."""

    # Around the call alone, which a hand-written gradient has to remember.
    def call(*args):
        with jax.default_matmul_precision(precision):
            return function(*args)

    args = [normal(seed, *shape) for seed, shape in enumerate(shapes)]
    with jax.default_matmul_precision("default"):
        results = passes(call)(*args)
    with jax.enable_x64(), cx.backend("reference"):
        return distance(results, passes(call)(*(x.astype(np.float64) for x in args)))


@pytest.mark.parametrize("name", WRITTEN_PRODUCTS)
def test_written_products_follow_the_precision_setting(name):
    assert largest_error(*WRITTEN_PRODUCTS[name], "highest") < FULL
    assert largest_error(*WRITTEN_PRODUCTS[name], "default") < TF32


@pytest.mark.parametrize("name", OTHER_SUMS)
def test_all_other_sums_are_full_float32(name):
    assert largest_error(*OTHER_SUMS[name], "default") < FULL


# Gradients are in float32 by the time that their norm is taken.
@pytest.mark.parametrize("name", sorted(OPS.keys() - {"global_norm"}))
def test_every_backend_follows_float32_in_16_bits_on_every_run(name):
    function, shapes = OPS[name]
    # Both 16-bit types hold these values exactly.
    args = [np.round(32 * normal(seed, *shape)) / 32 for seed, shape in enumerate(shapes)]
    with cx.backend("reference"):
        exact = passes(function)(*args)
    for dtype in (jnp.bfloat16, jnp.float16):
        narrow, programs = [jnp.asarray(x.astype(dtype)) for x in args], {}
        for backend in (None, "reference", "xla", "pallas"):
            with cx.backend(backend), jax.default_matmul_precision("default"):
                lowered = passes(function).lower(*narrow)
            programs.setdefault(lowered.as_text(), (backend, lowered))
        for backend, lowered in programs.values():
            run = lowered.compile()
            runs = jax.device_get([run(*narrow) for _ in range(RUNS)])
            for results in runs:
                assert distance(results, exact) < 2 * jnp.finfo(dtype).eps, (backend, dtype)
                if name not in ATOMIC and backend != "reference":
                    assert all(map(np.array_equal, results, runs[0])), (backend, dtype)
