"""Parts of loops that update arrays in place.

On a CPU, XLA compiles a loop that touches only a few elements in each turn into one function, with
a turn of about a nanosecond. It copies a whole array in each turn if one step reads it and another
writes it, so such loops read ahead: after the write, for the next turn. They need
`sequential_vmap`, since `vmap` would turn each write into a scatter.
"""

import functools
from typing import Any

from jax import lax

IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

# Both clamp their index.
read = functools.partial(
    lax.dynamic_index_in_dim, axis=0, keepdims=False, allow_negative_indices=False
)
write = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
