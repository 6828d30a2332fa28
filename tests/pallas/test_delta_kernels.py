"""The Hopper kernels of the gated delta rule, against the rule token by token in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import ops
from tests.support import kernels
from tests.support.checks import assert_close, normal, value_and_gradients
from tests.support.kernels import GPU, assert_compiles_for_h100, every_backend

pytestmark = pytest.mark.kernel
on_the_kernels = every_backend(GPU)
on_a_card = pytest.mark.skipif(not kernels.ON_GPU, reason="too slow to interpret")


def inputs(batch, time, key_heads, heads, key, value):
    q, k = (normal(seed, batch, time, key_heads, key) for seed in (0, 1))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v, state = normal(2, batch, time, heads, value), normal(3, batch, heads, value, key)
    decay = -0.02 * np.abs(normal(4, batch, time, heads))
    beta = 1 / (1 + np.exp(normal(5, batch, time, heads)))
    return [*(x.astype(jnp.bfloat16) for x in (q, k, v)), decay, beta, state]


def check(backend, args, tolerance=1e-2):
    """Each result is within `tolerance` of the whole array's norm. bfloat16 resolves 0.4%."""
    actual = jax.tree.leaves(value_and_gradients(backend.bind(ops.gated_delta), *args))
    by_token = functools.partial(ops.gated_delta, backend="reference")
    wanted = jax.tree.leaves(value_and_gradients(by_token, *map(np.float32, args)))
    assert [x.dtype for x in actual] == [x.dtype for x in (args[2], args[5], *args)]
    for index, (a, b) in enumerate(zip(actual, wanted, strict=True)):
        assert np.linalg.norm(np.float32(a) - b) < tolerance * np.linalg.norm(b), index


@on_the_kernels
def test_weak_and_strong_decays_over_more_chunks_than_stages(backend):
    args = inputs(1, 200, 1, 2, 64, 64)
    args[3][0, 3, 0], args[3][0, 70:90, 0], args[3][0, 150, 0] = -1e6, -30, -np.inf
    check(backend, args)


@on_a_card
@pytest.mark.parametrize(
    "shape", [(2, 1000, 2, 6, 128, 128), (3, 9, 1, 1, 128, 64), (1, 257, 3, 3, 64, 128)]
)
def test_other_shapes(shape):
    check(GPU, inputs(*shape))


@on_a_card
@pytest.mark.parametrize("beta", [0.1, 1])
def test_keys_that_nearly_repeat_are_solved_accurately(beta):
    args = inputs(1, 256, 1, 1, 128, 128)
    args[1] = (0.96 * args[1][:, :1] + 0.25 * args[1]).astype(jnp.bfloat16)
    args[4][:] = beta
    check(GPU, args, 2e-2)


@on_a_card
@pytest.mark.parametrize("which", range(1, 5))
def test_a_nan_reaches_its_own_chunk_and_the_later_ones_of_its_head_alone(which):
    args = inputs(1, 200, 2, 2, 64, 64)
    args[which][0, 70, 1] = np.nan
    y, state = (np.isnan(np.float32(x[0])) for x in GPU.bind(ops.gated_delta)(*args))
    assert y[70:, 1].all() and state[1].all()
    assert not (y[:64].any() or y[:, 0].any() or state[0].any())


@on_a_card
def test_the_kernels_work_under_vmap_and_checkpoint():
    args = inputs(2, 100, 1, 2, 64, 64)
    rule = GPU.bind(ops.gated_delta)
    mapped = jax.vmap(jax.checkpoint(lambda *xs: rule(*(x[None] for x in xs))[0][0]))
    wanted = value_and_gradients(lambda *xs: rule(*xs)[0], *args)
    assert_close(value_and_gradients(mapped, *args), wanted, 1e-2)


@on_a_card
def test_every_run_gives_the_same_bits():
    args = jax.device_put(inputs(4, 1024, 8, 32, 128, 128))

    @jax.jit
    def passes(*args):
        results, pull_back = jax.vjp(GPU.bind(ops.gated_delta), *args)
        return *results, *pull_back(results)

    first = passes(*args)
    for _ in range(10):
        assert all(map(jnp.array_equal, passes(*args), first))


def test_the_kernels_compile_for_an_h100():
    def step(*args):
        results, pull_back = jax.vjp(functools.partial(ops.gated_delta, backend="pallas"), *args)
        return pull_back(results)

    assert_compiles_for_h100(step, *inputs(1, 512, 1, 2, 128, 128), kernels=4)


@pytest.mark.parametrize(
    ("index", "replacement", "reason"),
    [
        (2, np.ones((1, 8, 1, 64)), "bfloat16"),
        (2, np.ones((1, 8, 1, 96), jnp.bfloat16), "size 64 or 128"),
        (3, np.zeros((1, 8, 1, 64)), "decay for each head"),
    ],
)
def test_what_the_kernels_cannot_take_is_named(index, replacement, reason):
    args = inputs(1, 8, 1, 1, 64, 64)[:5]
    args[index] = replacement
    with pytest.raises(ValueError, match=reason):
        GPU.bind(ops.gated_delta)(*args)
