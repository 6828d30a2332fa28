import jax
import numpy as np
import pytest

from ccvjax.tiling.key_ranges import Pattern, key_ranges
from ccvjax.tiling.key_tiles import schedule

plan_of = jax.jit(schedule, static_argnums=(1, 2, 3, 4))


def rows(span):
    return np.stack(span, -1)[0].tolist()


def test_ranges_follow_offset_window_and_segments():
    q_ids, k_ids = np.int32([[5, 5, 9, 2]]), np.int32([[5, 5, 5, 2, 5, 2]])
    pattern = Pattern(True, 3, np.int32([[2]]), q_ids, k_ids)
    start, stop, gapped = jax.jit(key_ranges, static_argnums=(1, 2))(pattern, 4, 6)
    assert start.tolist() == [[0, 1, 6, 3]]
    assert stop.tolist() == [[3, 4, 0, 6]]
    assert gapped.tolist() == [[True, True, False, True]]


def test_a_window_visits_only_its_band_and_masks_only_its_edges():
    plan = plan_of(Pattern(True, 8, None, None, None), 16, 16, 4, 4)
    assert [row[:2] for row in rows(plan.key_tiles)] == [[0, 1], [0, 2], [0, 3], [1, 4]]
    assert [row[:2] for row in rows(plan.query_tiles)] == [[0, 3], [1, 4], [2, 4], [3, 4]]
    full = [[tile for tile in range(4) if plan.key_tiles.is_full(tile)[0, i]] for i in range(4)]
    assert full == [[], [0], [1], [2]]


def test_packed_sequences_visit_only_their_own_tiles_in_any_order_of_ids():
    ids = np.repeat(np.int32([7, 1, 0]), [8, 6, 2])[None]
    plan = plan_of(Pattern(False, None, None, ids, None), 16, 16, 4, 4)
    assert rows(plan.key_tiles) == [[0, 2, 0, 2], [0, 2, 0, 2], [2, 4, 2, 3], [2, 4, 4, 0]]


@pytest.mark.parametrize(
    ("causal", "window", "queries", "keys", "expected"),
    [
        (False, None, 9, 4, True),
        (True, None, 4, 9, True),
        (True, None, 9, 4, False),
        (True, 2, 4, 4, True),
        (True, 2, 4, 9, False),
    ],
)
def test_pairs_up_only_where_nothing_is_padding(causal, window, queries, keys, expected):
    assert Pattern(causal, window, None, None, None).pairs_up(queries, keys) == expected


@pytest.mark.parametrize("offsets", [(2, 1), (2, 37)])
def test_no_visible_pair_is_skipped_and_no_hidden_pair_goes_unmasked(offsets):
    for seed in range(40):
        random = np.random.default_rng(seed)
        names = random.choice([-1, 0, 1, 255, 256, 2**30], 4)
        q_ids, k_ids = (names[np.sort(random.integers(4, size=(2, n)))] for n in (37, 45))
        offset = random.integers(-5, 30, offsets)
        lag = (np.arange(37) + offset)[..., None] - np.arange(45)
        visible = (lag >= 0) & (lag < 20) & (q_ids[..., None] == k_ids[:, None])
        plan = jax.device_get(plan_of(Pattern(True, 20, offset, q_ids, k_ids), 37, 45, 4, 8))
        for b, i, j in np.ndindex(2, 10, 6):
            tile = visible[b, 4 * i : 4 * i + 4, 8 * j : 8 * j + 8]
            for spans, block, other in ((plan.key_tiles, i, j), (plan.query_tiles, j, i)):
                assert spans.start[b, block] <= other < spans.stop[b, block] or not tile.any()
                assert tile.all() or not spans.is_full(other)[b, block]
