"""One suite for every backend of attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccvjax import ops
from tests.support.attention import by_hand, operands, runs
from tests.support.checks import assert_close, assert_transforms, normal, value_and_gradients
from tests.support.kernels import GPU, REFERENCE, TPU, XLA, every_backend

all_backends = every_backend()
without_kernels = every_backend(REFERENCE, XLA)


def precision(backend):
    """The type that a backend is tested in, and the tolerance that goes with it."""
    return (jnp.float16, 4e-3) if backend.platform == "cuda" else (jnp.float32, 1e-4)


def check(backend, q, k, v, dtype=None, tolerance=None, **options):
    """Compares the output and every gradient with those worked out by hand."""
    if dtype is None:
        dtype, tolerance = precision(backend)
    learned = {name: options.pop(name) for name in ("sinks", "bias") if name in options}
    q, k, v = (x.astype(dtype) for x in (q, k, v))

    def attend(q, k, v, learned):
        return backend.bind(ops.attention)(q, k, v, **learned, **options)

    out, gradients = value_and_gradients(attend, q, k, v, learned)
    assert out.dtype == dtype
    expected = by_hand(q, k, v, normal(7, *out.shape).astype(dtype), **learned, **options)
    for actual, wanted in zip(*map(jax.tree.leaves, ((out, gradients), expected)), strict=True):
        size = max(np.abs(wanted).max(initial=0), 1)
        assert np.isfinite(size)
        assert_close(np.asarray(actual, np.float64) / size, wanted / size, tolerance)


def column(*values):
    """One head whose every channel holds these values along its length."""
    return np.broadcast_to(np.float32(values)[None, :, None, None], (1, len(values), 1, 64))


CASES = {
    "causal, grouped heads, sinks": (
        {"queries": 300, "heads": 2, "kv_heads": 1},
        {"causal": True, "sinks": np.float32([2, -1])},
    ),
    "full, lengths and a value size of their own": (
        {"queries": 77, "keys": 270, "value": 128},
        {"scale": 0.2},
    ),
    "window": ({"queries": 530, "depth": 128}, {"causal": True, "window": 260}),
    "packed": (
        {"batch": 2, "queries": 290},
        {"causal": True, "segment_ids": np.stack([runs(5, 270, 15), runs(130, 1, 159)[::-1]])},
    ),
    "segments that are scattered or have no partner": (
        {"queries": 140, "keys": 300},
        {"segment_ids": (runs(130, 5, 5)[None], np.int32([[0] * 140 + [2, 0, 7, 0] * 40]))},
    ),
}


@all_backends
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(backend, case):
    sizes, options = CASES[case]
    check(backend, *operands(**sizes), **options)


@all_backends
def test_padding_reaches_nothing(backend):
    """A cache with an offset per example: its stale and unfilled slots hold NaN."""
    q, k, v = operands(batch=2, queries=20, keys=280)
    for x in (k, v):
        x[0, :141], x[0, 170:], x[1, 15:] = np.nan, np.inf, np.nan
    q[1, :5] = np.nan
    check(backend, q, k, v, causal=True, window=10, q_offset=np.int32([150, -5]))


@every_backend(GPU)
def test_decoding_in_parts_of_a_cache(backend):
    """Its second part is in use in one example alone, and what is not in use holds NaN."""
    q, k, v = operands(batch=2, queries=2, keys=528, heads=6, kv_heads=2, value=40)
    ids = np.ones((2, 2), int), np.stack([runs(3, 525), runs(3, 200, 50, 275) % 2])
    for x in (k, v):
        x[:, :3], x[0, 102:], x[1, 203:253], x[1, 402:] = np.nan, np.inf, np.nan, np.nan
    options = {"causal": True, "q_offset": np.int32([100, 400]), "segment_ids": ids}
    options["sinks"] = 3 + normal(3, 6)
    q, k, v = (x.astype(jnp.float16) for x in (q, k, v))
    expected, _ = by_hand(q, k, v, np.zeros((2, 2, 6, 40)), **options)
    actual = jax.jit(functools.partial(backend.bind(ops.attention), **options))(q, k, v)
    assert_close(np.float64(actual), expected, 1e-3)


@all_backends
def test_edge_cases(backend):
    dtype, _ = precision(backend)

    @jax.jit
    def attend(q, k, v, q_offset):
        q, k, v = (x.astype(dtype) for x in (q, k, v))
        return backend.bind(ops.attention)(q, k, v, causal=True, q_offset=q_offset)[0, 0, 0, 0]

    zero, zeros, nan = column(0), column(0, 0, 0), np.nan
    assert attend(zero, zeros, column(1, 2, 6), 2) == 3
    assert attend(zero, column(0, nan, nan), column(1, nan, -np.inf), 0) == 1
    assert attend(column(nan), zeros, column(1, 2, 6), -1) == 0
    assert attend(zero, zeros, column(1, 2, 6), 2**31 - 1) == 3
    # Scores of ±6,400 leave the range of an unshifted exponential.
    assert attend(column(8), column(100, 100, -100), column(1, 3, 9), 2) == 2
    assert attend(column(-8), column(100, 100, 200), column(1, 3, 9), 2) == 2
    for poisoned in ((column(nan), zeros, zeros), (zero, column(0, nan, 0), zeros)):
        assert np.isnan(attend(*poisoned, 2))
    assert np.isnan(attend(zero, zeros, column(1, nan, 6), 2))


@every_backend(XLA, GPU, TPU)
def test_bfloat16(backend):
    q, k, v = operands(queries=77, depth=40)
    check(backend, q, k, v, jnp.bfloat16, 2e-2, causal=True)


@every_backend(XLA)
def test_float16_survives_large_scores(backend):
    q, k, v = operands(queries=40)
    check(backend, 4 * q, k, v, jnp.float16, 4e-3)


@without_kernels
@pytest.mark.parametrize("depth", [40, 256])
def test_sizes_that_fit_no_tile(backend, depth):
    check(backend, *operands(queries=77, heads=3, depth=depth), causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(1, 600), (3, 300), (2, 100)])
def test_decoding_from_a_cache(queries, keys):
    """Nearly empty and nearly full, with clean slots and then with NaN in the unfilled ones."""
    q, k, v = operands(batch=2, queries=queries, keys=keys, heads=4, kv_heads=2, depth=16, value=5)
    options = {"causal": True, "sinks": normal(3, 4), "bias": normal(4, 4, 1, keys)}
    decode = jax.jit(functools.partial(ops.attention, backend="xla", **options))
    for offset in (keys - 9, 4):
        q_offset = np.int32([offset, 2])
        g = normal(5, 2, queries, 4, 5)
        expected, gradients = by_hand(q, k, v, g, q_offset=q_offset, **options)
        assert_close(decode(q, k, v, q_offset=q_offset), expected)
        k[:, offset + queries :] = v[:, offset + queries :] = np.nan
        assert_close(decode(q, k, v, q_offset=q_offset), expected)
    pulled = jax.jit(lambda *x: jax.vjp(functools.partial(decode, q_offset=q_offset), *x)[1](g))
    assert_close(list(pulled(q, k, v)), list(gradients[:3]))


@without_kernels
def test_masked_rows_and_values(backend):
    attention = backend.bind(ops.attention)

    @jax.jit
    def run(v, mask):
        zeros = jnp.zeros_like(v)
        out, pull_back = jax.vjp(functools.partial(attention, mask=mask), zeros, zeros, v)
        return out[0, :, 0, 0], jnp.isfinite(jnp.stack(pull_back(jnp.ones_like(v)))).all()

    assert_close(run(column(1, 3), np.bool_([[1, 0], [0, 0]])), (np.float32([1, 0]), True))
    assert_close(run(column(1, np.nan), np.bool_([[1, 0], [1, 0]])), (np.float32([1, 1]), True))


@without_kernels
@pytest.mark.parametrize(
    ("mask", "bias"), [((2, 1, 1, 300), (4, 270, 300)), ((1, 4, 270, 1), (2, 1, 1, 300))]
)
def test_mask_and_bias_broadcast(backend, mask, bias):
    q, k, v = operands(batch=2, queries=270, keys=300, heads=4, kv_heads=2, depth=16)
    mask, bias = normal(3, *mask) > -1, normal(4, *bias)
    bias[..., 5] = -np.inf
    k[:, 5] = v[:, 5] = np.nan
    check(backend, q, k, v, mask=mask, bias=bias, causal=True, sinks=normal(5, 4))


@without_kernels
def test_a_row_under_a_huge_bias_keeps_its_gradient(backend):
    q, k, v = operands(queries=4, depth=8)
    check(backend, 0 * q, k, v, bias=np.float32([[-1e9], [0], [3e4], [np.finfo("f").min]]))


@without_kernels
@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_that_is_seen_reaches_output_and_gradients(backend, poisoned):
    """At a size where XLA uses its kernel library, some of whose reductions drop NaN."""
    args = operands(queries=128, heads=8)
    args[poisoned][0, 0, 1, 3] = np.nan
    out, (dq, dk, _) = value_and_gradients(backend.bind(ops.attention), *args)
    for x in (out, dq, dk):
        assert np.isnan(x[0, 0, 1]).any()
        assert np.isfinite(x[:, :, 0]).all()


@settings(max_examples=6)
@given(st.data())
def test_tiles_on_any_shape(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    batch, queries, keys = draw(3, 1, 2), draw(259, 1, 33, 600), draw(515, 7, 259)
    kv_heads = draw(3, 1, 2)
    sizes = batch, queries, keys, kv_heads * draw(2, 1), kv_heads, draw(8, 3), draw(5, 16)
    options = {"causal": draw(True, False)}
    if options["causal"]:
        offsets = np.random.default_rng(0).integers(-40, keys, (batch, queries))
        options |= {"window": draw(None, 1, 130), "q_offset": draw(None, offsets, offsets[:, 0])}
    if draw(False, True):
        options["segment_ids"] = tuple(
            np.sort(np.random.default_rng(n).integers(3, size=(batch, n))) for n in (queries, keys)
        )
    check(XLA, *operands(*sizes), **options)


def test_tiles_work_under_every_transformation():
    def attend(backend, q, k, v, sinks):
        return ops.attention(q, k, v, causal=True, sinks=sinks, backend=backend)

    args = *operands(batch=2, queries=5, heads=2, kv_heads=1, depth=4), normal(3, 2)
    tiles, plain = (functools.partial(attend, name) for name in ("xla", "reference"))
    assert_transforms(tiles, plain, args, (True, True, True, False))
