"""Moves the arrays of a state or another pytree to the host and back, each under its name."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccvjax.io.tensors import Tensor, allocate, copy_into, each_array
from ccvjax.ops.arrays import describe, is_float
from ccvjax.training.selectors import mismatches, overlaid, path_of
from ccvjax.training.state import State


def named_leaves(tree: Any) -> dict[str, Any]:
    """The arrays of `tree` by name. Of a state: its variables, such as `params/head/kernel`."""
    tree = tree.variables if isinstance(tree, State) else tree
    pairs = [(path_of(keys), x) for keys, x in jax.tree.leaves_with_path(tree)]
    for name, x in pairs:
        if isinstance(x, jax.core.Tracer):
            raise TypeError("Files cannot be saved or loaded inside jit, grad or vmap.")
        if not name or not (hasattr(x, "shape") or isinstance(x, int | float)):
            where = f' at "{name}"' if name else ""
            raise TypeError(f"Expected a State or a dict of arrays, got {type(x).__name__}{where}.")
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"Two arrays have the same name, by a slash in a key: {repeated}.")
    kept = jax.Array | jax.ShapeDtypeStruct
    return {name: x if isinstance(x, kept) else np.asarray(x) for name, x in pairs}


def as_tensor(x: Any) -> Tensor:
    if isinstance(x, jax.ShapeDtypeStruct) or not isinstance(x.dtype, np.dtype):
        raise TypeError(f"{describe(x)} holds no plain numbers, so it cannot be saved as weights.")
    dtype = x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=")
    return Tensor(x.shape, dtype, lambda: np.asarray(x, dtype))


def as_dtype(tensors: Mapping[str, Tensor], dtype: Any) -> dict[str, Tensor]:
    """Floats in `dtype`, but for batch statistics, which need their range."""

    def cast(name: str, tensor: Tensor) -> Tensor:
        if not is_float(tensor) or name.startswith(("batch_stats/", "r-")):
            return tensor
        return dataclasses.replace(
            tensor, dtype=np.dtype(dtype), read=lambda: converted(name, tensor.read(), dtype)
        )

    return {name: cast(name, tensor) for name, tensor in tensors.items()}


def spans_hosts(leaves: Mapping[str, Any]) -> bool:
    return not all(getattr(x, "is_fully_addressable", True) for x in leaves.values())


def write_once(leaves: Mapping[str, Any], write: Callable[[dict[str, Tensor]], None]) -> None:
    """Calls `write`. Of several processes that share the arrays, only the first does."""
    if not spans_hosts(leaves):
        return write({name: as_tensor(x) for name, x in leaves.items()})
    from jax.experimental import multihost_utils

    first = jax.process_index() == 0
    tensors = {}
    for name, x in leaves.items():
        if spans_hosts({name: x}):
            x = multihost_utils.process_allgather(x, tiled=True)
        if first:
            tensors[name] = as_tensor(x)
    written = False
    try:
        if first:
            write(tensors)
            written = True
    finally:
        written = as_the_first_process_says(written)
    if not written:
        raise RuntimeError("Process 0 could not save the file. Its own error says why.")


def as_the_first_process_says(value: bool) -> bool:
    """Every process must call it."""
    from jax.experimental import multihost_utils

    with jax.set_mesh(None):
        return bool(multihost_utils.broadcast_one_to_all(np.int32(value)))


def require_fit(path: Path, problems: list[str], advice: str) -> None:
    if problems:
        lines = "\n  ".join(problems)
        raise ValueError(f"{path} does not fit the model:\n  {lines}\n{advice}")


def misfits(got: dict[str, Any], needed: dict[str, Any]) -> list[str]:
    """A line for each mismatch. Floats load into any floats, and integers into any integers."""

    def kind(x: Any) -> str:
        return "f" if is_float(x) else x.dtype.kind.replace("u", "i")

    return mismatches(got, needed) + [
        f"wrong type: {name} is {describe(x)}, needs {needed[name].dtype}"
        for name, x in got.items()
        if name in needed and kind(x) != kind(needed[name])
    ]


def filled(like: Any, tensors: Mapping[str, Tensor], progress: bool | None) -> Any:
    """`like` with these tensors in place of its own, in its types and on its devices."""
    leaves = named_leaves(like)

    def place(name: str, array: Any) -> Any:
        if isinstance(array, jax.Array):
            return array
        return placed(converted(name, array, leaves[name].dtype), leaves[name])

    arrays = each_array("Loading", tensors, progress, place)
    if not isinstance(like, State):
        return overlaid(like, arrays)
    variables = overlaid(like.variables, arrays)
    return dataclasses.replace(like, params=variables.pop("params"), collections=variables)


def converted(name: str, array: np.ndarray, dtype: Any) -> np.ndarray:
    """`array` in row-major order and in `dtype`, which may round a value but must hold it."""
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        result = copy_into(allocate(array.shape, dtype), array)
        if array.dtype == dtype or array.dtype.kind == "c":
            return result
        if not is_float(array):
            lost = result != array
        elif float(jnp.finfo(dtype).max) < float(jnp.finfo(array.dtype).max):
            lost = np.isfinite(array) & ~np.isfinite(result)
        else:
            return result
    if lost.any():
        raise ValueError(f'"{name}" holds {array[lost][0]}, which does not fit {result.dtype}.')
    return result


def placed(array: np.ndarray, like: Any) -> Any:
    if isinstance(like, np.ndarray):
        return array
    if (sharding := pinned_sharding(like)) is None:
        return jax.device_put(array).block_until_ready()
    parts = jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
    return parts.block_until_ready()


def pinned_sharding(like: Any) -> jax.sharding.Sharding | None:
    """None where JAX was free to place `like`. Pinning it would make its every use compile anew."""
    return getattr(like, "sharding", None) if getattr(like, "committed", True) else None
