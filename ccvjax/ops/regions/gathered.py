"""ROI align in XLA, with work that follows the boxes' areas.

Both passes gather, and neither adds through a scatter, so the order of every sum is fixed.
Forward, boxes with bins of like size go in groups, and each turn adds a few pixels to every bin.
One or two samples a side need only one turn, and on a single map no groups either.
Backward, tiles of the map that about equally many bins read go in groups, and each turn adds a few
of those bins to every pixel.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float, Int

from ccvjax.ops.arrays import widen
from ccvjax.ops.sharding import varying_like
from ccvjax.tiling import sampling
from ccvjax.tiling.sampling import Bands, Maps, Regions, Samples

# Below this, the weights of a group outweigh its sums.
FEWEST_CHANNELS = 32
# Up to this many bins a turn are a fused sum, and more are a matrix product.
MOST_FUSED_BINS = 16

Count = Array | int


class Turns(NamedTuple):
    """How much work each turn of a loop takes on."""

    group_bytes: int
    # The backward pass adds `bins` bins to tiles of this many pixels each way.
    tile: int
    bins: int


# A group stays within a CPU's second-level cache, or is enough to fill an accelerator.
CPU_TURNS, DEVICE_TURNS = Turns(2**19, 4, 16), Turns(2**25, 4, 16)
# A GPU waits for the host before each turn of a loop of traced length.
GPU_TURNS = Turns(2**27, 8, 128)


class Readers(NamedTuple):
    """Which bins read each tile of a map."""

    on_image: Bool[Array, "image box"]
    rows: Bands
    columns: Bands


def pool(
    maps: Maps, regions: Regions, *, ratio: int | None, sizes: Turns
) -> Float[Array, "box p q channel"]:
    # Batched as it stands, a loop of traced length would copy its whole result on every turn.
    return sequential_vmap(functools.partial(_pool, ratio, sizes.group_bytes))(maps, regions)


def spread(
    maps: Maps, regions: Regions, cotangent: Array, *, ratio: int | None, sizes: Turns
) -> Maps:
    """The gradient of each map."""
    passes = (
        functools.partial(_spread, ratio, sizes, level, features.shape)
        for level, features in enumerate(maps)
    )
    return tuple(sequential_vmap(one_level)(regions, cotangent) for one_level in passes)


def _pool(ratio: int | None, group_bytes: int, maps: Maps, regions: Regions) -> Array:
    boxes, p, q = regions.shape
    channels = maps[0].shape[-1]
    side = 2 * ratio if ratio and ratio <= 2 else 3
    in_one_turn = ratio in (1, 2)
    if in_one_turn and len(maps) == 1:
        return _sum_taps(maps[0], regions, ratio, side, 1, 1).astype(maps[0].dtype)
    group = _group_size(boxes, p * q * max(channels, FEWEST_CHANNELS), group_bytes)
    turns = [
        -(-sampling.tap_count(samples, ratio).max(-1) // side)
        for samples in (regions.rows, regions.columns)
    ]
    order = jnp.lexsort([*turns, regions.level])

    def pool_group(features: Array, members: Array, pooled: Array) -> Array:
        down, across = (1 if in_one_turn else count.max() for count in _take(turns, members))
        sums = _sum_taps(features, _take(regions, members), ratio, side, down, across)
        return pooled.at[members].set(sums.astype(pooled.dtype), mode="promise_in_bounds")

    pooled = varying_like(lax.empty((boxes, p, q, channels), maps[0].dtype), regions)
    for level, features in enumerate(maps):
        begin, end = (regions.level < level).sum(), (regions.level <= level).sum()
        step = functools.partial(pool_group, features)
        pooled = _in_groups(step, order, begin, end, group, pooled)
    return pooled


def _sum_taps(
    features: Array, boxes: Regions, ratio: int | None, side: int, down: Count, across: Count
) -> Float[Array, "box p q channel"]:
    """Every bin's sum, in `down` by `across` turns of `side` by `side` terms."""
    _, height, width, channels = features.shape
    pixels = features.reshape(-1, channels)
    sampled = (boxes.rows.on_map[:, :, None] > 0) & (boxes.columns.on_map[:, None] > 0)

    def terms(turn: Array) -> tuple[Array, ...]:
        y, wy = sampling.taps(boxes.rows, lax.div(turn, across) * side + jnp.arange(side), ratio)
        x, wx = sampling.taps(boxes.columns, lax.rem(turn, across) * side + jnp.arange(side), ratio)
        return (boxes.image[:, None, None] * height + y) * width, wy, x, wx

    def total(y: Array, wy: Array, x: Array, wx: Array) -> Array:
        def row(a: int) -> Any:
            values = (_take(pixels, y[:, :, None, a] + x[:, None, :, b]) for b in range(side))
            return sum(wx[:, None, :, b, None] * value for b, value in enumerate(values))

        rows = sum(wy[:, :, None, a, None] * row(a) for a in range(side))
        # An empty bin has no pixel of its own to repeat, and the one it reads may hold NaN.
        return jnp.where(sampled[..., None], rows, 0)

    start = jnp.broadcast_to(boxes.fill[:, None, None, None], (*sampled.shape, channels))
    return _accumulate(down * across, terms, total, start)


