"""The batch normalisation layer."""

from collections.abc import Hashable

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.dense import Projection, project
from ccvjax.layers.origins import Convolution, convolve, rescale
from ccvjax.layers.spatial import CHANNELS_FIRST, Spatial
from ccvjax.ops.arrays import widen
from ccvjax.ops.normalize.channels import Rescaling, channel_moments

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
        # `init` may run outside the mapped axis.
        axis_name = None if self.is_initializing() else self.axis_name
        center, variance = channel_moments(x, axis_name, transposed=self.format in CHANNELS_FIRST)
        if not self.is_initializing():
            for stored, batch in ((mean, center + offset), (var, variance)):
                moved = self.momentum * stored.value + (1 - self.momentum) * batch
                stored.value = lax.stop_gradient(moved).astype(stored.value.dtype)
        gain = scale * lax.rsqrt(variance + self.epsilon)
        return self.formatted(rescale(Rescaling(x, center, gain, bias)))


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
