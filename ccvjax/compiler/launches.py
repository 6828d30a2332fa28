"""Saves a GPU the launches of the many small loops over parameters: their casts and updates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

# Up to this many elements, a launch takes a good part of a loop's time.
SMALL = 2**22


def in_company(tree: Any) -> Any:
    """`tree`, where the loops that read small float32 arrays of one shape are launched as one.

    XLA joins independent loops only if they share an operand, so each is given the same ones.
    """

    def times_ones(x: Array) -> Array:
        if x.dtype != jnp.float32 or not 1 < x.size <= SMALL:
            return x
        return x * lax.optimization_barrier(jnp.ones(x.shape[-1], x.dtype))

    return jax.tree.map(times_ones, tree)
