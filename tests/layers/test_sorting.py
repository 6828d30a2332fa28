import jax
import numpy as np
import pytest

from ccvjax import layers as L
from tests.support.layers import gradient, run


@pytest.mark.parametrize(("descending", "order"), [(False, [3, 0, 2, 1]), (True, [1, 0, 2, 3])])
def test_sort_is_stable_and_takes_nan_as_the_largest(descending, order):
    x = np.array([2, np.nan, 2, 1])

    values, indices = run(L.Sort(descending=descending), x)

    assert indices.tolist() == order
    np.testing.assert_array_equal(values, x[order])


def test_the_gradient_of_a_sorted_value_returns_to_its_place():
    assert gradient(L.Sort(), np.array([5, 9, 1.0]), weights=np.array([1, 2, 3])) == [[2, 3, 1]]


@pytest.mark.parametrize(
    ("x", "values", "counts"),
    [
        ([3, 3, 1, 3], [3, 1, 3, -1], [2, 1, 1, 0]),
        (np.uint8([255, 255]), [255, -1], [2, 0]),
        ([-1], [-1], [1]),
        ([], [], []),
    ],
)
def test_unique_consecutive_gives_runs_and_pads_them(x, values, counts):
    result = run(L.UniqueConsecutive(), np.asarray(x))

    assert [part.tolist() for part in result] == [values, counts]


@pytest.mark.parametrize(
    ("shape", "descending"), [((41, 27), False), ((9, 128), True), ((2, 1500), True)]
)
def test_large_sorts_are_stable_and_put_nan_last(shape, descending):
    random = np.random.default_rng(0)
    values = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 1 + 1e-7, -2.5])
    x = random.choice(np.append(values, np.float32(random.standard_normal(20))), shape)
    keys = np.where(np.isnan(x), 1e99, np.float64(x).clip(-1e90, 1e90))
    order = np.argsort(-keys if descending else keys, kind="stable")

    result, indices = jax.jit(L.Sort(descending=descending).apply)({}, x)

    np.testing.assert_array_equal(indices, order)
    np.testing.assert_array_equal(result, np.take_along_axis(x, order, -1))
