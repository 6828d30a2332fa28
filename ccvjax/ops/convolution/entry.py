"""The checked entry of convolution."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ccvjax.ops.arrays import as_float, describe
from ccvjax.ops.convolution import depthwise, direct, frames, gpu, grouped, winograd
from ccvjax.ops.convolution.common import Source, reference
from ccvjax.ops.dispatch import Lowering, dispatch
from ccvjax.ops.windows import Padding, Sizes, Window, per_axis, spatial_shape, window_over

__all__ = ["conv"]


def conv(
    x: Float[ArrayLike, "batch *spatial inputs"],
    kernel: Float[ArrayLike, "*window inputs_per_group features"],
    *,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
    backend: str | None = None,
) -> Float[Array, "batch *output features"]:
    """Cross-correlation with zero padding, over 1 to 3 spatial axes.

    `y[o, f] = Σ kernel[j, c, f] · x[o·stride − before + j·dilation, c]`, where `c` runs over the
    input channels of the group of `f`. `padding` is "same", "valid", an integer, or an integer or
    a `(before, after)` pair for each axis.

    On the CPU a wide convolution may use Winograd's algorithm, whose float32 error is about 1e-5 of
    the output's scale. There a NaN or infinity spreads over its tiles, of up to 7 rows and 4
    columns, and in a convolution of narrow groups to the neighbouring groups. On a GPU it may reach
    the neighbouring outputs of a strided convolution of few channels. It never reaches another
    example.
    """
    return conv_from(
        None, as_float(x), as_float(kernel), strides, padding, dilation, groups, backend
    )


def conv_from(
    source: Source | None,
    x: Array,
    kernel: Array,
    strides: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    backend: str | None = None,
) -> Array:
    """`conv`, which may read `source` in place of `x`. The gradient goes to `x` either way."""
    spatial = spatial_shape(x)
    if kernel.ndim != x.ndim:
        raise ValueError(
            f"The input {describe(x)} needs a kernel with {len(spatial)} window axes, inputs and "
            f"features, got {describe(kernel)}. For one image, pass x[None]."
        )
    check_groups(groups, x.shape[-1], kernel.shape[-1])
    if kernel.shape[-2] * groups != x.shape[-1]:
        raise ValueError(
            f"The input {describe(x)} with groups={groups} needs a kernel of "
            f"{x.shape[-1] // groups} inputs on its last axis but one, got {describe(kernel)}."
        )
    window = window_over(spatial, kernel.shape[:-2], strides, padding, dilation)
    dtype = jnp.result_type(x, kernel)
    lowerings = [Lowering("reference", "XLA convolution", reference(window))]
    if x.size and kernel.size:
        lowerings[:0] = [
            depthwise.lowering(x, kernel, window),
            frames.lowering(x, kernel, window, _ungrouped),
            winograd.lowering(x, kernel, window),
            direct.lowering(x, kernel, window),
            grouped.lowering(x, kernel, window, _ungrouped),
            *gpu.lowerings(x, kernel, window),
        ]
    args = (x.astype(dtype), kernel.astype(dtype), *lax.stop_gradient(source or ()))
    batched = (True, False, True, False)[: len(args)]
    return dispatch("conv", lowerings, args, backend=backend, batched=batched)


def _ungrouped(x: Array, kernel: Array, window: Window) -> Array:
    return conv_from(None, x, kernel, *window[1:], groups=1, backend="xla")


def check_groups(groups: int, inputs: int, features: int) -> None:
    per_axis("groups", groups, 1)
    if inputs % groups or features % groups:
        options = [n for n in range(1, inputs + 1) if inputs % n == 0 == features % n]
        raise ValueError(
            f"groups={groups} must divide both the {inputs} input channels and the {features} "
            f"features. Use one of {options}."
        )
