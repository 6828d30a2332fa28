"""Flatten."""

import math

from jaxtyping import Array, Shaped

from ccvjax.layers.base import Layer

__all__ = ["Flatten"]


class Flatten(Layer):
    """Joins all axes but the first. Unlike in ccv, the first is the batch at every rank."""

    def forward(self, x: Shaped[Array, "batch *rest"]) -> Shaped[Array, "batch features"]:
        if x.ndim == 0:
            raise ValueError("The input needs a batch axis.")
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))
