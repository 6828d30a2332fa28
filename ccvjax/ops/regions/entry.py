"""The checked entry of ROI align."""

import dataclasses
import functools
import importlib
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ccvjax import context
from ccvjax.ops.arrays import as_float, checked_indices, describe, narrow, widen
from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.dispatch import Lowering, dispatch, unless_gpu
from ccvjax.ops.regions import gathered, reference
from ccvjax.pallas import roi_blocks
from ccvjax.pallas.requirements import AMPERE_AND_LATER, gpu_obstacle
from ccvjax.tiling.sampling import Maps, Regions, place_samples

__all__ = ["roi_align"]

BOX_FORMATS = ("xyxy", "xywh_relative")
OUTSIDE = ("zero", "skip")


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of `roi_align`, checked."""

    output_size: tuple[int, int]
    scales: tuple[float, ...]
    ratio: int | None
    aligned: bool
    box_format: str
    outside: str


def roi_align(
    features: Float[Array, "image height width channel"] | Sequence[Array],
    boxes: Float[Array, "*box 4"],
    output_size: int | tuple[int, int],
    *,
    image_index: Int[Array, " box"] | None = None,
    level: Int[Array, "*box"] | None = None,
    spatial_scale: float | Sequence[float] = 1.0,
    sampling_ratio: int | None = None,
    aligned: bool = True,
    box_format: str = "xyxy",
    outside: str = "zero",
    backend: str | None = None,
) -> Float[Array, "*box rows columns channel"]:
    """Cuts each box into `output_size` bins, and gives each bin's mean of bilinear samples.

    `boxes` is `[R, 4]`, with each box's image in `image_index` unless there is one image, or
    `[N, R, 4]`, which gives `[N, R, rows, columns, C]`. For a feature pyramid, pass a list of
    maps, a `spatial_scale` for each, and each box's `level` in that list.

    - `box_format`: "xyxy" is (x1, y1, x2, y2), which `spatial_scale` turns into pixels of the map.
      "xywh_relative" is (x, y, width, height) in fractions of the map.
    - `sampling_ratio`: samples along each side of a bin. None takes ⌈the bin's side⌉, as
      torchvision's −1 does.
    - `aligned`: pixel k covers [k, k + 1]. If False it is centred on k, and a box is at least
      one pixel wide and high.
    - `outside`: a sample over a pixel away from every pixel centre counts as 0 ("zero"), or is
      left out of the mean ("skip"). A bin with no sample on the map gives 0.

    The defaults equal torchvision's `roi_align(aligned=True)`, with channels last. ccv's is
    `box_format="xywh_relative", outside="skip"`. As in both, the gradient goes to the features
    alone. It has the same bits on every run.

    A box that is not finite gives NaN, and so does a traced image or level that does not exist.
    Such a box adds nothing to the gradient. A NaN in a map reaches only the boxes that cover it.
    """
    options = checked_options(
        output_size, spatial_scale, sampling_ratio, aligned, box_format, outside
    )
    maps = _checked_maps(features, level is not None, options)
    boxes = lax.stop_gradient(as_float(boxes))
    images, channels = maps[0].shape[0], maps[0].shape[-1]
    if boxes.shape[-1:] != (4,) or boxes.shape[:-2] not in ((), (images,)) or boxes.ndim < 2:
        raise ValueError(
            f"roi_align needs boxes as [R, 4], or as [{images}, R, 4] for features "
            f"{describe(maps)}, got {describe(boxes)}."
        )
    by_image = boxes.ndim == 3
    if by_image and image_index is not None:
        raise ValueError(f"Boxes {describe(boxes)} are listed by image: leave image_index out.")
    if not by_image and image_index is None and images != 1 and boxes.size:
        raise ValueError(
            f"Features {describe(maps)} hold {images} images. Say which one each box is on with "
            f"image_index=, or pass the boxes as [{images}, R, 4]."
        )
    image, known_image = _per_box(image_index, images, "image_index", boxes)
    level, known_level = _per_box(level, len(maps), "level", boxes)
    if boxes.size == 0 or channels == 0:
        return jnp.zeros((*boxes.shape[:-1], *options.output_size, channels), maps[0].dtype)
    if any(features.size == 0 for features in maps):
        raise ValueError(f"roi_align cannot sample the empty features {describe(maps)}.")

    lowerings = _lowerings(maps, math.prod(boxes.shape[:-1]), options)
    args = (maps, jnp.where((known_image & known_level)[..., None], boxes, jnp.nan), image, level)
    return dispatch(
        "roi_align", lowerings, args, backend=backend, batched=(by_image, True, True, True)
    )


def checked_options(
    output_size: Any,
    spatial_scale: Any,
    sampling_ratio: Any,
    aligned: Any,
    box_format: str,
    outside: str,
) -> Options:
    def refuse(name: str, value: Any, expected: str) -> ValueError:
        return ValueError(f"ROI align needs {name} to be {expected}, got {value!r}.")

    def is_count(value: Any) -> bool:
        return isinstance(value, numbers.Integral) and not isinstance(value, bool) and value >= 1  # type: ignore[operator]

    sizes = tuple(output_size) if np.ndim(output_size) else (output_size, output_size)
    if len(sizes) != 2 or not all(map(is_count, sizes)):
        raise refuse("output_size", output_size, "a positive integer or a pair of them")
    scales = tuple(spatial_scale) if np.ndim(spatial_scale) else (spatial_scale,)
    if not all(isinstance(s, numbers.Real) and 0 < float(s) < math.inf for s in scales):
        raise refuse("spatial_scale", spatial_scale, "a positive number, or one for each level")
    if sampling_ratio is not None and not is_count(sampling_ratio):
        raise refuse("sampling_ratio", sampling_ratio, "a positive integer, or None to adapt")
    if aligned not in (True, False):
        raise refuse("aligned", aligned, "True or False")
    if box_format not in BOX_FORMATS:
        raise refuse("box_format", box_format, f"one of {BOX_FORMATS}")
    if box_format == "xywh_relative" and set(scales) != {1}:
        raise refuse("spatial_scale", spatial_scale, "1 for boxes in fractions of the map")
    if outside not in OUTSIDE:
        raise refuse("outside", outside, f"one of {OUTSIDE}")
    return Options(
        (int(sizes[0]), int(sizes[1])),
        tuple(map(float, scales)),
        sampling_ratio and int(sampling_ratio),
        bool(aligned),
        box_format,
        outside,
    )


def is_pyramid(features: Any) -> bool:
    return isinstance(features, list | tuple) and len(features) > 0 and np.ndim(features[0]) == 4


def _checked_maps(features: Any, has_level: bool, options: Options) -> Maps:
    maps = tuple(map(as_float, features if is_pyramid(features) else [features]))
    if any(x.ndim != 4 for x in maps):
        raise ValueError(f"roi_align needs features as [N, H, W, C], got {describe(maps)}.")
    if len({(x.shape[0], x.shape[3], x.dtype) for x in maps}) > 1:
        raise ValueError(
            f"The maps of a pyramid need the same images, channels and type, got {describe(maps)}."
        )
    if len(maps) > 1 and not has_level:
        raise ValueError(f"A pyramid of {len(maps)} maps needs level=, the map of each box.")
    if options.box_format == "xyxy" and len(options.scales) != len(maps):
        raise ValueError(
            f"roi_align needs one spatial_scale for each of its {len(maps)} maps, "
            f"got {list(options.scales)}."
        )
    return maps


def _per_box(
    indices: Any, size: int, name: str, boxes: Array
) -> tuple[Int[Array, "*box"], Bool[Array, "*box"]]:
    shape = boxes.shape[:-1]
    if indices is None:
        return jnp.zeros(shape, jnp.int32), jnp.ones(shape, bool)
    indices, known = checked_indices(indices, size, name)
    if indices.shape != shape:
        raise ValueError(
            f"Boxes {describe(boxes)} need {name} of shape {list(shape)}, got {describe(indices)}."
        )
    return indices, known


def _lowerings(maps: Maps, boxes: int, options: Options) -> list[Lowering]:
    def run(module: str | None = None, **settings: Any) -> Callable[..., Array]:
        return functools.partial(_run, module, tuple(settings.items()), options)

    interpret, on_cpu = context.current().interpret, context.platform() == "cpu"
    device_turns = gathered.DEVICE_TURNS if unless_gpu() else gathered.GPU_TURNS
    gathers = run(gathered.__name__, sizes=gathered.CPU_TURNS if on_cpu else device_turns)

    def widened(maps: Maps, *rest: Array) -> Array:
        # A CPU would convert a whole 16-bit result for each group that is written to it.
        return narrow(gathers(tuple(map(widen, maps)), *rest), maps[0].dtype)

    too_wide = "it does not take float64" if maps[0].dtype.itemsize > 4 else None
    mostly_padding = "there are few channels" if 2 * maps[0].shape[-1] < roi_blocks.LANES else None
    return [
        Lowering(
            "pallas",
            "Mosaic GPU kernel",
            run("ccvjax.pallas.roi_gpu", interpret=interpret),
            platform="cuda",
            cannot=gpu_obstacle(AMPERE_AND_LATER) or too_wide,
            slower="it is tuned for Hopper" if gpu_obstacle() else mostly_padding,
        ),
        Lowering(
            "pallas",
            "TPU kernel",
            run("ccvjax.pallas.roi_tpu", interpret=interpret),
            platform="tpu",
            cannot=roi_blocks.tpu_limit(maps, boxes, options.output_size) or too_wide,
        ),
        Lowering("xla", "grouped gathers", widened if on_cpu else gathers),
        Lowering("reference", "dense weights", run()),
    ]


# Without the jit, every call outside one would compile its loops again.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    module: str | None,
    settings: tuple[tuple[str, Any], ...],
    options: Options,
    maps: Maps,
    boxes: Array,
    image: Array,
    level: Array,
) -> Array:
    """Runs the reference, or the passes `pool` and `spread` of the named module."""
    pool: Callable[..., Array] = functools.partial(reference.pool, ratio=options.ratio)
    if module:
        passes, keywords = importlib.import_module(module), dict(settings, ratio=options.ratio)

        def backward(args: tuple[Any, ...], _: None, cotangent: Array) -> tuple[Maps, Regions]:
            return passes.spread(*args, cotangent, **keywords), jax.tree.map(
                jnp.zeros_like, args[1]
            )

        pool = with_gradient(pool, lambda *args: (passes.pool(*args, **keywords), None), backward)
    if boxes.ndim == 3:
        # Counted here, where a device sees only its own share of the images.
        image = lax.broadcasted_iota(jnp.int32, image.shape, 0)
    pooled = pool(maps, _regions(maps, boxes.reshape(-1, 4), image.ravel(), level.ravel(), options))
    return pooled.reshape(*boxes.shape[:-1], *pooled.shape[1:])


def _regions(maps: Maps, boxes: Array, image: Array, level: Array, options: Options) -> Regions:
    """Works on one coordinate at a time, which lets XLA fuse all of it into few launches."""
    dtype = jnp.promote_types(maps[0].dtype, jnp.float32)
    x, y, *others = jnp.unstack(boxes.astype(dtype), axis=1)
    shift = 0.5 if options.aligned else 0

    def by_level(values: Sequence[float]) -> Array:
        return lax.select_n(level, *(jnp.full_like(x, value) for value in values))

    def span(low: Array, other: Array, size: Array) -> tuple[Array, Array]:
        if options.box_format != "xyxy":
            return low * size - shift, other * size
        start, stop = (corner * by_level(options.scales) - shift for corner in (low, other))
        return start, stop - start

    sizes = [by_level([features.shape[axis] for features in maps]) for axis in (1, 2)]
    spans = list(map(span, (y, x), others[::-1], sizes))
    finite = jnp.isfinite(sum(spans[0])) & jnp.isfinite(sum(spans[1]))
    rows, columns = (
        # A bad box moves off the map, where it reads nothing.
        place_samples(
            jnp.where(finite, start, -2),
            jnp.where(finite, length if options.aligned else jnp.maximum(length, 1), 0),
            size,
            bins=bins,
            ratio=options.ratio,
            skip_outside=options.outside == "skip",
        )
        for (start, length), size, bins in zip(spans, sizes, options.output_size, strict=True)
    )
    return Regions(rows, columns, image, level, jnp.where(finite, 0, jnp.nan).astype(dtype))
