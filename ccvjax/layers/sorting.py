"""Sorting and run-length encoding."""

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from ccvjax import context
from ccvjax.layers.base import Layer
from ccvjax.layers.operands import axis_of
from ccvjax.ops.sorting import compacted, stable_order, take

__all__ = ["Sort", "UniqueConsecutive"]


class Sort(Layer):
    """`x` → `(values, int32 indices)`, sorted along `axis`.

    The sort is stable in both directions, and NaN counts as the largest value. The gradient of
    the values goes back to where each came from.
    """

    axis: int = -1
    descending: bool = False

    def forward(self, x: Array) -> tuple[Array, Int[Array, "..."]]:
        axis = axis_of(x, self.axis)
        indices = stable_order(x, axis, bool(self.descending))
        return take(x, indices, axis), indices


class UniqueConsecutive(Layer):
    """A vector → `(values, int32 counts)` of its runs of equal elements.

    Both have `bincount` slots, but no more than `x` has elements, which is also the default.
    Unused slots hold value −1 and count 0, so unsigned values become signed. As in ccv, runs past
    the last slot are dropped: the counts then sum to less than the length. A run's gradient goes
    to its first element.
    """

    bincount: int | None = None

    def check(self) -> None:
        self.require((self.bincount or 0) >= 0, "bincount", "at least 0, or None")

    def forward(self, x: Shaped[Array, " n"]) -> tuple[Shaped[Array, " m"], Int[Array, " m"]]:
        if x.ndim != 1:
            raise ValueError("The input needs exactly one axis. Use jax.vmap for a batch.")
        if x.dtype.kind in "ub":
            if x.dtype.itemsize >= 4:
                raise TypeError("The input needs a type that holds -1, such as int32.")
            x = x.astype(jnp.int32)
        slots = min(self.bincount or x.size, x.size)
        starts = _run_starts(x, slots + 1)
        values = x.at[starts[:-1]].get(mode="fill", fill_value=-1) if slots else x
        return values, jnp.diff(starts).astype(jnp.int32)


def _run_starts(x: Array, slots: int) -> Int[Array, " slots"]:
    """Unused slots hold the length of `x`."""
    if context.platform() == "cpu" and isinstance(x.size, int) and x.size:
        return compacted(jnp.concatenate([jnp.ones(1, bool), x[1:] != x[:-1]]), slots)
    places = jnp.arange(x.size, dtype=jnp.int32)
    runs = jnp.cumsum(x != jnp.concatenate([x[:1], x[:-1]]), dtype=jnp.int32)
    # A NaN at the start differs from itself, and is still run 0.
    runs -= runs[:1]
    starts = jnp.full(slots, x.size, jnp.int32)
    return starts.at[runs].min(places, mode="drop", wrap_negative_indices=False)
