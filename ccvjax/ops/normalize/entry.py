"""The checked entries of the norms."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from ccvjax.ops.arrays import as_float, describe, widen
from ccvjax.ops.dispatch import Lowering, dispatch, unless_gpu
from ccvjax.ops.normalize import rows
from ccvjax.ops.normalize.channels import Rescaling, channel_moments
from ccvjax.ops.normalize.examples import Norm, by_blocks, fused, plain
from ccvjax.ops.normalize.sums import unless_large, unless_tiny

__all__ = ["batch_norm", "group_norm", "layer_norm", "rms_norm"]

Axes = int | Sequence[int]


def layer_norm(
    x: Float[ArrayLike, "*shape"],
    scale: Float[ArrayLike, "*normalized"] | None = None,
    bias: Float[ArrayLike, "*normalized"] | None = None,
    *,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    backend: str | None = None,
) -> Float[Array, "*shape"]:
    """`scale · (x − mean) / √(variance + epsilon) + bias`, with statistics over `axis`.

    `scale` and `bias` have the sizes of those axes, in the input's order. The variance is the
    biased one, in float32, and a large offset does not cancel it.
    """
    x = as_float(x)
    axes = sorted_axes(axis, x.ndim)
    args = (x, *_affine(x, axes, scale, bias))
    return _normalize("layer_norm", Norm(axes, epsilon), args, backend)


def rms_norm(
    x: Float[ArrayLike, "*shape"],
    scale: Float[ArrayLike, "*normalized"] | None = None,
    *,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    backend: str | None = None,
) -> Float[Array, "*shape"]:
    """`scale · x / √(mean(x²) + epsilon)`, with the mean over `axis`, in float32."""
    x = as_float(x)
    axes = sorted_axes(axis, x.ndim)
    args = (x, *_affine(x, axes, scale, None))
    return _normalize("rms_norm", Norm(axes, epsilon, center=False), args, backend)


def group_norm(
    x: Float[ArrayLike, "*shape"],
    scale: Float[ArrayLike, " channels"] | None = None,
    bias: Float[ArrayLike, " channels"] | None = None,
    *,
    groups: int,
    group_axis: int = -1,
    reduce_axis: Axes | None = None,
    epsilon: float = 1e-5,
    backend: str | None = None,
) -> Float[Array, "*shape"]:
    """As `layer_norm`, with `group_axis` cut into `groups` consecutive blocks.

    Statistics run over one block and the axes in `reduce_axis`: by default all but the first.
    """
    x = as_float(x)
    (cut,) = sorted_axes(group_axis, x.ndim)
    channels = x.shape[cut]
    if groups < 1 or channels % groups:
        options = [n for n in range(1, channels + 1) if channels % n == 0]
        raise ValueError(
            f"groups={groups} does not divide the {channels} channels of {describe(x)}. "
            f"Use one of {options}."
        )
    others = range(1, x.ndim) if reduce_axis is None else sorted_axes(reduce_axis, x.ndim)
    axes = tuple(axis for axis in others if axis != cut)
    norm = Norm(axes, epsilon, group_axis=cut, groups=groups)
    return _normalize("group_norm", norm, (x, *_affine(x, (cut,), scale, bias)), backend)


def batch_norm(
    x: Float[ArrayLike, "*batch channels"],
    scale: Float[ArrayLike, " channels"] | None = None,
    bias: Float[ArrayLike, " channels"] | None = None,
    *,
    epsilon: float = 1e-5,
    axis_name: Hashable | None = None,
    backend: str | None = None,
) -> tuple[Float[Array, "*batch channels"], Float[Array, " channels"], Float[Array, " channels"]]:
    """Normalises each channel by the batch's statistics. Returns `y, mean, variance`.

    The variance is the biased one. With `axis_name` the statistics also span that mapped axis.
    """
    x = as_float(x)
    scale, bias = (a.ravel() for a in _affine(x, sorted_axes(-1, x.ndim), scale, bias))
    mean, variance = channel_moments(x, axis_name, backend)
    y = Rescaling(x, mean, scale * lax.rsqrt(variance + epsilon), bias).run()
    return y, mean, variance


def sorted_axes(axis: Axes, rank: int) -> tuple[int, ...]:
    axes = np.ravel(axis).tolist()
    valid = all(isinstance(a, int) and -rank <= a < rank for a in axes)
    if not valid or len({a % rank for a in axes}) != len(axes):
        raise ValueError(f"Expected distinct axes of an input of rank {rank}, got {axis!r}.")
    return tuple(sorted(a % rank for a in axes))


def _affine(x: Array, axes: tuple[int, ...], scale: Any, bias: Any) -> tuple[Array, Array]:
    """The scale and bias in at least float32, shaped to broadcast along `axes` of `x`."""
    sizes = tuple(x.shape[axis] for axis in axes)
    shape = [n if axis in axes else 1 for axis, n in enumerate(x.shape)]

    def prepare(name: str, value: Any, default: float) -> Array:
        value = jnp.full(sizes, default, jnp.float32) if value is None else as_float(value)
        if value.shape not in (sizes, tuple(shape)):
            raise ValueError(
                f"The input {describe(x)} needs a {name} of shape {list(sizes)}, "
                f"got {describe(value)}."
            )
        return widen(value).reshape(shape)

    return prepare("scale", scale, 1), prepare("bias", bias, 0)


def _normalize(op: str, norm: Norm, args: tuple[Array, ...], backend: str | None) -> Array:
    along_rows = norm.axes == (args[0].ndim - 1,) and norm.group_axis is None
    elsewhere = None if along_rows else "it is for the last axis alone"
    lowerings = [
        rows.lowering(norm, args[0], elsewhere),
        Lowering("xla", "fused sums", functools.partial(fused, norm), slower=unless_large(args[0])),
        Lowering(
            "xla",
            "sums by channel",
            functools.partial(fused, norm),
            cannot="it is for groups" if norm.group_axis is None else None,
            slower=unless_gpu(),
        ),
        Lowering(
            "xla",
            "an axis for the groups",
            functools.partial(by_blocks, norm),
            cannot=None if norm.group_axis is not None else "it is for groups",
            slower=unless_tiny(args[0]),
        ),
        Lowering("reference", "two passes", functools.partial(plain, norm)),
    ]
    return dispatch(op, lowerings, args, backend=backend)
