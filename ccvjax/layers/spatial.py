"""The base of layers whose input has a spatial layout."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from ccvjax import context
from ccvjax.layers.base import Layer
from ccvjax.layers.origins import ChannelsFirst

CHANNELS_LAST = ("NHWC", "NWC", "NDHWC")
CHANNELS_FIRST = ("NCHW", "NCW", "NCDHW")


def channels_first(x: Array) -> Array:
    return context.note_origin(jnp.moveaxis(x, -1, 1), ChannelsFirst(x))


class Spatial(Layer):
    """A layer that works with channels last, and also takes `format="NCHW"`.

    The format says only where the channels are, whatever the rank. Parameters are the same in both.
    """

    _: dataclasses.KW_ONLY
    format: str = "NHWC"

    def __post_init__(self) -> None:
        self.require(self.format in CHANNELS_LAST + CHANNELS_FIRST, "format", '"NHWC" or "NCHW"')
        super().__post_init__()

    @nn.nowrap
    def channels_last(self, x: Array) -> Array:
        """An input in this layer's format, with its channels moved last."""
        if self.format in CHANNELS_LAST or x.ndim < 3:
            return x
        # Going back to the source keeps its own origin, so that layers fuse in either format.
        moved = context.origin_of(x, ChannelsFirst)
        return moved.source if moved else jnp.moveaxis(x, 1, -1)

    @nn.nowrap
    def formatted(self, y: Array) -> Array:
        """A result with channels last, in this layer's format."""
        return y if self.format in CHANNELS_LAST or y.ndim < 3 else channels_first(y)
