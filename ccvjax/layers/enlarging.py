"""Layers that enlarge an image."""

import math
import numbers
from collections.abc import Sequence

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.base import fan_in_uniform
from ccvjax.layers.convolution import Convolving
from ccvjax.layers.origins import add_bias
from ccvjax.layers.spatial import CHANNELS_FIRST, Spatial
from ccvjax.ops.convolution.entry import check_groups
from ccvjax.ops.products import unfused
from ccvjax.ops.resample import METHODS, upsample
from ccvjax.ops.transposed_conv import conv_transpose
from ccvjax.ops.windows import Sizes, per_axis, spatial_shape

__all__ = ["ConvTranspose", "Upsample"]


class ConvTranspose(Convolving):
    """The adjoint of `Conv`, over 1 to 3 spatial axes, plus a bias. See `ops.conv_transpose`.

    The kernel is `[*kernel_size, inputs, features / groups]`, ccv's and PyTorch's with its axes
    moved, and the mirror image of Flax's. It starts uniform on ±√(6 / fan), where the fan is the
    window's area times `features / groups`. ccv refuses groups and has no gradient.
    """

    output_padding: Sizes = 0

    def check(self) -> None:
        super().check()
        per_axis("output_padding", self.output_padding, np.size(self.output_padding), least=0)

    def forward(self, x: Float[Array, "batch *rest"]) -> Float[Array, "batch *output"]:
        x = self.cast(self.channels_last(x))
        size = per_axis("kernel_size", self.kernel_size, len(spatial_shape(x)))
        check_groups(self.groups, x.shape[-1], self.features)
        writes = self.features // self.groups
        init = fan_in_uniform(math.prod(size) * writes)
        kernel = self.weight("kernel", init, (*size, x.shape[-1], writes))
        names = ("strides", "padding", "dilation", "groups", "output_padding")
        y = conv_transpose(x, kernel.astype(x.dtype), **{n: getattr(self, n) for n in names})
        if self.use_bias:
            y = add_bias(y, self.weight("bias", nn.initializers.zeros, (self.features,)))
        return self.formatted(y)


class Upsample(Spatial):
    """Enlarges an image by `scale`: one number, or `(height, width)`. See `ops.upsample`.

    An axis of n pixels gets `⌊n·scale + ½⌋`, where PyTorch rounds down. `method` is "nearest" or
    "bilinear". One or three scales in a tuple serve as many spatial axes. ccv takes the width's
    scale first.
    """

    scale: float | Sequence[float] = 2
    method: str = "nearest"
    align_corners: bool = False

    def check(self) -> None:
        scales = np.ravel(self.scale)
        enlarges = all(isinstance(s, numbers.Real) and 1 <= float(s) < math.inf for s in scales)
        self.require(enlarges and 1 <= len(scales) <= 3, "scale", "1 to 3 numbers of at least 1")
        self.require(self.method in METHODS, "method", '"nearest" or "bilinear"')

    def forward(self, x: Float[Array, "batch *rest"]) -> Float[Array, "batch *output"]:
        x = self.channels_last(x)
        scales = np.ravel(self.scale) if np.ndim(self.scale) else np.full(2, self.scale)
        if x.ndim != len(scales) + 2:
            raise ValueError(
                f"The input needs a batch axis, {len(scales)} spatial axes and channels. "
                "For one image, pass x[None]."
            )
        size = [math.floor(n * s + 0.5) for n, s in zip(x.shape[1:-1], scales, strict=True)]

        def enlarge(x: Array) -> Array:
            return upsample(x, size, self.method, align_corners=self.align_corners)

        # Or XLA would interpolate inside the transpose that follows, one element at a time.
        apart = self.method == "bilinear" and self.format in CHANNELS_FIRST
        return self.formatted(
            (unfused(enlarge) if apart and context.platform() == "cpu" else enlarge)(x)
        )
