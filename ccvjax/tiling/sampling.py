"""The sampling weights of ROI align.

Bilinear sampling is separable, so a box's result is `rows @ map @ columnsᵀ` in each channel, with
one matrix of weights, bins by pixels, for each axis. Every weight has a closed form: no work here
depends on how many samples a box takes.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# Adaptive samples lie over half a pixel apart, so no more than this many reach one pixel.
SAMPLES_PER_PIXEL = 5

Maps = tuple[Float[Array, "image _ _ channel"], ...]


class Samples(NamedTuple):
    """Those samples of each bin that lie on the map, along one axis: `first + k·step`.

    There are `on_map` of them. Each counts for `share` of its bin. `size` is the map's length.
    """

    first: Float[Array, "*shape"]
    step: Float[Array, "*shape"]
    on_map: Float[Array, "*shape"]
    share: Float[Array, "*shape"]
    size: Float[Array, "*shape"]


class Regions(NamedTuple):
    """Boxes as the lowerings see them. A bad box has no samples, and NaN as its `fill`."""

    rows: Samples
    columns: Samples
    image: Int[Array, " box"]
    level: Int[Array, " box"]
    # What the box's sums start from.
    fill: Float[Array, " box"]

    @property
    def shape(self) -> tuple[int, ...]:
        """Boxes, rows of bins and columns of bins."""
        return *self.rows.first.shape, self.columns.first.shape[-1]


class Bands(NamedTuple):
    """For each band of pixels along one axis, the run of a box's bins that read it."""

    first: Int[Array, "band box"]
    bins: Int[Array, "band box"]


def place_samples(
    start: Float[Array, " box"],
    length: Float[Array, " box"],
    size: Float[Array, " box"],
    *,
    bins: int,
    ratio: int | None,
    skip_outside: bool,
) -> Samples:
    """The samples, as `[box, bin]` arrays, of finite boxes that span `start` to `start + length`.

    Pixel centres are at whole numbers. A sample is on the map from −1 to `size`. torchvision
    includes that upper end, and ccv, which `skip_outside` follows, does not.
    """
    start, length, size = start[:, None], length[:, None], size[:, None]
    if ratio is None:
        per_bin = jnp.ceil(length / bins)
        # XLA multiplies by the reciprocal, which can push a whole quotient over the edge.
        per_bin = jnp.maximum(per_bin - ((per_bin - 1) * bins >= length), 0)
    else:
        # Samples that coincide are one sample.
        per_bin = jnp.where(length == 0, 1, ratio).astype(length.dtype)
    step = length / (jnp.maximum(per_bin, 1) * bins)
    first = start + (jnp.arange(bins, dtype=start.dtype) * per_bin + 0.5) * step
    # The samples of a flipped box run backwards.
    first += jnp.minimum(step, 0) * (per_bin - 1)
    step = jnp.where(step == 0, 1, jnp.abs(step))

    # A sample exactly on a border falls on the same side however its position was rounded.
    slack = 2 * jnp.finfo(start.dtype).eps * size
    low, high = -1 - slack, size + (-slack if skip_outside else slack)
    before = jnp.maximum(jnp.ceil((low - first) / step), 0)
    # Far from the map this sum loses all its digits, and the clip gives it a place to start.
    first = jnp.where(before > 0, jnp.clip(first + before * step, low, low + step), first)
    count = jnp.maximum(jnp.minimum(per_bin - before, jnp.floor((high - first) / step) + 1), 0)
    share = 1 / jnp.maximum(count if skip_outside else per_bin, 1)
    return Samples(*jnp.broadcast_arrays(first, step, count, share, size))


def weights(samples: Samples, pixel: Array, ratio: int | None) -> Array:
    """The weight of `pixel` in a bin, elementwise. It is 0 for a pixel beyond the map."""
    first, step, count, share, size = samples
    pixel = pixel.astype(first.dtype)
    nearest = 0.0 if ratio else jnp.maximum(jnp.ceil((pixel - 1 - first) / step), 0) * (pixel > 0)
    total = jnp.zeros((), first.dtype)
    for offset in range(ratio or SAMPLES_PER_PIXEL):
        k = nearest + offset
        position = jnp.clip(first + k * step, 0, size - 1)
        total += jnp.where(k < count, jnp.maximum(1 - jnp.abs(position - pixel), 0), 0)
    return total * share


