"""Sends tokens to their experts and sums what comes back."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ccvjax import context
from ccvjax.ops.arrays import widen
from ccvjax.ops.dispatch import Lowering, dispatch, unless_cpu
from ccvjax.ops.segmented import kernels as pallas
from ccvjax.ops.segmented import reference, tiled
from ccvjax.ops.segmented.entry import segmented_matmul, segmented_swiglu
from ccvjax.tiling.runs import Runs


def count_choices(chosen: Int[Array, "tokens k"], experts: int) -> Int[Array, " experts"]:
    return (chosen[..., None] == jnp.arange(experts)).sum((0, 1), dtype=jnp.int32)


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
    order = _sorted_order(chosen.ravel(), experts)[:, None]
    tokens = order // chosen.shape[1]
    if context.platform() == "cpu":
        counts = jnp.zeros(experts, jnp.int32).at[chosen.ravel()].add(1, mode="drop")
    else:
        counts = count_choices(chosen, experts)
    runs = Runs.of(counts, jnp.arange(experts, dtype=jnp.int32), len(order))

    def whole(swiglu: Callable[..., Array], x: Array, weights: Array, *kernels: Array) -> Array:
        gate, up, down = kernels
        return swiglu(x, gate, up, weights.ravel()[order], runs, clamp, down, tokens)

    def sorted_rows(
        apply: Callable[..., Array], x: Array, weights: Array, *kernels: Array
    ) -> Array:
        places = order.at[order[:, 0], 0].set(jnp.arange(len(order)), unique_indices=True)
        rows_of_token = places.reshape(chosen.shape)
        rows, weights = _gather(x, tokens, rows_of_token), _gather(weights.ravel(), order, places)
        return _gather(apply(rows, *kernels, weights), rows_of_token, tokens)

    def on_hopper(rows: Array, gate: Array, up: Array, down: Array, weights: Array) -> Array:
        return pallas.experts(rows, gate, up, down, weights[:, None], runs, clamp)

    def in_stages(rows: Array, gate: Array, up: Array, down: Array, weights: Array) -> Array:
        hidden = segmented_swiglu(rows, gate, up, counts, route_weights=weights, clamp=clamp)
        return segmented_matmul(hidden, down, counts)

    fused, plain = (functools.partial(whole, module.swiglu) for module in (tiled, reference))
    hopper, staged = (functools.partial(sorted_rows, apply) for apply in (on_hopper, in_stages))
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


def _sorted_order(keys: Int[Array, " rows"], largest: int) -> Int[Array, " rows"]:
    """A stable `argsort`. Sorting one array, with each row's number in its key, is faster."""
    rows = len(keys)
    if not 0 < (largest + 1) * rows < 2**31:
        return jnp.argsort(keys)
    return jnp.sort(keys * rows + jnp.arange(rows), stable=False) % rows


@jax.custom_vjp
def _gather(source: Array, reads: Int[Array, "rows n"], read_by: Int[Array, "sources m"]) -> Array:
    """Row r sums the rows `reads[r]` of `source`. `read_by[s]` lists the rows that read row s.

    The gradient is then a gather too, where a scatter would be slow and, on a GPU, not repeatable.
    """
    parts = (source.at[column].get(mode="promise_in_bounds") for column in reads.T)
    return functools.reduce(jnp.add, map(widen, parts)).astype(source.dtype)


_gather.defvjp(
    lambda source, reads, read_by: (_gather(source, reads, read_by), (read_by, reads)),
    lambda reversed_indices, g: (_gather(g, *reversed_indices), None, None),
)
