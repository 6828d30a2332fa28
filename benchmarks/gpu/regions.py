"""ROI align against torchvision, on the boxes of a two-stage detector."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
import torchvision

from benchmarks.harness import OURS, Case, lazy
from benchmarks.passes import DEVICE
from ccvjax import ops

IMAGE = (800, 1216)
ONE_MAP, PYRAMID = (8,), (4, 8, 16, 32)


def proposals(count: int, images: int, strides: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Corners, images and levels. Sizes are log-uniform from 32 to 512, and aspects up to 2."""
    random = np.random.default_rng(0)
    size, aspect = 2 ** random.uniform(5, 9, count), 2 ** random.uniform(-0.5, 0.5, count)
    extent = np.stack([size * aspect, size / aspect], axis=1)
    corner = random.random((count, 2)) * (IMAGE[::-1] - extent)
    # The rule of feature pyramid networks: a box of 224 pixels goes to stride 16.
    level = np.clip(np.floor(2 + np.log2(size / 224)), 0, len(strides) - 1)
    image = np.arange(count) * images // count
    return np.float32(np.hstack([corner, corner + extent])), np.int32(image), np.int32(level)


def roi_case(
    boxes: int,
    bins: int,
    ratio: int | None,
    dtype: str,
    backward: bool,
    strides: tuple[int, ...] = ONE_MAP,
    images: int = 2,
    channels: int = 256,
) -> Case:
    corners, image, level = proposals(boxes, images, strides)
    scales = [1 / stride for stride in strides]

    def arrays() -> list[jax.Array]:
        """The cotangent, then the maps."""
        shapes = [(boxes, bins, bins), *((images, IMAGE[0] // s, IMAGE[1] // s) for s in strides)]
        return [
            jax.random.normal(jax.random.key(seed), (*shape, channels), dtype)
            for seed, shape in enumerate(shapes)
        ]

    def ours() -> Callable[[], Any]:
        def step(corners: Any, image: Any, level: Any, cotangent: Any, *maps: Any) -> Any:
            def pool(*maps: Any) -> Any:
                options: Any = {"spatial_scale": scales, "sampling_ratio": ratio}
                return ops.roi_align(
                    maps, corners, bins, image_index=image, level=level, backend="pallas", **options
                )

            pooled, pull_back = jax.vjp(pool, *maps)
            return (pooled, *pull_back(cotangent)) if backward else pooled

        return functools.partial(jax.jit(step), *jax.device_put((corners, image, level)), *arrays())

    def theirs() -> Callable[[], Any]:
        # Channels first in memory, which is what its kernels read. They do not take bfloat16, so
        # it always runs in float32. The boxes are sorted into levels ahead of the clock.
        cotangent, *maps = (
            torch.tensor(np.float32(x), device=DEVICE).permute(0, 3, 1, 2).contiguous()
            for x in arrays()
        )
        maps = [x.requires_grad_(backward) for x in maps]
        rois = cotangent.new_tensor(np.hstack([image[:, None], corners]))
        members = [rois.new_tensor(np.flatnonzero(level == k)).long() for k in range(len(maps))]
        levels = [(x, rois[own], bins, s) for x, own, s in zip(maps, members, scales, strict=True)]

        def step() -> list[torch.Tensor]:
            pooled, *others = parts = [
                torchvision.ops.roi_align(*args, ratio or -1, aligned=True) for args in levels
            ]
            if others:
                pooled = torch.empty_like(cotangent)
                for own, part in zip(members, parts, strict=True):
                    pooled[own] = part
            gradients = torch.autograd.grad(pooled, maps, cotangent) if backward else ()
            return [x.permute(0, 2, 3, 1) for x in (pooled, *gradients)]

        return step

    name = (
        f"roi_align {'forward+backward' if backward else 'forward only'}, {dtype}, "
        f"{'pyramid' if len(strides) > 1 else 'one map'}, {boxes} boxes, {bins}x{bins}, "
        f"{f'{ratio} samples' if ratio else 'adaptive'}"
    )
    contenders = {OURS: lazy(ours), "torchvision": lazy(theirs)}
    return Case(name, contenders, 1e-4 if dtype == "float32" else 1e-2)


def cases() -> Iterator[Case]:
    for dtype, backward in itertools.product(("float32", "bfloat16"), (False, True)):
        for boxes, bins in ((1000, 7), (4000, 7), (1000, 14)):
            for ratio in (2, None):
                yield roi_case(boxes, bins, ratio, dtype, backward)
        yield roi_case(2000, 7, 2, dtype, backward, PYRAMID)
