"""Picks each token's experts, and sorts the choices by expert."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ccvjax import context
from ccvjax.ops.dispatch import unless_gpu

# Up to this many values, a GPU compares all pairs in less time than it sorts them.
_ALL_PAIRS = 256
# The same for each token's experts. XLA holds the pairs of several tokens in registers at once.
_FEW_EXPERTS = 32


def likeliest(
    probabilities: Float[Array, "tokens experts"], k: int
) -> tuple[Float[Array, "tokens k"], Int[Array, "tokens k"]]:
    """`lax.top_k`, which on a GPU would sort even short rows, and scatter its gradient."""
    experts = jnp.arange(probabilities.shape[1], dtype=jnp.int32)
    if unless_gpu():
        return lax.top_k(probabilities, k)
    keys = lax.stop_gradient(jnp.where(jnp.isnan(probabilities), jnp.inf, probabilities))
    if len(experts) > _FEW_EXPERTS:
        chosen = lax.top_k(keys, k)[1]
    else:
        mine, others = keys[:, :, None], keys[:, None]
        is_ahead = (others > mine) | ((others == mine) & (experts < experts[:, None]))
        is_chosen = is_ahead.sum(-1, dtype=jnp.int32)[:, None] == jnp.arange(k)[:, None]
        chosen = jnp.where(is_chosen, experts, 0).sum(-1, dtype=jnp.int32)
    return jnp.where(chosen[..., None] == experts, probabilities[:, None], 0).sum(-1), chosen


def count_choices(chosen: Int[Array, "tokens k"], experts: int) -> Int[Array, " experts"]:
    return (chosen[..., None] == jnp.arange(experts)).sum((0, 1), dtype=jnp.int32)


def sort_choices(chosen: Int[Array, " rows"], experts: int) -> tuple[Array, Array, Array]:
    """A stable `argsort`, its inverse, and each expert's count. `experts` stands for no expert."""
    if not unless_gpu():
        places, counts = _places_by_counting(chosen, experts)
        return _inverse(places), places, counts
    rows = len(chosen)
    if 0 < (experts + 1) * rows < 2**31:
        # Sorting one array, with each row's number in its key, is faster.
        order = jnp.sort(chosen * rows + jnp.arange(rows), stable=False) % rows
    else:
        order = jnp.argsort(chosen)
    if context.platform() == "cpu":
        counts = jnp.zeros(experts, jnp.int32).at[chosen].add(1, mode="drop")
    else:
        counts = count_choices(chosen[:, None], experts)
    return order, _inverse(order), counts


def _places_by_counting(chosen: Int[Array, " rows"], experts: int) -> tuple[Array, Array]:
    """A row comes after those of earlier experts, of earlier blocks, and earlier in its block."""
    size = max(min(len(chosen), _ALL_PAIRS), 1)
    blocks = jnp.pad(chosen, (0, -len(chosen) % size), constant_values=experts).reshape(-1, size)
    is_earlier = (blocks[:, :, None] == blocks[:, None]) & jnp.tri(size, k=-1, dtype=bool)
    by_block = (blocks[:, None] == jnp.arange(experts + 1)[:, None]).sum(-1, dtype=jnp.int32)
    counts = by_block.sum(0, dtype=jnp.int32)
    first = _sum_before(counts) + _sum_before(by_block)
    places = jnp.take_along_axis(first, blocks, 1, mode="clip") + is_earlier.sum(-1, first.dtype)
    return places.ravel()[: len(chosen)], counts[:-1]


def _sum_before(counts: Int[Array, "n *rest"]) -> Int[Array, "n *rest"]:
    """An exclusive `cumsum` along the first axis. A short one takes a single launch."""
    if len(counts) > _ALL_PAIRS:
        return jnp.cumsum(counts, 0, counts.dtype) - counts
    is_before = jnp.expand_dims(jnp.tri(len(counts), k=-1, dtype=bool), range(2, counts.ndim + 1))
    return jnp.where(is_before, counts, 0).sum(1, dtype=counts.dtype)


def _inverse(order: Int[Array, " rows"]) -> Int[Array, " rows"]:
    return order.at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