def weight_matrix(
    samples: Samples, pixels: Int[Array, " pixel"], ratio: int | None
) -> Float[Array, "*shape pixel"]:
    return weights(Samples(*(field[..., None] for field in samples)), pixels, ratio)


def bin_spans(samples: Samples) -> tuple[Int[Array, "*shape"], Int[Array, "*shape"]]:
    """The pixels `[low, high)` that each bin reads. An empty bin has `[size, 0)`."""
    first, step, count, _, size = samples
    low = jnp.floor(jnp.clip(first, 0, size - 1))
    high = jnp.ceil(jnp.clip(first + (count - 1) * step, 0, size - 1)) + 1
    empty = count == 0
    return jnp.where(empty, size, low).astype(jnp.int32), jnp.where(empty, 0, high).astype(
        jnp.int32
    )


def box_spans(samples: Samples) -> tuple[Int[Array, "*box"], Int[Array, "*box"]]:
    """The pixels `[low, high)` that each box reads. An empty box has `[size, 0)`."""
    low, high = bin_spans(samples)
    return low.min(-1), high.max(-1)


def within(pixel: Array, span: tuple[Array, Array]) -> Bool[Array, "..."]:
    return (span[0] <= pixel) & (pixel < span[1])


def tap_count(samples: Samples, ratio: int | None) -> Int[Array, "*shape"]:
    """How many of `taps` a bin needs."""
    if ratio:
        return 2 * samples.on_map.astype(jnp.int32)
    low, high = bin_spans(samples)
    return jnp.maximum(high - low, 0)


def taps(
    samples: Samples, tap: Int[Array, " tap"], ratio: int | None
) -> tuple[Int[Array, "*shape tap"], Float[Array, "*shape tap"]]:
    """The pixels and weights of the given terms of each bin's sum.

    Adaptive samples touch every pixel of a span, so each pixel is one term. Fixed samples may lie
    far apart, so each is two terms. Terms past the last repeat a pixel with weight 0.
    """
    if not ratio:
        return run_taps(samples, tap, ratio)
    samples = Samples(*(field[..., None] for field in samples))
    position = jnp.clip(samples.first + tap // 2 * samples.step, 0, samples.size - 1)
    pixel = jnp.floor(position).astype(jnp.int32) + tap % 2
    weight = (1 - jnp.abs(position - pixel)) * samples.share
    weight = jnp.where(tap < tap_count(samples, ratio), weight, 0)
    return jnp.clip(jnp.minimum(pixel, bin_spans(samples)[1] - 1), 0), weight


def run_taps(
    samples: Samples, tap: Int[Array, " tap"], ratio: int | None
) -> tuple[Int[Array, "*shape tap"], Float[Array, "*shape tap"]]:
    """As `taps`, with one term for each pixel of a span however the samples lie."""
    samples = Samples(*(field[..., None] for field in samples))
    low, high = bin_spans(samples)
    weight = jnp.where(low + tap < high, weights(samples, low + tap, ratio), 0)
    return jnp.clip(jnp.minimum(low + tap, high - 1), 0), weight


def bins_by_band(samples: Samples, size: int, width: int) -> Bands:
    """The bins that read each band of `width` pixels, on a map of length `size`."""
    low, high = bin_spans(samples)
    edge = jnp.arange(0, size, width, dtype=jnp.int32)[:, None, None]
    reads = (low < edge + width) & (edge < high)
    bins = reads.shape[-1]
    first = jnp.where(reads, jnp.arange(bins, dtype=jnp.int32), bins - 1).min(-1)
    return Bands(first, reads.sum(-1, dtype=jnp.int32))


def boxes_by_image(regions: Regions, level: int, images: int) -> Bool[Array, "image box"]:
    """Which boxes lie on each image of one level."""
    return (regions.image == jnp.arange(images)[:, None]) & (regions.level == level)
