"""Transposed convolution."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ccvjax.ops.arrays import as_float, describe
from ccvjax.ops.convolution.entry import check_groups, conv
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.dispatch import Lowering, dispatch, unless_cpu
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.windows import (
    Padding,
    Sizes,
    Window,
    pad_spatial,
    padding_pairs,
    per_axis,
    spatial_shape,
)

__all__ = ["conv_transpose"]

# With fewer multiplications, the number of steps counts for more than the work in them.
SMALL = 2**14


def conv_transpose(
    x: Float[ArrayLike, "batch *spatial inputs"],
    kernel: Float[ArrayLike, "*window inputs features_per_group"],
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
    output_padding: Sizes = 0,
    backend: str | None = None,
) -> Float[Array, "batch *output features"]:
    """The adjoint of `conv`, over 1 to 3 spatial axes.

    `y[i·stride − before + j·dilation, f] += x[i, c] · kernel[j, c, f mod (features / groups)]`,
    where `c` runs over the input channels of the group of `f`. This is ccv's and PyTorch's
    operation; `lax.conv_transpose` would need the kernel flipped.

    `padding` is taken off the ends of the result, and "same" leaves `stride` times the input's
    size. `output_padding` then extends the end of each axis.

    On the CPU this runs the passes of `conv`, exchanged, so a NaN spreads as it does there. With a
    stride and under 16 features it may also reach the next `stride` pixels.
    """
    x, kernel = as_float(x), as_float(kernel)
    spatial = spatial_shape(x)
    if kernel.ndim != x.ndim or kernel.shape[-2] != x.shape[-1]:
        raise ValueError(
            f"The input {describe(x)} needs a kernel with {len(spatial)} window axes, "
            f"{x.shape[-1]} inputs and the features of one group, got {describe(kernel)}."
        )
    check_groups(groups, x.shape[-1], kernel.shape[-1] * groups)
    window = _window(spatial, kernel.shape[:-2], strides, padding, dilation, output_padding)
    dtype = jnp.result_type(x, kernel)
    reference = functools.partial(_dilated, window, groups)
    forward = functools.partial(_forward, window, groups)
    backward = functools.partial(_backward, window, groups)
    products = math.prod(x.shape[:-1]) * kernel.size
    lowerings = [
        Lowering(
            "xla",
            "the passes of conv, exchanged",
            with_gradient(reference, forward, backward),
            cannot=None if x.size and kernel.size else "the input is empty",
            slower=unless_cpu() or ("the input is small" if products < SMALL else None),
        ),
        Lowering("reference", "dilated input", reference),
    ]
    args = (x.astype(dtype), kernel.astype(dtype))
    return dispatch("conv_transpose", lowerings, args, backend=backend, batched=(True, False))


def _window(
    spatial: tuple[int, ...],
    size: Sizes,
    strides: Sizes,
    padding: Padding,
    dilation: Sizes,
    output_padding: Sizes,
) -> Window:
    """The window of the convolution whose adjoint this is. Negative padding extends the result."""
    rank = len(spatial)
    window = Window(
        per_axis("window", size, rank),
        per_axis("strides", strides, rank),
        (),
        per_axis("dilation", dilation, rank),
    )
    name = padding.lower() if isinstance(padding, str) else None
    if name == "same":
        excess = [e - s for e, s in zip(window.extent, window.strides, strict=True)]
        pairs = tuple((max(n, 0) // 2, n - max(n, 0) // 2) for n in excess)
    else:
        pairs = padding_pairs(0 if name == "valid" else padding, rank)
    extra = per_axis("output_padding", output_padding, rank, least=0)
    window = window._replace(
        padding=tuple((before, after - n) for (before, after), n in zip(pairs, extra, strict=True))
    )
    if min(*spatial, *_output_shape(window, spatial)) < 1:
        raise ValueError(
            f"The spatial shape {list(spatial)} with padding {list(pairs)} leaves no output. "
            "Pad less: a transposed convolution takes its padding off the result."
        )
    return window


def _output_shape(window: Window, spatial: tuple[int, ...]) -> tuple[int, ...]:
    axes = zip(spatial, window.strides, window.extent, window.padding, strict=True)
    return tuple((n - 1) * stride + extent - sum(pad) for n, stride, extent, pad in axes)


def _dilated(window: Window, groups: int, x: Array, kernel: Array) -> Array:
    rank = len(window.size)
    axes = "DHW"[-rank:]
    kernel = jnp.flip(kernel, range(rank))
    return lax.conv_general_dilated(
        x,
        jnp.concatenate(jnp.split(kernel, groups, axis=-2), axis=-1),
        (1,) * rank,
        [(e - 1 - a, e - 1 - b) for e, (a, b) in zip(window.extent, window.padding, strict=True)],
        lhs_dilation=window.strides,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=groups,
    )


def _adjoint(window: Window, groups: int, y: Array, kernel: Array) -> Array:
    """The convolution that takes an array like the result to one like the input."""
    y = pad_spatial(y, [(0, min(after, 0)) for _, after in window.padding])
    return conv(
        y,
        kernel.mT,
        strides=window.strides,
        padding=[(before, max(after, 0)) for before, after in window.padding],
        dilation=window.dilation,
        groups=groups,
        backend="xla",
    )


def _forward(window: Window, groups: int, x: Array, kernel: Array) -> tuple[Array, None]:
    shape = (len(x), *_output_shape(window, x.shape[1:-1]), kernel.shape[-1] * groups)
    zeros = varying_like(jnp.zeros(shape, x.dtype), x)
    (y,) = jax.vjp(lambda y: _adjoint(window, groups, y, kernel), zeros)[1](x)
    return y, None


def _backward(window: Window, groups: int, args: Args, _: None, g: Array) -> Args:
    x, kernel = args
    to_x, pull_back = jax.vjp(functools.partial(_adjoint, window, groups, g), kernel)
    return to_x, *pull_back(x)
