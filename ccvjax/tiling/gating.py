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
    gate, up = _clamped(gate.astype(weights.dtype), up.astype(weights.dtype), clamp)
    return (weights * up * gate * lax.logistic(gate)).astype(dtype)


def swiglu_gradients(
    gate: Float[Array, "rows features"],
    up: Float[Array, "rows features"],
    weights: Float[Array, "rows #features"],
    clamp: float | None,
    g: Float[Array, "rows features"],
) -> tuple[Array, Array, Array]:
    """The gradients of `swiglu`'s three arrays, written out because kernels cannot run `vjp`.

    That of the weights is not yet summed over the features.
    """
    dtype = gate.dtype
    free_gate, free_up, g = (x.astype(weights.dtype) for x in (gate, up, g))
    gate, up = _clamped(free_gate, free_up, clamp)
    sigmoid = lax.logistic(gate)
    silu = gate * sigmoid
    to_gate, to_up = g * weights * up * (sigmoid + silu * (1 - sigmoid)), g * weights * silu
    if clamp is not None:
        to_gate, to_up = to_gate * _below(free_gate, clamp), to_up * _below(abs(free_up), clamp)
    return to_gate.astype(dtype), to_up.astype(dtype), g * up * silu


def _clamped(gate: Array, up: Array, clamp: float | None) -> tuple[Array, Array]:
    if clamp is None:
        return gate, up
    return jnp.minimum(gate, clamp), jnp.maximum(jnp.minimum(up, clamp), -clamp)


def _below(x: Array, bound: float) -> Array:
    """The derivative of `minimum(x, bound)`, which JAX takes as ½ at a tie."""
    return jnp.where(x < bound, 1, jnp.where(x == bound, 0.5, jnp.zeros_like(x)))


def finish(products: list[Array], weights: Array | None, clamp: float | None) -> list[Array]:
    """What a kernel can store of its products: with `weights`, their SwiGLU comes first."""
    if weights is None:
        return products
    gate, up = products
    return [swiglu(gate, up, weights, clamp), gate, up]
