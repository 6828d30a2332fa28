"""Batch norm of a product that widens its input, without ever storing that product.

The product's mean and variance follow from the mean and the covariance of its narrow input. The
norm then folds into the kernel, so one product gives the result, and in the gradient the norm's
terms are a second, narrow product. Of the wide arrays only the result and its cotangent remain.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.arrays import widen
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.normalize.channels import Moments, Rescaling
from ccvjax.ops.products import wide_matmul

# The product must be this large, with this many rows for each input, to pay for the small steps.
MANY_ELEMENTS, ROWS_PER_INPUT = 2**24, 32


def pays(x: Float[Array, "*batch inputs"], features: int) -> bool:
    inputs = x.shape[-1]
    rows = x.size // max(inputs, 1)
    is_large = isinstance(rows, int) and rows * features >= MANY_ELEMENTS
    widens = is_large and features >= 2 * inputs and rows >= ROWS_PER_INPUT * inputs
    return widens and x.dtype == jnp.bfloat16


def normalized_product(
    x: Float[Array, "*batch inputs"],
    kernel: Float[Array, "inputs features"],
    scale: Float[Array, " features"],
    bias: Float[Array, " features"],
    epsilon: float,
) -> tuple[Float[Array, "*batch features"], Moments]:
    """`batch_norm(x @ kernel, scale, bias)`. The statistics have no gradient."""
    reference, forward = (functools.partial(f, epsilon) for f in (_reference, _forward))
    y, moments = with_gradient(reference, forward, _backward)(x, kernel, widen(scale), widen(bias))
    return y.reshape(*x.shape[:-1], -1), lax.stop_gradient(moments)


def _reference(epsilon: float, x: Array, kernel: Array, scale: Array, bias: Array) -> Args:
    y = wide_matmul(lax.collapse(x, 0, -1), kernel)
    mean, variance = y.mean(0), y.var(0)
    y = Rescaling(y, mean, scale * lax.rsqrt(variance + epsilon), bias).run()
    return y.astype(x.dtype), (mean, variance)


def _forward(epsilon: float, x: Array, kernel: Array, scale: Array, bias: Array) -> Args:
    x, kernel = lax.collapse(x, 0, -1), widen(kernel)
    center = widen(x).mean(0)
    # Centred before it is rounded, so that a large offset cancels nothing.
    rows = lax.optimization_barrier((widen(x) - center).astype(x.dtype))
    # The covariance of each input with each feature.
    joint = jnp.matmul(_over_rows(rows, rows), kernel, precision="highest") / len(rows)
    mean, variance = (center[:, None] * kernel).sum(0), jnp.maximum((joint * kernel).sum(0), 0)
    inverse = lax.rsqrt(variance + epsilon)
    folded = (kernel * (scale * inverse)).astype(x.dtype)
    return (rows @ folded + bias.astype(x.dtype), (mean, variance)), (rows, folded, joint, inverse)


def _backward(args: Args, saved: Args, cotangents: Args) -> Args:
    (x, kernel, scale, _), (rows, folded, joint, inverse), (g, _) = args, saved, cotangents
    kernel, to_folded, to_bias = widen(kernel), _over_rows(rows, g), widen(g).sum(0)
    to_scale = (to_folded * kernel).sum(0) * inverse
    # Twice the gradient of the variance.
    pull = -to_scale * scale * inverse**2
    to_kernel = to_folded * (scale * inverse) + joint * pull
    mixing = (kernel * (pull / len(rows))).astype(g.dtype) @ kernel.T.astype(g.dtype)
    level = (folded * (-to_bias / len(rows))).sum(1).astype(g.dtype)
    to_x = rows @ mixing + level + g @ folded.T
    return to_x.reshape(x.shape), to_kernel, to_scale, to_bias


def _over_rows(a: Array, b: Array) -> Array:
    return jnp.einsum("ra,rb->ab", a, b, preferred_element_type=jnp.float32)
