import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccvjax.tiling.dealing import deal

sizes = st.integers(1, 9)


def shares(table):
    return [row[: row.tolist().index(-1)] for row in np.asarray(table)]


@settings(max_examples=200)
@given(sizes, sizes, sizes, sizes, st.booleans())
def test_every_piece_is_dealt_once(batch, heads, blocks, workers, shared):
    costs = np.random.default_rng(blocks).integers(1, 9, (1 if shared else batch, blocks))
    dealt = np.concatenate(shares(deal(costs, batch, heads, workers)))
    assert sorted(dealt) == list(range(batch * heads * blocks))


def test_traced_costs_are_dealt_dearest_first_and_run_in_order():
    table = jax.jit(lambda costs: deal(costs, 2, 1, 2))(np.int32([[1, 9, 4], [7, 2, 3]]))
    assert [share.tolist() for share in shares(table)] == [[1, 4, 5], [0, 2, 3]]


@pytest.mark.parametrize(("batch", "heads", "blocks"), [(8, 12, 8), (1, 16, 128), (3, 20, 17)])
def test_causal_blocks_are_shared_evenly(batch, heads, blocks):
    table = deal(np.arange(1, blocks + 1)[None], batch, heads, 132)
    loads = [(share % blocks + 1).sum() for share in shares(table)]
    assert max(loads) < 1.1 * np.mean(loads)
