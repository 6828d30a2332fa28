import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.attention import by_hand, operands
from tests.support.checks import assert_close, normal


def apply(layer, *inputs, **options):
    return jax.jit(lambda inputs, options: layer.apply({}, *inputs, **options))(inputs, options)


def expected(q, k, v, **options):
    return by_hand(q, k, v, np.zeros((*q.shape[:3], v.shape[3])), **options)[0]


def test_an_additive_mask_combines_with_window_and_sinks():
    q, k, v = operands(batch=2, queries=5, keys=7, heads=4, kv_heads=2, depth=4)
    mask, sinks = normal(3, 1, 1, 5, 7), normal(4, 4)
    y = apply(L.Attention(0.45, causal=True, window=3), q, k, v, mask, sinks=sinks[None, :, None])
    assert_close(y, expected(q, k, v, scale=0.45, causal=True, window=3, bias=mask, sinks=sinks))


def test_rank_three_is_one_head_with_a_mask_per_example():
    q, k, v = operands(batch=2, queries=5, depth=4, value=3)
    mask = normal(3, 2, 5, 5) > 0
    y = apply(L.Attention(), q[:, :, 0], k[:, :, 0], v[:, :, 0], mask)
    assert_close(y, expected(q, k, v, mask=mask[:, None])[:, :, 0])


@pytest.mark.parametrize("backend", ["reference", "xla"])
def test_each_packed_sequence_is_causal_by_its_own_lengths(backend):
    q, k, v = operands(queries=10, keys=12, heads=2, depth=4)
    q[:, 9:] = k[:, 10:] = v[:, 10:] = np.nan
    offsets = np.int32([0, 2, 2, 7, 9]), np.int32([0, 5, 5, 8, 10])
    wanted = np.zeros(q.shape)
    for rows, keys in (np.s_[0:2, 0:5], np.s_[2:7, 5:8], np.s_[7:9, 8:10]):
        wanted[:, rows] = expected(q[:, rows], k[:, keys], v[:, keys], causal=True)
    assert_close(apply(L.Attention(causal=True, backend=backend), q, k, v, offsets=offsets), wanted)


@pytest.mark.parametrize("bad", [[1, 4], [0, 5], [0, 3, 2]])
def test_bad_offsets_raise_or_give_nan(bad):
    args, offsets = operands(queries=4, depth=2), (np.int32(bad), np.int32(bad))
    with pytest.raises(ValueError, match="q_offsets must start at 0, never fall, and end within"):
        L.Attention().apply({}, *args, offsets=offsets)
    assert np.isnan(apply(L.Attention(), *args, offsets=offsets)).all()


def test_the_projection_is_sized_by_the_query_heads():
    q, k, v = operands(queries=3, heads=4, kv_heads=2, depth=4, value=2)
    layer = L.Attention(project_output=True)
    params = jax.jit(layer.init)(jax.random.key(0), q, k, v)["params"]
    assert params["kernel"].shape == (8, 8)
    assert 0.7 < np.abs(params["kernel"]).max() <= (6 / 8) ** 0.5
    assert params["bias"].tolist() == [0] * 8

    y = jax.jit(layer.apply)({"params": {**params, "bias": np.ones(8)}}, q, k, v)
    assert_close(y, expected(q, k, v).reshape(1, 3, 8) @ np.asarray(params["kernel"]) + 1)


def test_it_takes_symbols_and_a_compute_type():
    x, ids = cx.Input(), cx.Input()
    layer = L.Attention(project_output=True, use_bias=False, dtype=jnp.bfloat16)
    model = cx.Model([x, ids], layer(x, x, x, segment_ids=ids))
    inputs = normal(0, 1, 4, 2, 3), np.int32([[0, 0, 1, 1]])
    y, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), *inputs)
    assert (y.shape, y.dtype) == ((1, 4, 6), jnp.bfloat16)
    assert [x.dtype for x in jax.tree.leaves(variables)] == [jnp.float32]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.zeros((2, 4, 4))}, "could be the batch or the heads"),
        ({"offsets": ([0, 4], [0, 2, 4])}, "count the same sequences"),
        ({"offsets": [0, 2, 4]}, r"must be \(q_offsets, kv_offsets\)"),
        ({"offsets": ([0, 4], [0, 4]), "q_offset": 1}, "cannot be combined"),
    ],
)
def test_errors_name_the_layer_and_the_cause(options, message):
    with pytest.raises(ValueError, match=f"Attention, given .*{message}"):
        L.Attention().apply({}, *operands(queries=4, heads=2, depth=2), **options)


def test_a_window_needs_causal():
    with pytest.raises(ValueError, match="causal to be True when there is a window"):
        L.Attention(window=4)


def test_dropout_zeroes_some_weights_and_scales_up_the_rest_in_training_only():
    # Equal scores and an identity for values, so the result is the weights: 1/50 each.
    q, v = np.zeros((1, 50, 2)), np.eye(50)[None]
    layer, rngs = L.Attention(dropout=0.2), {"dropout": jax.random.key(0)}

    weights = np.asarray(jax.jit(lambda: layer.apply({}, q, q, v, train=True, rngs=rngs))())

    np.testing.assert_allclose(weights[weights != 0], 1 / 40, rtol=1e-6)
    assert 0.17 < (weights == 0).mean() < 0.23
    np.testing.assert_allclose(layer.apply({}, q, q, v), 1 / 50, rtol=1e-6)
