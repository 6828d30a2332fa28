import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ccvjax.tiling.runs import BAD_EXPERT, Runs, row_tiles, tiles_by_expert

ROWS, EXPERTS, SIZE = 96, 4, 16


@functools.partial(jax.jit, static_argnums=2)
def schedules(counts, experts, align):
    runs = Runs.of(counts, experts, ROWS)
    return row_tiles(runs, ROWS, SIZE, align), *tiles_by_expert(runs, ROWS, EXPERTS, SIZE, align)


@pytest.mark.parametrize("align", [1, 8, SIZE])
@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 40)), min_size=5, max_size=5))
@example([(0, 7), (1, 10), (2, 14), (3, 18), (0, 14)])
def test_tiles_serve_each_row_once_with_its_own_expert(align, runs):
    experts, counts = np.int32(runs).T
    expected = np.append(np.repeat(experts, counts.clip(0)), [-1] * ROWS)[:ROWS]
    if counts.min() < 0 or counts.sum() > ROWS:
        expected[:] = BAD_EXPERT
    in_order, by_expert, bounds = jax.device_get(schedules(counts, experts, align))

    def rows(tiles, first, last):
        edges = zip(tiles.begin[first:last], tiles.end[first:last], strict=True)
        return [row for begin, end in edges for row in range(begin, end)]

    assert rows(in_order, 0, in_order.used) == rows(in_order, 0, None) == list(range(ROWS))
    assert (np.repeat(in_order.expert, in_order.end - in_order.begin) == expected).all()
    for expert in range(EXPERTS):
        own = rows(by_expert, bounds[expert], bounds[expert + 1])
        assert own == np.flatnonzero(expected == expert).tolist()
    for tiles in (in_order, by_expert):
        assert (tiles.end - (tiles.begin - tiles.begin % align) <= SIZE).all()
