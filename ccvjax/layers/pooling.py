"""The pooling layers."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.origins import Convolution, add_bias, before_rectifier, rescale
from ccvjax.layers.spatial import Spatial
from ccvjax.ops.arrays import widen
from ccvjax.ops.normalize.channels import Rescaling
from ccvjax.ops.pooling import FEW_TAPS, avg_pool, max_pool, pool_window
from ccvjax.ops.windows import Padding, Sizes, Window, check_window, spatial_shape

__all__ = ["AvgPool", "MaxPool"]


class Pool(Spatial):
    window: Sizes | None
    strides: Sizes | None = None
    padding: Padding = "valid"

    def check(self) -> None:
        # A window of 0 or None takes its size from the input.
        size = 1 if self.window is None else np.where(np.equal(self.window, 0), 1, self.window)
        strides = 1 if self.strides is None else self.strides
        check_window(np.asarray(size).tolist(), strides, self.padding)


class MaxPool(Pool):
    """The maximum of each window. See `ops.max_pool`.

    `strides` defaults to the window, where ccv's is 1. `window=None` pools the whole image, and
    keeps its axes with size 1.
    """

    def forward(self, x: Float[Array, "batch *rest"]) -> Float[Array, "batch *output"]:
        # The maximum commutes with what is monotonic, which then has fewer elements to work on.
        image = self.channels_last(x)
        source, activation = before_rectifier(image)
        window = pool_window(spatial_shape(source), self.window, self.strides, self.padding)
        rescaling = context.origin_of(source, Rescaling)
        producer = context.origin_of(source, Convolution)
        pool = functools.partial(
            max_pool, window=window.size, strides=window.strides, padding=window.padding
        )
        if rescaling and math.prod(window.size) <= FEW_TAPS and not np.any(window.padding):
            context.note_fusion("pools before the batch norm's rescaling")
            y = rescale(rescaling._replace(x=_extremes(rescaling.x, rescaling.gain, window)))
        elif producer and producer.bias is not None and context.platform() == "cpu":
            context.note_fusion("pools before the convolution's bias")
            y = add_bias(pool(producer.product), producer.bias)
        else:
            y = pool(source)
        if source is not image:
            context.note_fusion("pools before the ReLU")
        return self.formatted(activation(y))


def _extremes(x: Array, gain: Array, window: Window) -> Array:
    """The element of each window that `gain` makes the largest."""
    sign = jnp.where(gain < 0, -1, 1).astype(x.dtype)
    extremes = sign * max_pool(sign * x, window.size, strides=window.strides)
    # A gain of 0 ties the whole window, whose elements then share the gain's gradient.
    mean = sum(window.taps(widen(lax.stop_gradient(x)))) / math.prod(window.size)
    return jnp.where(gain == 0, jnp.asarray(mean, x.dtype), extremes)


class AvgPool(Pool):
    """The mean of the real elements of each window, with the arguments of `MaxPool`.

    Padding is left out of the divisor, where PyTorch and Flax count it by default.
    """

    def forward(self, x: Float[Array, "batch *rest"]) -> Float[Array, "batch *output"]:
        x = self.channels_last(x)
        return self.formatted(avg_pool(x, self.window, strides=self.strides, padding=self.padding))
