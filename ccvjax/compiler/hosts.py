"""Joins the shares of a batch that several processes hold."""

import zlib
from typing import Any

import jax
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh

from ccvjax.ops.arrays import describe
from ccvjax.training.batches import Chunk, Reader


def joined_batch(share: Any, mesh: Mesh, axis: int) -> Any:
    """The whole batch, in process order, from each process's rows along `axis`.

    Every process must call it. One that has no rows left passes arrays of length 0.
    """
    leaves, structure = jax.tree.flatten(share)
    if leaves and not any(getattr(x, "is_fully_addressable", True) for x in leaves):
        return share
    leaves = [np.asarray(x) for x in leaves]
    # Arrays that differ in more than their length would hang or corrupt the exchange.
    form = [(x.dtype.name, x.shape[:axis], x.shape[axis + 1 :]) for x in leaves]
    if len(set(_from_each(np.uint32(zlib.crc32(repr(form).encode()))))) > 1:
        raise ValueError(f"The processes' batches differ in form. This one has {describe(share)}.")
    lengths = _from_each(np.array([x.shape[axis] if x.ndim > axis else 0 for x in leaves]))
    return jax.tree.unflatten(
        structure, [_joined(x, lengths[:, index], mesh, axis) for index, x in enumerate(leaves)]
    )


def _joined(share: np.ndarray, lengths: np.ndarray, mesh: Mesh, axis: int) -> jax.Array:
    if share.ndim > axis:
        if len(set(lengths)) == 1 and lengths.sum() % mesh.size == 0:
            divided = NamedSharding(mesh, P(*[None] * axis, mesh.axis_names))
            return jax.make_array_from_process_local_data(divided, share)
        padding = [(0, 0)] * share.ndim
        padding[axis] = (0, lengths.max() - share.shape[axis])
        shares = zip(_from_each(np.pad(share, padding)), lengths, strict=True)
        share = np.concatenate([x.take(range(length), axis) for x, length in shares], axis)
    return jax.make_array_from_callback(share.shape, NamedSharding(mesh, P()), lambda _: share)


def _from_each(value: Any) -> np.ndarray:
    from jax.experimental import multihost_utils

    with jax.set_mesh(None):
        return multihost_utils.process_allgather(np.asarray(value))


class InStep:
    """A reader that goes on, with no rows of its own, for as long as any process has some."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._last: Chunk | None = None

    def take(self, most: int) -> Chunk | None:
        chunk = self._reader.take(most)
        self._last = chunk or self._last
        has_more, has_any = _from_each([chunk is not None, self._last is not None]).T
        if not has_more.any():
            return None
        if not has_any.all() or self._last is None:
            raise ValueError(f"The processes {np.flatnonzero(~has_any).tolist()} have no data.")
        return chunk or Chunk(
            jax.tree.map(lambda x: x[:, :0] if x.ndim > 1 else x, self._last.batches), 1
        )
