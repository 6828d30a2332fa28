"""ROI align on every backend, against a loop over its samples."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ccvjax as cx
from ccvjax import ops
from ccvjax.ops.regions import gathered
from tests.support.checks import (
    assert_close,
    assert_transforms,
    normal,
    value_and_gradients,
)
from tests.support.kernels import (
    GPU,
    ON_GPU,
    REFERENCE,
    TPU,
    XLA,
    Backend,
    every_backend,
)

CCV = {"box_format": "xywh_relative", "outside": "skip"}


def axis_weights(start, length, bins, size, ratio, skip):
    """Weights, bins by pixels, found one sample at a time."""
    per_bin = ratio or math.ceil(length / bins)
    weights = np.zeros((bins, size))
    for b in range(bins):
        at = [start + (b + (s + 0.5) / per_bin) * length / bins for s in range(per_bin)]
        on_map = [u for u in at if -1 <= u < size or (u == size and not skip)]
        for u in on_map:
            k = math.floor(u)
            for pixel, weight in ((k, 1 - (u - k)), (k + 1, u - k)):
                weights[b, min(max(pixel, 0), size - 1)] += weight / len(on_map if skip else at)
    return weights


def expected(
    maps,
    boxes,
    output_size,
    image_index,
    level=None,
    spatial_scale=1.0,
    sampling_ratio=None,
    aligned=True,
    box_format="xyxy",
    outside="zero",
):
    """The result, and each map's gradient under the cotangent of `value_and_gradients`."""
    cotangent = normal(7, len(boxes), *output_size, maps[0].shape[-1])
    cotangent = np.float64(cotangent.astype(maps[0].dtype))
    pooled, gradients = [], [np.zeros(x.shape) for x in maps]
    level = [0] * len(boxes) if level is None else level
    for box, n, k, g in zip(np.float64(boxes), image_index, level, cotangent, strict=True):
        size = np.array(maps[k].shape[2:0:-1])
        if box_format == "xyxy":
            box = box * np.broadcast_to(spatial_scale, len(maps))[k]
            start, length = box[:2], box[2:] - box[:2]
        else:
            start, length = box[:2] * size, box[2:] * size
        start, length = (start - 0.5, length) if aligned else (start, np.maximum(length, 1))
        wy, wx = (
            axis_weights(start[a], length[a], bins, size[a], sampling_ratio, outside == "skip")
            for a, bins in zip((1, 0), output_size, strict=True)
        )
        pooled.append(np.einsum("py,yxc,qx->pqc", wy, np.float64(maps[k][n]), wx, optimize=True))
        gradients[k][n] += np.einsum("py,pqc,qx->yxc", wy, g, wx, optimize=True)
    return np.stack(pooled), (gradients,)


def check(backend, maps, boxes, output_size, tolerance=1e-4, **options):
    def pooled(maps):
        return backend.bind(ops.roi_align)(maps, boxes, output_size, **options)

    actual = value_and_gradients(pooled, maps)
    assert {x.dtype for x in jax.tree.leaves(actual)} == {maps[0].dtype}
    assert_close(actual, expected(maps, boxes, output_size, **options), tolerance)


def random_boxes(seed, count, size):
    """Some overhang the map, some miss it, and a few are flipped."""
    random = np.random.default_rng(seed)
    corner = random.uniform(-0.3, 1.05, (count, 2))
    return np.float32(np.hstack([corner, corner + random.uniform(-0.05, 0.9, (count, 2))]) * size)


@every_backend()
def test_adaptive_sampling_of_several_images_equals_a_loop_over_samples(backend):
    boxes = [
        [1.3, 0.7, 17.9, 8.2],
        [-4.2, -3.1, 3.3, 4.4],
        [14.5, 6.5, 26, 13],
        [3.2, 3.3, 3.6, 3.5],
        [30, 2, 34, 5],
        [6, 6, 2, 2],
    ]
    check(backend, [normal(0, 2, 9, 18, 3)], boxes, (2, 3), image_index=[1, 0, 1, 1, 0, 0])


