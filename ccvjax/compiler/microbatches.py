"""Accumulates the gradient of a batch over parts of it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ccvjax.ops.arrays import describe
from ccvjax.training.objective import Terms
from ccvjax.training.signature import rows_of
from ccvjax.training.state import State


def over_microbatches(
    forward: Callable[..., tuple[Any, Terms]],
    differentiate: Callable[..., tuple[Any, Any, Terms]],
    state: State,
    batch: Any,
    count: int,
) -> tuple[Any, Any, Terms]:
    """The gradients, collections and terms of the whole batch.

    `forward(collections, key, part)` gives the last two for a part. `differentiate` also takes the
    whole batch's terms, for their weights, and gives all three.
    """
    groups = _split(batch, count)

    def summed(function: Callable[..., tuple[Any, Any]]) -> tuple[Any, Any]:
        """Sums the second result of `function` over all parts, and threads the first through."""
        # Jitted, so that finding the shape of the sum and running the loop share one trace.
        function = jax.jit(function)
        first = jax.tree.map(lambda x: x[0], groups[0])
        total = jax.tree.map(
            jnp.zeros_like, function.eval_shape(state.collections, state.key, first)[1]
        )

        def add(carry: Any, part: Any) -> tuple[Any, None]:
            index, collections, total = carry
            collections, result = function(collections, jax.random.fold_in(state.key, index), part)
            return (index + 1, collections, jax.tree.map(jnp.add, total, result)), None

        carry = (0, state.collections, total)
        for group in groups:
            carry, _ = lax.scan(add, carry, group)
        return carry[1:]

    # Each part's share of a term depends on the weight of all. Only the weights are used from this
    # pass, so the model runs in it only if they depend on its outputs.
    _, whole = summed(forward)

    def gradients(collections: Any, key: Any, part: Any) -> tuple[Any, Any]:
        grads, collections, terms = differentiate(collections, key, part, whole)
        return collections, (grads, terms)

    collections, (grads, terms) = summed(gradients)
    return grads, collections, terms


def _split(batch: Any, count: int) -> list[Any]:
    """One or two stacks of parts, whose sizes differ by at most one row."""
    rows = rows_of(batch)
    if any(x.ndim and x.shape[0] != rows for x in jax.tree.leaves(batch)):
        raise ValueError(
            f"microbatches needs one row for each example in every array, got {describe(batch)}."
        )
    size, longer = divmod(rows, count)

    def stacked(x: Any, start: int, parts: int, size: int) -> Any:
        if x.ndim == 0:
            return jnp.broadcast_to(x, parts)
        # Each part takes every n-th row, and so some from every device.
        return x[start : start + parts * size].reshape(size, parts, *x.shape[1:]).swapaxes(0, 1)

    cuts = [(0, longer, size + 1), (longer * (size + 1), count - longer, size)]
    return [
        jax.tree.map(lambda x, cut=cut: stacked(x, *cut), batch)
        for cut in cuts
        if cut[1] and cut[2]
    ]
