"""The rectifier, which takes part in the fusions of convolutional networks."""

from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.base import Layer
from ccvjax.layers.origins import ChannelsFirst, rectify
from ccvjax.layers.spatial import channels_first

__all__ = ["ReLU"]


class ReLU(Layer):
    """`max(x, 0)`. The gradient at 0 is 0, and NaN stays NaN."""

    def forward(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        moved = context.origin_of(x, ChannelsFirst)
        return channels_first(rectify(moved.source)) if moved else rectify(x)
