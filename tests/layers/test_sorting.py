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
