"""How the 128 threads of a block share the rows that it normalises."""

import math
from typing import NamedTuple

# A thread reads this many neighbours at once, and holds so many elements of a row.
VECTOR = 4
_PER_THREAD = range(2 * VECTOR, 8 * VECTOR + 1, VECTOR)


class RowTile(NamedTuple):
    """Each row goes to `lanes` lanes of each of `warps` warps."""

    lanes: int
    warps: int

    @property
    def rows(self) -> int:
        return 128 // (self.lanes * self.warps)


def row_tile(width: int) -> RowTile | None:
    """The tile with the fewest threads to a row, or None if there is none for this width."""
    for threads in (8, 16, 32, 64, 128):
        if width % threads == 0 and width // threads in _PER_THREAD:
            lanes = math.gcd(threads, 32)
            return RowTile(lanes, threads // lanes)
    return None
