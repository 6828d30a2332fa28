import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ccvjax import ops
from ccvjax.ops.normalize import sums
from tests.support.checks import assert_close, assert_transforms, normal, value_and_gradients
from tests.support.kernels import XLA_FOR_GPU

BACKENDS = ["xla", "reference"]


def by_formula(x, scale, bias, axes, center=True):
    """What `value_and_gradients` should give, for a scale and bias of the input's rank."""
    x, g = np.float64(x), normal(7, *x.shape)
    mean = functools.partial(np.mean, axis=axes, keepdims=True)
    deviation = x - center * mean(x)
    spread = np.sqrt(mean(deviation**2) + 1e-5)
    unit, inner = deviation / spread, g * scale
    to_x = (inner - center * mean(inner) - unit * mean(inner * unit)) / spread
    shared = tuple(axis for axis, n in enumerate(scale.shape) if n == 1)
    to_scale, to_bias = (a.sum(shared, keepdims=True) for a in (g * unit, g))
    return unit * scale + bias, (to_x, to_scale, to_bias)


def affine_for(x, axes):
    shape = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]
    return normal(1, *shape), normal(2, *shape)


shapes = st.lists(st.sampled_from([5, 3, 17]), min_size=2, max_size=4)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=4)
@given(shape=shapes, axis=st.sampled_from([(-1,), (0,), (-1, 0), (-2, -1)]))
@example(shape=[14, 1024], axis=(-1,))
def test_layer_and_rms_norm_follow_their_formulas(backend, shape, axis):
    x, axes = normal(0, *shape) + 3, tuple(a % len(shape) for a in axis)
    scale, bias = affine_for(x, axes)
    layer, rms = (
        functools.partial(f, axis=axis, backend=backend) for f in (ops.layer_norm, ops.rms_norm)
    )
    assert_close(value_and_gradients(layer, x, scale, bias), by_formula(x, scale, bias, axes))
    y, gradients = by_formula(x, scale, 0, axes, center=False)
    assert_close(value_and_gradients(rms, x, scale), (y, gradients[:2]))


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=3)
@given(shape=shapes)
def test_batch_norm_follows_its_formula(backend, shape):
    x, axes = normal(0, *shape) + 3, tuple(range(len(shape) - 1))
    scale, bias = affine_for(x, [len(axes)])
    actual = value_and_gradients(lambda *a: ops.batch_norm(*a, backend=backend)[0], x, scale, bias)
    assert_close(actual, by_formula(x, scale, bias, axes))
    assert_close(jax.jit(ops.batch_norm)(x)[1:], (x.mean(axes), x.var(axes)))


@pytest.mark.parametrize(
    ("options", "grouped", "axes"),
    [
        ({}, (2, 6, 5, 2, 2), (1, 2, 4)),
        ({"group_axis": 1}, (2, 2, 3, 5, 4), (2, 3, 4)),
        ({"group_axis": 1, "reduce_axis": 3}, (2, 2, 3, 5, 4), (2, 4)),
        ({"reduce_axis": ()}, (2, 6, 5, 2, 2), (4,)),
    ],
)
@pytest.mark.parametrize("small", [0, sums.SMALL], ids=["fused", "tiny"])
def test_group_norm_follows_its_formula(options, grouped, axes, small, monkeypatch):
    monkeypatch.setattr(sums, "SMALL", small)
    x, cut = normal(0, 2, 6, 5, 4) * 5, options.get("group_axis", 3)
    scale, bias = affine_for(x.reshape(grouped), (cut, cut + 1))
    norm = functools.partial(ops.group_norm, groups=2, backend="xla", **options)
    actual = value_and_gradients(norm, x, scale.ravel(), bias.ravel())
    expected = by_formula(x.reshape(grouped), scale, bias, axes)
    assert_close(*(jax.tree.map(np.ravel, results) for results in (actual, expected)), 3e-4)


