"""ROI align in Mosaic GPU, for Ampere and later.

A warpgroup holds a vector of channels, so every access to a map is one contiguous row, and all its
threads take the same branches. There is no shared memory and no atomic operation. XLA prepares the
weights, which are few beside the channels that they multiply.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ccvjax.pallas.launch import gpu_kernel
from ccvjax.pallas.roi_blocks import (
    BOXES_PER_WORD,
    LANES,
    box_sets,
    channel_block,
    padded,
    round_up,
)
from ccvjax.tiling import sampling
from ccvjax.tiling.sampling import Bands, Maps, Regions, Samples

# A warpgroup sums up to this many bins of one row, with a load in flight for each.
BINS_TOGETHER = 7
# The rows of bins that a block takes. They share pixels, which then come from its L1 cache.
MOST_ROWS = 2
# A block of the backward pass keeps the gradient of this many pixels each way in registers,
TILE = 4
# and loads this many rows and columns of bins at once.
PATCH = 2, 2

# A bin along one axis, and its weight for each of a tile's pixels along that axis.
Term = tuple[Array, list[Array]]


class Taps(NamedTuple):
    """The terms of each bin along one axis, as `[box, bin, ...]`."""

    count: Any
    weight: Any
    # Every term's pixel if the sampling is fixed. Otherwise they are a run: its first and last.
    pixel: Any


class Reach(NamedTuple):
    """How the boxes read one axis of the maps."""

    sets: Any
    bands: Bands
    weight: Any


def pool(
    maps: Maps, regions: Regions, *, ratio: int | None, interpret: bool
) -> Float[Array, "box p q channel"]:
    """One warpgroup for each row of bins of each box."""
    boxes, p, q = regions.shape
    channels = maps[0].shape[-1]
    maps = tuple(padded(features, [LANES]) for features in maps)
    width = channel_block(channels)
    together, parts = _even_shares(q, BINS_TOGETHER)
    warpgroups, bands = _even_shares(p, MOST_ROWS)
    grid = (maps[0].shape[-1] // width, boxes, bands)
    taps = [_taps(samples, ratio, longest) for samples, longest in _axes(maps, regions)]
    table, readers = _joined((*taps, regions.image, regions.level, regions.fill))

    def pool_row(pixels: Any, table: Any, out: Any) -> None:
        block, box, band = _place_in(grid, lax.axis_index("block"))
        i, lanes = band * warpgroups + lax.axis_index("row"), _lanes(block, width)
        rows, columns, image, level, fill = readers(table, box)

        def tap(axis: Taps, bin: Array, number: Array) -> tuple[Array, Array]:
            if ratio:
                return axis.pixel(bin, number), axis.weight(bin, number)
            pixel = jnp.minimum(axis.pixel(bin, 0) + number, axis.pixel(bin, 1))
            return pixel, axis.weight(bin, number)

        def pool_part(features: Any, shape: tuple[int, ...], part: Array) -> None:
            top, down, start = image() * shape[1], rows.count(i), fill()
            # A short last part repeats its last bin.
            bins = [jnp.minimum(part * together + k, q - 1) for k in range(together)]
            counts = [columns.count(j) for j in bins]

            def add_column(column_tap: Array, sums: list[Array]) -> list[Array]:
                xs, wxs = zip(*(tap(columns, j, column_tap) for j in bins), strict=True)

                def add_row(row_tap: Array, sums: list[Array]) -> list[Array]:
                    y, wy = tap(rows, i, row_tap)
                    values = [features[(top + y) * shape[2] + x, lanes] for x in xs]
                    return _plus(sums, [wy * wx for wx in wxs], values)

                return lax.fori_loop(0, down, add_row, sums)

            across = functools.reduce(jnp.maximum, counts)
            sums = lax.fori_loop(0, across, add_column, [_zeros(width)] * together)
            for j, count, total in zip(bins, counts, sums, strict=True):
                # An empty bin has no pixel of its own to repeat, and the one it read may hold NaN.
                total = jnp.where(jnp.full(width, count) > 0, total, 0) + start
                out[box, i, j, lanes] = total.astype(out.dtype)

        for number, features in enumerate(pixels):
            turns = jnp.where((level() == number) & (i < p), parts, 0)
            pl.loop(0, turns)(functools.partial(pool_part, features, maps[number].shape))

    out_type = jax.ShapeDtypeStruct((boxes, p, q, maps[0].shape[-1]), maps[0].dtype)
    pixels = [features.reshape(-1, features.shape[-1]) for features in maps]
    kernel = _kernel(pool_row, math.prod(grid), warpgroups, out_type, interpret)
    return kernel(pixels, table)[..., :channels]


def _joined(arrays: Any) -> tuple[Array, Callable[[Any, Array], Any]]:
    """A tree of `[box, ...]` arrays as one table, which XLA then makes in a single launch.

    Given the table and a box, the second result gives a tree of functions from index to element.
    The table is in float32, because a kernel cannot reinterpret the bits of a scalar.
    """
    leaves, tree = jax.tree.flatten(arrays)
    words = [x.reshape(len(x), -1).astype(jnp.float32) for x in leaves]
    starts = [0, *itertools.accumulate(x.shape[1] for x in words)]

    def readers(table: Any, box: Array) -> Any:
        def read(x: Array, start: int, *index: Array) -> Array:
            offset = sum(i * math.prod(x.shape[2 + axis :]) for axis, i in enumerate(index))
            return table[box, start + offset].astype(x.dtype)

        return jax.tree.unflatten(
            tree, map(functools.partial, itertools.repeat(read), leaves, starts)
        )

    return jnp.concatenate(words, 1), readers


def _taps(samples: Samples, ratio: int | None, longest: int) -> Taps:
    run = sampling.tap_count(samples, None)
    if not ratio:
        ends, _ = sampling.taps(samples, jnp.array([0, longest]), None)
        return Taps(run, sampling.taps(samples, jnp.arange(longest), None)[1], ends)
    count, tap = sampling.tap_count(samples, ratio), jnp.arange(2 * ratio)
    # Samples that lie close together share pixels, and their run then has fewer terms.
    pixel, weight = (
        jnp.where((run < count)[..., None], in_run, in_pairs)
        for in_run, in_pairs in zip(
            sampling.run_taps(samples, tap, ratio), sampling.taps(samples, tap, ratio), strict=True
        )
    )
    return Taps(jnp.minimum(run, count), weight, pixel)


def spread(
    maps: Maps, regions: Regions, cotangent: Array, *, ratio: int | None, interpret: bool
) -> Maps:
    """The gradient of each map. One block sums each tile, over its boxes in a fixed order."""
    images, channels = len(maps[0]), maps[0].shape[-1]
    _, p, q = regions.shape
    cotangent, width = padded(cotangent, [LANES]), channel_block(channels)
    blocks = cotangent.shape[-1] // width
    grids = [(images, blocks, *(pl.cdiv(n, TILE) for n in x.shape[1:3])) for x in maps]

    def spread_to_tile(bins: Any, rows: Reach, columns: Reach, words: Any, *outs: Any) -> None:
        level, image, block, band_y, band_x = _place_among(grids)
        lanes = _lanes(block, width)

        def add_box(box: Array, sums: Any) -> Any:
            def add_patch(down: list[Term], across: list[Term], sums: Any) -> Any:
                for i, wys in down:
                    line: Any = [0] * TILE
                    for j, wxs in across:
                        line = _plus(line, wxs, [bins[(box * p + i) * q + j, lanes]] * TILE)
                    sums = [_plus(row, [w] * TILE, line) for row, w in zip(sums, wys, strict=True)]
                return sums

            over_rows = _over_terms(rows, band_y, box, PATCH[0])
            over_columns = _over_terms(columns, band_x, box, PATCH[1])
            return over_rows(
                lambda down, sums: over_columns(functools.partial(add_patch, down), sums), sums
            )

        def add_word(word: Array, sums: Any) -> Any:
            def add_highest(state: tuple[Array, Any]) -> tuple[Array, Any]:
                bit = 31 - lax.clz(state[0])
                return state[0] - (1 << bit), add_box(word * BOXES_PER_WORD + bit, state[1])

            readers = rows.sets[level, image, band_y, word] & columns.sets[band_x, word]
            return lax.while_loop(lambda state: state[0] != 0, add_highest, (readers, sums))[1]

        zeros = [[_zeros(width)] * TILE] * TILE
        sums = lax.fori_loop(words[0][image], words[1][image], add_word, zeros)

        def store(out: Any, y: Array, x: Array, total: Array) -> None:
            out[image, y, x, lanes] = total.astype(out.dtype)

        def store_tile(out: Any) -> None:
            for a, b in itertools.product(range(TILE), repeat=2):
                y, x = band_y * TILE + a, band_x * TILE + b
                inside = (y < out.shape[1]) & (x < out.shape[2])
                pl.when(inside)(functools.partial(store, out, y, x, sums[a][b]))

        for number, out in enumerate(outs):
            pl.when(level == number)(functools.partial(store_tile, out))

    out_type = [
        jax.ShapeDtypeStruct((*x.shape[:3], cotangent.shape[-1]), cotangent.dtype) for x in maps
    ]
    kernel = _kernel(spread_to_tile, sum(map(math.prod, grids)), 1, out_type, interpret)
    bins = cotangent.reshape(-1, cotangent.shape[-1])
    gradients = kernel(bins, *_reaches(maps, regions, ratio), _words_by_image(regions, images))
    return tuple(gradient[..., :channels] for gradient in gradients)


def _reaches(maps: Maps, regions: Regions, ratio: int | None) -> list[Reach]:
    axes = [(samples, round_up(longest, TILE)) for samples, longest in _axes(maps, regions)]
    bands = [sampling.bins_by_band(samples, size, TILE) for samples, size in axes]
    weights = [sampling.weight_matrix(samples, jnp.arange(size), ratio) for samples, size in axes]
    sets = [box_sets(regions, level, len(maps[0]), *bands) for level in range(len(maps))]
    return list(map(Reach, (jnp.stack([rows for rows, _ in sets]), sets[0][1]), bands, weights))


def _words_by_image(regions: Regions, images: int) -> tuple[Array, Array]:
    """The range of each image's words in a set of boxes: short if they come image by image."""
    word = jnp.arange(len(regions.image), dtype=jnp.int32) // BOXES_PER_WORD
    own = regions.image == jnp.arange(images)[:, None]
    return jnp.where(own, word, len(word)).min(1), jnp.where(own, word + 1, 0).max(1)


