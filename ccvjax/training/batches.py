"""Cuts a data set into batches, and stacks those that one executable can run in a row."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ccvjax.io.tensors import aligned_empty
from ccvjax.ops.arrays import as_host_array, describe
from ccvjax.training.signature import Signature, arrays_in, rows_of, spec_of

DEFAULT_BATCH_SIZE = 32
# A CPU reads a chunk from the cache, while the next is being gathered.
_CPU_CHUNK_BYTES, _CHUNK_BYTES = 2 * 2**20, 8 * 2**20


# How many batches of a given number of rows are worth running in one call.
Stack = Callable[[int], int]


class Chunk(NamedTuple):
    """Batches `(inputs, targets)` stacked on a new leading axis. The first `count` are real."""

    batches: Any
    count: int  # type: ignore[assignment]


class Reader(Protocol):
    def take(self, most: int) -> Chunk | None:
        """The next batches, up to `most`, or None at the end of the data."""


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")


class DataSet:
    """`(inputs, targets)` as arrays, or an iterable of such batches."""

    def __init__(
        self, data: Any, signature: Signature, batch_size: int | None, shuffle: bool | None
    ) -> None:
        self._signature = signature
        self._shuffle = shuffle is not False
        self._batch_size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
        require_count("batch_size", self._batch_size)
        self.iterable = self._arrays = None
        if _is_arrays(data, signature):
            self._arrays = (
                signature.arguments(data[0], _unconverted),
                arrays_in(data[1], _unconverted),
            )
            _check_lengths(*self._arrays)
        elif hasattr(data, "shape") or isinstance(data, str | dict) or not _can_iterate(data):
            raise TypeError(
                "data must be (inputs, targets) or an iterable of such batches, got "
                f"{type(data).__name__}. With no targets, pass (inputs, None)."
            )
        elif shuffle:
            raise ValueError("shuffle=True needs arrays. An iterable does its own shuffling.")
        else:
            self.iterable = data

    def batch_count(self) -> int | None:
        if self._arrays is not None:
            return math.ceil(rows_of(self._arrays) / self._batch_size)
        try:
            return len(self.iterable)  # type: ignore[arg-type]
        except TypeError:
            return None

    def read(self, seed: Any, stack: Stack) -> Reader:
        """One pass, in the order that `seed` gives if it is shuffled."""
        if self.iterable is not None:
            return _IterableReader(self.iterable, self._signature, stack)
        rows = rows_of(self._arrays)
        order = np.random.default_rng(seed).permutation(rows) if self._shuffle else np.arange(rows)
        return _ArrayReader(self._arrays, order, self._batch_size, stack)


class _ArrayReader:
    def __init__(self, arrays: Any, order: np.ndarray, batch_size: int, stack: Stack) -> None:
        self._arrays, self._order, self._batch_size = arrays, order, batch_size
        batch_bytes = _bytes_in(arrays) // len(order) * batch_size
        self._room = _room(min(stack(batch_size), len(order) // batch_size), batch_bytes)

    def take(self, most: int) -> Chunk | None:
        if not len(self._order):
            return None
        size = min(self._batch_size, len(self._order))
        count = min(most, self._room, len(self._order) // size)
        rows = np.zeros((self._room if size == self._batch_size else 1, size), np.intp)
        rows[:count] = self._order[: count * size].reshape(count, size)
        self._order = self._order[count * size :]
        return Chunk(jax.tree.map(lambda x: _converted(_picked(x, rows)), self._arrays), count)


class _IterableReader:
    def __init__(self, data: Iterable[Any], signature: Signature, stack: Stack) -> None:
        self._batches = self._checked(data, signature)
        self._stack = stack
        self._held: Any = None
        self._error: BaseException | None = None

    @staticmethod
    def _checked(data: Iterable[Any], signature: Signature) -> Iterator[Any]:
        for index, batch in enumerate(data):
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise ValueError(
                    f"Batch {index} must be a pair (inputs, targets), got "
                    f"{type(batch).__name__} of {describe(batch)[:200]}."
                )
            inputs = signature.arguments(batch[0], _copied)
            if jax.tree.leaves(inputs)[0].ndim == jax.tree.leaves(signature.specs)[0].ndim - 1:
                raise ValueError(
                    f"The data gives single examples {describe(inputs)}, and batches like "
                    f"{describe(signature.specs)} are needed. An iterable must do its own batching."
                )
            if rows_of(inputs):
                yield inputs, arrays_in(batch[1], _copied)

    def take(self, most: int) -> Chunk | None:
        if self._error:
            raise self._error
        first, self._held = self._held or next(self._batches, None), None
        if first is None:
            return None
        room, spec = _room(self._stack(rows_of(first)), _bytes_in(first)), spec_of(first)
        batches = [first]
        try:
            while len(batches) < min(most, room) and (batch := next(self._batches, None)):
                if spec_of(batch) != spec:
                    self._held = batch
                    break
                batches.append(batch)
        except (Exception, KeyboardInterrupt) as error:
            # A stream cannot give these batches again, so they are used first.
            self._error = error
        padded = batches + [first] * (room - len(batches))
        return Chunk(jax.tree.map(_stacked, *padded), len(batches))


def _room(stack: int, batch_bytes: int) -> int:
    most = _CPU_CHUNK_BYTES if jax.default_backend() == "cpu" else _CHUNK_BYTES
    return max(1, min(stack, most // max(batch_bytes, 1)))


def _bytes_in(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def _stays_in_jax(x: Any) -> bool:
    if not isinstance(x, jax.Array):
        return False
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return is_key or any(device.platform != "cpu" for device in x.devices())


def _unconverted(x: Any) -> Any:
    # Types are converted chunk by chunk, so that a memory-mapped file is never read whole.
    return x if _stays_in_jax(x) else np.asarray(x)


def _picked(x: Any, rows: np.ndarray) -> Any:
    """`x[rows]`, where JAX's CPU runtime adopts it without another copy."""
    if not (isinstance(x, np.ndarray) and x.flags.c_contiguous and x.dtype.kind in "biuf"):
        return x[rows]
    return np.take(x, rows, 0, aligned_empty((*rows.shape, *x.shape[1:]), x.dtype), mode="clip")