@pytest.mark.parametrize("rows", [35, 37], ids=["in one loop", "row by row"])
def test_group_norm_sums_a_larger_image_in_stages(rows):
    x, grouped = normal(0, 2, rows, 11, 12) + 2, (2, rows, 11, 3, 4)
    scale, bias = affine_for(x.reshape(grouped), (3, 4))
    norm = functools.partial(ops.group_norm, groups=3, backend="xla")
    actual = value_and_gradients(norm, x, scale.ravel(), bias.ravel())
    expected = by_formula(x.reshape(grouped), scale, bias, (1, 2, 4))
    assert_close(*(jax.tree.map(np.ravel, results) for results in (actual, expected)), 3e-4)


NORMS = {
    "layer": functools.partial(ops.layer_norm, backend="xla"),
    "group": functools.partial(ops.group_norm, groups=1, backend="xla"),
    "group for a GPU": functools.partial(XLA_FOR_GPU.bind(ops.group_norm), groups=1),
    "batch": lambda x, *affine, **options: ops.batch_norm(x.T, *affine, **options)[0].T,
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_large_offset_does_not_cancel_the_variance(norm, monkeypatch):
    monkeypatch.setattr(sums, "SMALL", 0 if norm == "group" else sums.SMALL)
    x = np.tile([[10000, 10001, 10002], [-1, 0, 1]], 50)
    np.testing.assert_allclose(
        jax.jit(NORMS[norm])(x), np.tile([-1.2247, 0, 1.2247], (2, 50)), atol=2e-3
    )


@pytest.mark.parametrize("norm", NORMS)
def test_bfloat16_statistics_are_float32(norm):
    y = jax.jit(NORMS[norm])(jnp.tile(jnp.array([[100, 102]], jnp.bfloat16), 2048))
    assert y.dtype == jnp.bfloat16
    assert y[0, :2].tolist() == [-1, 1]


def test_a_large_bfloat16_batch_has_its_gradients_summed_in_float32():
    x = (normal(0, 2, 64, 64, 8) + 1).astype(jnp.bfloat16)
    scale, bias = affine_for(x, [3])
    actual = value_and_gradients(lambda *args: ops.batch_norm(*args)[0], x, scale, bias)
    expected = by_formula(x, scale, bias, (0, 1, 2))
    for mine, exact in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_close(np.float32(mine) / exact.std(), exact / exact.std(), 2e-2)


def test_batch_statistics_span_a_named_axis():
    x = normal(0, 2, 3, 4)

    def mapped(x):
        return jax.vmap(lambda x: ops.batch_norm(x, axis_name="parts")[0], axis_name="parts")(x)

    y, (to_x, _, _) = by_formula(x, np.ones((1, 1, 4)), 0, (0, 1))
    assert_close(value_and_gradients(mapped, x), (y, (to_x,)))


@pytest.mark.parametrize("offsets", [(0, 2.5, -2.5), (0, 30, -1000)])
def test_a_large_batch_has_a_precise_variance_at_any_offset(offsets):
    x = normal(0, 2, 300, 100, 3) + np.float32(offsets)
    mapped = jax.vmap(functools.partial(ops.batch_norm, axis_name="parts"), axis_name="parts")
    variance = jax.jit(mapped)(x)[2][0]
    assert_close(variance, np.float64(x).var((0, 1, 2)), 1e-5)


def test_layer_norm_works_under_every_transformation():
    tuned, reference = (functools.partial(ops.layer_norm, backend=name) for name in BACKENDS)
    args = normal(0, 4, 3, 8), normal(1, 8), normal(2, 8)
    assert_transforms(tuned, reference, args, (True, False, False))


def test_batch_norm_has_second_derivatives():
    def curvature(norm):
        slope = jax.grad(lambda x: jnp.sin(norm(x)).sum())
        return jax.jit(jax.grad(lambda x: (slope(x) ** 2).sum()))(normal(0, 5, 3))

    expected = curvature(lambda x: (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5))
    assert_close(curvature(lambda x: ops.batch_norm(x)[0]), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.layer_norm(x, axis=2), "rank 2, got 2"),
        (lambda x: ops.layer_norm(x, axis=(1, -1)), "distinct axes"),
        (lambda x: ops.rms_norm(x, np.ones(2)), r"needs a scale of shape \[6\]"),
        (lambda x: ops.group_norm(x, groups=4), r"Use one of \[1, 2, 3, 6\]"),
        (lambda x: ops.batch_norm(x[:0]), "at least one example"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.zeros((2, 6)))
