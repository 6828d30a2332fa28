"""What the columns of one row mean."""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ccvjax.io.ccv import codecs
from ccvjax.io.tensors import FileFormatError, Tensor, allocate, blaming

_DTYPES: dict[int, np.dtype] = {
    0x01000: np.dtype(np.uint8),
    0x02000: np.dtype(np.int32),
    0x04000: np.dtype(np.float32),
    0x08000: np.dtype(np.int64),
    0x10000: np.dtype(np.float64),
    0x20000: np.dtype(np.float16),
    0x80000: np.dtype(jnp.bfloat16),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_QUANTIZED, _EXTERNAL, _ON_CPU, _MOST_AXES = 0x40000, 1 << 28, 1, 12
_PALETTE_BITS = {f"q{bits}p": bits for bits in range(4, 9)}
_PACKINGS = "Q4_K Q3_K Q2_K IQ2_S IQ2_XS IQ3_S IQ3_XXS IQ2_XXS Q5_K Q6_K"
_CODECS = {
    0: "none",
    0x217: "zip",
    0x511: "ezm7",
    0xF7217: "fpzip",
    0x8A1E9B: "i8x",
    **{0x8A1E0B | bits << 4: name for name, bits in _PALETTE_BITS.items()},
    **{0x8A1EAB + index: f"i8x {name}" for index, name in enumerate(_PACKINGS.split())},
}


class Span(NamedTuple):
    """Some bytes of a blob or a file. `fill(array, offset)` reads from there into `array`."""

    fill: Callable[[np.ndarray, int], np.ndarray]
    start: int
    size: int

    def read(self) -> np.ndarray:
        return self.fill(np.empty(self.size, np.uint8), self.start)

    def after(self, skipped: int) -> "Span":
        return Span(self.fill, self.start + skipped, self.size - skipped)

    def first_word(self) -> int:
        if self.size < 4:
            raise FileFormatError(f"its {self.size} bytes are too few for its codec's header.")
        return int(self.fill(np.empty(1, "<u4"), self.start)[0])


# The external data at an offset and of a length.
Outside = Callable[[int, int], Span]


def columns(name: str, tensor: Tensor) -> tuple[str, int, int, int, bytes]:
    """All columns but the data, for a tensor that is stored as it is."""
    if tensor.dtype not in _CODES:
        known = ", ".join(map(str, _CODES))
        raise TypeError(f'ccv has no type for "{name}", which is {tensor.dtype}. It has {known}.')
    shape = tensor.shape or (1,)
    if len(shape) > _MOST_AXES or (0 in shape and shape != (0,)):
        raise ValueError(
            f'ccv cannot hold the shape {list(shape)} of "{name}": it has at most {_MOST_AXES} '
            "axes, and a zero ends them."
        )
    dim = np.array(shape + (0,) * (_MOST_AXES - len(shape)), "<i4").tobytes()
    return name, _ON_CPU, tensor.format, _CODES[tensor.dtype], dim


def tensor_of(
    path: Path, name: str, header: tuple[object, ...], data: Span, outside: Outside
) -> Tensor:
    """`header` is the columns `type`, `format`, `datatype` and `dim`."""

    def read() -> np.ndarray:
        with blaming(path, name):
            if tensor.fault:
                raise tensor.fault
            return decode(allocate(tensor.shape, tensor.dtype))

    tensor = Tensor((), np.dtype(np.uint8), read, "unknown", data.size)
    try:
        with blaming(path, name):
            match header:
                case int(type_), int(format_), int(datatype), bytes(dim):
                    identifier = type_ >> 32 & 0xFFFFFFFF
                case _:
                    raise FileFormatError("its columns do not hold three integers and a blob.")
            code = identifier & ~_EXTERNAL
            codec = _CODECS.get(code, f"{code:#x}")
            tensor = dataclasses.replace(tensor, shape=_shape(dim), codec=codec, format=format_)
            dtype, bits, block = _element_type(datatype)
            if bits and code:
                raise FileFormatError(f"it is palettized and also has the codec {codec}.")
            codec = f"palette{bits}" if bits else codec
            tensor = dataclasses.replace(tensor, dtype=dtype, codec=codec)
            bits = bits or _PALETTE_BITS.get(codec, 0)
            if identifier & _EXTERNAL or _is_unmarked_pointer(tensor, data):
                tensor = dataclasses.replace(tensor, codec=f"{codec}, external")
                data, block = _followed(data, codec in _PALETTE_BITS, block, outside)
                tensor = dataclasses.replace(tensor, stored_bytes=data.size)
            elif codec in _PALETTE_BITS:
                data, block = data.after(4), data.first_word()
            decode = _decoder(tensor, codec, data, bits, block)
    except FileFormatError as fault:
        tensor = dataclasses.replace(tensor, fault=fault)
    return tensor


def _shape(dim: bytes) -> tuple[int, ...]:
    if len(dim) % 4 or len(dim) > 4 * _MOST_AXES:
        raise FileFormatError(f"its dim is not up to {_MOST_AXES} integers of four bytes.")
    sizes = [*np.frombuffer(dim, "<i4").tolist(), 0]
    # What follows the first zero need not be zero.
    shape = tuple(sizes[: sizes.index(0)]) or (0,)
    if min(shape) < 0:
        raise FileFormatError(f"its shape {list(shape)} has a negative size.")
    return shape


def _element_type(datatype: int) -> tuple[np.dtype, int, int]:
    """The decoded type, and if it is palettized the bits of an index and the block size."""
    code, bits, block = datatype & 0xFFFFFFFF, 0, 0
    if code & ~0xFFF == _QUANTIZED:
        code, bits, block = (code & 0xFF) << 12, code >> 8 & 0xF, datatype >> 32
        if bits not in _PALETTE_BITS.values():
            raise FileFormatError(f"its quantization {bits:#x} is no palette of 4 to 8 bits.")
    if code not in _DTYPES:
        raise FileFormatError(f"its element type {code:#x} is unknown.")
    return _DTYPES[code], bits, block


def _is_unmarked_pointer(tensor: Tensor, data: Span) -> bool:
    """s4nnc leaves the mark of external data off its ezm7 rows."""
    if tensor.codec != "ezm7" or data.size != 16:
        return False
    deflated = data.first_word()
    return not deflated or 4 + deflated + math.prod(tensor.shape) != 16


def _followed(pointer: Span, has_block: bool, block: int, outside: Outside) -> tuple[Span, int]:
    form = struct.Struct("<I4xQQ" if has_block else "<QQ")
    if pointer.size != form.size:
        raise FileFormatError(f"its pointer needs {form.size} bytes, but has {pointer.size}.")
    *own_block, offset, length = form.unpack(pointer.read().data)
    return outside(offset, length), own_block[0] if has_block else block


def _decoder(
    tensor: Tensor, codec: str, data: Span, bits: int, block: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Checks the sizes, and gives a function that fills an array."""
    count = math.prod(tensor.shape)
    decode: Callable[[np.ndarray, np.ndarray], None]
    if codec == "none":
        if data.size != tensor.nbytes:
            raise FileFormatError(
                f"{tensor.dtype}{list(tensor.shape)} needs {tensor.nbytes} bytes, "
                f"but it has {data.size}."
            )
        return lambda result: data.fill(result, data.start)
    if bits:
        codecs.check_palettized(data.size, count, tensor.dtype.itemsize, bits, block)
        decode = functools.partial(codecs.decode_palettized, bits=bits, block=block)
    elif codec == "zip":
        codecs.check_deflated(data.size, tensor.nbytes)
        decode = codecs.inflate
    elif codec == "ezm7":
        codecs.check_ezm7(data.size, count, tensor.dtype, data.first_word())
        decode = codecs.decode_ezm7
    else:
        raise FileFormatError(
            f"its codec {codec} cannot be read. Leave it out with skip=, or save it again from "
            "s4nnc with no codec, or with q4p to q8p, zip or ezm7."
        )

    def fill(result: np.ndarray) -> np.ndarray:
        decode(data.read(), result)
        return result

    return fill
