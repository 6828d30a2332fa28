import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import layers as L
from tests.support.layers import gradient, run


def test_no_axes_reduce_nothing():
    x = np.array([[-1, 2]])

    assert run(L.ReduceSum(()), x).tolist() == [[-1, 2]]
    assert run(L.ReduceNorm2(()), x).tolist() == [[1, 2]]


def test_the_reduced_axis_can_be_dropped():
    x = np.array([[1, 5], [7, 3]])

    assert run(L.ReduceMean(0, keepdims=False), x).tolist() == [4, 4]
    assert run(L.Argmax(keepdims=False), x).tolist() == [1, 0]


def test_float16_squares_do_not_overflow():
    assert run(L.ReduceNorm2(), jnp.float16([3000, 4000])).tolist() == [5000]


def test_a_zero_norm_has_a_zero_gradient_and_nan_shows():
    assert gradient(L.ReduceNorm2(), np.array([[0, 0], [0, -2.0]])) == [[[0, 0], [0, -1]]]
    assert np.isnan(run(L.ReduceNorm2(), np.array([np.nan, 0])))


def test_tied_maxima_share_the_gradient():
    assert gradient(L.ReduceMax(), np.array([3, 1, 3.0])) == [[0.5, 0, 0.5]]


def test_only_sums_take_an_empty_axis():
    assert run(L.ReduceSum(), np.zeros((1, 0))).tolist() == [[0]]
    with pytest.raises(ValueError, match="at least one element along axis -1"):
        run(L.ReduceMean(), np.zeros((1, 0)))
