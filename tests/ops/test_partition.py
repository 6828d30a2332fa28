import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import context, ops
from tests.support.checks import assert_transforms, normal
from tests.support.kernels import ON_GPU


def expected_indices(x, kth, descending):
    x = np.asarray(x, np.float64)
    return np.lexsort([np.where(np.isnan(x), 0, -x if descending else x), ~np.isnan(x)])[..., :kth]


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("rows", "n", "kth", "lowering"),
    [
        (6, 40, 40, "by heap"),
        (700, 13, 4, "by insertion"),
        (6, 70_001, 5, "by groups"),
        (40, 200, 150, "by sorting"),
        (5, 4500, 4000, "by digits"),
    ],
)
def test_ties_go_to_the_lower_index_and_nan_comes_first(rows, n, kth, lowering, descending):
    x = normal(0, rows, n).round()
    x[1], x[2], x[3] = np.inf, -np.inf, np.where(np.arange(n) % 2, 0.0, -0.0)
    x[1:3, 3], x[1:3, -1], x[4, -2:] = np.nan, -np.nan, [-9, 9]
    with context.taking_notes() as notes:
        values, indices = jax.jit(lambda x: ops.partition(x, kth, -1, descending))(x)
    assert notes.choices[0].lowering == ("top_k" if ON_GPU else lowering)
    np.testing.assert_array_equal(indices, expected_indices(x, kth, descending))
    np.testing.assert_array_equal(values, np.take_along_axis(x, np.asarray(indices), -1))


@pytest.mark.parametrize(
    ("dtype", "x"),
    [
        ("int32", [5, -(2**31), 2**31 - 1, 0]),
        ("uint8", [5, 0, 255, 1]),
        ("bfloat16", [5, -2, 9, 0]),
    ],
)
def test_other_types_along_the_first_axis(dtype, x):
    values, indices = jax.jit(lambda x: ops.partition(x, 2, 0))(jnp.asarray(x, dtype)[:, None])
    assert (values.dtype, indices.dtype) == (dtype, jnp.int32)
    assert (values.tolist(), indices.tolist()) == ([[x[1]], [x[3]]], [[1], [3]])


def test_the_gradient_goes_to_the_chosen_elements():
    def total(x):
        return ops.partition(x, 2, descending=True)[0] @ np.float32([10, 1])

    assert jax.jit(jax.grad(total))(np.float32([2, 1, 3])).tolist() == [1, 0, 10]


def test_it_works_under_every_transformation():
    def run(backend, x):
        return ops.partition(x, 3, backend=backend)[0]

    tuned, reference = (functools.partial(run, backend) for backend in ("xla", "reference"))
    assert_transforms(tuned, reference, [normal(0, 512, 8)], [True])


@pytest.mark.parametrize(("kth", "axis"), [(0, 1), (4, 1), (1, 2)])
def test_a_count_or_axis_that_does_not_fit_is_refused(kth, axis):
    with pytest.raises(ValueError, match=rf"axis {axis} with at least kth={kth} .*\[2, 3\]"):
        ops.partition(np.ones((2, 3)), kth, axis)