def _spread(
    ratio: int | None,
    sizes: Turns,
    level: int,
    shape: tuple[int, ...],
    regions: Regions,
    cotangent: Array,
) -> Array:
    images, height, width, channels = shape
    readers = Readers(
        sampling.boxes_by_image(regions, level, images),
        sampling.bins_by_band(regions.rows, height, sizes.tile),
        sampling.bins_by_band(regions.columns, width, sizes.tile),
    )
    factors = (readers.on_image, readers.rows.bins, readers.columns.bins)
    load = jnp.einsum("nr,yr,xr->nyx", *(factor.astype(jnp.float32) for factor in factors))
    held = sizes.tile**2 + (sizes.bins if sizes.bins > MOST_FUSED_BINS else 0)
    per_tile = held * max(channels, FEWEST_CHANNELS) + len(cotangent)

    def spread_group(tiles: Array, gradient: Array) -> Array:
        n, band_y, band_x = jnp.unravel_index(tiles, load.shape)
        sums = _sum_bins(cotangent, regions, readers, ratio, sizes, n, band_y, band_x)
        at = (
            n[:, None, None],
            _pixels_of(band_y, sizes.tile)[:, :, None],
            _pixels_of(band_x, sizes.tile)[:, None],
        )
        return gradient.at[at].set(sums.astype(gradient.dtype), mode="drop")

    zeros = varying_like(jnp.zeros(shape, cotangent.dtype), regions)
    group = _group_size(load.size, per_tile, sizes.group_bytes)
    return _in_groups(spread_group, jnp.argsort(-load.ravel()), 0, (load > 0).sum(), group, zeros)


def _sum_bins(
    cotangent: Float[Array, "box p q channel"],
    regions: Regions,
    readers: Readers,
    ratio: int | None,
    sizes: Turns,
    image: Int[Array, " tile"],
    band_y: Int[Array, " tile"],
    band_x: Int[Array, " tile"],
) -> Float[Array, "tile y x channel"]:
    """The gradient of tiles that at least one bin reads."""
    _, p, q, channels = cotangent.shape
    bins = cotangent.reshape(-1, channels)
    # The bins that read a tile are numbered box by box.
    counts = _take(readers.rows.bins, band_y) * _take(readers.columns.bins, band_x)
    ends = (counts * _take(readers.on_image, image)).cumsum(1)
    find = jax.vmap(functools.partial(jnp.searchsorted, side="right", method="scan_unrolled"))

    def weights(samples: Samples, box: Array, bin: Array, band: Array) -> Array:
        samples = Samples(*(field[:, None] for field in _take(samples, (box, bin))))
        return sampling.weights(samples, _pixels_of(band, sizes.tile)[..., None], ratio)

    def terms(turn: Array) -> tuple[Array, ...]:
        wanted = turn * sizes.bins + jnp.arange(sizes.bins)
        # Past the last bin, that one is repeated with weight 0.
        number = jnp.minimum(wanted, ends[:, -1:] - 1)
        box = find(ends, number)
        end = _take(ends, (jnp.arange(len(ends))[:, None], box))
        place = (end - 1 - number).astype(jnp.int32)
        j, across = _take(readers.columns, (band_x[:, None], box))
        i = _take(readers.rows.first, (band_y[:, None], box)) + lax.div(place, across)
        j += lax.rem(place, across)
        wy = jnp.where((number == wanted)[:, None], weights(regions.rows, box, i, band_y), 0)
        return wy, weights(regions.columns, box, j, band_x), (box * p + i) * q + j

    def total(wy: Array, wx: Array, index: Array) -> Any:
        weight = wy[:, :, None] * wx[:, None]
        if sizes.bins > MOST_FUSED_BINS:
            values = widen(_take(bins, index))
            return jnp.einsum("tyxk,tkc->tyxc", weight, values, precision=lax.Precision.HIGHEST)
        # XLA fuses a gather into the sum only if it already has the sum's shape.
        index = jnp.broadcast_to(index[:, None, None], weight.shape)
        return sum(weight[..., k, None] * _take(bins, index[..., k]) for k in range(sizes.bins))

    zeros = varying_like(
        jnp.zeros((len(ends), sizes.tile, sizes.tile, channels), regions.fill.dtype), regions
    )
    return _accumulate(-(-ends[:, -1].max() // sizes.bins), terms, total, zeros)


def _pixels_of(band: Int[Array, " tile"], side: int) -> Int[Array, "tile side"]:
    return band[:, None] * side + jnp.arange(side)


def _in_groups(
    step: Callable[[Array, Array], Array],
    order: Int[Array, " member"],
    begin: Count,
    end: Array,
    group: int,
    result: Array,
) -> Array:
    """Runs `step(members, result)` over `order[begin:end]`. A short group repeats its last."""

    def one_group(number: Array, result: Array) -> Array:
        places = jnp.minimum(begin + number * group + jnp.arange(group), end - 1)
        return step(_take(order, places), result)

    return lax.fori_loop(0, -((begin - end) // group), one_group, result)


def _accumulate(
    turns: Count,
    terms: Callable[[Array], tuple[Array, ...]],
    total: Callable[..., Any],
    start: Array,
) -> Array:
    """`start` plus `total(*terms(turn))` for each turn."""

    def step(turn: Array, sums: Array) -> Array:
        # The terms serve every channel, so they must stay out of the loop over channels.
        return sums + total(*lax.optimization_barrier(terms(turn)))

    return lax.fori_loop(turns * 0, turns, step, start)


def _group_size(members: int, words_each: int, group_bytes: int) -> int:
    groups = -(-members // max(group_bytes // (4 * words_each), 1))
    return -(-members // groups)


def _take[T](tree: T, index: Any) -> T:
    return jax.tree.map(
        lambda x: x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False), tree
    )
