"""Sends tokens to their experts and sums what comes back."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ccvjax.ops.arrays import widen
from ccvjax.ops.dispatch import Lowering, dispatch, unless_cpu
from ccvjax.ops.segmented import kernels as pallas
from ccvjax.ops.segmented import reference, tiled
from ccvjax.ops.segmented.choices import sort_choices
from ccvjax.ops.segmented.entry import segmented_matmul, segmented_swiglu
from ccvjax.ops.sharding import varying_like
from ccvjax.tiling.runs import Runs

# A kernel that does the work of `_gather`, or None.
Move = Callable[[Array, Array, Array], Array] | None


def run_experts(
    x: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    gate_kernels: Float[Array, "experts width hidden"],
    up_kernels: Float[Array, "experts width hidden"],
    down_kernels: Float[Array, "experts hidden width"],
    clamp: float | None,
) -> Float[Array, "tokens width"]:
    """The weighted sum of each token's chosen experts. A choice past the last expert gives 0."""
    experts = len(gate_kernels)
    # Each choice becomes a row, and the rows are sorted by expert.
    order, places, counts = sort_choices(chosen.ravel(), experts)
    order, places = order[:, None], places[:, None]
    tokens = order // chosen.shape[1]
    runs = Runs.of(counts, jnp.arange(experts, dtype=jnp.int32), len(order))

    def whole(swiglu: Callable[..., Array], x: Array, weights: Array, *kernels: Array) -> Array:
        gate, up, down = kernels
        return swiglu(x, gate, up, weights.ravel()[order], runs, clamp, down, tokens)

    def sorted_rows(apply: Callable[..., Array], move: Move, x: Array, weights: Array) -> Array:
        rows_of_token = places.reshape(chosen.shape)
        rows = _gather(move, x, tokens, rows_of_token)
        y = apply(rows, _gather(None, weights.ravel(), order, places))
        return _gather(move, y, rows_of_token, tokens)

    def hopper(x: Array, weights: Array, *kernels: Array) -> Array:
        def apply(rows: Array, weights: Array) -> Array:
            return pallas.experts(rows, *kernels, weights[:, None], runs, clamp)

        return sorted_rows(apply, pallas.row_mover(x.shape[1]), x, weights)

    def staged(x: Array, weights: Array, gate: Array, up: Array, down: Array) -> Array:
        def apply(rows: Array, weights: Array) -> Array:
            hidden = segmented_swiglu(rows, gate, up, counts, route_weights=weights, clamp=clamp)
            return segmented_matmul(hidden, down, counts)

        return sorted_rows(apply, None, x, weights)

    fused, plain = (functools.partial(whole, module.swiglu) for module in (tiled, reference))
    lowerings = [
        Lowering(
            "pallas",
            "Hopper kernels",
            hopper,
            "cuda",
            pallas.obstacle("cuda", x, gate_kernels),
            pallas.slower(len(order), gate_kernels, runs),
        ),
        Lowering("xla", "whole experts on row tiles", fused, slower=unless_cpu()),
        Lowering("xla", "sorted rows through the segmented operations", staged),
        Lowering("reference", "masked products for each expert", plain),
    ]
    args = x, weights, gate_kernels, up_kernels, down_kernels
    return dispatch("mixture_of_experts", lowerings, args, backend=None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gather(
    move: Move, source: Array, reads: Int[Array, "rows n"], read_by: Int[Array, "sources m"]
) -> Array:
    """Row r sums the rows `reads[r]` of `source`. `read_by[s]` lists the rows that read row s.

    The gradient is then a gather too, where a scatter would be slow and, on a GPU, not repeatable.
    """
    if move:
        return varying_like(move(source, reads, read_by), source, reads)
    parts = (source.at[column].get(mode="promise_in_bounds") for column in reads.T)
    return functools.reduce(jnp.add, map(widen, parts)).astype(source.dtype)


_gather.defvjp(
    lambda move, source, reads, read_by: (_gather(move, source, reads, read_by), (read_by, reads)),
    lambda move, reversed_indices, g: (_gather(move, g, *reversed_indices), None, None),
)
