import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import layers as L
from ccvjax import ops

TABLE = np.float32([[1, 2], [3, 4], [7, 12]])


def test_integer_indices_of_any_rank_pick_rows_and_add_up_gradients():
    indices = np.uint8([[2, 0], [2, 2]])
    y, pull_back = jax.vjp(lambda table: ops.index_select(table, indices), TABLE)
    assert y.tolist() == [[[7, 12], [1, 2]], [[7, 12], [7, 12]]]
    assert pull_back(np.ones_like(y))[0].tolist() == [[1, 1], [0, 0], [3, 3]]


def test_float_indices_interpolate_and_have_a_gradient():
    def run(*args):
        y, pull_back = jax.vjp(ops.index_select, *args)
        return y, *pull_back(jnp.ones_like(y))

    y, to_table, to_indices = jax.jit(run)(TABLE, np.float32([0.5, 1.25, 2.5]))
    assert y.tolist() == [[2, 3], [4, 6], [7, 12]]
    assert to_table.tolist() == [[0.5, 0.5], [1.25, 1.25], [1.25, 1.25]]
    assert to_indices.tolist() == [4, 12, 0]


def test_a_compute_type_does_not_round_float_indices():
    table = np.arange(400, dtype=np.float32) % 2
    y = jax.jit(L.IndexSelect(dtype=jnp.bfloat16).apply)({}, table, np.float32([300.25]))
    assert (y.dtype, y.tolist()) == (jnp.bfloat16, [0.25])


def test_scatter_add_adds_rows_and_its_gradient_picks_them():
    y, pull_back = jax.vjp(lambda x: ops.scatter_add(x, [2, 0, 2], 3), TABLE)
    assert y.tolist() == [[3, 4], [0, 0], [8, 14]]
    assert pull_back(TABLE)[0].tolist() == [[7, 12], [1, 2], [7, 12]]
    assert ops.scatter_add([[1, 2], [3, 4]], [[1, 0], [1, 1]], 2).tolist() == [2, 8]


def test_bfloat16_rows_are_summed_in_float32():
    ones, zeros = jnp.ones(1024, jnp.bfloat16), np.zeros(1024, np.int32)
    total = ops.scatter_add(ones, zeros, 1)
    (gradient,) = jax.vjp(lambda table: ops.index_select(table, zeros), ones[:1])[1](ones)
    assert total.dtype == gradient.dtype == jnp.bfloat16
    assert total.tolist() == gradient.tolist() == [1024]


@pytest.mark.parametrize("layer", [L.IndexSelect(name="pick"), L.ScatterAdd(3, name="pick")])
@pytest.mark.parametrize("bad", [3, -1])
def test_a_bad_index_that_can_be_seen_names_the_layer_the_index_and_the_size(layer, bad):
    with pytest.raises(ValueError, match=rf'"pick".*index {bad} is out of range for size 3'):
        layer.apply({}, TABLE, np.array([2, bad, 0]))


def test_an_int64_index_is_not_cut_to_32_bits():
    indices = np.array([0, 1, 2**32 + 1])
    with pytest.raises(ValueError, match="index 4294967297 is out of range for size 3"):
        ops.index_select(TABLE, indices)
    with pytest.raises(ValueError, match="index 4294967297 is out of range for size 3"):
        ops.scatter_add(TABLE, indices, 3)


@pytest.mark.parametrize("indices", [[2, 3, -1], [2.9, 3.0, -0.1], [0.0, np.nan, np.inf]])
def test_a_traced_bad_index_gives_a_row_of_nan(indices):
    y = jax.jit(ops.index_select)(TABLE, np.array(indices))
    assert np.isnan(y).tolist() == [[False] * 2, [True] * 2, [True] * 2]


@pytest.mark.parametrize("bad", [3, -1])
def test_a_traced_bad_index_makes_the_whole_sum_nan(bad):
    assert np.isnan(jax.jit(lambda i: ops.scatter_add(TABLE, i, 3))(np.array([0, bad, 1]))).all()


def test_scatter_add_needs_an_index_for_each_row():
    with pytest.raises(ValueError, match=r"x float32\[3, 2\], got int32\[2\]"):
        ops.scatter_add(TABLE, [0, 1], 3)
    with pytest.raises(ValueError, match="needs 4 indices"):
        L.ScatterAdd(2, count_per_output=2).apply({}, TABLE, [0, 1, 1])
