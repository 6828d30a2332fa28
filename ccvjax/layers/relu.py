"""The rectifier, which takes part in the fusions of convolutional networks."""

import jax
from jaxtyping import Array, Float

from ccvjax.layers.base import Layer

__all__ = ["ReLU"]


class ReLU(Layer):
    """`max(x, 0)`. The gradient at 0 is 0, and NaN stays NaN."""

    def forward(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jax.nn.relu(x)
