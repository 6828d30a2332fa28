"""The order in which Hopper's blocks take their pieces, on more blocks than are interpreted."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccvjax.pallas.segmented import schedule
from ccvjax.tiling.runs import Runs

ROWS, EXPERTS, SIZE, ALIGN, ACROSS, WAVE = 240, 4, 16, 8, 3, 5

some_runs = given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40)), min_size=6, max_size=6)
)


@functools.partial(jax.jit, static_argnums=2)
def by_bands(experts, counts, band):
    tiles = schedule.row_tiles(Runs.of(counts, experts, ROWS), ROWS, SIZE, ALIGN)
    is_short = tiles.end - tiles.begin <= SIZE // 2
    return tiles, is_short, schedule.by_bands(tiles, is_short, ACROSS, band, WAVE)


@jax.jit
def by_experts(experts, counts):
    runs = Runs.of(counts, experts, ROWS)
    return schedule.by_experts(runs, ROWS, EXPERTS, SIZE, ALIGN, 2 * ACROSS, WAVE)


def rows_of(tiles, numbers):
    return [row for tile in numbers for row in range(tiles.begin[tile], tiles.end[tile])]


@pytest.mark.parametrize("band", [1, 4])
@settings(max_examples=50)
@some_runs
def test_each_piece_is_taken_once_and_blocks_share_the_short_ones(band, runs):
    tiles, is_short, (tile, column) = jax.device_get(by_bands(*np.int32(runs).T, band))
    count = tiles.used * ACROSS
    assert rows_of(tiles, range(tiles.used)) == list(range(ROWS))
    assert sorted((tile * ACROSS + column)[:count]) == list(range(count))
    before_last_wave = tile[: (count - 1) // WAVE * WAVE]
    assert np.ptp(is_short[before_last_wave].reshape(-1, WAVE).sum(0)) <= 1


@settings(max_examples=50)
@some_runs
def test_each_piece_of_a_gradient_sums_its_experts_rows(runs):
    experts, counts = np.int32(runs).T
    tiles, (steps, first, expert, number) = jax.device_get(by_experts(experts, counts))
    assert sorted(expert * 2 * ACROSS + number) == list(range(EXPERTS * 2 * ACROSS))
    for count, tile, own in zip(steps, first, expert, strict=True):
        expected = np.flatnonzero(np.repeat(experts, counts) == own).tolist()
        assert rows_of(tiles, range(tile, tile + count)) == expected
