"""Where a run is in its data, and how another run gets back there."""

import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ccvjax.training.batches import Chunk, Reader
from ccvjax.training.state import State


class Place(NamedTuple):
    """The latest pass over the data that a run began."""

    epoch: int = 0
    # How many steps the run had made before it.
    start: int = 0
    # A checksum of its first batch, to tell whether the data comes the same way again.
    checksum: int | None = None
    finished: bool = False


def seed_of(state: State) -> list[int]:
    """What the order of the data follows from, for a run that begins with `state`."""
    return [*np.asarray(state.key).ravel().tolist(), int(state.step)]


class Passes:
    """Reads one epoch after another. `read(seed)` begins a pass."""

    def __init__(self, read: Callable[[Any], Reader], seed: list[int]) -> None:
        self._read, self.seed = read, seed
        self.place = Place()
        self.takes_checksums = False
        self._reader: Reader | None = None

    def begin(self, epoch: int, done: int) -> int:
        """Begins `epoch`, or stays in it after `return_to`. Gives the steps made before it."""
        if self._reader is None or epoch != self.place.epoch:
            self._reader, self.place = self._read([*self.seed, epoch]), Place(epoch, done)
        return self.place.start

    def take(self, most: int) -> Chunk | None:
        chunk = None if self.place.finished or not self._reader else self._reader.take(most)
        if chunk is None:
            self.place = self.place._replace(finished=True)
        elif self.takes_checksums and self.place.checksum is None:
            self.place = self.place._replace(checksum=_checksum(chunk))
        return chunk

    def return_to(self, seed: list[int], place: Place, done: int, has_memory: bool) -> None:
        """Reads up to where a run was after `done` steps.

        A loader that `has_memory` may draw a new order each time it starts, so it is started once
        for each earlier epoch.
        """
        self.seed, self.place = seed, place
        for epoch in range(place.epoch if has_memory else 0):
            self._read([*seed, epoch]).take(1)
        self._reader = self._read([*seed, place.epoch])
        if done == place.start:
            return
        first = self._reader.take(1)
        left = 0 if place.finished else done - place.start - 1
        while left and (chunk := self._reader.take(left)):
            left -= chunk.count
        if left or first is None:
            raise ValueError(
                f"The saved run had read {done - place.start} batches of epoch {place.epoch + 1}, "
                "and this data has fewer. Pass the data as it was at the start of that run."
            )
        if jax.process_index() == 0 and _checksum(first) != place.checksum:
            warnings.warn(
                f"Epoch {place.epoch + 1} begins with another batch than in the saved run, so this "
                "run will differ from an uninterrupted one. That takes the same data in an order "
                "that repeats: arrays, or a loader that is seeded by its epoch.",
                stacklevel=2,
            )


def _checksum(chunk: Chunk) -> int:
    first = (np.asarray(x[0]).tobytes() for x in jax.tree.leaves(chunk.batches))
    return zlib.crc32(b"".join(first))
