"""ROI align in Mosaic GPU, for Ampere and later.

A warpgroup holds a vector of channels, so every access to a map is one contiguous row, and all its
threads take the same branches. There is no shared memory and no atomic operation. XLA prepares the
weights, which are few beside the channels that they multiply.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ccvjax.pallas.launch import gpu_kernel
from ccvjax.pallas.roi_blocks import BOXES_PER_WORD, LANES, box_sets, channel_block, padded
from ccvjax.tiling import sampling
from ccvjax.tiling.sampling import Bands, Maps, Regions, Samples

# A block sums up to this many bins of one row, with a load in flight for each.
BINS_PER_BLOCK = 8
# A block of the backward pass keeps the gradient of this many pixels each way in registers.
TILE = 4


class Taps(NamedTuple):
    """The terms of each bin along one axis, as `[box, bin, ...]`."""

    count: Any
    weight: Any
    # Every term's pixel if the sampling is fixed. Otherwise they are a run: its first and last.
    pixel: Any


class Reach(NamedTuple):
    """How the boxes read one axis of a map."""

    sets: Any
    bands: Bands
    weight: Any


def pool(
    maps: Maps, regions: Regions, *, ratio: int | None, interpret: bool
) -> Float[Array, "box p q channel"]:
    """One block for each row of bins of each box."""
    boxes, p, q = regions.shape
    channels = maps[0].shape[-1]
    maps = tuple(padded(features, [LANES]) for features in maps)
    width = channel_block(channels)
    parts = pl.cdiv(q, BINS_PER_BLOCK)
    together = pl.cdiv(q, parts)
    grid = (boxes, maps[0].shape[-1] // width, p, parts)

    def pool_bins(
        map_refs: Any, rows: Taps, columns: Taps, image: Any, level: Any, fill: Any, out: Any
    ) -> None:
        box, block, i, part = _place_in(grid)
        lanes = _lanes(block, width)
        # A short last part repeats its last bin.
        bins = [jnp.minimum(part * together + k, q - 1) for k in range(together)]
        counts = [columns.count[box, j] for j in bins]
        down, across = rows.count[box, i], functools.reduce(jnp.maximum, counts)

        def term(axis: Taps, bin: Array, tap: Array) -> tuple[Array, Array]:
            if ratio:
                return axis.pixel[box, bin, tap], axis.weight[box, bin, tap]
            pixel = jnp.minimum(axis.pixel[box, bin, 0] + tap, axis.pixel[box, bin, 1])
            return pixel, axis.weight[box, bin, tap]

        def pool_from(features: Any) -> None:
            n = image[box]

            def add_column(column_tap: Array, sums: list[Array]) -> list[Array]:
                terms = [term(columns, j, column_tap) for j in bins]

                def add_row(row_tap: Array, sums: list[Array]) -> list[Array]:
                    y, wy = term(rows, i, row_tap)
                    return [
                        total + wy * wx * features[n, y, x, lanes].astype(jnp.float32)
                        for total, (x, wx) in zip(sums, terms, strict=True)
                    ]

                return lax.fori_loop(0, down, add_row, sums)

            sums = lax.fori_loop(0, across, add_column, [_zeros(width)] * together)
            for j, count, total in zip(bins, counts, sums, strict=True):
                # An empty bin has no pixel of its own to repeat, and the one it read may hold NaN.
                total = jnp.where(jnp.full(width, count) > 0, total, 0) + fill[box]
                out[box, i, j, lanes] = total.astype(out.dtype)

        for number, features in enumerate(map_refs):
            pl.when(level[box] == number)(functools.partial(pool_from, features))

    def taps(samples: Samples, axis: int) -> Taps:
        most = 2 * ratio if ratio else max(features.shape[axis] for features in maps)
        pixel, weight = sampling.taps(samples, jnp.arange(most), ratio)
        if not ratio:
            pixel, _ = sampling.taps(samples, jnp.array([0, most]), ratio)
        return Taps(sampling.tap_count(samples, ratio), weight, pixel)

    out_type = jax.ShapeDtypeStruct((boxes, p, q, maps[0].shape[-1]), maps[0].dtype)
    tables = taps(regions.rows, 1), taps(regions.columns, 2)
    args = (maps, *tables, regions.image, regions.level, regions.fill)
    return _launch(pool_bins, grid, out_type, interpret, args)[..., :channels]


def spread(
    maps: Maps, regions: Regions, cotangent: Array, *, ratio: int | None, interpret: bool
) -> Maps:
    """The gradient of each map. One block sums each tile, over its boxes in a fixed order."""
    cotangent = padded(cotangent, [LANES])
    return tuple(
        _spread(features.shape, level, regions, cotangent, ratio, interpret)
        for level, features in enumerate(maps)
    )


def _spread(
    shape: tuple[int, ...],
    level: int,
    regions: Regions,
    cotangent: Array,
    ratio: int | None,
    interpret: bool,
) -> Array:
    images, map_height, map_width, channels = shape
    width = channel_block(channels)
    grid = (
        images,
        cotangent.shape[-1] // width,
        pl.cdiv(map_height, TILE),
        pl.cdiv(map_width, TILE),
    )

    def spread_to_tile(bins: Any, rows: Reach, columns: Reach, out: Any) -> None:
        image, block, band_y, band_x = _place_in(grid)
        lanes = _lanes(block, width)
        ys, xs = ([band * TILE + k for k in range(TILE)] for band in (band_y, band_x))

        def add_box(box: Array, sums: Any) -> Any:
            (i, down), (j, across) = (
                (axis.bands.first[band, box], axis.bands.bins[band, box])
                for axis, band in ((rows, band_y), (columns, band_x))
            )

            def add_row(i: Array, sums: Any) -> Any:
                def add_bin(j: Array, line: list[Array]) -> list[Array]:
                    value = bins[box, i, j, lanes].astype(jnp.float32)
                    return _plus(line, [columns.weight[box, j, x] for x in xs], [value] * TILE)

                line = lax.fori_loop(j, j + across, add_bin, [_zeros(width)] * TILE)
                return [
                    _plus(totals, [rows.weight[box, i, y]] * TILE, line)
                    for totals, y in zip(sums, ys, strict=True)
                ]

            return lax.fori_loop(i, i + down, add_row, sums)

        def add_word(word: Array, sums: Any) -> Any:
            def add_highest(state: tuple[Array, Any]) -> tuple[Array, Any]:
                bit = 31 - lax.clz(state[0])
                return state[0] - (1 << bit), add_box(word * BOXES_PER_WORD + bit, state[1])

            readers = rows.sets[image, band_y, word] & columns.sets[band_x, word]
            return lax.while_loop(lambda state: state[0] != 0, add_highest, (readers, sums))[1]

        sums = lax.fori_loop(0, rows.sets.shape[-1], add_word, [[_zeros(width)] * TILE] * TILE)

        def store(y: Array, x: Array, total: Array) -> None:
            out[image, y, x, lanes] = total.astype(out.dtype)

        for y, totals in zip(ys, sums, strict=True):
            for x, total in zip(xs, totals, strict=True):
                pl.when((y < map_height) & (x < map_width))(functools.partial(store, y, x, total))

    axes = ((regions.rows, map_height), (regions.columns, map_width))
    bands = [sampling.bins_by_band(samples, size, TILE) for samples, size in axes]
    weights = [
        sampling.weight_matrix(samples, jnp.arange(size + -size % TILE), ratio)
        for samples, size in axes
    ]
    reaches = map(Reach, box_sets(regions, level, images, *bands), bands, weights)
    out_type = jax.ShapeDtypeStruct((*shape[:3], cotangent.shape[-1]), cotangent.dtype)
    return _launch(spread_to_tile, grid, out_type, interpret, (cotangent, *reaches))[..., :channels]


def _launch(
    body: Any, grid: tuple[int, ...], out_type: Any, interpret: bool, args: tuple[Any, ...]
) -> Array:
    return gpu_kernel(
        body,
        interpret=interpret,
        out_type=out_type,
        # One axis, because CUDA limits the others to 65,535 blocks.
        grid=(math.prod(grid),),
        grid_names=("block",),
        # No thread reads what another wrote, so the two barriers around each store are not needed.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )(*args)


def _place_in(grid: tuple[int, ...]) -> list[Array]:
    rest, place = lax.axis_index("block"), []
    for size in reversed(grid):
        place.append(lax.rem(rest, jnp.int32(size)))
        rest = lax.div(rest, jnp.int32(size))
    return place[::-1]


def _lanes(block: Array, width: int) -> Any:
    return pl.ds(pl.multiple_of(block * width, width), width)


def _zeros(width: int) -> Array:
    return jnp.zeros(width, jnp.float32)


def _plus(sums: list[Array], weights: list[Array], values: list[Array]) -> list[Array]:
    return [s + w * v for s, w, v in zip(sums, weights, values, strict=True)]
