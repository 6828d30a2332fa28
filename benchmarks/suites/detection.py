"""ROI align and non-maximum suppression against torchvision, on a CPU or a GPU."""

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
from ccvjax.pallas.requirements import AMPERE_AND_LATER, gpu_obstacle

ON_GPU = jax.default_backend() == "gpu"
DEVICE = "cuda" if ON_GPU else "cpu"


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
    dtype: str = "float32",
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

    def ours(backend: str | None) -> Callable[[], Any]:
        def step(features: Any, cotangent: Any, corners: Any, image: Any) -> Any:
            options = {"image_index": image, "sampling_ratio": ratio, "backend": backend}
            pooled, pull = jax.vjp(lambda x: ops.roi_align(x, corners, bins, **options), features)
            return (pooled, *pull(cotangent)) if backward else pooled

        args = [jnp.asarray(x, dtype) for x in data()[:2]] + [jnp.asarray(x) for x in data()[2:]]
        return functools.partial(jax.jit(step), *args)

    def theirs() -> Callable[[], Any]:
        # Channels first in memory, which is what its kernels read. It takes boxes in the maps'
        # type, and bfloat16 cannot hold them, so it always runs in float32.
        features, cotangent, corners, image = (torch.tensor(x, device=DEVICE) for x in data())
        features, cotangent = (x.permute(0, 3, 1, 2).contiguous() for x in (features, cotangent))
        features.requires_grad_(backward)
        rois = torch.hstack([image[:, None], corners])

        def step() -> list[torch.Tensor]:
            pooled = torchvision.ops.roi_align(features, rois, bins, 1.0, ratio or -1, True)
            gradients = torch.autograd.grad(pooled, features, cotangent) if backward else ()
            return [x.permute(0, 2, 3, 1) for x in (pooled, *gradients)]

        return step

    contenders = {OURS: lazy(lambda: ours(None)), "torchvision": lazy(theirs)}
    if ON_GPU and not gpu_obstacle(AMPERE_AND_LATER):
        contenders |= {OURS: lazy(lambda: ours("pallas")), "our xla": lazy(lambda: ours("xla"))}
    name = (
        f"roi_align {'forward+backward' if backward else 'forward'}, {boxes} boxes of "
        f"{sides[0]:.0%}-{sides[1]:.0%}, {images}x{size}x{size}x{channels} {dtype}, "
        f"{bins}x{bins} bins, {f'{ratio} samples' if ratio else 'adaptive'}"
    )
    return Case(name, contenders, 1e-3 if dtype == "float32" else 2e-2)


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
        args = [torch.tensor(x, device=DEVICE) for x in (corners, scores)]
        unused = torch.full((boxes - len(torchvision.ops.nms(*args, 0.5)),), -1, device=DEVICE)
        return lambda: torch.cat([torchvision.ops.nms(*args, 0.5), unused])

    return Case(
        f"nms, {boxes} boxes, {crowding}", {OURS: lazy(ours), "torchvision": lazy(theirs)}, 0
    )


def cases() -> Iterator[Case]:
    if ON_GPU:
        for dtype in ("float32", "bfloat16"):
            for boxes, bins in ((1000, 7), (4000, 7), (1000, 14)):
                for backward in (False, True):
                    options: Any = {"bins": bins, "backward": backward, "dtype": dtype}
                    yield roi_case(boxes, 200, 256, (0.02, 0.2), images=2, **options)
    yield roi_case(256, 100, 256, (0.05, 0.5), backward=False)
    yield roi_case(256, 100, 256, (0.05, 0.5))
    yield roi_case(500, 50, 128, (0.05, 0.5), images=2)
    yield roi_case(300, 200, 256, (0.02, 0.1))
    yield roi_case(111, 67, 200, (0.3, 1.0), bins=14)
    yield roi_case(512, 100, 256, (0.05, 0.3), ratio=2)
    yield roi_case(2560, 100, 128, (0.05, 0.25), images=4)
    for boxes in (1000, 10000):
        for crowding, field in (("scattered", 1000), ("crowded", 200), ("one heap", 20)):
            yield nms_case(boxes, crowding, field)
