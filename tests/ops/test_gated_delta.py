import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import context, ops
from ccvjax import layers as L
from ccvjax.ops.delta_rule import parallel
from tests.support.checks import assert_close, assert_transforms, normal
from tests.support.differences import assert_follows
from tests.support.kernels import Backend


def loop(q, k, v, decay, beta, state, log_decay=True, state_checkpoint_count=0):
    y, states = np.zeros(v.shape), []
    q, k = (np.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    for t in range(v.shape[1]):
        factor = np.exp(decay[:, t]) if log_decay else decay[:, t]
        state = state * factor.reshape(*state.shape[:2], 1, -1)
        delta = beta[:, t, :, None] * (v[:, t] - np.einsum("bhvk,bhk->bhv", state, k[:, t]))
        state = state + np.einsum("bhv,bhk->bhvk", delta, k[:, t])
        y[:, t] = np.einsum("bhvk,bhk->bhv", state, q[:, t])
        states.insert(0, state)
    return y, np.concatenate(states[: state_checkpoint_count + 1], axis=1)


def inputs(time, per_column=False, batch=2, key=5, value=3):
    """Two heads of q and k serve four of v."""
    q, k = normal(0, batch, time, 2, key), normal(1, batch, time, 2, key)
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    decay = -0.2 * np.abs(normal(2, batch, time, 4, *[key] * per_column))
    beta = 1 / (1 + np.exp(normal(3, batch, time, 4)))
    return [q, k, normal(4, batch, time, 4, value), decay, beta, normal(5, batch, 4, value, key)]


@functools.cache
def chunked(**options):
    return jax.jit(functools.partial(Backend("xla", "cpu").bind(ops.gated_delta), **options))


def check(args, **options):
    assert_follows(chunked(**options), functools.partial(loop, **options), *args)


def test_one_token_by_hand():
    # S = [2, 4] halves, recalls 1 for the key, and moves half the way from there to 5.
    args = [[[[1, 1]]]], [[[[1, 0]]]], [[[[5]]]], [[[0.5]]], [[[0.5]]], [[[[2, 4]]]]
    y, state = ops.gated_delta(*args, log_decay=False)
    assert (y.tolist(), state.tolist()) == ([[[[5]]]], [[[[3, 2]]]])


def test_the_recurrent_form_follows_the_loop():
    options = {"state_checkpoint_count": 4}
    rule = functools.partial(ops.gated_delta, backend="reference", **options)
    assert_follows(rule, functools.partial(loop, **options), *inputs(5, per_column=True))


@pytest.mark.parametrize("per_column", [False, True])
def test_chunks_keep_weak_decays_beside_strong_ones(per_column):
    args = inputs(70, per_column)
    args[3][:, 3], args[3][:, 33:50, :2], args[3][0, 60] = -1e6, -30, -np.inf
    check(args, state_checkpoint_count=0 if per_column else 2)


def test_the_chunks_of_a_gpu_follow_the_loop(monkeypatch):
    monkeypatch.setattr(parallel, "CHUNK", 32)
    args = inputs(70)
    args[3][:, 3], args[3][:, 33:50, :2], args[3][0, 60] = -1e6, -30, -np.inf
    assert_follows(Backend("xla", "cuda").bind(ops.gated_delta), loop, *args)


def test_a_plain_decay_may_be_zero_or_negative():
    args = inputs(11, per_column=True)
    args[3] = np.clip(normal(6, *args[3].shape), -1, 1)
    args[3][:, 2], args[3][:, 6:8, :, 1:] = 0, 0
    check(args, log_decay=False)


def test_a_key_that_repeats_is_solved_accurately():
    q, k, v, decay, beta, state = inputs(70)
    args = q, k[:, :1].repeat(70, 1), v, 0 * decay, 0 * beta + 1.9, state
    assert_close(chunked()(*args), loop(*(x.astype(np.float64) for x in args)), 1e-3)


def test_a_nan_decay_is_not_swallowed():
    args = inputs(70)
    args[3][0, 40, 1] = np.nan
    y, state = map(np.isnan, chunked()(*args))
    assert y[0, 40:, 1].all() and state[0, 1].all()
    assert not (y[1].any() or y[0, :32].any() or y[0, :, 0].any())


def test_bfloat16_tokens_leave_the_state_in_float32():
    args = [jnp.asarray(x, jnp.bfloat16) for x in inputs(40)[:5]]
    y, state = jax.jit(functools.partial(L.GatedDelta().apply, {}))(*args)
    expected = loop(*(np.asarray(x, np.float64) for x in args), np.zeros(state.shape))
    assert (y.dtype, state.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(y, expected[0], 1e-2)
    assert_close(state, expected[1])


def test_chunks_work_under_every_transformation():
    def rule(backend):
        return lambda *args: ops.gated_delta(*args, backend=backend)[0]

    assert_transforms(rule("xla"), rule("reference"), inputs(4), (True,) * 6)


@pytest.mark.parametrize(("time", "lowering"), [(1, "one token at a time"), (1000, "chunks")])
def test_the_form_follows_the_length(time, lowering):
    with context.backend(None, "cpu"), context.taking_notes() as notes:
        jax.eval_shape(lambda *args: ops.gated_delta(*args), *inputs(time, key=16, value=16))
    assert [choice.lowering for choice in notes.choices] == [lowering]


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (0, (2, 3, 5), r"\[batch, time, heads, size\]"),
        (1, (2, 3, 2, 4), r"k of shape \[2, 3, 2, 5\], got float32\[2, 3, 2, 4\]"),
        (3, (2, 3, 2), r"decay of shape \[2, 3, 4\] or \[2, 3, 4, 5\]"),
        (5, (2, 4, 5, 3), r"state of shape \[2, 4, 3, 5\]"),
    ],
)
def test_a_wrong_shape_is_named(index, shape, message):
    args = inputs(3)
    args[index] = np.zeros(shape)
    with pytest.raises(ValueError, match=message):
        ops.gated_delta(*args)


def test_checkpoints_need_tokens_to_go_back_over():
    with pytest.raises(ValueError, match=r"state_checkpoint_count in \[0, 3\), got 3"):
        ops.gated_delta(*inputs(3), state_checkpoint_count=3)
