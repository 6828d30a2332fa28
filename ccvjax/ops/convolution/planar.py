"""A 1-D or 3-D convolution as a 2-D one, the only kind that XLA runs well on the CPU."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from ccvjax.ops.convolution.common import Source
from ccvjax.ops.dispatch import Lowering, unless_cpu
from ccvjax.ops.windows import Window, unit_window

# Takes a source, the input that it equals, a kernel, and strides, padding and dilation.
Convolve = Callable[..., Array]


def lowering(x: Array, kernel: Array, window: Window, convolve: Convolve) -> Lowering:
    def as_one_row(x: Array, kernel: Array, *source: Any) -> Array:
        row = Window._make(unit + own for unit, own in zip(unit_window(1), window, strict=True))
        origin = Source(source[0][:, None], source[1]) if source else None
        return convolve(origin, x[:, None], kernel[None], *row[1:])[:, 0]

    def as_frames(x: Array, kernel: Array, *source: Any) -> Array:
        """The frames that the window spans become the channels of one image."""
        depth = Window._make(
            own[:1] + unit for own, unit in zip(window, unit_window(2), strict=True)
        )
        frames = jnp.concatenate(depth.taps(x), -1)
        kernel = jnp.moveaxis(kernel, 0, 2).reshape(*window.size[1:], -1, kernel.shape[-1])
        images = frames.reshape(-1, *frames.shape[2:])
        y = convolve(None, images, kernel, *(own[1:] for own in window[1:]))
        return y.reshape(*frames.shape[:2], *y.shape[1:])

    applies = x.ndim != 4 and kernel.shape[-2] == x.shape[-1] and math.prod(window.size) > 1
    return Lowering(
        "xla",
        "as 2-D",
        as_one_row if x.ndim == 3 else as_frames,
        cannot=None if applies else "it is for one group and a window over 1 or 3 axes",
        slower=unless_cpu(),
    )
