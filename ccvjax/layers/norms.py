"""The norms that take their statistics from each example alone."""

import flax.linen as nn
from jaxtyping import Array, Float

from ccvjax.layers.base import Layer
from ccvjax.layers.spatial import CHANNELS_LAST, Spatial
from ccvjax.ops.normalize.entry import Axes, group_norm, layer_norm, rms_norm, sorted_axes

__all__ = ["GroupNorm", "LayerNorm", "RMSNorm"]

ones, zeros = nn.initializers.ones, nn.initializers.zeros


class AxisNorm(Layer):
    """The arguments and parameters of a norm over `axis`."""

    epsilon: float = 1e-5
    axis: Axes = -1
    elementwise_affine: bool = True
    scale: float = 1.0

    def check(self) -> None:
        self.require(self.epsilon >= 0, "epsilon", "at least 0")

    @nn.nowrap
    def affine(self, name: str, x: Array) -> Array:
        """γ ("scale") or β ("bias"), times the constant `scale`."""
        init = ones if name == "scale" else zeros
        shape = tuple(x.shape[axis] for axis in sorted_axes(self.axis, x.ndim))
        value = self.weight(name, init, shape) if self.elementwise_affine else init(None, shape)  # type: ignore[arg-type]
        return value * self.scale


class LayerNorm(AxisNorm):
    """`scale · (γ · (x − mean) / √(variance + epsilon) + β)`, with statistics over `axis`.

    `scale` is a constant. γ and β are the parameters `scale` and `bias`, which have the sizes of
    the normalised axes, where ccv's have the input's rank. Flax's default epsilon is 1e-6.
    """

    use_bias: bool = True

    def forward(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        scale, bias = self.affine("scale", x), self.affine("bias", x) if self.use_bias else None
        return layer_norm(self.cast(x), scale, bias, axis=self.axis, epsilon=self.epsilon)


class RMSNorm(AxisNorm):
    """`scale · γ · x / √(mean(x²) + epsilon)`, over `axis`, with γ as in `LayerNorm`."""

    def forward(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return rms_norm(self.cast(x), self.affine("scale", x), axis=self.axis, epsilon=self.epsilon)


class GroupNorm(Spatial):
    """`γ · (x − mean) / √(variance + epsilon) + β`, over `groups` blocks of `group_axis`.

    Statistics run over one block and the axes in `reduce_axis`. By default the blocks are of
    channels, and `reduce_axis` is every axis but the batch, as in PyTorch.
    """

    groups: int
    epsilon: float = 1e-5
    group_axis: int | None = None
    reduce_axis: Axes | None = None
    elementwise_affine: bool = True

    def check(self) -> None:
        self.require_positive("groups")
        self.require(self.epsilon >= 0, "epsilon", "at least 0")

    def forward(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        channel_axis = -1 if self.format in CHANNELS_LAST else 1
        (axis,) = sorted_axes(channel_axis if self.group_axis is None else self.group_axis, x.ndim)
        scale = bias = None
        if self.elementwise_affine:
            scale = self.weight("scale", ones, (x.shape[axis],))
            bias = self.weight("bias", zeros, (x.shape[axis],))
        return group_norm(
            self.cast(x),
            scale,
            bias,
            groups=self.groups,
            group_axis=axis,
            reduce_axis=self.reduce_axis,
            epsilon=self.epsilon,
        )
