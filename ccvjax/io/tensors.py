"""Tensors that are read only when their turn comes, and what every reader of them needs."""

import contextlib
import dataclasses
import json
import math
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ccvjax.ops.arrays import is_float
from ccvjax.training.progress import progress_bar

# JAX's CPU runtime adopts a buffer with this alignment instead of copying it.
_ALIGNMENT = 64
# Page faults are most of a read. NumPy avoids them with huge pages, but only from 4 MiB.
_PREFAULTED_SIZES = range(2**18, 2**22)
_STRIP = 32
VERSION_KEY = "ccvjax_version"
# ccv's format tags.
NCHW, NHWC = 1, 2


class FileFormatError(ValueError):
    """A file is damaged, or is not of a kind that can be read."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    """What is known of an array before it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    codec: str = "none"
    # None where it is `nbytes`.
    stored_bytes: int | None = None
    format: int = NHWC
    # Why it cannot be read. That stops only a load which needs it.
    fault: FileFormatError | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Contents:
    """An open file."""

    format: str
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


@contextlib.contextmanager
def blaming(path: Path, tensor: str | None = None) -> Iterator[None]:
    """Names the file and the tensor in a `FileFormatError` from inside."""
    try:
        yield
    except FileFormatError as error:
        if hasattr(error, "path"):
            raise
        where = f"{path}" if tensor is None else f'{path}, tensor "{tensor}"'
        error.args, vars(error)["path"] = (f"{where}: {error}",), path
        raise


def require_version(found: Any, newest: int) -> None:
    if str(found) not in map(str, range(1, newest + 1)):
        raise FileFormatError(
            f"it has format version {found}, and this release reads up to {newest}. Upgrade ccvjax."
        )


def json_object(text: bytes, what: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            raise ValueError("a name occurs twice")
        return result

    try:
        value = json.loads(text.decode(), object_pairs_hook=without_repeats)
    except RecursionError:
        raise FileFormatError(f"its {what} is damaged: it is nested too deeply.") from None
    except ValueError as error:
        raise FileFormatError(f"its {what} is damaged: {error}.") from None
    if not isinstance(value, dict):
        raise FileFormatError(f"its {what} is not a JSON object.")
    return value


def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if sys.platform == "linux" and size in _PREFAULTED_SIZES:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
        return np.frombuffer(pages, dtype).reshape(shape)
    return aligned_empty(shape, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def bytes_of(array: np.ndarray) -> np.ndarray:
    """The elements in row-major order, as a view if they lie that way already."""
    if not array.flags.c_contiguous:
        array = copy_into(allocate(array.shape, array.dtype), array)
    return array.reshape(-1).view(np.uint8)


def copy_into(result: np.ndarray, array: np.ndarray) -> np.ndarray:
    if array.ndim < 2 or array.strides[-1] == array.itemsize:
        np.copyto(result, array, casting="unsafe")
        return result
    # A transposing copy is several times faster in strips that stay in the cache.
    for start in range(0, array.shape[-1], _STRIP):
        strip = np.s_[..., start : start + _STRIP]
        np.copyto(result[strip], array[strip], casting="unsafe")
    return result


def part_at(array: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
    """A view, even of a single element."""
    everything: Any = (*index, ...)
    return array[everything]


def stacked(pieces: Mapping[tuple[int, ...], Tensor]) -> Tensor:
    """One tensor from pieces of one shape, under every index of its leading axes."""
    if () in pieces:
        return pieces[()]
    counts = tuple(max(indices) + 1 for indices in zip(*pieces, strict=True))
    shape = counts + next(iter(pieces.values())).shape
    dtypes = {piece.dtype for piece in pieces.values()}
    widest = np.dtype(np.float64 if all(map(is_float, pieces.values())) else np.int64)
    dtype = dtypes.pop() if len(dtypes) == 1 else widest

    def read() -> np.ndarray:
        result = allocate(shape, dtype)
        for index, piece in pieces.items():
            copy_into(part_at(result, index), piece.read())
        return result

    return Tensor(shape, dtype, read)


def transposed(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    shape = tuple(tensor.shape[axis] for axis in axes)
    return Tensor(shape, tensor.dtype, lambda: tensor.read().transpose(axes))


def require_sound(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.fault:
            raise tensor.fault


def fill(array: np.ndarray, file: BinaryIO, offset: int) -> np.ndarray:
    file.seek(offset)
    if file.readinto(bytes_of(array)) != array.nbytes:  # type: ignore[attr-defined]
        raise FileFormatError("the file became shorter while it was being read.")
    return array


def _bar(verb: str, tensors: Mapping[str, Tensor], progress: bool | None) -> Any:
    """A bar over bytes. Unless it is asked for, it shows only after a second."""
    total, delay = sum(tensor.nbytes for tensor in tensors.values()), 0 if progress else 1
    return progress_bar(progress, desc=verb, total=total, unit="B", unit_scale=True, delay=delay)


def each_array(
    verb: str, tensors: Mapping[str, Tensor], progress: bool | None, use: Callable[..., Any]
) -> dict[str, Any]:
    """`use(name, array)` for each tensor, with one array in memory at a time."""
    require_sound(tensors.values())
    results = {}
    with _bar(verb, tensors, progress) as bar:
        for name, tensor in tensors.items():
            results[name] = use(name, tensor.read())
            bar.update(tensor.nbytes)
    return results
