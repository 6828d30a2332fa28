"""Sends tokens to their experts and sums what comes back."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ccvjax import context
from ccvjax.ops.arrays import widen
from ccvjax.ops.segmented.entry import segmented_matmul, segmented_swiglu


def count_choices(chosen: Int[Array, "tokens k"], experts: int) -> Int[Array, " experts"]:
    return (chosen[..., None] == jnp.arange(experts)).sum((0, 1))


def run_experts(
    tokens: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    gate_kernels: Float[Array, "experts width hidden"],
    up_kernels: Float[Array, "experts width hidden"],
    down_kernels: Float[Array, "experts hidden width"],
    clamp: float | None,
) -> Float[Array, "tokens width"]:
    """The weighted sum of each token's chosen experts. A choice past the last expert gives 0."""
    order = jnp.argsort(chosen.ravel())[:, None]
    places = jnp.argsort(order, axis=0)
    counts = count_choices(chosen, len(gate_kernels))
    token_of_row, rows_of_token = order // chosen.shape[1], places.reshape(chosen.shape)

    # The reference keeps to plain gathers, which have forward-mode derivatives.
    gather = _summed_rows if context.current().backend == "reference" else _gather_both_ways
    hidden = segmented_swiglu(
        gather(tokens, token_of_row, rows_of_token),
        gate_kernels,
        up_kernels,
        counts,
        route_weights=gather(weights.ravel(), order, places),
        clamp=clamp,
    )
    return gather(segmented_matmul(hidden, down_kernels, counts), rows_of_token, token_of_row)


def _summed_rows(source: Array, reads: Int[Array, "rows n"], read_by: Array) -> Array:
    """Row r sums the rows `reads[r]` of `source`. `read_by[s]` lists the rows that read row s."""
    parts = (source.at[column].get(mode="promise_in_bounds") for column in reads.T)
    return sum(map(widen, parts), jnp.zeros(())).astype(source.dtype)


# A gather's own gradient is a scatter, which is slow, and on a GPU not repeatable.
_gather_both_ways = jax.custom_vjp(_summed_rows)
_gather_both_ways.defvjp(
    lambda source, reads, read_by: (_gather_both_ways(source, reads, read_by), (read_by, reads)),
    lambda reversed_indices, g: (_gather_both_ways(g, *reversed_indices), None, None),
)
