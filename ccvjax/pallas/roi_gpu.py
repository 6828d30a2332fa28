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
MOST_ROWS = 4
ROWS_PER_TURN = 1
# A block of the backward pass keeps the gradient of this many pixels each way in registers,
TILE = 4
# and loads this many bins each way at once.
PATCH = 2, 2
PATCHED = False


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
    together, parts = _even_shares(q, 1 if PATCHED else BINS_TOGETHER)
    warpgroups, bands = _even_shares(p, MOST_ROWS)
    grid = (maps[0].shape[-1] // width, boxes, bands)

    def pool_bins(
        map_refs: Any, rows: Taps, columns: Taps, image: Any, level: Any, fill: Any, out: Any
    ) -> None:
        block, box, band = _place_in(grid, lax.axis_index("block"))
        i, lanes = band * warpgroups + lax.axis_index("row"), _lanes(block, width)

        def term(axis: Taps, bin: Array, tap: Array) -> tuple[Array, Array]:
            if ratio:
                return axis.pixel[box, bin, tap], axis.weight[box, bin, tap]
            pixel = jnp.minimum(axis.pixel[box, bin, 0] + tap, axis.pixel[box, bin, 1])
            return pixel, axis.weight[box, bin, tap]

        def pool_patched(features: Any, shape: tuple[int, ...]) -> None:
            top, down = image[box] * shape[1], rows.count[box, i]
            ys = [term(rows, i, a) for a in range(4)]
            ys = [((top + y) * shape[2], w) for y, w in ys]
            start = fill[box]

            @pl.loop(0, q)
            def _(j):
                total = 0
                for x, wx in [term(columns, j, b) for b in range(4)]:
                    total += wx * functools.reduce(
                        jnp.add, [w * features[y + x, lanes].astype(jnp.float32) for y, w in ys]
                    )
                total = (
                    jnp.where(jnp.full(width, down * columns.count[box, j]) > 0, total, 0) + start
                )
                out[box, i, j, lanes] = total.astype(out.dtype)

        def pool_from(features: Any, shape: tuple[int, ...]) -> None:
            top, down = image[box] * shape[1], rows.count[box, i]

            @pl.loop(0, parts)
            def _(part: Array) -> None:
                # A short last part repeats its last bin.
                bins = [jnp.minimum(part * together + k, q - 1) for k in range(together)]

                def add_column(column_tap: Array, sums: list[Array]) -> list[Array]:
                    xs, wxs = zip(*(term(columns, j, column_tap) for j in bins), strict=True)

                    def add_rows(turn: Array, sums: list[Array]) -> list[Array]:
                        for k in range(ROWS_PER_TURN):
                            y, wy = term(rows, i, turn * ROWS_PER_TURN + k)
                            line = (top + y) * shape[2]
                            values = [features[line + x, lanes].astype(jnp.float32) for x in xs]
                            sums = _plus(sums, [wy * wx for wx in wxs], values)
                        return sums

                    return lax.fori_loop(0, pl.cdiv(down, ROWS_PER_TURN), add_rows, sums)

                across = functools.reduce(jnp.maximum, [columns.count[box, j] for j in bins])
                sums = lax.fori_loop(0, across, add_column, [_zeros(width)] * together)
                # An empty bin has no pixel of its own to repeat, and the one it read may hold NaN.
                sums = [
                    jnp.where(jnp.full(width, columns.count[box, j]) > 0, total, 0) + fill[box]
                    for j, total in zip(bins, sums, strict=True)
                ]
                for j, total in zip(bins, sums, strict=True):
                    out[box, i, j, lanes] = total.astype(out.dtype)

        for number, (features, x) in enumerate(zip(map_refs, maps, strict=True)):
            here = (level[box] == number) & (i < p)
            pl.when(here)(
                functools.partial(pool_patched if PATCHED else pool_from, features, x.shape)
            )

    def taps(samples: Samples, axis: int) -> Taps:
        count = sampling.tap_count(samples, ratio)
        if not ratio:
            most = round_up(max(features.shape[axis] for features in maps), 4)
            _, weight = sampling.taps(samples, jnp.arange(most), None)
            return Taps(count, weight, sampling.taps(samples, jnp.array([0, most]), None)[0])
        # Samples that lie close together share pixels, and a run then has fewer terms.
        run, tap = sampling.tap_count(samples, None), jnp.arange(2 * ratio)
        pixel, weight = sampling.taps(samples, tap, ratio)
        close, (low, high) = (run < count)[..., None], sampling.bin_spans(samples)
        pixel = jnp.where(close, jnp.minimum(low[..., None] + tap, high[..., None] - 1), pixel)
        merged = sampling.weights(Samples(*(x[..., None] for x in samples)), pixel, ratio)
        weight = jnp.where(close, jnp.where(tap < run[..., None], merged, 0), weight)
        return Taps(jnp.minimum(run, count), weight, pixel)

    out_type = jax.ShapeDtypeStruct((boxes, p, q, maps[0].shape[-1]), maps[0].dtype)
    tables = taps(regions.rows, 1), taps(regions.columns, 2)
    pixels = [features.reshape(-1, features.shape[-1]) for features in maps]
    kernel = _kernel(pool_bins, math.prod(grid), warpgroups, out_type, interpret)
    return kernel(pixels, *tables, regions.image, regions.level, regions.fill)[..., :channels]


def spread(
    maps: Maps, regions: Regions, cotangent: Array, *, ratio: int | None, interpret: bool
) -> Maps:
    """The gradient of each map. One block sums each tile, over its boxes in a fixed order."""
    images, channels = len(maps[0]), maps[0].shape[-1]
    _, p, q = regions.shape
    cotangent, width = padded(cotangent, [LANES]), channel_block(channels)
    blocks = cotangent.shape[-1] // width
    grids = [(images, blocks, *(pl.cdiv(n, TILE) for n in x.shape[1:3])) for x in maps]
    # Small maps go first: each of their tiles has more boxes.
    order = sorted(range(len(maps)), key=lambda level: math.prod(grids[level]))

    def spread_to_tile(bins: Any, rows: Reach, columns: Reach, words: Any, *outs: Any) -> None:
        level, image, block, band_y, band_x = _place_among(grids, order)
        lanes = _lanes(block, width)
        ys, xs = ([band * TILE + k for k in range(TILE)] for band in (band_y, band_x))

        def add_box(box: Array, sums: Any) -> Any:
            def turns(axis: Reach, band: Array, pixels: list[Array], size: int, add: Any) -> Any:
                """Runs `add(terms, sums)` on the box's bins that read the band, `size` a turn."""
                first = axis.bands.first[band, box]
                last = first + axis.bands.bins[band, box] - 1

                def term(bin: Array, surely: bool) -> tuple[Array, list[Array]]:
                    # Past the last bin, that one is repeated with weight 0.
                    read = bin if surely else jnp.minimum(bin, last)
                    weights = [axis.weight[box, read, pixel] for pixel in pixels]
                    return read, weights if surely else [
                        jnp.where(bin > last, 0, w) for w in weights
                    ]

                def turn(state: tuple[Array, Any], *more: Any) -> tuple[Array, Any]:
                    terms = [term(state[0] + k, k == 0) for k in range(size)]
                    return state[0] + size, add(terms, state[1], *more)

                return lambda sums, *more: lax.while_loop(
                    lambda s: s[0] <= last, lambda s: turn(s, *more), (first, sums)
                )[1]

            def add_patch(across: Any, sums: Any, down: Any) -> Any:
                for i, wys in down:
                    line = None
                    for j, wxs in across:
                        value = bins[(box * p + i) * q + j, lanes].astype(jnp.float32)
                        line = (
                            _plus(line, wxs, [value] * TILE) if line else [w * value for w in wxs]
                        )
                    sums = [_plus(row, [w] * TILE, line) for row, w in zip(sums, wys, strict=True)]
                return sums

            add_rows = turns(columns, band_x, xs, PATCH[1], add_patch)
            return turns(rows, band_y, ys, PATCH[0], lambda down, sums: add_rows(sums, down))(sums)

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
            for y, totals in zip(ys, sums, strict=True):
                for x, total in zip(xs, totals, strict=True):
                    inside = (y < out.shape[1]) & (x < out.shape[2])
                    pl.when(inside)(functools.partial(store, out, y, x, total))

        for number, out in enumerate(outs):
            pl.when(level == number)(functools.partial(store_tile, out))

    axes = [
        (samples, round_up(max(x.shape[axis] for x in maps), TILE))
        for axis, samples in enumerate(regions[:2], 1)
    ]
    bands = [sampling.bins_by_band(samples, size, TILE) for samples, size in axes]
    weights = [sampling.weight_matrix(samples, jnp.arange(size), ratio) for samples, size in axes]
    by_row, by_column = zip(*(box_sets(regions, k, images, *bands) for k in range(len(maps))))
    reaches = map(Reach, (jnp.stack(by_row), by_column[0]), bands, weights)
    # Boxes usually come image by image, so a tile need not look through the others' words.
    word = jnp.arange(len(cotangent), dtype=jnp.int32) // BOXES_PER_WORD
    own = regions.image == jnp.arange(images)[:, None]
    words = jnp.where(own, word, len(word)).min(1), jnp.where(own, word + 1, 0).max(1)
    out_type = [
        jax.ShapeDtypeStruct((*x.shape[:3], cotangent.shape[-1]), cotangent.dtype) for x in maps
    ]
    kernel = _kernel(spread_to_tile, sum(map(math.prod, grids)), 1, out_type, interpret)
    gradients = kernel(cotangent.reshape(-1, cotangent.shape[-1]), *reaches, words)
    return tuple(gradient[..., :channels] for gradient in gradients)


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


def _place_among(grids: list[tuple[int, ...]], order: list[int]) -> list[Array]:
    """This block's grid, and its place in that one, where the grids run in the given order."""
    block, place = lax.axis_index("block"), None
    for number in order:
        here = [jnp.int32(number), *_place_in(grids[number], block)]
        place = [jnp.where(block >= 0, a, b) for a, b in zip(here, place or here, strict=True)]
        block -= math.prod(grids[number])
    return place


def _lanes(block: Array, width: int) -> Any:
    return pl.ds(pl.multiple_of(block * width, width), width)


def _zeros(width: int) -> Array:
    return jnp.zeros(width, jnp.float32)


def _plus(sums: list[Array], weights: list[Array], values: list[Array]) -> list[Array]:
    return [s + w * v for s, w, v in zip(sums, weights, values, strict=True)]
