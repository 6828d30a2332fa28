"""ROI align for TPUs.

A box and a tile of the map meet in one matrix product, with the weights of all the box's bins on
all the tile's pixels. The forward pass streams a box's tiles through VMEM, and the backward pass a
tile's boxes, in a fixed order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from ccvjax.pallas.launch import tpu_kernel
from ccvjax.pallas.roi_blocks import (
    BOXES_PER_WORD,
    LANES,
    TPU_ROWS,
    TPU_STAGES,
    TPU_TILE,
    box_sets,
    channel_block,
    padded,
    round_up,
)
from ccvjax.tiling import sampling
from ccvjax.tiling.sampling import Maps, Regions, Samples

HEIGHT, WIDTH = TPU_TILE
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


def pool(
    maps: Maps, regions: Regions, *, ratio: int | None, interpret: bool
) -> Float[Array, "box p q channel"]:
    boxes, p, q = regions.shape
    channels, dtype = maps[0].shape[-1], maps[0].dtype
    maps = tuple(padded(features, [HEIGHT, WIDTH, LANES]) for features in maps)
    block, bins, table = channel_block(channels), round_up(p * q, TPU_ROWS), _table(regions)

    def pool_box(
        spans: Any,
        image: Any,
        level: Any,
        fill: Any,
        map_refs: Any,
        samples: Any,
        out: Any,
        tiles: Any,
        arrived: Any,
        sums: Any,
    ) -> None:
        box, lanes = pl.program_id(0), _aligned(pl.program_id(1) * block, block)
        top, bottom, left, right = (edge[box] for edge in spans)
        first_y, first_x = lax.div(top, HEIGHT), lax.div(left, WIDTH)
        down = jnp.where(bottom > 0, pl.cdiv(bottom, HEIGHT) - first_y, 0)
        across = jnp.where(right > 0, pl.cdiv(right, WIDTH) - first_x, 0)

        def corner(step: Array) -> tuple[Array, Array]:
            return (first_y + lax.div(step, across)) * HEIGHT, (
                first_x + lax.rem(step, across)
            ) * WIDTH

        def on_copies(act: Callable[[Any], None], step: Array, slot: Array) -> None:
            y, x = corner(step)
            for number, features in enumerate(map_refs):
                tile = features.at[image[box], _aligned(y, HEIGHT), _aligned(x, WIDTH), lanes]
                copy = pltpu.make_async_copy(tile, tiles.at[slot], arrived.at[slot])
                pl.when(level[box] == number)(functools.partial(act, copy))

        def add_tile(step: Array, slot: Array) -> None:
            y, x = corner(step)
            ys, xs = (lax.broadcasted_iota(jnp.int32, tiles.shape[1:], axis) for axis in (0, 1))
            # A weight of 0 would not hide a NaN beside the box.
            covered = sampling.within(y + ys, (top, bottom)) & sampling.within(
                x + xs, (left, right)
            )
            values = jnp.where(covered, tiles[slot].astype(jnp.float32), 0).reshape(-1, block)
            sums[...] += _product(_weights(samples, bins, y, x, ratio), values, over=0)

        sums[...] = jnp.full(sums.shape, fill[box])
        _stream(down * across, on_copies, add_tile)
        out[...] = sums[: p * q].astype(dtype)

    spans = (*sampling.box_spans(regions.rows), *sampling.box_spans(regions.columns))
    pooled = _launch(
        pool_box,
        interpret,
        jax.ShapeDtypeStruct((boxes, p * q, maps[0].shape[-1]), dtype),
        scalars=(spans, regions.image, regions.level, regions.fill),
        grid=(boxes, maps[0].shape[-1] // block),
        in_specs=[
            (IN_HBM,) * len(maps),
            pl.BlockSpec((None, *table.shape[1:]), lambda box, *_: (box, 0, 0)),
        ],
        out_specs=pl.BlockSpec((None, p * q, block), lambda box, part, *_: (box, 0, part)),
        scratch_shapes=[
            pltpu.VMEM((TPU_STAGES, HEIGHT, WIDTH, block), dtype),
            pltpu.SemaphoreType.DMA((TPU_STAGES,)),
            pltpu.VMEM((bins, block), jnp.float32),
        ],
    )(maps, table)
    return pooled[..., :channels].reshape(boxes, p, q, channels)


def spread(
    maps: Maps, regions: Regions, cotangent: Array, *, ratio: int | None, interpret: bool
) -> Maps:
    """The gradient of each map."""
    bins = padded(cotangent.reshape(len(cotangent), -1, cotangent.shape[-1]), [TPU_ROWS, LANES])
    table = _table(regions)
    return tuple(
        _spread(features.shape, level, regions, table, bins, ratio, interpret)
        for level, features in enumerate(maps)
    )


def _spread(
    shape: tuple[int, ...],
    level: int,
    regions: Regions,
    table: Array,
    cotangent: Float[Array, "box bin channel"],
    ratio: int | None,
    interpret: bool,
) -> Array:
    images, height, width, channels = shape
    boxes, bins, all_lanes = cotangent.shape
    block = channel_block(channels)
    rows = sampling.bins_by_band(regions.rows, height, HEIGHT)
    columns = sampling.bins_by_band(regions.columns, width, WIDTH)
    sets = box_sets(regions, level, images, rows, columns)
    _, bands, words = sets[0].shape

    def spread_to_tile(
        row_sets: Any,
        column_sets: Any,
        sources: Any,
        out: Any,
        stages: Any,
        arrived: Any,
        readers: Any,
        sums: Any,
    ) -> None:
        image, band_y, band_x, part = map(pl.program_id, range(4))

        def list_word(word: Array, count: Array) -> Array:
            bits = (
                row_sets[(image * bands + band_y) * words + word]
                & column_sets[band_x * words + word]
            )

            def list_bit(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                bits, box, count = state
                # The entry is kept only if the bit is set.
                readers[count] = box
                return bits >> 1, box + 1, count + (bits & 1)

            start = (bits, word * BOXES_PER_WORD, count)
            return lax.while_loop(lambda state: state[0] != 0, list_bit, start)[2]

        def on_copies(act: Callable[[Any], None], step: Array, slot: Array) -> None:
            box = readers[step]
            wanted = sources[0].at[box], sources[1].at[box, :, _aligned(part * block, block)]
            for k, (source, stage) in enumerate(zip(wanted, stages, strict=True)):
                act(pltpu.make_async_copy(source, stage.at[slot], arrived.at[k, slot]))

        def add_box(_: Array, slot: Array) -> None:
            weights = _weights(stages[0].at[slot], bins, band_y * HEIGHT, band_x * WIDTH, ratio)
            sums[...] += _product(weights, stages[1][slot].astype(jnp.float32), over=1)

        sums[...] = jnp.zeros(sums.shape, jnp.float32)
        _stream(lax.fori_loop(0, words, list_word, jnp.int32(0)), on_copies, add_box)
        out[...] = sums[...].reshape(out.shape).astype(out.dtype)

    gradient = _launch(
        spread_to_tile,
        interpret,
        jax.ShapeDtypeStruct((images, height, width, all_lanes), cotangent.dtype),
        # Flat, because scalar memory pads every row.
        scalars=[bits.ravel() for bits in sets],
        grid=(images, bands, len(sets[1]), all_lanes // block),
        in_specs=[(IN_HBM, IN_HBM)],
        out_specs=pl.BlockSpec((None, HEIGHT, WIDTH, block), lambda *place: place[:4]),
        scratch_shapes=[
            (
                pltpu.VMEM((TPU_STAGES, *table.shape[1:]), jnp.float32),
                pltpu.VMEM((TPU_STAGES, bins, block), cotangent.dtype),
            ),
            pltpu.SemaphoreType.DMA((2, TPU_STAGES)),
            pltpu.SMEM((boxes,), jnp.int32),
            pltpu.VMEM((HEIGHT * WIDTH, block), jnp.float32),
        ],
    )((table, cotangent))
    return gradient[..., :channels]


def _table(regions: Regions) -> Float[Array, "box field bin"]:
    """The samples of every bin: the fields of its row, then those of its column."""
    fields = [x[:, :, None] for x in regions.rows] + [x[:, None] for x in regions.columns]
    table = jnp.stack(jnp.broadcast_arrays(*fields), 1)
    return padded(table.reshape(*table.shape[:2], -1), [8, LANES])


def _weights(
    table: Any, bins: int, y: Array, x: Array, ratio: int | None
) -> Float[Array, "pixel bin"]:
    """The weights of a box's bins on the tile whose corner is (y, x)."""

    def along(axis: int, start: Array) -> Array:
        fields = range(axis * len(Samples._fields), (axis + 1) * len(Samples._fields))
        samples = Samples(*(table[field : field + 1] for field in fields))
        pixels = start + lax.broadcasted_iota(jnp.int32, (TPU_TILE[axis], table.shape[-1]), 0)
        return sampling.weights(samples, pixels, ratio)

    wy, wx = along(0, y), along(1, x)
    return jnp.concatenate([wy[row : row + 1] * wx for row in range(HEIGHT)])[:, :bins]


