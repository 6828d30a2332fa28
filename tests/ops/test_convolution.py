import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ccvjax as cx
from ccvjax import context, ops
from ccvjax.ops import processor
from ccvjax.ops.convolution import bands, direct, winograd, winograd_rows
from ccvjax.ops.windows import window_over
from tests.support.checks import assert_close, assert_transforms, normal, value_and_gradients
from tests.support.windows import conv_loop, windows

SAME = {"strides": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}


def lowering_of(x_shape, kernel_shape, **options):
    specs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (x_shape, kernel_shape)]
    with context.taking_notes() as notes:
        jax.eval_shape(functools.partial(ops.conv, **options), *specs)
    return notes.choices[0].lowering


def weights(*shape):
    return normal(1, *shape) / np.sqrt(np.prod(shape[:-1]), dtype=np.float32)


@pytest.fixture
def winograd_in_both_passes(monkeypatch):
    monkeypatch.setattr(winograd, "FORWARD_IMAGE_COST", 0)


def assert_equals_loop(x, kernel, backend=None, tolerance=1e-4, **options):
    actual = value_and_gradients(functools.partial(ops.conv, backend=backend, **options), x, kernel)
    assert_close(actual, conv_loop(x, kernel, **options), tolerance)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [321, 432, 543]),
        ({"padding": "same"}, [210, 321, 432, 543, 54]),
        ({"padding": 1, "strides": 2}, [210, 432, 54]),
        ({"padding": (2, 0)}, [100, 210, 321, 432, 543]),
        ({"padding": "SAME", "strides": 3}, [321, 54]),
        ({"dilation": 2}, [531]),
    ],
)
def test_a_hand_worked_row(options, expected):
    x, kernel = np.arange(1, 6).reshape(1, 5, 1), [[[1]], [[10]], [[100]]]
    assert ops.conv(x, kernel, **options).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("inputs", "features", "groups"),
    [(3, 5, 1), (9, 4, 1), (16, 3, 1), (16, 16, 16), (6, 4, 2), (60, 8, 4), (4, 4, 4), (3, 6, 3)],
    ids=[
        "few channels",
        "ordinary",
        "many channels",
        "wide depthwise",
        "merged groups",
        "groups",
        "depthwise",
        "multiplied",
    ],
)
@settings(max_examples=5)
@given(window=windows(), batch=st.sampled_from([2, 1]))
def test_values_and_gradients_equal_a_loop(inputs, features, groups, window, batch):
    spatial, size, options = window
    x, kernel = normal(0, batch, *spatial, inputs), weights(*size, inputs // groups, features)
    assert_equals_loop(x, kernel, groups=groups, **options)


@settings(max_examples=4)
@given(window=windows())
def test_the_reference_equals_a_loop(window):
    spatial, size, options = window
    x, kernel = normal(0, 2, *spatial, 4), weights(*size, 2, 6)
    assert_equals_loop(x, kernel, "reference", groups=2, **options)


@pytest.mark.parametrize(("strides", "padding"), [(1, (0, 0)), (2, (0, 0)), (3, (2, 1))])
def test_a_pointwise_convolution_equals_a_loop(strides, padding):
    options = {"strides": (strides,) * 2, "padding": (padding,) * 2, "dilation": (1, 1)}
    assert_equals_loop(normal(0, 2, 5, 6, 72), weights(1, 1, 72, 40), **options)


@pytest.mark.parametrize(
    ("shape", "padding", "tile"),
    [
        ((5, 15, 12, 64), ((1, 1), (1, 1)), 4),
        ((4, 14, 22, 96), ((0, 0), (2, 1)), 4),
        ((250, 2, 2, 192), ((1, 1), (1, 1)), 2),
    ],
)
@pytest.mark.usefixtures("cpu_lowerings", "winograd_in_both_passes")
def test_winograd_equals_a_loop(shape, padding, tile):
    x, kernel = normal(0, *shape), weights(3, 3, shape[-1], 160)
    assert lowering_of(x.shape, kernel.shape, padding=padding) == f"Winograd F({tile}×{tile}, 3×3)"
    options = {**SAME, "padding": padding}
    y, (to_x, to_kernel) = value_and_gradients(functools.partial(ops.conv, **options), x, kernel)
    for actual, expected in zip(
        (y, to_x, to_kernel), jax.tree.leaves(conv_loop(x, kernel, **options)), strict=True
    ):
        assert_close(actual / expected.std(), expected / expected.std(), 3e-5)


@pytest.mark.parametrize(
    ("height", "size", "options"),
    [
        (11, (3, 3), {}),
        (15, (3, 2), {"dilation": (2, 3), "padding": ((0, 3), (2, 1))}),
        (7, (5, 4), {"strides": (1, 2), "padding": ((2, 2), (1, 1))}),
        (2, (2, 1), {}),
    ],
)
def test_winograd_down_the_rows_equals_a_loop_and_keeps_examples_apart(height, size, options):
    x, kernel, options = (
        np.array(normal(0, 3, height, 9, 24)),
        weights(*size, 24, 8),
        SAME | options,
    )
    window = window_over(x.shape[1:3], size, **options)
    expected = conv_loop(x, kernel, **options)[0]
    x[::2] = np.nan
    y = jax.jit(functools.partial(winograd_rows.forward, window=window))(x, kernel)
    assert np.isnan(y[::2, 1, 1]).all()
    assert_close(y[1] / expected.std(), expected[1] / expected.std(), 3e-5)


def test_a_kernel_larger_than_its_patches_equals_a_loop():
    options = {"strides": (2, 1), "padding": ((0, 2), (1, 1)), "dilation": (1, 2)}
    assert_equals_loop(normal(0, 2, 5, 6, 16), weights(3, 2, 16, 40), **options)


@pytest.mark.parametrize(("module", "channels"), [(winograd, 48), (direct, 8)])
@pytest.mark.usefixtures("cpu_lowerings", "winograd_in_both_passes")
def test_slices_that_do_not_divide_the_batch_count_each_example_once(module, channels, monkeypatch):
    monkeypatch.setattr(module, "SLICE", 20000)
    x, kernel = normal(0, 23, 12, 11, channels), weights(3, 3, channels, channels)
    step = jax.grad(lambda k: ops.conv(x, k, padding=1).sum())
    assert "stablehlo.while" in jax.jit(step).lower(kernel).as_text()
    assert_equals_loop(x, kernel, tolerance=3e-4, **SAME)


@pytest.mark.usefixtures("cpu_lowerings", "winograd_in_both_passes")
@pytest.mark.parametrize(("channels", "strides"), [(64, (1, 1)), (16, (2, 1))])
def test_bands_that_do_not_divide_a_large_image_count_each_row_once(channels, strides, monkeypatch):
    monkeypatch.setattr(bands, "BAND", 1)
    monkeypatch.setattr(bands, "LARGE", 1)
    x, kernel = normal(0, 2, 83 * strides[0], 8, channels), weights(3, 3, channels, 64)
    options = {**SAME, "strides": strides, "padding": ((2, 1), (1, 1))}
    assert lowering_of(x.shape, kernel.shape, **options).startswith("Win") == (channels == 64)
    assert_equals_loop(x, kernel, tolerance=5e-4, **options)


@pytest.mark.parametrize(
    ("x", "kernel", "options", "expected"),
    [
        ((32, 28, 28, 128), (3, 3, 128, 128), {}, "Winograd F(4×4, 3×3)"),
        ((32, 16, 16, 64), (3, 3, 64, 64), {}, "Winograd F(4×4, 3×3) in backward"),
        ((4, 32, 32, 96), (3, 3, 96, 96), {"dilation": 2}, "Winograd down the rows"),
        ((1, 7, 7, 512), (3, 3, 512, 512), {}, "patches"),
        ((32, 32, 32, 3), (3, 3, 3, 64), {}, "patches"),
        ((32, 16, 16, 64), (3, 3, 64, 64), {"strides": 2}, "patches"),
        ((32, 16, 16, 64), (3, 3, 1, 64), {"groups": 64}, "shifted slices"),
        ((32, 16, 16, 64), (1, 1, 64, 64), {}, "matrix product"),
    ],
)
@pytest.mark.usefixtures("cpu_lowerings")
def test_the_lowering_follows_the_shape_and_the_platform(x, kernel, options, expected):
    assert lowering_of(x, kernel, padding="same", **options) == expected
    with cx.backend("xla", platform="cuda"):
        on_gpu = "matrix product" if kernel[0] == 1 else "cuDNN"
        assert lowering_of(x, kernel, padding="same", **options) == on_gpu
    with cx.backend(None, platform="tpu"):
        assert lowering_of(x, kernel, padding="same", **options) == "XLA convolution"


@pytest.mark.usefixtures("cpu_lowerings")
def test_slower_arithmetic_makes_winograd_pay_sooner(monkeypatch):
    shapes = (21, 13, 13, 72), (3, 3, 72, 136)
    assert lowering_of(*shapes, padding=1) == "Winograd F(4×4, 3×3) in backward"
    monkeypatch.setattr(processor, "HAS_AVX512", False)
    assert lowering_of(*shapes, padding=1) == "Winograd F(4×4, 3×3)"


@pytest.mark.parametrize(
    ("shape", "groups", "has_avx512"),
    [
        ((2, 6, 6, 3), 1, True),
        ((2, 6, 6, 8), 8, True),
        ((5, 16, 16, 64), 1, True),
        ((2, 6, 7, 16), 1, False),
    ],
)
def test_bfloat16_is_summed_in_float32(shape, groups, has_avx512, monkeypatch):
    monkeypatch.setattr(processor, "HAS_AVX512", has_avx512)
    monkeypatch.setattr(winograd, "_examples_per_slice", lambda *_: 2)
    x = normal(0, *shape).astype(jnp.bfloat16)
    kernel = weights(3, 3, shape[-1] // groups, shape[-1]).astype(jnp.bfloat16)
    results = value_and_gradients(functools.partial(ops.conv, groups=groups, **SAME), x, kernel)
    expected = jax.tree.leaves(conv_loop(x, kernel, groups=groups, **SAME))
    for actual, exact in zip(jax.tree.leaves(results), expected, strict=True):
        assert actual.dtype == jnp.bfloat16
        assert_close(np.float32(actual) / exact.std(), exact / exact.std(), 1e-2)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 5, 5, 3), {"strides": 2}),
        ((4, 5, 40), {"groups": 2}),
        ((4, 5, 5, 2), {"groups": 2}),
        ((12, 8, 8, 64), {}),
    ],
    ids=["few channels", "groups", "depthwise", "winograd"],
)
def test_every_transformation_works(shape, options, monkeypatch):
    monkeypatch.setattr(winograd, "_examples_per_slice", lambda *_: 4)
    conv = functools.partial(ops.conv, padding="same", **options)
    kernel = weights(*[3] * (len(shape) - 2), shape[-1] // options.get("groups", 1), shape[-1])
    reference = functools.partial(conv, backend="reference")
    assert_transforms(conv, reference, (normal(0, *shape) / 16, kernel), (True, False))


def test_weighing_the_cpu_lowerings_leaves_other_devices_a_batch_of_unknown_size():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 8, 16"), jnp.float32)
    with cx.backend(None, platform="tpu"):
        y = jax.eval_shape(lambda x: ops.conv(x, weights(5, 5, 16, 4)), x)
    assert y.shape == (x.shape[0], 4, 4, 4)


def test_an_empty_batch_gives_an_empty_result():
    assert ops.conv(np.zeros((0, 4, 4, 2)), np.ones((3, 3, 2, 5))).shape == (0, 2, 2, 5)


@pytest.mark.parametrize(
    ("x", "kernel", "options", "message"),
    [
        ((8, 8, 3), (3, 3, 3, 4), {}, r"x\[None\]"),
        ((8, 3), (3, 4), {}, "batch axis"),
        ((1, 8, 8, 6), (3, 3, 3, 4), {}, "a kernel of 6 inputs"),
        ((1, 8, 8, 6), (3, 3, 1, 12), {"groups": 4}, r"Use one of \[1, 2, 3, 6\]"),
        ((1, 2, 8, 3), (3, 3, 3, 4), {}, r"does not fit the spatial shape \[2, 8\]"),
        ((1, 8, 8, 3), (3, 3, 3, 4), {"padding": "full"}, "padding must be"),
        ((1, 8, 8, 3), (3, 3, 3, 4), {"padding": -1}, "padding must be"),
        ((1, 8, 8, 3), (3, 3, 3, 4), {"strides": 0}, "strides must be"),
        ((1, 8, 8, 3), (3, 3, 3, 4), {"dilation": (1, 1, 1)}, "for 3 spatial axes"),
        ((1, 8, 8, 3), (3, 3, 3, 4), {"backend": "pallas"}, "no such backend"),
    ],
)
def test_bad_arguments_are_named(x, kernel, options, message):
    with pytest.raises(ValueError, match=message):
        ops.conv(np.zeros(x), np.zeros(kernel), **options)
