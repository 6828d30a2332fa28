"""Depthwise convolution as a sum of shifted slices, which XLA fuses into one loop."""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ccvjax.ops.arrays import narrow, widen
from ccvjax.ops.convolution.common import Source, tuned
from ccvjax.ops.dispatch import Lowering, unless_cpu
from ccvjax.ops.normalize.sums import UNROLLED, sum_each
from ccvjax.ops.phases import phases_of
from ccvjax.ops.products import unfused
from ccvjax.ops.windows import Window

# Every tap is a term of the compiled loop.
MOST_TAPS = 256
# The sums that one loop can keep in vector registers.
SUMS_PER_LOOP = 9


def lowering(x: Array, kernel: Array, window: Window) -> Lowering:
    inputs, features = x.shape[-1], kernel.shape[-1]
    convolve = tuned(_forward, _backward, window)
    cannot = None
    if kernel.shape[-2] != 1 or inputs == 1 < features:
        cannot = "it is for depthwise convolutions"
    elif not x.size:
        cannot = "the input is empty"
    elif math.prod(window.size) > MOST_TAPS:
        cannot = f"the kernel has over {MOST_TAPS} taps"

    def run(x: Array, kernel: Array, *source: Any) -> Array:
        if inputs < features:
            return convolve(x.repeat(features // inputs, -1), kernel)
        return convolve(x, kernel, *source)

    return Lowering("xla", "shifted slices", run, cannot=cannot, slower=unless_cpu())


def _forward(source: Source, kernel: Array, window: Window) -> Array:
    weights = _stored_wide(Source(kernel)).reshape(-1, kernel.shape[-1])
    return _weighted_sum(window.taps_for_one_use(source.read_wide()), weights)


def _backward(source: Source, kernel: Array, g: Array, window: Window) -> tuple[Array, Array]:
    x = source.x
    phases = phases_of(window, x.shape[1:-1])
    taps = phases.taps(widen(g))
    flat = jnp.pad(_stored_wide(Source(kernel)).reshape(-1, x.shape[-1]), ((0, 1), (0, 0)))
    # Position -1, where a tap does not read a phase, finds the row of zeros.
    weights = phases.spread(flat[phases.positions])
    to_x = phases.join(narrow(_weighted_sum(taps, weights), x.dtype))

    blocks = phases.split(_stored_wide(source))
    sums = []
    for start in range(0, len(taps), SUMS_PER_LOOP):
        sums += _sum_blocks([blocks * tap for tap in taps[start : start + SUMS_PER_LOOP]])
    # Each position of the window belongs to exactly one tap and phase.
    order = np.argsort(phases.positions, axis=None)[-math.prod(window.size) :]
    return to_x, jnp.stack(sums).reshape(-1, x.shape[-1])[order].reshape(kernel.shape)


def _stored_wide(source: Source) -> Array:
    """Converting a narrow array would halve the speed of a long loop, so it is a pass apart."""
    return source.read() if source.x.dtype.itemsize >= 4 else unfused(Source.read_wide)(source)


def _weighted_sum(taps: list[Array], weights: Array) -> Array:
    return functools.reduce(operator.add, (tap * weights[i] for i, tap in enumerate(taps)))


def _sum_blocks(products: list[Array]) -> list[Array]:
    """Sums each product over its examples and blocks, to `[phases, channels]`."""
    shape = products[0].shape
    blocks, phases = range(1, len(shape) - 1, 2), range(2, len(shape) - 1, 2)
    count = shape[0] * math.prod(shape[axis] for axis in blocks)
    run = next((n for n in UNROLLED if count % n == 0), shape[blocks[-1]])
    runs = [
        product.transpose(0, *blocks, *phases, -1).reshape(count // run, run, -1, shape[-1])
        for product in products
    ]
    return [rows.sum(0) for rows in sum_each(runs, 1)]
