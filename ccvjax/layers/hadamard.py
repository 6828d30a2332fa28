"""The Walsh–Hadamard transform as a layer."""

import numbers

from jaxtyping import Array, Float

from ccvjax.layers.base import Layer
from ccvjax.ops.hadamard import walsh_hadamard_transform

__all__ = ["WalshHadamardTransform"]


class WalshHadamardTransform(Layer):
    """`scale · (x @ H)` over the last axis, a power of 2. See `ops.walsh_hadamard_transform`."""

    scale: float = 1.0

    def check(self) -> None:
        self.require(isinstance(self.scale, numbers.Real), "scale", "a number")

    def forward(self, x: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
        return walsh_hadamard_transform(x, self.scale)
