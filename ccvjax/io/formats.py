"""Tells the kinds of file apart: by contents to read, and by name to write."""

import contextlib
import os
import re
from pathlib import Path

from ccvjax.io import folder, safetensors_file
from ccvjax.io.ccv import store
from ccvjax.io.tensors import Contents, FileFormatError, blaming

PathLike = str | os.PathLike[str]
_STORE_SUFFIXES = (".sqlite3", ".sqlite", ".db")
# Nobody means a folder by these.
_FOREIGN_SUFFIXES = ".bin .ckpt .gguf .h5 .json .msgpack .npy .npz .onnx .pkl .pt .pth .safetensor"


def local(path: PathLike) -> Path:
    if re.match(r"\w\w+://", os.fspath(path)):
        raise ValueError(f"{path} is a URL. Files must be local, or on a mounted file system.")
    return Path(os.path.expanduser(path))


def read(path: Path, files: contextlib.ExitStack, tensor_data: Path | None = None) -> Contents:
    """The tensors in `path`, which can be read until `files` closes."""
    if path.is_dir():
        return folder.read(path) if folder.holds_states(path) else read(_weights_in(path), files)
    if path.exists() and not path.is_file():
        raise FileFormatError(f"{path} is a pipe or a device. Copy its contents to a file.")
    head = _head(path)
    if head.startswith(store.MAGIC):
        return store.read(path, files, tensor_data)
    # No header is 4 GB long, so the upper half of its length is zero.
    if head[4:9] == b"\0\0\0\0{":
        return safetensors_file.read(path, files)
    if head.lstrip().startswith(b"{") and b"\0" not in head:
        return safetensors_file.read_shards(path, files)
    with blaming(path):
        raise FileFormatError(_what_else(head))


def format_to_write(path: Path, is_for_ccv: bool) -> str:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return safetensors_file.FORMAT
    if suffix in _STORE_SUFFIXES or (path.is_file() and _head(path).startswith(store.MAGIC)):
        return store.FORMAT
    if suffix == ".ckpt" and is_for_ccv:
        return store.FORMAT
    if suffix in _FOREIGN_SUFFIXES.split() and not path.is_dir():
        raise ValueError(
            f"{path} has the suffix of a format that cannot be written. Use .safetensors for "
            "weights, .sqlite3 for ccv's store, or a folder for a whole training state."
        )
    return folder.FORMAT


def _head(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(64)


def _weights_in(path: Path) -> Path:
    found = list(path.glob("*.safetensors.index.json")) or list(path.glob("*.safetensors"))
    if len(found) != 1:
        names = sorted(entry.name for entry in found or path.iterdir())[:5]
        raise FileNotFoundError(
            f"{path} holds no training state, nor one safetensors file or index. It has {names}."
        )
    return found[0]


def _what_else(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`."
    if head.startswith(b"PK\3\4") or (head[:1] == b"\x80" and head[1:2] in b"\2\3\4\5"):
        return (
            "it is a pickle or a zip archive, as from torch.save, and loading a pickle can run any "
            "code. If you trust it, convert it with safetensors.torch.save_file(torch.load(path, "
            'weights_only=True), "model.safetensors"), and load that with layout="torch".'
        )
    if len(head) < len(store.MAGIC):
        return f"it is {'truncated' if head else 'empty'}: it has {len(head)} bytes."
    return f"it is neither safetensors nor ccv's SQLite store. It begins with {head[:24]!r}."
