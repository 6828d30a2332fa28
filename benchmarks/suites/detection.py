"""ROI align and non-maximum suppression against torchvision."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchvision

from benchmarks.harness import OURS, Case, lazy
from ccvjax import ops


def roi_case(
    boxes: int,
    size: int,
    channels: int,
    sides: tuple[float, float],
    *,
    images: int = 1,
    bins: int = 7,
    ratio: int | None = None,
    backward: bool = True,
) -> Case:
    """Boxes whose `sides` are the given fractions of square maps."""

    @functools.cache
    def data() -> tuple[np.ndarray, ...]:
        random = np.random.default_rng(0)
        extent = random.uniform(*sides, (boxes, 2)) * size
        corner = random.random((boxes, 2)) * (size - extent)
        return (
            random.standard_normal((images, size, size, channels), np.float32),
            random.standard_normal((boxes, bins, bins, channels), np.float32),
            np.hstack([corner, corner + extent]).astype(np.float32),
            random.integers(images, size=boxes, dtype=np.int32),
        )

    def ours() -> Callable[[], Any]:
        def step(features: Any, cotangent: Any, corners: Any, image: Any) -> Any:
            options: Any = {"image_index": image, "sampling_ratio": ratio}
            pooled, pull = jax.vjp(lambda x: ops.roi_align(x, corners, bins, **options), features)
            return (pooled, *pull(cotangent)) if backward else pooled

        return functools.partial(jax.jit(step), *map(jnp.asarray, data()))

    def theirs() -> Callable[[], Any]:
        # Channels first in memory, which is what its kernels read.
        features, cotangent, corners, image = map(torch.tensor, data())
        features, cotangent = (x.permute(0, 3, 1, 2).contiguous() for x in (features, cotangent))
        features.requires_grad_(backward)
        rois = torch.hstack([image[:, None], corners])

        def step() -> list[torch.Tensor]:
            pooled = torchvision.ops.roi_align(features, rois, bins, 1.0, ratio or -1, True)
            gradients = torch.autograd.grad(pooled, features, cotangent) if backward else ()
            return [x.permute(0, 2, 3, 1) for x in (pooled, *gradients)]

        return step

    name = (
        f"roi_align {'forward+backward' if backward else 'forward'}, {boxes} boxes of "
        f"{sides[0]:.0%}-{sides[1]:.0%}, {images}x{size}x{size}x{channels}, "
        f"{bins}x{bins} bins, {f'{ratio} samples' if ratio else 'adaptive'}"
    )
    return Case(name, {OURS: lazy(ours), "torchvision": lazy(theirs)})


def nms_case(boxes: int, crowding: str, field: float) -> Case:
    """Boxes with sides of 20 to 120 whose corners fall in a square of side `field`."""
    random = np.random.default_rng(0)
    corner = random.random((boxes, 2)) * field
    corners = np.hstack([corner, corner + random.uniform(20, 120, (boxes, 2))]).astype(np.float32)
    scores = (random.permutation(boxes) / boxes).astype(np.float32)

    def ours() -> Callable[[], Any]:
        select = jax.jit(lambda corners, scores: ops.nms(corners, scores, 0.5, boxes)[0])
        return functools.partial(select, jnp.asarray(corners), jnp.asarray(scores))

    def theirs() -> Callable[[], Any]:
        args = [torch.tensor(x) for x in (corners, scores)]
        unused = torch.full((boxes - len(torchvision.ops.nms(*args, 0.5)),), -1)
        return lambda: torch.cat([torchvision.ops.nms(*args, 0.5), unused])

    return Case(
        f"nms, {boxes} boxes, {crowding}", {OURS: lazy(ours), "torchvision": lazy(theirs)}, 0
    )


def cases() -> Iterator[Case]:
    yield roi_case(256, 100, 256, (0.05, 0.5), backward=False)
    yield roi_case(256, 100, 256, (0.05, 0.5))
    yield roi_case(500, 50, 128, (0.05, 0.5), images=2)
    yield roi_case(300, 200, 256, (0.02, 0.1))
    yield roi_case(111, 67, 200, (0.3, 1.0), bins=14)
    yield roi_case(512, 100, 256, (0.05, 0.3), ratio=2, backward=False)
    yield roi_case(512, 100, 256, (0.05, 0.3), ratio=2)
    yield roi_case(2560, 100, 128, (0.05, 0.25), images=4)
    for boxes in (1000, 10000):
        for crowding, field in (("scattered", 1000), ("crowded", 200), ("one heap", 20)):
            yield nms_case(boxes, crowding, field)
