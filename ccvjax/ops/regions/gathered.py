"""ROI align in XLA, with work that follows the boxes' areas. Both passes gather and neither adds
through a scatter, so the order of every sum is fixed.

Forward, boxes with bins of like size go in groups, and each turn adds a few pixels to every bin.
Backward, tiles of the map that equally many bins read go in groups, and each turn multiplies the
cotangents of some of those bins by their weights on the tile.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from ccvjax.ops.arrays import widen
from ccvjax.ops.regions.reference import Maps
from ccvjax.ops.sharding import varying_like
from ccvjax.tiling import sampling
from ccvjax.tiling.sampling import Regions, Samples

# The sums of one group: within a CPU's second-level cache, or enough to fill an accelerator.
CPU_GROUP_BYTES, DEVICE_GROUP_BYTES = 2**19, 2**25
TILE = 8
BINS_PER_TURN = 64

T = TypeVar("T")


def pool(
    maps: Maps, regions: Regions, *, ratio: int | None, group_bytes: int
) -> Float[Array, "box p q channel"]:
    # Batched as it stands, a loop of traced length would copy the whole result on every turn.
    return sequential_vmap(functools.partial(_pool, ratio, group_bytes))(maps, regions)


def spread(
    maps: Maps, regions: Regions, cotangent: Array, *, ratio: int | None, group_bytes: int
) -> Maps:
    """The gradient of each map."""
    return tuple(
        sequential_vmap(functools.partial(_spread, ratio, group_bytes, level, features.shape))(
            regions, cotangent
        )
        for level, features in enumerate(maps)
    )


def _pool(ratio: int | None, group_bytes: int, maps: Maps, regions: Regions) -> Array:
    (boxes, p), q = regions.rows.first.shape, regions.columns.first.shape[1]
    channels = maps[0].shape[-1]
    group = _group_size(boxes, p * q * channels, group_bytes)
    side = {1: 2, 2: 4}.get(ratio or 0, 3)
    turns = [
        -(-sampling.tap_count(samples, ratio).max(-1) // side)
        for samples in (regions.rows, regions.columns)
    ]
    order = jnp.lexsort([*turns, regions.level])

    def pool_level(pooled: Array, level: int, features: Array) -> Array:
        begin, end = (regions.level < level).sum(), (regions.level <= level).sum()

        def pool_group(number: Array, pooled: Array) -> Array:
            # A short last group repeats its last box.
            members = order[jnp.minimum(begin + number * group + jnp.arange(group), end - 1)]
            down, across = (_take(count, members).max() for count in turns)
            sums = _sum_taps(features, _take(regions, members), ratio, side, down, across)
            return pooled.at[members].set(sums.astype(pooled.dtype), mode="promise_in_bounds")

        return lax.fori_loop(0, -((begin - end) // group), pool_group, pooled)

    pooled = varying_like(lax.empty((boxes, p, q, channels), maps[0].dtype), regions)
    for level, features in enumerate(maps):
        pooled = pool_level(pooled, level, features)
    return pooled


def _sum_taps(
    features: Array, boxes: Regions, ratio: int | None, side: int, down: Array, across: Array
) -> Float[Array, "box p q channel"]:
    """Every bin's sum, in `down` by `across` turns of `side` by `side` terms."""
    _, height, width, channels = features.shape
    pixels = features.reshape(-1, channels)
    sampled = (boxes.rows.count[:, :, None] > 0) & (boxes.columns.count[:, None] > 0)

    def terms(turn: Array) -> tuple[Array, ...]:
        y, wy = sampling.taps(boxes.rows, lax.div(turn, across) * side + jnp.arange(side), ratio)
        x, wx = sampling.taps(boxes.columns, lax.rem(turn, across) * side + jnp.arange(side), ratio)
        return (boxes.image[:, None, None] * height + y) * width, wy, x, wx

    def total(y: Array, wy: Array, x: Array, wx: Array) -> Array:
        def row(a: int) -> Array:
            values = (_take(pixels, y[:, :, None, a] + x[:, None, :, b]) for b in range(side))
            return sum(wx[:, None, :, b, None] * value for b, value in enumerate(values))

        rows = sum(wy[:, :, None, a, None] * row(a) for a in range(side))
        # An empty bin has no pixel of its own to repeat, and the one it reads may hold NaN.
        return jnp.where(sampled[..., None], rows, 0)

    start = jnp.broadcast_to(boxes.fill[:, None, None, None], (*sampled.shape, channels))
    return _accumulate(down * across, terms, total, start)


