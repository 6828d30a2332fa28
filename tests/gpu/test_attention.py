"""Attention on a GPU, at sizes where each core works through many blocks and races would show."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import ops
from tests.support.attention import operands
from tests.support.checks import normal
from tests.support.kernels import needs_gpu

pytestmark = needs_gpu


def documents(batch, length, count):
    cuts = np.random.default_rng(count).integers(length, size=(batch, 1, count))
    return (cuts <= np.arange(length)[:, None]).sum(2)


DENSE = {
    "full": ({"batch": 3, "queries": 1001, "keys": 777, "heads": 12}, {}),
    "causal": ({"batch": 5, "queries": 1100, "heads": 8, "depth": 128}, {"causal": True}),
    "window": (
        {"batch": 4, "queries": 999, "heads": 16, "kv_heads": 8},
        {"causal": True, "window": 200},
    ),
}
SPARSE = {
    "long rows of a narrow head, sinks": (
        {"batch": 2, "queries": 2500, "heads": 12, "kv_heads": 3},
        {"causal": True, "sinks": normal(3, 12)},
    ),
    "one tile for each block": ({"batch": 50, "queries": 60, "keys": 100, "heads": 12}, {}),
    "an offset for each query": (
        {"batch": 3, "queries": 600, "keys": 900, "heads": 12, "depth": 128},
        {"causal": True, "window": 400, "q_offset": documents(3, 600, 300) - 30},
    ),
    "window and sinks": (
        {"batch": 3, "queries": 1500, "heads": 16, "kv_heads": 4, "depth": 128},
        {"causal": True, "window": 300, "sinks": normal(3, 16)},
    ),
    "packed": (
        {"batch": 3, "queries": 2000, "heads": 9},
        {"causal": True, "segment_ids": documents(3, 2000, 7)},
    ),
    "packed, both ways, ids that return": (
        {"batch": 2, "queries": 1531, "heads": 16, "depth": 96},
        {"segment_ids": documents(2, 1531, 12) % 5 * 256},
    ),
    "an offset for each example": (
        {"batch": 4, "queries": 700, "keys": 1300, "heads": 8},
        {"causal": True, "q_offset": np.int32([600, 0, -130, 333])},
    ),
}
CASES = DENSE | SPARSE


@pytest.mark.parametrize(
    ("backend", "case", "dtype", "tolerance"),
    [
        *(("pallas", case, jnp.bfloat16, 8e-3) for case in CASES),
        *(("pallas", case, jnp.float16, 1e-3) for case in ("causal", "packed")),
        *((None, case, jnp.bfloat16, 8e-3) for case in ("full", "causal", "packed")),
        *(("cudnn", case, jnp.bfloat16, 8e-3) for case in DENSE),
        ("cudnn", "causal", jnp.float16, 1e-3),
        ("xla", "packed", jnp.bfloat16, 8e-3),
        ("xla", "window and sinks", jnp.float16, 1e-3),
    ],
)
def test_16_bits_follow_float32_on_every_run(backend, case, dtype, tolerance):
    sizes, options = CASES[case]
    if backend == "cudnn":
        # JAX gives it no gradient at odd lengths.
        sizes = sizes | {
            name: n + n % 2 for name, n in sizes.items() if name in ("queries", "keys")
        }
    q, k, v = operands(**sizes)
    args = [jnp.asarray(x, dtype) for x in (normal(7, *q.shape), q, k, v)]

    @functools.partial(jax.jit, static_argnums=0)
    def passes(backend, g, *args):
        given = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
        given = jax.lax.optimization_barrier(given)
        attend = functools.partial(ops.attention, **options | given, backend=backend)
        out, pull_back = jax.vjp(attend, *args)
        return [x.astype(jnp.float32) for x in (out, *pull_back(g))]

    expected = passes("reference", *(x.astype(jnp.float32) for x in args))
    first = passes(backend, *args)
    for actual, wanted in zip(first, expected, strict=True):
        assert jnp.linalg.norm(actual - wanted) < tolerance * jnp.linalg.norm(wanted)
        assert abs(actual - wanted).max() < 2 * tolerance * abs(wanted).max()
    # cuDNN adds up the gradient of q in the order in which its blocks happen to finish.
    for _ in range(30 if backend == "pallas" else 0):
        assert all(map(jnp.array_equal, passes(backend, *args), first))


@pytest.mark.parametrize(("queries", "kv_heads", "depth"), [(1, 4, 128), (5, 8, 64)])
def test_decoding_reads_only_the_filled_part_of_a_cache(queries, kv_heads, depth):
    args = operands(batch=6, queries=queries, keys=3072, heads=16, kv_heads=kv_heads, depth=depth)
    filled = np.int32([3072, 5, 384, 385, 1500, 2999])
    unfilled = (np.arange(3072) >= filled[:, None])[..., None, None]
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in args)

    @functools.partial(jax.jit, static_argnums=0)
    def decode(backend, q, k, v, filled):
        out = ops.attention(q, k, v, causal=True, q_offset=filled - queries, backend=backend)
        return out.astype(jnp.float32)

    expected = decode("reference", *(x.astype(jnp.float32) for x in (q, k, v)), filled)
    k, v = (jnp.where(unfilled, jnp.nan, x) for x in (k, v))
    first = decode(None, q, k, v, filled)
    assert abs(first - expected).max() < 8e-3 * abs(expected).max()
    assert jnp.linalg.norm(first - expected) < 8e-3 * jnp.linalg.norm(expected)
    assert all(jnp.array_equal(decode(None, q, k, v, filled), first) for _ in range(30))


@pytest.mark.parametrize("backend", ["pallas", "cudnn"])
@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_that_is_seen_reaches_its_head_alone(backend, poisoned):
    args = operands(queries=300, heads=2)
    args[poisoned][0, 0, 1, 3] = np.nan
    attend = functools.partial(ops.attention, causal=True, backend=backend)
    out = jax.jit(attend)(*(jnp.asarray(x, jnp.bfloat16) for x in args))
    assert jnp.isnan(out[0, 0, 1]).any()
    assert jnp.isfinite(out[:, :, 0]).all()
