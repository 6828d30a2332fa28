"""One direction of one LSTM layer, as it is defined."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ccvjax.ops.products import wide_matmul
from ccvjax.ops.sharding import varying_like


def by_step(
    x: Float[Array, "batch time inputs"],
    real: Bool[Array, "batch time"] | None,
    h: Float[Array, "batch outputs"],
    c: Float[Array, "batch hidden"],
    input_kernel: Float[Array, "inputs gates"],
    hidden_kernel: Float[Array, "outputs gates"],
    bias: Float[Array, " gates"],
    projection: Float[Array, "hidden outputs"] | None,
    *,
    reverse: bool,
) -> tuple[Float[Array, "batch time outputs"], Array, Array]:
    """`h` after each step, and the last `h` and `c`. A step that is not `real` keeps the state.

    Products take their operands in the type of `x`, and the rest is in the type of `c`.
    """

    def step(state: tuple[Array, Array], inputs: tuple[Array, Array | None]) -> tuple[Any, Array]:
        (h, c), (from_input, real) = state, inputs
        i, f, g, o = jnp.split(
            from_input + wide_matmul(h.astype(x.dtype), hidden_kernel), 4, axis=-1
        )
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        if projection is not None:
            h = wide_matmul(h.astype(x.dtype), projection)
        if real is not None:
            h, c = jnp.where(real[:, None], h, state[0]), jnp.where(real[:, None], c, state[1])
        return (h, c), h.astype(x.dtype)

    steps = wide_matmul(x.swapaxes(0, 1), input_kernel) + bias, None if real is None else real.T
    first = varying_like((h, c), h, c, steps, hidden_kernel, projection)
    (h, c), y = lax.scan(step, first, steps, reverse=reverse)
    return y.swapaxes(0, 1), h, c
