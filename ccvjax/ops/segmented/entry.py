"""The checked entries of the segmented operations."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ccvjax.ops.arrays import as_float, as_host_array, checked_indices, describe, widen
from ccvjax.ops.dispatch import Lowering, dispatch
from ccvjax.ops.segmented import batched, reference, tiled
from ccvjax.ops.segmented import kernels as pallas
from ccvjax.tiling.runs import BAD_EXPERT, NO_EXPERT, Runs

__all__ = ["segmented_matmul", "segmented_swiglu"]


def segmented_matmul(
    x: Float[Array, "rows inputs"],
    kernels: Float[Array, "experts inputs features"],
    counts: Int[Array, " runs"],
    *,
    indices: Int[Array, " runs"] | None = None,
    biases: Float[Array, "experts features"] | None = None,
    backend: str | None = None,
) -> Float[Array, "rows features"]:
    """Multiplies each run of rows by its own expert's kernel: `x[r] @ kernels[e] + biases[e]`.

    Run s is the next `counts[s]` rows, and its expert e is `indices[s]`, or s without `indices`.
    An expert may serve several runs or none. Expert −1 is padding: its run takes no rows,
    whatever its count. Rows past the last run give 0 and reach no gradient, even if they hold NaN.

    A negative count, counts that sum past the rows and an expert that does not exist are errors
    where their values can be seen. When they are traced, bad counts make every row NaN, and a
    missing expert the rows of its run.
    """
    x, kernels = as_float(x), as_float(kernels)
    _check_shapes(x, kernels, "kernels")
    if biases is not None:
        biases = widen(as_float(biases))
        if biases.shape != kernels.shape[::2]:
            raise ValueError(
                f"biases must be {list(kernels.shape[::2])}, one row for each of the kernels "
                f"{describe(kernels)}, got {describe(biases)}."
            )
    runs = _checked_runs(counts, indices, len(x), len(kernels))
    dtype = jnp.result_type(x, kernels)
    x, kernels = x.astype(dtype), kernels.astype(dtype)

    def run(matmul: Callable[..., Array], runs: Runs, x: Array, *parameters: Any) -> Array:
        kernels, biases = parameters
        y = matmul(x, kernels, runs)
        if biases is None:
            return y
        experts = runs.row_experts(len(x))
        added = biases.at[experts].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return (y + added).astype(dtype)

    lowerings = _lowerings(x, kernels, runs, lambda module: module.matmul)
    return _dispatch_rows(
        "segmented_matmul", lowerings, run, (x,), (kernels, biases), runs, backend
    )


def segmented_swiglu(
    x: Float[Array, "#rows inputs"],
    gate_kernels: Float[Array, "experts inputs features"],
    up_kernels: Float[Array, "experts inputs features"],
    counts: Int[Array, " runs"],
    *,
    indices: Int[Array, " runs"] | None = None,
    route_weights: Float[Array, " rows"] | None = None,
    clamp: float | None = None,
    backend: str | None = None,
) -> Float[Array, "rows features"]:
    """The gated half of an expert: `route_weights[r] · u · g · σ(g)` for row r of expert e.

    Here `g = x[r] @ gate_kernels[e]` and `u = x[r] @ up_kernels[e]`. A `clamp` bounds g from above
    and u on both sides; None or 0 leaves them alone. A single row of `x` serves as many rows as
    there are route weights. Runs, padding and bad input are as in `segmented_matmul`.
    """
    x, gate_kernels, up_kernels = as_float(x), as_float(gate_kernels), as_float(up_kernels)
    _check_shapes(x, gate_kernels, "gate_kernels")
    if up_kernels.shape != gate_kernels.shape:
        raise ValueError(
            f"up_kernels must have the shape of gate_kernels {describe(gate_kernels)}, "
            f"got {describe(up_kernels)}."
        )
    clamp = checked_clamp(clamp)
    weights = jnp.ones(len(x)) if route_weights is None else as_float(route_weights)
    if len(x) not in (1, weights.size):
        raise ValueError(
            f"route_weights must have one element for each row of x {describe(x)}, "
            f"got {describe(weights)}."
        )
    runs = _checked_runs(counts, indices, weights.size, len(gate_kernels))
    dtype = jnp.result_type(x, gate_kernels, up_kernels)
    x = jnp.broadcast_to(x.astype(dtype), (weights.size, x.shape[1]))
    weights = weights.reshape(-1, 1).astype(jnp.promote_types(dtype, jnp.float32))
    kernels = gate_kernels.astype(dtype), up_kernels.astype(dtype)

    def run(swiglu: Callable[..., Array], runs: Runs, x: Array, *arrays: Array) -> Array:
        weights, *kernels = arrays
        served = runs.row_experts(len(x))[:, None] >= 0
        return swiglu(x, *kernels, jnp.where(served, weights, 0), runs)

    lowerings = _lowerings(
        x, kernels[0], runs, lambda module: functools.partial(module.swiglu, clamp=clamp)
    )
    return _dispatch_rows("segmented_swiglu", lowerings, run, (x, weights), kernels, runs, backend)


def checked_clamp(clamp: Any) -> float | None:
    """The bound of a SwiGLU, or None where ccv applies none."""
    if clamp is None:
        return None
    if not (isinstance(clamp, numbers.Real) and float(clamp) >= 0):
        raise ValueError(f"clamp must be a number that is not negative, or None, got {clamp!r}.")
    return float(clamp) if float(clamp) > 1e-6 else None


def _check_shapes(x: Array, kernels: Array, name: str) -> None:
    if x.ndim != 2:
        raise ValueError(
            f"x must be [rows, inputs], got {describe(x)}. Flatten any leading axes into the rows."
        )
    if kernels.ndim != 3 or kernels.shape[1] != x.shape[1] or not len(kernels):
        raise ValueError(
            f"{name} must be [experts, {x.shape[1]}, features] for x {describe(x)}, with at least "
            f"one expert, got {describe(kernels)}."
        )


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _as_integers(value: Any, name: str) -> Any:
    """A vector of integers, kept on the host where its values can be seen."""
    array = jnp.asarray(value) if _is_traced(value) else as_host_array(value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {describe(array)}.")
    if array.ndim != 1:
        raise ValueError(f"{name} must have one entry for each run, got {describe(array)}.")
    # Signed 32 bits hold every valid value. A larger one must stay invalid, not wrap.
    limits = np.iinfo(np.int32)
    if array.dtype.itemsize >= 4 and array.dtype != np.int32:
        array = array.clip(limits.min if array.dtype.kind == "i" else 0, limits.max)
    return array.astype(np.int32)


def _checked_runs(counts: Any, indices: Any, rows: int, experts: int) -> Runs:
    counts = _as_integers(counts, "counts")
    if indices is None and len(counts) != experts:
        raise ValueError(
            f"Got {len(counts)} counts for {experts} experts. Give one count for each expert, or "
            "name each run's expert with indices=."
        )
    indices = np.arange(experts) if indices is None else _as_integers(indices, "indices")
    if len(indices) != len(counts):
        raise ValueError(
            f"Each run needs a count and an index, got {len(counts)} counts and "
            f"{len(indices)} indices."
        )
    safe, valid = checked_indices(indices, experts, "expert", allow=NO_EXPERT)
    counts = counts * (indices != NO_EXPERT)
    if not _is_traced(counts):
        if (counts < 0).any():
            raise ValueError(f"Run {counts.argmin()} has the negative count {counts.min()}.")
        if (total := counts.sum(dtype=np.int64)) > rows:
            raise ValueError(f"The counts sum to {total}, but there are only {rows} rows.")
    return Runs.of(counts, jnp.where(valid, safe, BAD_EXPERT), rows)


def _lowerings(
    x: Array, kernels: Array, runs: Runs, product: Callable[[Any], Callable[..., Array]]
) -> list[Lowering]:
    return [
        *(
            Lowering(
                "pallas",
                name,
                product(pallas),
                platform,
                pallas.obstacle(platform, x, kernels),
                pallas.slower(len(x), kernels, runs),
            )
            for name, platform in [("Hopper kernel", "cuda"), ("TPU kernel", "tpu")]
        ),
        Lowering(
            "xla",
            "batched row tiles",
            product(batched),
            cannot=None if x.size and kernels.size else "an operand is empty",
            slower=batched.slower(len(x), kernels, len(runs.end)),
        ),
        Lowering("xla", "row tiles", product(tiled)),
        Lowering("reference", "one masked product per expert", product(reference)),
    ]


def _dispatch_rows(
    op: str,
    lowerings: list[Lowering],
    run: Callable[..., Array],
    by_row: tuple[Array, ...],
    shared: tuple[Array | None, ...],
    runs: Runs,
    backend: str | None,
) -> Array:
    """Calls `run(lowering.run, runs, *by_row, *shared)` on each device's share of the rows."""

    def on_share(product: Callable[..., Array], *args: Any) -> Array:
        *arrays, row_numbers, runs = args
        rows = len(row_numbers)
        runs = runs.within(row_numbers[0], rows) if rows else runs
        return run(product, runs, *arrays)

    return dispatch(
        op,
        [dataclasses.replace(x, run=functools.partial(on_share, x.run)) for x in lowerings],
        (*by_row, *shared, jnp.arange(len(by_row[0]), dtype=jnp.int32), runs),
        backend=backend,
        batched=(True,) * len(by_row) + (False,) * len(shared) + (True, False),
    )
