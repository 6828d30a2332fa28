"""Decodes palettes, DEFLATE and ezm7.

Each decoder has a check that needs only sizes, so that a false claim costs no time or memory.
"""

import math
import zlib

import numpy as np

from ccvjax.io.tensors import FileFormatError, bytes_of

# Elements or bytes at a time: the temporaries stay in the cache.
_CHUNK = 2**16
_MOST_PADDING = 6
# DEFLATE's longest match is 258 bytes, and costs at least two bits.
_BEST_DEFLATE_RATIO = 1032


def check_palettized(size: int, count: int, itemsize: int, bits: int, block: int) -> None:
    if block < 1 or block * bits % 8:
        raise FileFormatError(f"its block size {block} is impossible for {bits}-bit indices.")
    needed = -(-count // block) * (itemsize << bits) + -(-count * bits // 8)
    if not needed <= size <= needed + _MOST_PADDING:
        raise FileFormatError(
            f"{count} elements of {bits} bits in blocks of {block} need {needed} bytes, "
            f"but it has {size}."
        )


def decode_palettized(payload: np.ndarray, result: np.ndarray, bits: int, block: int) -> None:
    """Each block is a palette of 2^bits elements, then an index into it for each element."""
    flat = result.reshape(-1).view(f"u{result.itemsize}")
    palette_bytes = result.itemsize << bits
    stride = palette_bytes + block * bits // 8
    whole = flat.size // block
    at_once = max(_CHUNK // block, 1)
    for first in range(0, whole, at_once):
        last = min(first + at_once, whole)
        blocks = payload[first * stride : last * stride].reshape(-1, stride)
        _look_up(blocks, flat[first * block : last * block].reshape(-1, block), bits)
    if flat.size % block:
        _look_up(payload[None, whole * stride :], flat[None, whole * block :], bits)


def _look_up(blocks: np.ndarray, result: np.ndarray, bits: int) -> None:
    palette_bytes = result.itemsize << bits
    palettes = blocks[:, :palette_bytes].copy().view(result.dtype).reshape(-1)
    palette_starts = np.arange(len(blocks))[:, None] << bits
    for start in range(0, result.shape[1], _CHUNK):
        part = result[:, start : start + _CHUNK]
        indices = _unpacked(blocks[:, palette_bytes + start * bits // 8 :], part.shape[1], bits)
        # Every index is in range, and "wrap" alone writes straight to `out`.
        palettes.take(indices + palette_starts, out=part, mode="wrap")


def _unpacked(stream: np.ndarray, count: int, bits: int) -> np.ndarray:
    """The first `count` numbers in each row of bytes, most significant bit first."""
    per_group = 8 // math.gcd(bits, 8)
    groups, group_bytes = -(-count // per_group), per_group * bits // 8
    stream = stream[:, : groups * group_bytes]
    if short := groups * group_bytes - stream.shape[1]:
        stream = np.pad(stream, [(0, 0), (0, short)])
    columns = [stream[:, byte::group_bytes].copy() for byte in range(group_bytes)]
    numbers = np.empty((len(stream), groups, per_group), np.uint8)
    for position in range(per_group):
        byte, used = divmod(position * bits, 8)
        aligned = columns[byte] << used
        if used + bits > 8:
            aligned |= columns[byte + 1] >> (8 - used)
        numbers[:, :, position] = aligned >> (8 - bits)
    return numbers.reshape(len(stream), -1)[:, :count]


def check_deflated(size: int, inflated: int) -> None:
    if inflated > size * _BEST_DEFLATE_RATIO:
        raise FileFormatError(
            f"its shape claims {inflated} bytes, more than a DEFLATE stream of {size} can hold."
        )


def inflate(payload: np.ndarray, result: np.ndarray) -> None:
    """A raw DEFLATE stream must give exactly the bytes of `result`."""
    room, filled = bytes_of(result), 0
    stream = zlib.decompressobj(wbits=-15)
    # A piece this short cannot grow past a few megabytes.
    piece = _CHUNK // 16
    for start in range(0, len(payload), piece):
        try:
            data = stream.decompress(payload[start : start + piece].data)
        except zlib.error as error:
            raise FileFormatError(f"its DEFLATE stream is damaged: {error}.") from None
        if filled + len(data) > len(room):
            raise FileFormatError(
                f"its DEFLATE stream holds more than the {len(room)} bytes of its shape."
            )
        room[filled : filled + len(data)] = np.frombuffer(data, np.uint8)
        filled += len(data)
        if stream.eof:
            break
    if filled < len(room) or not stream.eof:
        raise FileFormatError(f"its DEFLATE stream breaks off after {filled} of {len(room)} bytes.")


def check_ezm7(size: int, count: int, dtype: np.dtype, deflated: int) -> None:
    if dtype != np.float16:
        raise FileFormatError(f"ezm7 holds float16, but its type is {dtype}.")
    if size != 4 + deflated + count:
        raise FileFormatError(
            f"ezm7 needs 4 + {deflated} + {count} bytes for its shape, but it has {size}."
        )
    check_deflated(deflated, count)


def decode_ezm7(payload: np.ndarray, result: np.ndarray) -> None:
    """A length, the deflated exponents, then a byte of sign and mantissa for each element."""
    flat = result.reshape(-1).view(np.uint16)
    exponents, rest = np.empty(flat.size, np.uint8), payload[len(payload) - flat.size :]
    inflate(payload[4 : len(payload) - flat.size], exponents)
    if exponents.max(initial=0) > 31:
        raise FileFormatError(f"its exponent {exponents.max()} does not fit five bits.")
    for start in range(0, flat.size, _CHUNK):
        exponent, byte = (x[start : start + _CHUNK].astype(np.uint16) for x in (exponents, rest))
        flat[start : start + _CHUNK] = (byte >> 7) << 15 | exponent << 10 | (byte & 0x7F) << 3
