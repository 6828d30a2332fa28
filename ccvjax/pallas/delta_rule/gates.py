"""What the kernels know of each token besides q, k and v."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.pallas.delta_rule.tiles import CHUNK

# The rows of a chunk's table of gates: log₂ γ, γ, u, β and −log₂ γ. A kernel cannot load one row
# in two layouts.
LOGARITHM, SINCE, UNTIL, BETA, NEGATED = range(5)
# The kernels subtract running sums. With this floor a weak decay after strong ones keeps 12 bits,
# and e to its power is far below what bfloat16 resolves.
_LEAST_LOGARITHM = -40


class Sizes(NamedTuple):
    batch: int
    chunks: int
    heads: int
    # The value heads that share a key head.
    group: int
    key: int
    value: int


def table(
    decay: Float[Array, "batch time heads"], beta: Float[Array, "batch time heads"]
) -> Float[Array, "batch heads chunks 5 token"]:
    decay, beta = (
        x.astype(jnp.float32).mT.reshape(len(x), x.shape[2], -1, CHUNK) for x in (decay, beta)
    )
    running = jnp.maximum(decay, _LEAST_LOGARITHM).cumsum(-1) * math.log2(math.e)
    return jnp.stack(
        [running, jnp.exp2(running), jnp.exp2(running[..., -1:] - running), beta, -running], -2
    )


def gradients(parts: Float[Array, "batch heads chunks 4 token"], decay: Array) -> list[Array]:
    """Those of decay and beta, from beta's two terms, that of log γ, and that of its last value."""
    solved, read, running, whole = jnp.unstack(parts, axis=-2)
    ddecay = lax.cumsum(running, 3, reverse=True) + whole.sum(-1, keepdims=True)
    ddecay, dbeta = (x.reshape(*x.shape[:2], -1).mT for x in (ddecay, solved - read))
    return [ddecay * (decay > _LEAST_LOGARITHM), dbeta]
