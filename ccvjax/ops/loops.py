"""Parts of loops that update arrays in place.

On a CPU, XLA compiles a loop that touches only a few elements in each turn into one function, with
a turn of about a nanosecond. It copies a whole array in each turn if one step reads it and another
writes it, so such loops read ahead: after the write, for the next turn. They need
`one_at_a_time`, since `vmap` would turn each write into a scatter.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from ccvjax.ops.sharding import per_device

IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

# Both clamp their index.
read = functools.partial(
    lax.dynamic_index_in_dim, axis=0, keepdims=False, allow_negative_indices=False
)
write = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


def one_at_a_time(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`function`, under `vmap` as a loop of each device over its own examples."""
    mapped = custom_vmap(function)

    @mapped.def_vmap
    def in_turn(_: int, __: Any, batch: Array) -> tuple[Any, Any]:
        results = per_device(functools.partial(lax.map, mapped), (True,))(batch)
        return results, jax.tree.map(lambda _: True, results)

    return mapped
