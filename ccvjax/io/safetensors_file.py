"""safetensors files, one tensor at a time.

The library's own writer needs every tensor in memory at once, and its reader maps the file and
then copies from it, which doubles the resident size. Here it only has the last word on a header.
"""

import contextlib
import dataclasses
import functools
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np
import safetensors

from ccvjax.io.atomic import replacing
from ccvjax.io.tensors import (
    NCHW,
    NHWC,
    VERSION_KEY,
    Contents,
    FileFormatError,
    Tensor,
    allocate,
    blaming,
    bytes_of,
    each_array,
    fill,
    json_object,
    require_version,
)

FORMAT, VERSION = "safetensors", 1
_METADATA = "__metadata__"
# This prefix and a tensor's name hold "NCHW" where ccv's store had that tag.
_FORMAT_OF = "ccv_format:"
_LONGEST_HEADER = 100_000_000
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def write(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], progress: bool | None
) -> None:
    if _METADATA in tensors:
        raise ValueError(f"safetensors keeps the name {_METADATA} for itself.")
    # Widest first, so that every tensor is aligned for a reader that maps the file.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    tags = {_FORMAT_OF + name: "NCHW" for name, x in tensors.items() if x.format == NCHW}
    header: dict[str, Any] = {_METADATA: {**metadata, **tags, VERSION_KEY: str(VERSION)}}
    end = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _CODES:
            raise TypeError(f'safetensors has no type for "{name}", which is {tensor.dtype}.')
        start, end = end, end + tensor.nbytes
        code = _CODES[tensor.dtype]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as draft, open(draft, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        each_array("Saving", tensors, progress, lambda _, array: file.write(bytes_of(array).data))


def read(path: Path, files: contextlib.ExitStack) -> Contents:
    file = files.enter_context(open(path, "rb"))  # noqa: SIM115
    size = os.fstat(file.fileno()).st_size
    with blaming(path):
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _LONGEST_HEADER):
            raise FileFormatError(
                f"it is truncated: its header needs {8 + length} bytes, and the file has {size}."
            )
        header = json_object(file.read(length), "header")
        metadata = header.pop(_METADATA, None) or {}
        tensors = {
            name: _tensor(path, file, name, entry, 8 + length, size)
            for name, entry in header.items()
        }
        try:
            safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise FileFormatError(f"it is damaged: {error}") from None
        require_version(metadata.get(VERSION_KEY, VERSION), VERSION)
    for name, tensor in tensors.items():
        tag = NCHW if metadata.pop(_FORMAT_OF + name, None) == "NCHW" else NHWC
        tensors[name] = dataclasses.replace(tensor, format=tag)
    return Contents(FORMAT, tensors, metadata)


def read_shards(path: Path, files: contextlib.ExitStack) -> Contents:
    """The files that an index such as `model.safetensors.index.json` lists."""
    tensors = {}
    with blaming(path), open(path, "rb") as file:
        homes = json_object(file.read(min(path.stat().st_size, _LONGEST_HEADER)), "text").get(
            "weight_map"
        )
        if not isinstance(homes, dict):
            raise FileFormatError("it is JSON, but has no weight_map, so it is no index of shards.")
    shard = functools.cache(lambda home: read(path.parent / home, files).tensors)
    for name, home in homes.items():
        with blaming(path, name):
            if not isinstance(home, str) or Path(home).name != home:
                raise FileFormatError(f"its shard must lie beside the index, but is {home!r}.")
            if not home.endswith(".safetensors"):
                raise FileFormatError(f"its shard {home} is not safetensors. No pickle is read.")
            if not (path.parent / home).is_file():
                raise FileFormatError(f"its shard {home} is missing.")
            if name not in shard(home):
                raise FileFormatError(f"it is not in {home}, where the index puts it.")
            tensors[name] = shard(home)[name]
    for home in set(homes.values()):
        for name in shard(home).keys() - tensors.keys():
            with blaming(path, name):
                raise FileFormatError(f"it is in {home}, but the index does not list it.")
    return Contents("sharded safetensors", tensors, {})


def _tensor(path: Path, file: BinaryIO, name: str, entry: Any, base: int, size: int) -> Tensor:
    def read() -> np.ndarray:
        with blaming(path, name):
            return fill(allocate(tensor.shape, tensor.dtype), file, base + start)

    with blaming(path, name):
        match entry:
            case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, end]} if len(
                shape
            ) <= 64 and all(type(n) is int and n >= 0 for n in (*shape, start, end)):
                pass
            case _:
                raise FileFormatError(f"its entry in the header is damaged: {entry!r:.200}.")
        if code not in _DTYPES:
            raise FileFormatError(f"its type {code} is not one of {', '.join(_DTYPES)}.")
        tensor = Tensor(tuple(shape), _DTYPES[code], read)
        if math.prod(filter(None, shape)) >= 2**59:
            raise FileFormatError(f"its shape {shape} claims more than any file holds.")
        if end - start != tensor.nbytes:
            raise FileFormatError(
                f"{tensor.dtype}{shape} needs {tensor.nbytes} bytes, but it has {end - start}."
            )
        if base + end > size:
            raise FileFormatError(
                f"it ends at byte {base + end}, past the end of the file at {size}. "
                "The file is truncated."
            )
    return tensor