@every_backend()
def test_fixed_sampling_of_a_bfloat16_pyramid_equals_a_loop_over_samples(backend):
    maps = [
        normal(0, 1, 7, 6, 130, dtype=jnp.bfloat16),
        normal(1, 1, 3, 5, 130, dtype=jnp.bfloat16),
    ]
    boxes = [[1, 2, 11, 13], [-6, 3, 9, 20], [9, 10, 3, 1]]
    options = {"level": [0, 1, 0], "spatial_scale": [0.5, 0.25], "sampling_ratio": 2}
    check(backend, maps, boxes, (1, 9), 2e-2, image_index=[0, 0, 0], **options)


@every_backend(GPU, TPU)
def test_kernels_take_many_boxes_and_several_blocks_of_channels(backend):
    # Most miss the map, which keeps the interpreters quick.
    boxes = np.full((34, 4), 3.0)
    boxes[[0, 7, 29, 30, 31, 33]] = np.random.default_rng(0).uniform(0.1, 0.6, (6, 4))
    check(backend, [normal(0, 1, 3, 4, 384)], boxes, (1, 1), image_index=[0] * 34, **CCV)


@pytest.mark.skipif(not ON_GPU, reason="too slow to interpret")
@every_backend(XLA, GPU)
@pytest.mark.parametrize(
    ("dtype", "tolerance", "channels", "output_size", "sampling_ratio"),
    [
        (jnp.float32, 1e-4, 256, (7, 7), None),
        (jnp.float32, 1e-4, 72, (5, 9), 3),
        (jnp.bfloat16, 1e-2, 512, (14, 14), 2),
        (jnp.float16, 2e-3, 384, (3, 2), None),
    ],
)
def test_a_detector_on_a_card_equals_a_loop_over_samples(
    backend, dtype, tolerance, channels, output_size, sampling_ratio
):
    maps = [normal(size, 3, size, size + 5, channels, dtype=dtype) for size in (49, 25, 13)]
    image_index, level = np.random.default_rng(0).integers(3, size=(2, 150))
    options = {"level": level, "spatial_scale": [1, 0.5, 0.25], "sampling_ratio": sampling_ratio}
    boxes = random_boxes(0, 150, 50)
    check(backend, maps, boxes, output_size, tolerance, image_index=image_index, **options)


@every_backend(TPU)
def test_a_box_of_more_tiles_than_stages_is_streamed(backend):
    check(backend, [normal(0, 1, 24, 32, 1)], [[1, 2, 30, 23]], (2, 2), image_index=[0])


@settings(max_examples=3)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40), st.integers(1, 5)),
    output_size=st.tuples(st.integers(1, 8), st.integers(1, 8)),
    sampling_ratio=st.sampled_from([None, 1, 3]),
    aligned=st.booleans(),
    outside=st.sampled_from(["zero", "skip"]),
)
def test_any_shape_equals_a_loop_over_samples(shape, output_size, **options):
    image_index = np.arange(30) % shape[0]
    boxes = random_boxes(sum(shape), 30, max(shape[1:3]))
    check(XLA, [normal(0, *shape)], boxes, output_size, image_index=image_index, **options)


@pytest.mark.parametrize(("platform", "sizes"), [("cpu", "CPU_TURNS"), ("cuda", "GPU_TURNS")])
def test_many_groups_on_a_pyramid_with_an_unused_level_equal_a_loop(monkeypatch, platform, sizes):
    monkeypatch.setattr(gathered, sizes, getattr(gathered, sizes)._replace(group_bytes=2**13))
    maps = [normal(size, 2, size, size + 3, 2) for size in (30, 15, 7)]
    boxes = random_boxes(0, 101, 1)
    boxes[:, 2:] -= boxes[:, :2]
    options = {"image_index": np.arange(101) % 2, "level": 2 * (np.arange(101) % 3 == 0), **CCV}
    check(Backend("xla", platform), maps, boxes, (3, 4), **options)


@pytest.mark.parametrize("outside", ["zero", "skip"])
def test_whole_pixel_boxes_take_the_right_number_of_samples_and_the_right_borders(outside):
    # Sides that are multiples of the bins, and samples that fall exactly on −1 and on the size.
    boxes = [[x, y, x + 21, y + 14] for x, y in itertools.product((-3, 0, 5), (-1, 0, 9))]
    check(REFERENCE, [normal(0, 1, 20, 23, 1)], boxes, (7, 7), image_index=[0] * 9, outside=outside)


