import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ccvjax import layers as L
from ccvjax import ops
from tests.support.checks import assert_transforms, normal, value_and_gradients
from tests.support.differences import assert_follows


def loop(x, size, method, align_corners):
    half = Fraction(1, 2)
    for axis, m in enumerate(size, 1):
        n = x.shape[axis]
        matrix = np.zeros((m, n))
        for i in range(m):
            at = (
                Fraction(i * (n - 1), max(m - 1, 1)) if align_corners else (i + half) * n / m - half
            )
            if method == "nearest":
                matrix[i, min(math.floor(at + half), n - 1)] = 1
            else:
                matrix[i] = np.maximum(0, 1 - abs(np.clip(float(at), 0, n - 1) - np.arange(n)))
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 9)), min_size=1, max_size=3),
    st.sampled_from(["nearest", "bilinear"]),
    st.booleans(),
)
@example([(2, 39), (3, 0)], "bilinear", False)
@example([(2, 1), (14, 7)], "nearest", False)
def test_any_size_follows_the_loop(axes, method, align_corners):
    options = {"size": [n + more for n, more in axes], "method": method}
    run, expected = (
        functools.partial(f, align_corners=align_corners, **options) for f in (ops.upsample, loop)
    )
    assert_follows(run, expected, normal(0, 2, *(n for n, _ in axes), 3))


@pytest.mark.parametrize("size", [[6, 4], [5, 3]], ids=["whole factors", "fractions"])
def test_many_channels_follow_the_loop(size):
    options = {"size": size, "method": "nearest", "align_corners": False}
    run, expected = (functools.partial(f, **options) for f in (ops.upsample, loop))
    assert_follows(run, expected, normal(0, 2, 2, 2, 16))


def test_the_layer_rounds_its_size_and_takes_the_height_first():
    x = jnp.array([[[[0, 4, 8]]]], jnp.bfloat16)
    layer = L.Upsample((2, 1.5), "bilinear", align_corners=True, format="NCHW")
    y = jax.jit(layer.apply)({}, x)
    assert (y.dtype, y.tolist()) == (jnp.bfloat16, [[[[0, 2, 4, 6, 8]] * 2]])


def test_nearest_keeps_integers_exactly():
    labels = np.array([2**30 + 1, 7]).reshape(1, 2, 1)
    assert ops.upsample(labels, [4]).ravel().tolist() == [2**30 + 1, 2**30 + 1, 7, 7]


def test_a_nan_reaches_only_the_pixels_that_read_it():
    x = np.float32([0, 0, np.nan, 0]).reshape(1, 4, 1)
    y, _ = value_and_gradients(lambda x: ops.upsample(x, [7], "bilinear", align_corners=True), x)
    assert np.flatnonzero(np.isnan(y)).tolist() == [3, 4, 5]


def test_it_works_under_every_transformation():
    def run(backend):
        return functools.partial(ops.upsample, size=[5], method="bilinear", backend=backend)

    assert_transforms(run("xla"), run("reference"), [normal(0, 2, 3, 2)], [True])


@pytest.mark.parametrize("size", [[4], [2, 4]])
def test_a_size_must_enlarge_every_spatial_axis(size):
    with pytest.raises(ValueError, match=r"spatial axes .* got float32\[1, 3, 3, 1\]"):
        ops.upsample(np.ones((1, 3, 3, 1)), size)
