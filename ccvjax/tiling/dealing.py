"""Deals uneven pieces of work to a fixed number of workers, so that they finish together."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

# Neighbours read the same data, and the cache serves them if they run at the same time. An order
# that parts them must shorten the longest share by this much.
PARTING_COST = 1.05


def deal(
    costs: Int[Array, "#batch block"], batch: int, heads: int, workers: int
) -> Int[Array, "worker turn"]:
    """Each worker's pieces, and then at least one −1.

    Piece `(example · heads + head) · blocks + block` costs the same in every head. `costs` may be
    traced.
    """
    xp = costs.__array_namespace__()
    costs = xp.broadcast_to(costs, (batch, costs.shape[1]))
    balanced = _head_by_head(_to_and_fro(_by_cost(costs, heads), workers))
    if xp is jnp:
        return balanced

    def longest_share(table: Any) -> int:
        return np.repeat(costs, heads, 0).take(table).sum(1, where=table >= 0).max()

    pieces = np.arange(costs.size * heads, dtype=np.int32).reshape(-1, costs.shape[1])
    # Where the cost grows steadily, a block from each end makes pairs of one cost.
    from_both_ends = np.stack([pieces[:, ::-1], pieces], 2).reshape(len(pieces), -1)
    tables = _in_turn(pieces, workers, 1), _in_turn(from_both_ends[:, : costs.shape[1]], workers, 2)
    best = min(tables, key=longest_share)
    parted = longest_share(balanced) * PARTING_COST < longest_share(best)
    return balanced if parted else best


def _by_cost(costs: Int[Array, "batch block"], heads: int) -> Int[Array, "rank head"]:
    xp, blocks = costs.__array_namespace__(), costs.shape[1]
    order = xp.argsort(-costs.ravel(), stable=True).astype(np.int32)[:, None]
    return (order // blocks * heads + xp.arange(heads, dtype=np.int32)) * blocks + order % blocks


def _in_turn(pieces: Array | np.ndarray, workers: int, at_once: int) -> Int[Array, "worker turn"]:
    filler = 0, -pieces.size % (workers * at_once) + workers * at_once
    filled = pieces.__array_namespace__().pad(pieces.ravel(), filler, constant_values=-1)
    return filled.reshape(-1, workers, at_once).swapaxes(0, 1).reshape(workers, -1)


def _to_and_fro(pieces: Array, workers: int) -> Int[Array, "worker turn"]:
    table = _in_turn(pieces, workers, 1)
    xp = table.__array_namespace__()
    return xp.where(xp.arange(table.shape[1]) % 2 == 0, table, table[::-1])


def _head_by_head(table: Int[Array, "worker turn"]) -> Int[Array, "worker turn"]:
    """At any time all are then near one head, which halves the reads from memory."""
    return table.__array_namespace__().sort(table.astype(np.uint32), axis=1).astype(np.int32)
