"""The batch normalisation layer."""

from collections.abc import Hashable

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.spatial import Spatial
from ccvjax.ops.arrays import widen
from ccvjax.ops.normalize.entry import batch_norm

__all__ = ["BatchNorm"]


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
            return self.formatted(((x - widen(mean.value)) * gain + bias).astype(x.dtype))
        # `init` may run outside the mapped axis.
        axis_name = None if self.is_initializing() else self.axis_name
        y, *statistics = batch_norm(x, scale, bias, epsilon=self.epsilon, axis_name=axis_name)
        if not self.is_initializing():
            for stored, batch in zip((mean, var), statistics, strict=True):
                moved = self.momentum * stored.value + (1 - self.momentum) * batch
                stored.value = moved.astype(stored.value.dtype)
        return self.formatted(y)
