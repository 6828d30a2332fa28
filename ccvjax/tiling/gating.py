"""The SwiGLU activation, which every lowering and kernel applies to its own tiles."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def swiglu(
    gate: Float[Array, "rows features"],
    up: Float[Array, "rows features"],
    weights: Float[Array, "rows #features"],
    clamp: float | None,
) -> Float[Array, "rows features"]:
    """`weights · up · gate · σ(gate)`, computed in the type of the weights."""
    dtype = gate.dtype
    gate, up = gate.astype(weights.dtype), up.astype(weights.dtype)
    if clamp is not None:
        gate = jnp.minimum(gate, clamp)
        up = jnp.maximum(jnp.minimum(up, clamp), -clamp)
    return (weights * up * gate * lax.logistic(gate)).astype(dtype)


def finish(products: list[Array], weights: Array | None, clamp: float | None) -> list[Array]:
    """What a kernel can store of its products: with `weights`, their SwiGLU comes first."""
    if weights is None:
        return products
    gate, up = products
    return [swiglu(gate, up, weights, clamp), gate, up]
