"""`save` and `load`, which go by the path."""

import contextlib
import os
from pathlib import Path
from typing import Any

from ccvjax.io import safetensors_file
from ccvjax.io.leaves import filled, named_leaves, type_mismatches, write_once
from ccvjax.io.tensors import each_array
from ccvjax.training.selectors import mismatches


def save(path: str | os.PathLike[str], state: Any, *, progress: bool | None = None) -> None:
    """Writes the variables of `state`, or a dict of arrays, as safetensors."""
    path = Path(path)
    if path.suffix != ".safetensors":
        raise ValueError(f"{path} must end in .safetensors.")
    write_once(named_leaves(state), lambda x: safetensors_file.write(path, x, {}, progress))


def load(path: str | os.PathLike[str], like: Any = None, *, progress: bool | None = None) -> Any:
    """`like` with the file's weights, or without it the file's tensors as NumPy arrays."""
    with contextlib.ExitStack() as files:
        tensors = safetensors_file.read(Path(path), files).tensors
        if like is None:
            return each_array("Loading", tensors, progress, lambda _, array: array)
        needed = named_leaves(like)
        if problems := mismatches(tensors, needed) + type_mismatches(tensors, needed):
            raise ValueError(f"{path} does not fit the model:\n  " + "\n  ".join(problems))
        return filled(like, tensors, progress)
