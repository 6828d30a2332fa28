"""What all the norms compute, written plainly."""

from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import widen


def normalize(
    x: Array, scale: Array, bias: Array, axes: tuple[int, ...], epsilon: float, center: bool = True
) -> Array:
    """`scale · (x − mean) / √(variance + epsilon) + bias`, or with the mean left in."""
    deviation = widen(x)
    if center:
        deviation -= deviation.mean(axes, keepdims=True)
    variance = (deviation * deviation).mean(axes, keepdims=True)
    return (deviation * lax.rsqrt(variance + epsilon) * scale + bias).astype(x.dtype)