@pytest.mark.parametrize(
    ("side", "box", "output_size", "options", "result"),
    [
        (4, [0, 0, 1, 1], 2, CCV, [2.5, 4.5, 10.5, 12.5]),
        (4, [0, -0.5, 1, 1], 1, CCV, [17 / 6]),
        (4, [0, -2, 4, 2], 1, {}, [2.125]),
        (5, [2, 2, 2, 2], 1, {"sampling_ratio": 2}, [9]),
        (5, [2, 2, 2, 2], 1, {"sampling_ratio": 2, "aligned": False}, [15]),
    ],
)
def test_hand_worked_boxes_on_a_ramp(side, box, output_size, options, result):
    ramp = np.arange(side * side).reshape(1, side, side, 1)
    pooled = jax.jit(lambda: ops.roi_align(ramp, [box], output_size, **options))()
    assert_close(pooled.ravel(), np.array(result))


@every_backend()
def test_bad_boxes_and_hidden_values_spoil_nothing_else(backend):
    nan, inf = np.nan, np.inf
    good = [[1, 1, 4, 4], [3, 1, 12, 4], [1, 9, 4, 12], [-1e30, -1e30, 1e30, 1e30]]
    bad = [[nan, 0, 2, 2], [0, 0, inf, 2], [-3e38, 0, 3e38, 2], *[[1, 1, 4, 4]] * 3]
    image, level = [1, 1, 1, 2, 1, 1, 1, 3, -1, 1], [0] * 9 + [1]
    clean = normal(0, 3, 5, 5, 2)
    features = clean.copy()
    features[0] = features[1, 0] = features[1, :, 0] = nan

    @jax.jit
    def run(boxes, image, level):
        def pooled(x):
            return backend.bind(ops.roi_align)(x, boxes, (1, 3), image_index=image, level=level)

        result, pull_back = jax.vjp(pooled, features)
        return result, pull_back(jnp.full(result.shape, nan).at[:4].set(normal(7, 4, 1, 3, 2)))[0]

    result, gradient = run(*map(np.array, (good + bad, image, level)))
    values, ((wanted,),) = expected([clean], [*good[:3], [0, 0, 0, 0]], (1, 3), image[:4])
    assert_close((result[:4], gradient), (values, wanted))
    assert np.isnan(result[4:]).all()


def test_a_huge_box_gives_the_mean_of_the_map_when_outside_samples_are_skipped():
    boxes = [[-1e30, -1e30, 2e30, 2e30], [-1e6, -1e6, 2e6, 2e6], [0, 0, 1e37, 1e37]]
    pooled = jax.jit(lambda x: ops.roi_align(x, boxes, 1, **CCV))(np.full((1, 5, 6, 1), 3.0))
    assert_close(pooled.ravel(), np.full(3, 3.0))


@every_backend(REFERENCE, XLA)
def test_a_nan_under_a_box_reaches_its_result(backend):
    features = np.ones((1, 4, 4, 2), np.float32)
    features[0, 2, 2, 0] = np.nan
    pooled = jax.jit(lambda x: backend.bind(ops.roi_align)(x, [[0, 0, 4, 4]], 1))(features)
    np.testing.assert_array_equal(pooled.ravel(), [np.nan, 1])


@every_backend(XLA, *([] if GPU.interpret else [GPU]))
def test_the_gradient_of_512_equal_boxes_has_the_same_bits_on_every_run(backend):
    features, boxes = normal(0, 1, 12, 12, 64), np.tile([[1.2, 2.3, 9.7, 10.1]], (512, 1))
    cotangent = normal(7, 512, 7, 7, 64)

    @jax.jit
    def gradient(cotangent):
        return jax.vjp(lambda x: backend.bind(ops.roi_align)(x, boxes, 7), features)[1](cotangent)

    first = gradient(cotangent)
    assert_close(list(first), expected([features], boxes, (7, 7), [0] * 512)[1][0], 1e-3)
    for _ in range(3):
        np.testing.assert_array_equal(gradient(cotangent), first)


