"""Convolution and pooling as NumPy loops, and random windows to try them on."""

import numpy as np
from hypothesis import strategies as st

from tests.support.checks import normal


def each_window(x, size, strides, padding, dilation):
    """The output's shape, and for each output the (window position, input position) it reads."""
    axes = list(zip(x.shape[1:-1], size, strides, padding, dilation, strict=True))
    shape = [(n + sum(p) - (k - 1) * d - 1) // s + 1 for n, k, s, p, d in axes]
    windows = {}
    for output in np.ndindex(*shape):
        windows[output] = []
        for tap in np.ndindex(*size):
            at = [
                o * s - p[0] + j * d
                for o, j, (_, _, s, p, d) in zip(output, tap, axes, strict=True)
            ]
            if all(0 <= i < n for i, n in zip(at, x.shape[1:-1], strict=True)):
                windows[output].append((tap, tuple(at)))
    return shape, windows


def conv_loop(x, kernel, strides, padding, dilation, groups=1):
    """What `value_and_gradients` should give for a convolution, in float64."""
    x, kernel = np.float64(x), np.float64(kernel)
    inputs, features = kernel.shape[-2:]
    joined = np.arange(inputs * groups)[:, None] // inputs == np.arange(features) // (
        features // groups
    )
    dense = np.concatenate([kernel] * groups, -2) * joined
    shape, windows = each_window(x, kernel.shape[:-2], strides, padding, dilation)
    y = np.zeros((len(x), *shape, features))
    g, to_x, to_dense = normal(7, *y.shape), np.zeros_like(x), np.zeros_like(dense)
    for output, reads in windows.items():
        for tap, at in reads:
            y[:, *output] += x[:, *at] @ dense[tap]
            to_x[:, *at] += g[:, *output] @ dense[tap].T
            to_dense[tap] += x[:, *at].T @ g[:, *output]
    return y, (to_x, sum(np.split(to_dense * joined, groups, -2)))


def pool_loop(kind, x, size, strides, padding):
    """The output and the gradient, for `kind` "max" or "avg"."""
    shape, windows = each_window(x, size, strides, padding, [1] * len(size))
    y = np.zeros((len(x), *shape, x.shape[-1]))
    g, to_x = normal(7, *y.shape), np.zeros(x.shape)
    for output, reads in windows.items():
        values = np.array([x[:, *at] for _, at in reads], np.float64)
        y[:, *output] = values.max(0) if kind == "max" else values.mean(0)
        counted = values == y[:, *output] if kind == "max" else np.ones_like(values)
        for (_, at), share in zip(reads, counted / counted.sum(0), strict=True):
            to_x[:, *at] += share * g[:, *output]
    return y, (to_x,)


@st.composite
def windows(draw, pooling=False):
    """A spatial shape, a window's size and its options, over 1 to 3 axes."""
    rank = draw(st.sampled_from([2, 1, 3]))
    axes = []
    for _ in range(rank):
        size = draw(st.sampled_from([3, 2, 1, 5][: 4 if rank < 3 else 3]))
        dilation = 1 if pooling else draw(st.sampled_from([1, 1, 2, 3]))
        padding = draw(st.tuples(*[st.integers(0, size - 1 if pooling else 3)] * 2))
        length = max((size - 1) * dilation + 1 - sum(padding), 1) + draw(st.sampled_from([4, 0, 3]))
        axes.append((length, size, draw(st.sampled_from([2, 1, 3])), padding, dilation))
    spatial, size, strides, padding, dilation = zip(*axes, strict=True)
    options = {"strides": strides, "padding": padding}
    return spatial, size, options if pooling else {**options, "dilation": dilation}
