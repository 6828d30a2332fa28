"""The gated delta rule as it is defined: one token at a time."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.sharding import varying_like

State = Float[Array, "batch heads value key"]


def by_token(
    q: Float[Array, "batch time heads key"],
    k: Float[Array, "batch time heads key"],
    v: Float[Array, "batch time heads value"],
    decay: Float[Array, "batch time heads #key"],
    beta: Float[Array, "batch time heads"],
    state: State,
    *,
    log_decay: bool,
    every_state: bool = False,
) -> tuple[Float[Array, "batch time heads value"], Array]:
    """The outputs and the last state or, with `every_state`, all states on a new axis 1."""

    def step(state: State, token: tuple[Array, ...]) -> tuple[State, Any]:
        q, k, v, decay, beta = token
        state = state * decay[..., None, :]
        delta = beta[..., None] * (v - _read(state, k))
        state = state + delta[..., None] * k[..., None, :]
        return state, (_read(state, q), state if every_state else None)

    decay = jnp.exp(decay) if log_decay else decay
    tokens = tuple(jnp.swapaxes(x, 0, 1) for x in (q, k, v, decay, beta))
    last, (y, states) = lax.scan(step, varying_like(state, tokens), tokens)
    return jnp.swapaxes(y, 0, 1), last if states is None else jnp.swapaxes(states, 0, 1)


def _read(state: State, key: Float[Array, "batch heads key"]) -> Float[Array, "batch heads value"]:
    return jnp.einsum("bhvk,bhk->bhv", state, key, precision=lax.Precision.HIGHEST)
