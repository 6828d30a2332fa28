import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ccvjax import layers as L
from ccvjax import ops
from ccvjax.ops.convolution import direct
from tests.support.checks import assert_close, assert_transforms, normal
from tests.support.differences import assert_follows


def loop(x, kernel, strides, padding, dilation, output_padding, groups=1):
    spatial, size = np.array(x.shape[1:-1]), np.array(kernel.shape[:-2])
    full = (spatial - 1) * strides + (size - 1) * dilation + 1 + output_padding
    y = np.zeros((len(x), *full, groups, kernel.shape[-1]))
    for i in np.ndindex(*spatial):
        for j in np.ndindex(*size):
            place = np.multiply(i, strides) + np.multiply(j, dilation)
            pixel = x[:, *i].reshape(len(x), groups, -1)
            weights = kernel[j].reshape(groups, -1, kernel.shape[-1])
            y[:, *place] += np.einsum("bgc,gcf->bgf", pixel, weights)
    y = y[:, *(slice(a, n - b) for n, (a, b) in zip(full, padding, strict=True))]
    return y.reshape(*y.shape[:-2], -1)


@pytest.mark.parametrize("backend", ["xla", "reference"])
def test_the_kernel_is_not_mirrored(backend):
    y = ops.conv_transpose([[[1], [10]]], [[[1]], [[2]], [[3]]], strides=2, backend=backend)
    assert y.ravel().tolist() == [1, 2, 13, 20, 30]


# Pixels, window, stride, padding, dilation and output padding along one axis.
axis = st.tuples(
    st.integers(3, 4),
    st.integers(1, 4),
    st.integers(1, 3),
    st.tuples(st.integers(0, 1), st.integers(0, 1)),
    st.sampled_from([1, 1, 1, 2]),
    st.integers(0, 3),
)


@given(st.lists(axis, min_size=1, max_size=3), st.sampled_from([1, 1, 2]), st.just("xla"))
@example([(3, 4, 2, (1, 1), 1, 0), (4, 2, 3, (3, 0), 1, 2)], 1, "xla")
@example([(3, 3, 2, (0, 1), 2, 3), (4, 2, 3, (3, 0), 1, 2)], 2, "xla")
@example([(3, 3, 2, (0, 1), 2, 3), (4, 2, 3, (3, 0), 1, 2)], 2, "reference")
def test_any_window_follows_the_loop(axes, groups, backend):
    spatial, size, *rest = zip(*axes, strict=True)
    names = "strides", "padding", "dilation", "output_padding"
    options = dict(zip(names, rest, strict=True), groups=groups)
    run = functools.partial(ops.conv_transpose, backend=backend, **options)
    args = normal(0, 2, *spatial, 4), normal(1, *size, 4, 3)
    assert_follows(run, functools.partial(loop, **options), *args)


def test_slices_that_do_not_divide_the_batch(monkeypatch):
    monkeypatch.setattr(direct, "SLICE", 100)
    options = {"strides": 2, "padding": [(1, 0)], "dilation": 1, "output_padding": 0}
    run = functools.partial(ops.conv_transpose, backend="xla", **options)
    expected = functools.partial(loop, **options)
    assert_follows(run, expected, normal(0, 7, 4, 2), normal(1, 3, 2, 16))


@pytest.mark.parametrize(("size", "stride"), [(4, 2), (3, 2), (1, 3)])
def test_same_padding_gives_the_adjoint_of_that_convolution(size, stride):
    x, kernel, y = normal(0, 1, 3, 2), normal(1, size, 2, 3), normal(2, 1, 3 * stride, 3)
    options = {"strides": stride, "padding": "same"}
    up = jax.jit(functools.partial(ops.conv_transpose, **options))(x, kernel)
    down = jax.jit(functools.partial(ops.conv, **options))(y, kernel.swapaxes(1, 2))
    assert_close((np.asarray(up) * y).sum(), (np.asarray(down) * x).sum())


@pytest.mark.parametrize("strides", [1, 2])
def test_it_works_under_every_transformation(strides):
    def run(backend):
        return functools.partial(ops.conv_transpose, strides=strides, padding=1, backend=backend)

    args = normal(0, 2, 3, 2), normal(1, 3, 2, 2)
    assert_transforms(run("xla"), run("reference"), args, (True, False))


def test_the_layer_adds_its_bias_with_channels_first_in_bfloat16():
    layer = L.ConvTranspose(1, 3, 2, format="NCHW")
    params = {"kernel": np.float32([1, 2, 3]).reshape(3, 1, 1), "bias": np.float32([100])}
    y = jax.jit(layer.apply)({"params": params}, jnp.array([[[1, 10]]], jnp.bfloat16))
    assert (y.dtype, y.tolist()) == (jnp.bfloat16, [[[101, 102, 113, 120, 130]]])


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match=r"2 inputs .* got float32\[3, 4, 2\]"):
        ops.conv_transpose(np.ones((1, 3, 2)), np.ones((3, 4, 2)))
    with pytest.raises(ValueError, match="leaves no output"):
        ops.conv_transpose(np.ones((1, 2, 1)), np.ones((3, 1, 1)), padding=2)
