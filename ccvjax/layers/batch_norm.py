"""The batch normalisation layer."""

from collections.abc import Hashable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.dense import Projection, project
from ccvjax.layers.origins import Convolution, convolve, rescale
from ccvjax.layers.spatial import CHANNELS_FIRST, Spatial
from ccvjax.ops.arrays import widen
from ccvjax.ops.convolution.gpu import is_pointwise, read_pixels
from ccvjax.ops.dispatch import unless_gpu
from ccvjax.ops.normalize.channels import Rescaling, channel_moments
from ccvjax.ops.normalize.projected import normalized_product, pays
from ccvjax.ops.windows import window_over

__all__ = ["BatchNorm"]

SMALL_KERNEL = 2**15


class BatchNorm(Spatial):
    """`scale · (x − mean) / √(var + epsilon) + bias` for each channel.

    In training the statistics are the batch's, and the stored ones in `batch_stats` move by
    `stored ← momentum · stored + (1 − momentum) · batch`, with the biased variance. That is Flax's
    direction, the opposite of PyTorch's. In test mode, and when its parameters are frozen, the
    layer uses the stored ones. `axis_name` joins the statistics across a `pmap` or `shard_map`.
    Unlike ccv's, it starts at scale 1 and variance 1.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5
    axis_name: Hashable | None = None

    def check(self) -> None:
        self.require(0 <= self.momentum <= 1, "momentum", "between 0 and 1")
        self.require(self.epsilon >= 0, "epsilon", "at least 0")

    def forward(self, x: Float[Array, "batch *rest"]) -> Float[Array, "batch *rest"]:
        if x.ndim < 2:
            raise ValueError("The input needs a batch axis and a channel axis.")
        x = self.cast(self.channels_last(x))
        shape = x.shape[-1:]
        scale = self.weight("scale", nn.initializers.ones, shape)
        bias = self.weight("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        frozen = self.is_frozen("scale") and self.is_frozen("bias")
        if frozen or not context.is_training():
            gain = scale * lax.rsqrt(widen(var.value) + self.epsilon)
            return self.formatted(_folded(Rescaling(x, widen(mean.value), gain, bias)))

        offset: Array | int = 0
        if (producer := context.origin_of(x, Convolution)) and producer.bias is not None:
            context.note_fusion("leaves out the convolution's bias, which the mean cancels")
            x, offset = producer.product, producer.bias
        if producer and self.axis_name is None and (operands := _widening(producer)):
            context.note_fusion("takes its statistics from the convolution's input, and folds in")
            y, (center, variance) = normalized_product(*operands, scale, bias, self.epsilon)
        else:
            # `init` may run outside the mapped axis.
            axis_name = None if self.is_initializing() else self.axis_name
            is_transposed = self.format in CHANNELS_FIRST
            center, variance = channel_moments(x, axis_name, transposed=is_transposed)
            y = rescale(Rescaling(x, center, scale * lax.rsqrt(variance + self.epsilon), bias))
        if not self.is_initializing():
            for stored, batch in ((mean, center + offset), (var, variance)):
                moved = self.momentum * stored.value + (1 - self.momentum) * batch
                stored.value = lax.stop_gradient(moved).astype(stored.value.dtype)
        return self.formatted(y)


def _widening(producer: Convolution) -> tuple[Array, Array] | None:
    """The operands of the convolution as a product, if `normalized_product` is faster for them."""
    x, kernel, _, options, _ = producer
    placing = (options[name] for name in ("strides", "padding", "dilation"))
    window = window_over(x.shape[1:-1], kernel.shape[:-2], *placing)
    is_explicit = jax.typeof(x).sharding.mesh.explicit_axes
    if unless_gpu() or is_explicit or not is_pointwise(x, kernel, window):
        return None
    pixels = read_pixels(x, window)
    return (pixels, lax.collapse(kernel, 0, -1)) if pays(pixels, kernel.shape[-1]) else None


def _folded(rescaling: Rescaling) -> Array:
    """The rescaling, as part of the weights that produced its input if there are such."""
    x, mean, gain, bias = rescaling
    producer = context.origin_of(x, Convolution) or context.origin_of(x, Projection)
    # The weights are rescaled on every call, so large ones are worth it only for a larger result.
    if producer is None or producer.kernel.size > max(x.size // 4, SMALL_KERNEL):
        return rescale(rescaling)
    context.note_fusion("folds into the weights of the layer before it")
    kernel = producer.kernel * gain
    bias += ((0 if producer.bias is None else producer.bias) - mean) * gain
    if isinstance(producer, Projection):
        return project(producer.x, kernel, bias)
    return convolve(producer.x, kernel, bias, producer.options)
