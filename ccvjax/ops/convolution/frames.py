"""A 3-D convolution as a 2-D one, whose channels are those of the frames that the window spans."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from ccvjax.ops.convolution.common import Convolve
from ccvjax.ops.dispatch import Lowering, unless_cpu
from ccvjax.ops.windows import MANY_CHANNELS, Window, unit_window


def lowering(x: Array, kernel: Array, window: Window, convolve: Convolve) -> Lowering:
    def run(x: Array, kernel: Array, *source: object) -> Array:
        fields = zip(window, unit_window(2), strict=True)
        frames = jnp.concatenate(Window._make(own[:1] + unit for own, unit in fields).taps(x), -1)
        kernel = jnp.moveaxis(kernel, 0, 2).reshape(*window.size[1:], -1, kernel.shape[-1])
        within = Window._make(own[1:] for own in window)
        y = convolve(frames.reshape(-1, *frames.shape[2:]), kernel, within)
        return y.reshape(*frames.shape[:2], *y.shape[1:])

    applies = x.ndim == 5 and kernel.shape[-2] == x.shape[-1] and math.prod(window.size) > 1
    skips = window.strides[0] > 1 and x.shape[-1] >= MANY_CHANNELS
    return Lowering(
        "xla",
        "frames as channels",
        run,
        cannot=None if applies else "it is for one group and a 3-D window",
        slower=unless_cpu() or ("its gradient would be mostly zeros" if skips else None),
    )
