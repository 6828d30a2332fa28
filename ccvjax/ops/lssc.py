"""LSSC, ccv's lossy codec for activations: four 16-bit words for each block of 4×4 pixels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt16

from ccvjax import context
from ccvjax.ops.arrays import as_array, as_float, describe
from ccvjax.ops.products import unfused

__all__ = ["lssc_compress", "lssc_decompress"]

# Where each of a word's eight cells sits in it, on the axes (row, block, column, channel).
_SHIFTS = np.arange(0, 16, 2, dtype=np.uint16).reshape(2, 1, 4, 1)


def lssc_compress(
    x: Float[Array, "*image"], *, format: str = "NCHW", dtype: Any = jnp.float16
) -> UInt16[Array, "*words"]:
    """Codes each channel of `x` in blocks of 4×4 pixels, in a quarter of float16's bytes.

    A block becomes four words: its minimum, its maximum, and two bits a pixel for the nearest of
    four evenly spaced levels between them. Height and width become `⌈H/4⌉` and `4·⌈W/4⌉`.

    `x` is first rounded to `dtype`. With float16 and NCHW the words are ccv's own. bfloat16 has
    the range of float32. A block that holds NaN or ±∞ decodes to values that are not finite.
    """
    x = as_float(x).astype(_checked_dtype(dtype))
    words_shape = _words_shape(x.shape, format)
    if format == "NHWC":
        return _compress(x).reshape(words_shape)
    if context.platform() == "cpu":
        # Each block becomes a channel, so that the blocks fill the vectors.
        blocks = jnp.moveaxis(_blocks(x[..., None]), (-4, -2), (0, 1))
        blocks = blocks.reshape(4, 4, math.prod(words_shape) // 4)
        return unfused(_compress)(blocks)[0, 0].T.reshape(words_shape)
    # With the planes last, they fill the vectors.
    planes = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]).transpose(1, 2, 0)
    return jnp.moveaxis(unfused(_compress)(planes), -1, 0).reshape(words_shape)


def _compress(x: Float[Array, "*batch h w c"]) -> UInt16[Array, "*batch rows columns 4 c"]:
    blocks = _blocks(x).astype(jnp.float32)
    # Cell by cell, since XLA's reductions over such short axes are slow.
    cells = [blocks[..., row, :, column, :] for row in range(4) for column in range(4)]
    low, high = (functools.reduce(pick, cells) for pick in (jnp.minimum, jnp.maximum))
    # A pixel halfway between two levels is common, and ccv's rounding decides its code. XLA would
    # multiply by the reciprocal of a divisor that it can see, which rounds differently.
    six = lax.optimization_barrier(jnp.full_like(low, 6))
    start, scale = low * 7 / six - high / six, 3 / jnp.maximum(high - low, 1e-6)
    codes = [
        jnp.clip(((cell - start) * scale).astype(jnp.int32), 0, 3) << 2 * (index % 8)
        for index, cell in enumerate(cells)
    ]
    packed = [sum(half[1:], half[0]).astype(jnp.uint16) for half in (codes[:8], codes[8:])]
    bounds = [lax.bitcast_convert_type(bound.astype(x.dtype), jnp.uint16) for bound in (low, high)]
    return jnp.stack(bounds + packed, axis=-2)


def lssc_decompress(
    words: UInt16[Array, "*words"],
    shape: Sequence[int],
    *,
    format: str = "NCHW",
    dtype: Any = jnp.float16,
) -> Float[Array, "*image"]:
    """Decodes the words that `lssc_compress` made from an array of this shape, format and dtype.

    The two inner levels are rounded to the nearest value of `dtype`, where ccv truncates them.
    """
    words, shape = as_array(words), tuple(shape)
    needed = _words_shape(shape, format)
    if words.shape != needed or words.dtype != jnp.uint16:
        raise ValueError(
            f"An {format} array of shape {list(shape)} is coded as uint16{list(needed)}, "
            f"got {describe(words)}."
        )
    *batch, height, width, channels = shape if format == "NHWC" else (*shape, 1)
    rows, columns = -(-height // 4), -(-width // 4)
    # A CPU vectorises a plane's loop only if it goes block by block.
    by_block = channels == 1 and context.platform() == "cpu"
    grid = (rows * columns, 1, 1) if by_block else (rows, 1, columns)
    *bounds, top, bottom = jnp.split(words.reshape(*batch, *grid, 4, channels), 4, -2)
    low, high = (
        lax.bitcast_convert_type(bound, _checked_dtype(dtype)).astype(jnp.float32)
        for bound in bounds
    )
    if by_block:
        both = top.astype(jnp.uint32) | bottom.astype(jnp.uint32) << 16
        codes = (both >> 2 * jnp.arange(16, dtype=jnp.uint32)).astype(jnp.int32)
    else:
        codes = jnp.concatenate([top >> _SHIFTS, bottom >> _SHIFTS], axis=-4)
    share = (codes & 3).astype(jnp.float32) / 3
    image = (low * (1 - share) + high * share).astype(dtype)
    if by_block:
        image = image.reshape(*batch, rows, columns, 4, 4).swapaxes(-3, -2)
    image = image.reshape(*batch, 4 * rows, 4 * columns, channels)
    return image[..., :height, :width, :].reshape(shape)


def _blocks(x: Float[Array, "*batch h w c"]) -> Float[Array, "*batch rows 4 columns 4 c"]:
    """The blocks of `x`. A cell past the edge takes the value of its block's top-left cell."""
    *batch, height, width, channels = x.shape
    rows, columns = -(-height // 4), -(-width // 4)
    padding = [(0, -height % 4), (0, -width % 4)]
    blocks = jnp.pad(x, [(0, 0)] * len(batch) + padding + [(0, 0)])
    blocks = blocks.reshape(*batch, rows, 4, columns, 4, channels)
    real = np.pad(np.ones((height, width), bool), padding).reshape(rows, 4, columns, 4, 1)
    return blocks if real.all() else jnp.where(real, blocks, blocks[..., :1, :, :1, :])


def _words_shape(shape: tuple[int, ...], format: str) -> tuple[int, ...]:
    if format not in ("NCHW", "NHWC"):
        raise ValueError(f'format must be "NCHW" or "NHWC", got {format!r}.')
    rank = 2 if format == "NCHW" else 3
    if len(shape) < rank:
        raise ValueError(f"An {format} image needs at least {rank} axes, got shape {list(shape)}.")
    height, width, *channels = shape[-rank:]
    return (*shape[:-rank], -(-height // 4), 4 * -(-width // 4), *channels)


def _checked_dtype(dtype: Any) -> Any:
    if jnp.dtype(dtype) not in (jnp.float16, jnp.bfloat16):
        raise ValueError(f"LSSC stores float16 or bfloat16, got dtype={jnp.dtype(dtype)}.")
    return dtype