def _product(weights: Array, values: Array, *, over: int) -> Array:
    axes = (((over,), (0,)), ((), ()))
    return lax.dot_general(weights, values, axes, lax.Precision.HIGHEST, jnp.float32)


def _stream(
    steps: Array, on_copies: Callable[..., None], consume: Callable[[Array, Array], None]
) -> None:
    """Runs `consume(step, slot)` for each step, with the copies of the next steps under way.

    `on_copies(act, step, slot)` applies `act` to each copy that the step needs.
    """

    def start(step: Array) -> None:
        on_copies(lambda copy: copy.start(), step, lax.rem(step, TPU_STAGES))

    pl.loop(0, jnp.minimum(steps, TPU_STAGES))(start)

    @pl.loop(0, steps)
    def _(step: Array) -> None:
        slot = lax.rem(step, TPU_STAGES)
        on_copies(lambda copy: copy.wait(), step, slot)
        consume(step, slot)
        pl.when(step + TPU_STAGES < steps)(lambda: start(step + TPU_STAGES))


def _aligned(start: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(start, size), size)


def _launch(
    body: Any, interpret: bool, out_shape: Any, *, scalars: Sequence[Any], **layout: Any
) -> Callable[..., Array]:
    kernel = tpu_kernel(
        body,
        interpret=interpret,
        out_shape=out_shape,
        grid_spec=pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=len(scalars), **layout),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=["parallel"] * len(layout["grid"])
        ),
    )
    return functools.partial(kernel, *scalars)
