"""The convolution layer."""

import math

import flax.linen as nn
from jaxtyping import Array, Float

from ccvjax.layers.base import fan_in_uniform
from ccvjax.layers.origins import convolve
from ccvjax.layers.spatial import Spatial
from ccvjax.ops.convolution.entry import check_groups
from ccvjax.ops.windows import Padding, Sizes, check_window, per_axis, spatial_shape

__all__ = ["Conv"]


class Convolving(Spatial):
    """The arguments that a convolution and its adjoint share."""

    features: int
    kernel_size: Sizes
    strides: Sizes = 1
    padding: Padding = "valid"
    dilation: Sizes = 1
    groups: int = 1
    use_bias: bool = True

    def check(self) -> None:
        self.require_positive("features", "groups")
        self.require(self.features % self.groups == 0, "groups", f"a divisor of {self.features}")
        check_window(self.kernel_size, self.strides, self.padding, self.dilation)


class Conv(Convolving):
    """Cross-correlation over 1 to 3 spatial axes, plus a bias. See `ops.conv`.

    The kernel is `[*kernel_size, inputs / groups, features]` and starts uniform on ±√(6 / fan-in).
    An integer `kernel_size` serves every spatial axis, where Flax would take it as 1-D.
    """

    def forward(self, x: Float[Array, "batch *rest"]) -> Float[Array, "batch *output"]:
        x = self.cast(self.channels_last(x))
        size = per_axis("kernel_size", self.kernel_size, len(spatial_shape(x)))
        check_groups(self.groups, x.shape[-1], self.features)
        reads = (*size, x.shape[-1] // self.groups)
        kernel = self.weight("kernel", fan_in_uniform(math.prod(reads)), (*reads, self.features))
        bias = (
            self.weight("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else None
        )
        options = {
            name: getattr(self, name) for name in ("strides", "padding", "dilation", "groups")
        }
        return self.formatted(convolve(x, kernel, bias, options))