def _over_terms(axis: Reach, band: Array, box: Array, together: int) -> Callable[..., Any]:
    """A loop that runs `add(terms, sums)` over the box's bins that read the band."""
    first = axis.bands.first[band, box]
    last = first + axis.bands.bins[band, box] - 1

    def term(bin: Array) -> Term:
        return bin, [axis.weight[box, bin, band * TILE + k] for k in range(TILE)]

    def term_or_none(bin: Array) -> Term:
        read, weights = term(jnp.minimum(bin, last))
        return read, [jnp.where(bin > last, 0, weight) for weight in weights]

    def loop(add: Callable[..., Any], sums: Any) -> Any:
        def turn(state: tuple[Array, Any]) -> tuple[Array, Any]:
            bin, sums = state
            terms = [term(bin), *(term_or_none(bin + k) for k in range(1, together))]
            return bin + together, add(terms, sums)

        return lax.while_loop(lambda state: state[0] <= last, turn, (first, sums))[1]

    return loop


def _axes(maps: Maps, regions: Regions) -> list[tuple[Samples, int]]:
    """The samples along each axis, and the length of the longest map there."""
    height, width = (max(features.shape[axis] for features in maps) for axis in (1, 2))
    return [(regions.rows, height), (regions.columns, width)]


def _kernel(body: Any, blocks: int, warpgroups: int, out_type: Any, interpret: bool) -> Any:
    return gpu_kernel(
        body,
        interpret=interpret,
        out_type=out_type,
        # One axis, because CUDA limits the others to 65,535 blocks.
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="row",
        # No thread reads what another wrote, so the two barriers around each store are not needed.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )


def _even_shares(total: int, most: int) -> tuple[int, int]:
    """The size and the number of the fewest shares that cover `total`."""
    shares = pl.cdiv(total, most)
    return pl.cdiv(total, shares), shares


def _place_in(grid: tuple[int, ...], block: Array) -> list[Array]:
    place = []
    for size in reversed(grid):
        place.append(lax.rem(block, jnp.int32(size)))
        block = lax.div(block, jnp.int32(size))
    return place[::-1]


def _place_among(grids: list[tuple[int, ...]]) -> list[Array]:
    """The number of this block's grid, and its place there."""
    block, place = lax.axis_index("block"), list[Array]()
    # Small maps go first, because each of their tiles has more boxes.
    for number, grid in sorted(enumerate(grids), key=lambda item: math.prod(item[1])):
        here = [jnp.int32(number), *_place_in(grid, block)]
        place = [jnp.where(block >= 0, a, b) for a, b in zip(here, place or here, strict=True)]
        block -= math.prod(grid)
    return place


def _lanes(block: Array, width: int) -> Any:
    return pl.ds(pl.multiple_of(block * width, width), width)


def _zeros(width: int) -> Array:
    return jnp.zeros(width, jnp.float32)


def _plus(sums: list[Array], weights: list[Array], values: list[Array]) -> list[Array]:
    return [s + w * v.astype(jnp.float32) for s, w, v in zip(sums, weights, values, strict=True)]
