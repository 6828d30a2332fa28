import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close

# Image n is 0…15 plus 100 n. The halves of an image have the means 3.5 and 11.5.
IMAGES = np.arange(16).reshape(1, 4, 4, 1) + 100 * np.arange(3).reshape(3, 1, 1, 1)
TOP, BOTTOM, OVERHANGING = [0, 0, 1, 0.5], [0, 0.5, 1, 0.5], [0, -0.5, 1, 1]


def run(layer, *inputs):
    # The lowerings have tests of their own, and the reference compiles soonest.
    with cx.backend("reference"):
        return jax.jit(lambda *inputs: layer.apply({}, *inputs))(*inputs)


@pytest.mark.parametrize(
    ("images", "boxes", "means"),
    [
        (1, OVERHANGING, [17 / 6]),
        (3, [TOP, BOTTOM], [3.5, 111.5, 203.5]),
        (2, [TOP, BOTTOM, BOTTOM], [3.5, 111.5, 11.5]),
    ],
)
def test_roi_align_cycles_images_and_boxes_as_ccv_does(images, boxes, means):
    pooled = run(L.ROIAlign(1), IMAGES[:images], np.array(boxes))
    assert_close(pooled, np.reshape(means, (-1, 1, 1, 1)))


def test_roi_align_in_a_graph_takes_a_channels_first_pyramid_and_leaves_boxes_in_float32():
    inputs = [cx.Input() for _ in range(5)]
    layer = L.ROIAlign(
        (2, 1), [1 / 1024, 1 / 2048], box_format="xyxy", format="NCHW", dtype=jnp.bfloat16
    )
    model = cx.Model(inputs, layer(inputs[:2], *inputs[2:]))
    fine = np.float32(IMAGES[:2] % 100 * [[[[1]]], [[[2]]]]).transpose(0, 3, 1, 2)
    boxes, image, level = np.float32([[0, 0, 4096, 4096]] * 2), np.array([1, 0]), np.array([0, 1])
    pooled = run(model, fine, fine[:, :, :2, :2], boxes, image, level)
    assert pooled.dtype == jnp.bfloat16
    assert pooled.tolist() == [[[[7], [23]]], [[[0.5], [4.5]]]]


def test_nms_moves_whole_rows_and_sends_gradients_back_to_survivors():
    rows = np.float32([[0.7, 8, 0, 10, 10, 70], [0.9, 0, 0, 10, 10, 90], [0.8, 0, 0, 10, 3, 80]])
    images = np.stack([rows, rows[::-1]])

    @jax.jit
    def step(images):
        kept, pull_back, indices = jax.vjp(lambda x: L.NMS(0.3).apply({}, x), images, has_aux=True)
        return kept, indices, pull_back(jnp.ones(images.shape) * jnp.array([[1], [2], [3]]))[0]

    kept, indices, gradient = step(images)
    assert indices.tolist() == [[1, 0, -1], [1, 2, -1]]
    unused = [np.finfo(np.float32).min, 0, 0, 0, 0, 0]
    np.testing.assert_array_equal(kept, [[rows[1], rows[0], unused]] * 2)
    np.testing.assert_array_equal(gradient, np.repeat([[[2], [1], [0]], [[0], [1], [2]]], 6, -1))


def test_nms_keeps_bfloat16_rows_bfloat16():
    kept, _ = run(L.NMS(0.5), jnp.ones((2, 5), jnp.bfloat16))
    assert kept.dtype == jnp.bfloat16
    assert kept[:, 0].tolist() == [1, jnp.finfo(jnp.bfloat16).min]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: L.ROIAlign((7, 0)), "output_size"),
        (lambda: L.ROIAlign(7, spatial_scale=0.25), "spatial_scale"),
        (lambda: L.ROIAlign(7, dtype=jnp.int32), "floating-point"),
        (lambda: L.NMS(1.5), "iou_threshold"),
        (lambda: run(L.ROIAlign(7, name="a"), IMAGES[0], np.ones(4)), '"a".*need 4 axes'),
        (lambda: run(L.ROIAlign(7, name="a"), IMAGES, np.ones((2, 5))), r'"a".*\[2, 5\]'),
        (lambda: run(L.NMS(0.5, name="a"), np.ones((3, 4))), r'"a".*\[M, 5\]'),
    ],
)
def test_wrong_arguments_and_shapes_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
