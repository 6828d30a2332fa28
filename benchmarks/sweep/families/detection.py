"""ROI align and non-maximum suppression. JAX has neither, so its peers are the usual recipes."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
import torchvision

from benchmarks.sweep.work import LARGE, SMALL, Drawn, Work, distinct
from ccvjax import layers as L
from ccvjax import ops

BINS, SAMPLES, OVERLAP = 7, 2, 0.45


def _boxes(count: int, field: float, sides: tuple[float, float]) -> Drawn:
    def draw(random: np.random.Generator, _) -> np.ndarray:
        extent = random.uniform(*sides, (count, 2))
        corner = 1 + random.random((count, 2)) * (field - 2 - extent)
        return np.float32(np.hstack([corner, corner + extent]))

    return Drawn((count, 4), draw, fixed=True)


def _plain_roi_align(features, boxes):
    points = (np.arange(BINS * SAMPLES, dtype="f") + 0.5) / (BINS * SAMPLES)

    def along(start, end, axis):
        at = start - 0.5 + points * (end - start)
        below, share = jnp.floor(at).astype(int), at % 1
        return [
            (jnp.expand_dims(below + i, 1 - axis), jnp.expand_dims(w, (1 - axis, 2)))
            for i, w in enumerate((1 - share, share))
        ]

    def pool(box):
        rows, columns = along(box[1], box[3], 0), along(box[0], box[2], 1)
        samples = sum(features[0, y, x] * a * b for y, a in rows for x, b in columns)
        return samples.reshape(BINS, SAMPLES, BINS, SAMPLES, -1).mean((1, 3))

    return jax.vmap(pool)(boxes).astype(features.dtype)


def _torch_roi_align(features, boxes):
    # It takes boxes in the maps' type, and bfloat16 cannot hold them.
    maps = features.permute(0, 3, 1, 2).float()
    pooled = torchvision.ops.roi_align(maps, [boxes], BINS, 1.0, SAMPLES, True)
    return pooled.permute(0, 2, 3, 1).to(features.dtype)


def _roi_align(boxes: int, size: int, channels: int, through) -> Iterator[Work]:
    inputs = [(1, size, size, channels), _boxes(boxes, size, (0.05 * size, 0.4 * size))]
    rest, options = (_plain_roi_align, _torch_roi_align, inputs), {"orders": {0: (0, 3, 1, 2)}}
    ours = functools.partial(ops.roi_align, output_size=BINS, sampling_ratio=SAMPLES)
    work = Work("roi_align", ours, *rest, **options)
    yield work
    if through is LARGE:
        yield work.in_bfloat16()
    layer = L.ROIAlign(BINS, sampling_ratio=SAMPLES, box_format="xyxy", outside="zero")
    yield Work("ROIAlign", layer, *rest, "", through, **options)


def _plain_nms(boxes, scores):
    order = jnp.argsort(-scores)
    low, high = boxes[order, :2], boxes[order, 2:]
    areas, places = (high - low).prod(-1), jnp.arange(len(boxes))

    def suppress(i, alive):
        shared = (jnp.minimum(high, high[i]) - jnp.maximum(low, low[i])).clip(0).prod(-1)
        clashes = shared > OVERLAP * (areas + areas[i] - shared)
        return alive & ~(clashes & alive[i] & (places > i))

    alive = jax.lax.fori_loop(0, len(boxes), suppress, jnp.ones(len(boxes), bool))
    kept = jnp.flatnonzero(alive, size=len(boxes), fill_value=-1)
    return jnp.where(kept < 0, -1, order[kept])


def _torch_nms(boxes, scores):
    kept = torchvision.ops.nms(boxes, scores, OVERLAP)
    return F.pad(kept, (0, len(boxes) - len(kept)), value=-1)


def _on_rows(suppress, xp):
    """The peer of the layer, whose rows are (score, x, y, width, height)."""
    unused = xp.asarray([xp.finfo(xp.float32).min, 0, 0, 0, 0])

    def run(rows):
        kept = suppress(xp.hstack([rows[:, 1:3], rows[:, 1:3] + rows[:, 3:]]), rows[:, 0])
        return xp.where(kept[:, None] < 0, unused, rows[kept]), kept

    return run


def _nms(count: int, field: float) -> Iterator[Work]:
    boxes, scores = _boxes(count, field, (20, 120)), distinct(count)

    def rows(random: np.random.Generator, _) -> np.ndarray:
        low, high = np.hsplit(boxes.draw(random, None), 2)
        return np.column_stack([scores.draw(random, (count,)), low, high - low])

    def ours(boxes, scores):
        return ops.nms(boxes, scores, OVERLAP, count)[0]

    yield Work("nms", ours, _plain_nms, _torch_nms, [boxes, scores])
    peers = _on_rows(_plain_nms, jnp), _on_rows(_torch_nms, torch)
    through = ("apply", "apply+grad", "predict")
    yield Work("NMS", L.NMS(OVERLAP), *peers, [Drawn((count, 5), rows)], "", through)


def works() -> Iterator[Work]:
    yield from _roi_align(9, 25, 3, SMALL)
    yield from _roi_align(151, 61, 100, LARGE)
    yield from _nms(301, 400)
    yield from _nms(4001, 900)
