"""The pooling layers."""

import numpy as np
from jaxtyping import Array, Float

from ccvjax.layers.spatial import Spatial
from ccvjax.ops.pooling import avg_pool, max_pool
from ccvjax.ops.windows import Padding, Sizes, check_window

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
        x = self.channels_last(x)
        return self.formatted(max_pool(x, self.window, strides=self.strides, padding=self.padding))


class AvgPool(Pool):
    """The mean of the real elements of each window, with the arguments of `MaxPool`.

    Padding is left out of the divisor, where PyTorch and Flax count it by default.
    """

    def forward(self, x: Float[Array, "batch *rest"]) -> Float[Array, "batch *output"]:
        x = self.channels_last(x)
        return self.formatted(avg_pool(x, self.window, strides=self.strides, padding=self.padding))