@every_backend(REFERENCE, XLA)
def test_memory_does_not_grow_as_boxes_times_map_size(backend):
    def loss(features, boxes):
        return (backend.bind(ops.roi_align)(features, boxes, 2) ** 2).sum()

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((1, 512, 512, 1), (2048, 4))]
    with cx.backend(None, "cpu"):
        step = jax.jit(jax.grad(loss)).lower(*shapes).compile()
    # A tenth of one byte for each pair of a box and a pixel.
    assert step.memory_analysis().temp_size_in_bytes < 2048 * 512 * 512 / 10


def test_boxes_listed_by_image_work_under_every_transformation():
    def on(backend):
        return lambda features, boxes: ops.roi_align(features, boxes, 1, backend=backend)

    args = normal(0, 4, 5, 4, 2), random_boxes(0, 8, 4).reshape(4, 2, 4)
    assert_transforms(on("xla"), on("reference"), args, (True, True))


def test_devices_share_a_flat_list_of_boxes_on_a_float64_map():
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))
    features = normal(0, 2, 6, 6, 2, dtype=np.float64)
    with cx.context.updated(mesh=mesh), jax.enable_x64():
        check(XLA, [features], random_boxes(0, 7, 6), (2, 2), 1e-12, image_index=np.arange(7) % 2)


@every_backend(GPU, TPU)
def test_kernels_work_under_vmap(backend):
    features, boxes = normal(0, 2, 1, 3, 3, 2), np.float32([[[0, 0, 2, 2]], [[1, 0.5, 3, 2]]])
    pooled = jax.vmap(lambda x, b: backend.bind(ops.roi_align)(x, b, 1)[0])
    result, (gradient,) = value_and_gradients(lambda x: pooled(x, boxes), features)
    wanted = expected([features[:, 0]], boxes[:, 0], (1, 1), [0, 1])
    assert_close((result, ([gradient[:, 0]],)), wanted)


def test_no_boxes_give_an_empty_result():
    assert ops.roi_align(np.ones((2, 4, 4, 3)), np.ones((0, 4)), (2, 5)).shape == (0, 2, 5, 3)
    assert ops.roi_align(np.ones((2, 4, 4, 3)), np.ones((2, 0, 4)), 1).shape == (2, 0, 1, 1, 3)


ONE, TWO = np.ones((1, 4, 4, 3)), np.ones((2, 4, 4, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": ONE[0]}, r"\[N, H, W, C\], got float32\[4, 4, 3\]"),
        ({"features": ONE[:, :0]}, "empty features"),
        ({"boxes": np.ones((1, 5))}, r"boxes as \[R, 4\].*got float32\[1, 5\]"),
        ({"boxes": np.ones((3, 1, 4))}, r"as \[1, R, 4\]"),
        ({"features": TWO}, "hold 2 images.*image_index="),
        ({"features": TWO, "image_index": [2]}, "image_index 2 is out of range for size 2"),
        ({"features": TWO, "image_index": [-1]}, "image_index -1 is out of range"),
        ({"features": TWO, "image_index": [2**32 + 1]}, "4294967297 is out of range"),
        ({"image_index": [0, 0]}, r"image_index of shape \[1\]"),
        ({"boxes": np.ones((1, 1, 4)), "image_index": [0]}, "leave image_index out"),
        ({"features": [ONE, ONE], "spatial_scale": [1, 2]}, "needs level="),
        ({"features": [ONE, ONE], "level": [0]}, "one spatial_scale for each of its 2 maps"),
        ({"features": [ONE, TWO], "level": [0]}, "same images, channels and type"),
        ({"level": [1]}, "level 1 is out of range"),
        ({"output_size": (2, 0)}, r"output_size.*\(2, 0\)"),
        ({"sampling_ratio": -1}, "or None to adapt, got -1"),
        ({"spatial_scale": 0}, "spatial_scale to be a positive number"),
        ({"spatial_scale": 0.5, **CCV}, "1 for boxes in fractions"),
        ({"box_format": "xywh"}, "xywh_relative"),
        ({"outside": "clamp"}, "skip"),
        ({"backend": "pallas"}, "needs platform"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    call = functools.partial(ops.roi_align, features=ONE, boxes=[[0, 0, 1, 1]], output_size=2)
    with cx.backend(None, "cpu"), pytest.raises(ValueError, match=message):
        call(**arguments)