def _converted(x: Any) -> Any:
    return x if isinstance(x, jax.Array) else as_host_array(x)


def _copied(x: Any) -> Any:
    # A loader may refill the same buffer for its next batch.
    return x if _stays_in_jax(x) else as_host_array(x).copy()


def _stacked(*arrays: Any) -> Any:
    if len(arrays) == 1:
        return arrays[0][None]
    return (jnp if isinstance(arrays[0], jax.Array) else np).stack(arrays)


def _can_iterate(data: Any) -> bool:
    return hasattr(data, "__iter__") or hasattr(data, "__getitem__")


def _is_arrays(data: Any, signature: Signature) -> bool:
    """Tells `(inputs, targets)` from a sequence that happens to hold two batches."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if not isinstance(data[0], tuple | list):
        return True
    if len(signature.specs) > 1:
        return isinstance(data, tuple) and not isinstance(data[0][0], tuple)
    return isinstance(data, tuple) and (isinstance(data[0], list) or len(data[0]) == 1)


def _check_lengths(inputs: Any, targets: Any) -> None:
    lengths = {x.shape[:1] for x in jax.tree.leaves((inputs, targets))}
    if lengths == {(0,)}:
        raise ValueError(f"The data set is empty: its inputs are {describe(inputs)}.")
    if len(lengths) != 1 or lengths == {()}:
        raise ValueError(
            "Inputs and targets must have the same length, one row for each example, but the "
            f"inputs are {describe(inputs)} and the targets {describe(targets) or None}."
        )
