"""Non-maximum suppression on every lowering, against a greedy loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import ccvjax as cx
from ccvjax import ops
from tests.support.kernels import REFERENCE, XLA, Backend

# The last takes the lowering of accelerators, which is plain XLA and so runs anywhere.
every_lowering = pytest.mark.parametrize(
    "backend", [REFERENCE, XLA, Backend("xla", "cuda")], ids=["reference", "xla", "xla-device"]
)


def greedy(boxes, scores, threshold, slots, classes=None):
    classes = np.zeros(len(boxes)) if classes is None else classes
    area, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for i in np.argsort(-scores, kind="stable"):
        sides = np.minimum(boxes[kept, 2:], boxes[i, 2:]) - np.maximum(
            boxes[kept, :2], boxes[i, :2]
        )
        shared = sides.clip(0).prod(1)
        close = shared / (area[kept] + area[i] - shared) > threshold
        if not (close & (classes[kept] == classes[i])).any():
            kept.append(i)
        if len(kept) == slots:
            break
    return (kept + [-1] * slots)[:slots]


def scene(seed, count, field):
    """Whole-pixel boxes, so that both sides round alike, and scores with ties."""
    random = np.random.default_rng(seed)
    corner = random.integers(field, size=(count, 2))
    boxes = np.hstack([corner, corner + random.integers(5, 40, (count, 2))])
    return np.float32(boxes), np.float32(random.integers(-200, 200, count))


def compiled(backend, slots, **options):
    return jax.jit(functools.partial(backend.bind(ops.nms), max_output=slots, **options))


@pytest.fixture(scope="module")
def crowds():
    """Scenes with few survivors, with some hundreds, and with more than 1,500."""
    scenes = [scene(seed, 4096 + 3, field) for seed, field in enumerate((4, 120, 900))]
    classes = np.arange(4096 + 3) % 2
    return [(*image, classes, greedy(*image, np.float32(0.3), 1500, classes)) for image in scenes]


@every_lowering
def test_thousands_of_boxes_equal_a_greedy_loop(backend, crowds):
    select = compiled(backend, 1500)
    for boxes, scores, classes, wanted in crowds:
        indices, valid = select(boxes, scores, 0.3, classes=classes)
        assert indices.tolist() == wanted
        assert valid.tolist() == [i >= 0 for i in wanted]


@every_lowering
def test_a_suppressed_box_suppresses_nothing(backend):
    # Each overlaps only its neighbours enough, so every decision depends on the one before.
    boxes = np.array([[4 * i, 0, 4 * i + 10, 10] for i in range(301)])
    indices, _ = compiled(backend, 151)(boxes, 0.9 - 0.1 * np.arange(301), 0.3)
    assert indices.tolist() == list(range(0, 301, 2))


@pytest.mark.parametrize(("inclusive", "kept"), [(False, [1, 0, -1]), (True, [1, -1, -1])])
def test_an_overlap_at_the_threshold_suppresses_only_if_inclusive(inclusive, kept):
    indices, _ = ops.nms([[0, 0, 10, 10], [0, 0, 10, 3]], [1, 2], 0.3, 3, inclusive=inclusive)
    assert indices.tolist() == kept
    assert indices.dtype == jnp.int32


@every_lowering
def test_odd_boxes_and_scores_are_kept_and_spoil_no_other(backend):
    nan, inf, unit, point = np.nan, np.inf, [0, 0, 1, 1], [5, 5, 5, 5]
    boxes = [unit, unit, unit, [nan, 0, 1, 1], [-inf, -inf, inf, inf], point, point, [8, 8, 9, 9]]
    indices, _ = compiled(backend, 8)(boxes, [1, -nan, 0.5, 3, inf, -0.0, 0.0, -inf], 0.5)
    assert indices.tolist() == [1, 4, 3, 0, 5, 6, 7, -1]


def test_images_are_mapped_and_divided_among_devices():
    scenes = [scene(seed, 200, field) for seed, field in enumerate((5, 400))]
    select = jax.vmap(lambda boxes, scores: ops.nms(boxes, scores, 0.5, 100)[0])
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    divided = jax.jit(jax.shard_map(select, mesh=mesh, in_specs=P("data"), out_specs=P("data")))
    indices = divided(*map(np.stack, zip(*scenes, strict=True)))
    assert indices.tolist() == [greedy(*image, 0.5, 100) for image in scenes]


@every_lowering
def test_memory_is_far_below_boxes_squared(backend):
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((50000, 4), (50000,), ())]
    memory = compiled(backend, 50000).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 50000**2 / 100


def test_no_boxes_or_no_slots_select_nothing():
    indices, valid = ops.nms(np.zeros((0, 4)), [], 0.5, 2)
    assert (indices.tolist(), valid.tolist()) == ([-1, -1], [False, False])
    assert ops.nms([[0, 0, 1, 1]], [1], 0.5, 0)[0].shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"boxes": np.ones((2, 5))}, r"boxes as \[M, 4\].*float32\[2, 5\]"),
        ({"boxes": np.ones((3, 2, 4))}, "vmap"),
        ({"scores": [1, 2, 3]}, r"float32\[3\]"),
        ({"classes": [1]}, r"int32\[1\]"),
        ({"iou_threshold": 50}, r"in \[0, 1\], got 50"),
        ({"iou_threshold": np.nan}, "got nan"),
        ({"max_output": -1}, "max_output"),
        ({"backend": "pallas"}, "no such backend"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    good = {"boxes": np.ones((2, 4)), "scores": [1, 2], "iou_threshold": 0.5, "max_output": 2}
    with pytest.raises(ValueError, match=message):
        cx.ops.nms(**good | arguments)
