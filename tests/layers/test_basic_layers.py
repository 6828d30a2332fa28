import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close, normal
from tests.support.programs import KEY


def test_dense_maps_the_last_axis_and_starts_as_in_ccv():
    x = normal(0, 2, 5, 24)
    y, variables = jax.jit(L.Dense(200).init_with_output)(KEY, x)
    kernel = np.asarray(variables["params"]["kernel"])
    assert_close(y, x @ kernel)
    assert 0.49 < np.abs(kernel).max() <= math.sqrt(6 / 24)


@pytest.mark.parametrize(
    "ids", [[2, 3], [2, -1], np.array([2**32 + 1]), np.array([200], np.uint8)], ids=str
)
def test_a_bad_id_that_can_be_seen_names_layer_index_and_size(ids):
    model = cx.Sequential([L.Embedding(3, 2, name="words")])
    variables = {"params": {"words": {"embedding": np.ones((3, 2), np.float32)}}}
    with pytest.raises(ValueError, match=rf'Embedding "words".* {ids[-1]} .*size 3'):
        model.apply(variables, ids)


def test_a_traced_bad_id_gives_nan_and_a_narrow_type_is_no_obstacle():
    table = {"params": {"embedding": np.arange(300, dtype=np.float32)[:, None]}}
    look_up = jax.jit(L.Embedding(300, 1).apply)
    np.testing.assert_array_equal(look_up(table, np.array([2, 300, -1]))[:, 0], [2, np.nan, np.nan])
    assert look_up(table, np.array([200], np.uint8)).tolist() == [[200]]


def dropout(x, rate, seed=0, **options):
    rngs = {"dropout": jax.random.key(seed)}
    return L.Dropout(rate, **options).apply({}, x, train=True, rngs=rngs)


def test_dropout_drops_at_its_rate_with_no_pattern():
    ones = np.ones((512, 512), np.float32)
    y = np.asarray(dropout(ones, 0.25))
    assert_close(np.unique(y), np.array([0, 4 / 3]))
    kept = y > 0
    # Four standard deviations of a mean and of a correlation over 2¹⁸ draws.
    assert abs(kept.mean() - 0.75) < 0.0034
    others = [np.roll(kept, 1, 0), np.roll(kept, 1, 1), np.asarray(dropout(ones, 0.25, seed=1)) > 0]
    for other in others:
        assert abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < 0.008
    assert 0.85 < kept.mean(0).std() / math.sqrt(0.25 * 0.75 / 512) < 1.15


def test_dropout_uses_one_mask_both_ways_and_saves_none():
    x = jnp.ones(1000)
    y, pullback = jax.vjp(lambda x: dropout(x, 0.5), x)
    np.testing.assert_array_equal(pullback(x)[0], y)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) < 100


def test_dropout_at_its_extremes():
    x = np.ones(8, np.float32)
    assert {tuple(np.unique(dropout(x, 0.5, seed, entirety=True))) for seed in range(12)} == {
        (0,),
        (2,),
    }
    assert not dropout(x, 1.0).any()
    assert L.Dropout(0.9).apply({}, x).tolist() == x.tolist()


def test_softmax_over_several_axes_and_flatten_of_rank_three():
    x = np.log(np.array([[[1, 2], [3, 4]]], np.float32))
    y = cx.Sequential([L.Softmax(axis=(1, -1)), L.Flatten()]).apply({}, x)
    assert_close(y, np.array([[0.1, 0.2, 0.3, 0.4]]))


@pytest.mark.parametrize("layer", [L.ReduceMax(2), L.ReduceMin(2)])
def test_an_extreme_of_a_large_array_keeps_nan(layer):
    x = np.zeros((4, 64, 64), np.float32)
    x[0, 0, 5] = np.nan
    assert np.isnan(jax.jit(layer.apply)({}, x)).ravel().nonzero()[0].tolist() == [0]