def _spread(
    ratio: int | None,
    group_bytes: int,
    level: int,
    shape: tuple[int, ...],
    regions: Regions,
    cotangent: Array,
) -> Array:
    images, height, width, channels = shape
    on_image = sampling.boxes_by_image(regions, level, images)
    row_bins = sampling.bins_by_band(regions.rows, height, TILE)
    column_bins = sampling.bins_by_band(regions.columns, width, TILE)
    factors = (x.astype(jnp.float32) for x in (on_image, row_bins[1], column_bins[1]))
    load = jnp.einsum("nr,yr,xr->nyx", *factors)
    group = _group_size(load.size, TILE * TILE * channels, group_bytes)
    order = jnp.pad(jnp.argsort(-load.ravel()), (0, -load.size % group), "edge").reshape(-1, group)
    sum_bins = functools.partial(_sum_bins, regions, cotangent, ratio)

    def spread_group(number: Array, gradient: Array) -> Array:
        n, band_y, band_x = jnp.unravel_index(order[number], load.shape)
        y, x = (band[:, None] * TILE + jnp.arange(TILE) for band in (band_y, band_x))
        (i, rows), (j, columns) = _take(row_bins, band_y), _take(column_bins, band_x)
        sums = sum_bins(y, x, i, j, rows * _take(on_image, n), columns)
        sums = sums.reshape(group, TILE, TILE, channels).astype(gradient.dtype)
        return gradient.at[n[:, None, None], y[:, :, None], x[:, None]].set(sums, mode="drop")

    zeros = varying_like(jnp.zeros(shape, cotangent.dtype), regions)
    return lax.fori_loop(0, -(-(load > 0).sum() // group), spread_group, zeros)


def _sum_bins(
    regions: Regions,
    cotangent: Float[Array, "box p q channel"],
    ratio: int | None,
    y: Int[Array, "tile side"],
    x: Int[Array, "tile side"],
    first_row: Int[Array, "tile box"],
    first_column: Int[Array, "tile box"],
    rows: Int[Array, "tile box"],
    columns: Int[Array, "tile box"],
) -> Float[Array, "tile pixel channel"]:
    """The gradient of tiles, each read by a block of `rows` by `columns` bins of every box."""
    boxes, p, q, channels = cotangent.shape
    ends = (rows * columns).cumsum(1)
    tile = jnp.arange(len(y))[:, None]

    def weights(samples: Samples, index: tuple[Array, Array], pixels: Array) -> Array:
        samples = Samples(*(field[:, None] for field in _take(samples, index)))
        return sampling.weights(samples, pixels[..., None], ratio)

    def terms(turn: Array) -> tuple[Array, ...]:
        # The tile's bins are numbered box by box, and this turn takes the next few numbers.
        number = turn * BINS_PER_TURN + jnp.arange(BINS_PER_TURN)
        find = functools.partial(jnp.searchsorted, v=number, side="right", method="scan_unrolled")
        box = jnp.minimum(jax.vmap(find)(ends), boxes - 1)
        end, i, j, across = _take((ends, first_row, first_column, columns), (tile, box))
        exists = number < end
        place, across = jnp.where(exists, end - 1 - number, 0), jnp.maximum(across, 1)
        i, j = i + lax.div(place, across), j + lax.rem(place, across)
        wy, wx = weights(regions.rows, (box, i), y), weights(regions.columns, (box, j), x)
        return wy, wx, (box * p + i) * q + j, exists

    def total(wy: Array, wx: Array, bins: Array, exists: Array) -> Array:
        weight = (wy[:, :, None] * wx[:, None]).reshape(len(y), TILE * TILE, BINS_PER_TURN)
        values = jnp.where(exists[..., None], _take(cotangent.reshape(-1, channels), bins), 0)
        return jnp.matmul(weight, widen(values), precision=lax.Precision.HIGHEST)

    zeros = varying_like(jnp.zeros((len(y), TILE * TILE, channels), regions.fill.dtype), regions)
    return _accumulate(-(-ends[:, -1].max() // BINS_PER_TURN), terms, total, zeros)


def _accumulate(
    turns: Array,
    terms: Callable[[Array], tuple[Array, ...]],
    total: Callable[..., Array],
    start: Array,
) -> Array:
    """`start` plus `total(*terms(turn))` for each turn.

    The terms are prepared a turn ahead, so that XLA cannot fuse them into the loop over channels.
    """

    def step(turn: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
        return state[0] + total(*state[1]), terms(turn + 1)

    first = jnp.zeros_like(turns)
    return lax.fori_loop(first, turns, step, (start, terms(first)))[0]


def _group_size(members: int, elements: int, group_bytes: int) -> int:
    groups = -(-members // max(group_bytes // (4 * elements), 1))
    return -(-members // groups)


def _take(tree: T, index: Any) -> T:
    return jax.tree.map(
        lambda x: x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), tree
    )
