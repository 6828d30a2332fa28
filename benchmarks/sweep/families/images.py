"""Convolutions, pools and upsampling. PyTorch gets channels last, unless the format is NCHW."""

import functools
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import torch.nn.functional as F
from jax import lax

from benchmarks.sweep.work import APPLY, JIT, LARGE, SMALL, Function, Work, distinct
from ccvjax import layers as L
from ccvjax import ops

Shape = tuple[int, ...]


def _note(**options: Any) -> str:
    return " ".join(
        f"{name}={value}" for name, value in options.items() if value not in (1, "NHWC")
    )


def _moved(function: Function, source: int, destination: int, move: Function) -> Function:
    """`function`, whose input and result have their channels at `destination`."""
    return lambda x, *rest, **named: move(
        function(move(x, source, destination), *rest, **named), destination, source
    )


def peers(plain: Function, pytorch: Function, format: str) -> tuple[Function, Function]:
    """A JAX function of channels last and a PyTorch one of channels first, both in `format`."""
    if format == "NCHW":
        return _moved(plain, 1, -1, jnp.moveaxis), pytorch
    return plain, _moved(pytorch, -1, 1, lambda x, *axes: x.movedim(*axes))


def _convolving(
    name: str,
    shape: Shape,
    features: int,
    size: int,
    through: tuple[str, ...] = APPLY,
    *,
    strides: int = 1,
    dilation: int = 1,
    groups: int = 1,
    format: str = "NHWC",
) -> Work:
    rank, transposed = len(shape) - 2, "transpose" in name.lower()
    pad = dilation * ((size - 1) // 2) if size > strides else 0
    axes = "DHW"[-rank:]

    def plain(x: Any, kernel: Any, bias: Any = 0) -> Any:
        steps, spread, padding = (strides,) * rank, (1,) * rank, pad
        if transposed:
            kernel = jnp.concatenate(jnp.split(jnp.flip(kernel, range(rank)), groups, -2), -1)
            steps, spread, padding = spread, steps, dilation * (size - 1) - pad
        window = (steps, [(padding, padding)] * rank, spread, (dilation,) * rank)
        numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
        y = lax.conv_general_dilated(x, kernel, *window, numbers, groups)
        # Summed in bfloat16, the bias's gradient would be off by a tenth.
        return (y + jnp.float32(bias)).astype(x.dtype)

    first, second = (rank, rank + 1) if transposed else (rank + 1, rank)

    def pytorch(x: Any, kernel: Any, bias: Any = None) -> Any:
        convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        kernel = kernel.permute(first, second, *range(rank))
        return convolve(x, kernel, bias, strides, pad, dilation=dilation, groups=groups)

    options: dict[str, Any] = {"strides": strides, "dilation": dilation, "groups": groups}
    note = f"to {features} {_note(window=size, **options, format=format)}".strip()
    last = format == "NHWC" and rank > 1
    order = (first, *range(rank), second) if last else (first, second, *range(rank))
    if name.islower():
        inputs = [shape, (*[size] * rank, shape[-1], features)]
        ours = functools.partial(getattr(ops, name), padding=pad, **options)
    else:
        inputs = [shape]
        ours = getattr(L, name)(features, size, padding=pad, **options, format=format)
    both = peers(plain, pytorch, format)
    return Work(name, ours, *both, inputs, note, through, orders={1: order, "kernel": order})


def _pool(
    name: str,
    shape: Shape,
    size: int,
    strides: int,
    through: tuple[str, ...] = APPLY,
    format: str = "NHWC",
) -> Work:
    rank, kind = len(shape) - 2, name[:3].lower()
    pad = (size - 1) // 2 if size > strides else 0
    real = {} if kind == "max" else {"count_include_pad": False}

    def plain(x: Any) -> Any:
        window = (size,) * rank, (strides,) * rank, [(pad, pad)] * rank
        return getattr(nn, f"{kind}_pool")(x, *window, **real).astype(x.dtype)

    def pytorch(x: Any) -> Any:
        return getattr(F, f"{kind}_pool{rank}d")(x, size, strides, pad, **real)

    if name.islower():
        ours = functools.partial(getattr(ops, name), window=size, strides=strides, padding=pad)
    else:
        ours = getattr(L, name)(size, strides, pad, format=format)
    note = _note(window=size, strides=strides, format=format)
    return Work(name, ours, *peers(plain, pytorch, format), [distinct(*shape)], note, through)


def _upsample(
    name: str,
    shape: Shape,
    scale: float,
    method: str,
    through: tuple[str, ...] = APPLY,
    format: str = "NHWC",
) -> Work:
    spatial = shape[1:-1] if format == "NHWC" else shape[2:]
    size = [round(n * scale) for n in spatial]
    linear = ["linear", "bilinear", "trilinear"][len(size) - 1]

    def plain(x: Any) -> Any:
        if method == "nearest" and isinstance(scale, int):
            return functools.reduce(lambda x, a: x.repeat(scale, a), range(1, x.ndim - 1), x)
        return jax.image.resize(x, (len(x), *size, x.shape[-1]), method)

    def pytorch(x: Any) -> Any:
        return F.interpolate(x, size, mode="nearest-exact" if method == "nearest" else linear)

    if name.islower():
        ours = functools.partial(ops.upsample, size=size, method=method)
    else:
        ours = L.Upsample((scale,) * len(size), method, format=format)
    note = f"{method} {_note(scale=scale, format=format)}"
    return Work(name, ours, *peers(plain, pytorch, format), [shape], note, through)


def with_twin(work: Work, **changes: Any) -> list[Work]:
    return [work, work.in_bfloat16(**changes)]


def _convolutions() -> Iterator[Work]:
    conv = functools.partial(_convolving, "Conv")
    yield conv((1, 13, 11, 5), 7, 3, SMALL)
    yield from with_twin(conv((6, 45, 45, 72), 88, 3, LARGE))
    yield from with_twin(conv((7, 57, 57, 56), 120, 3, strides=2))
    yield from with_twin(conv((5, 13, 13, 1000), 200, 1))
    yield conv((1, 151, 151, 40), 40, 3)
    yield conv((9, 151, 151, 3), 48, 5, strides=2)
    yield conv((5, 99, 99, 24), 3, 3)
    yield conv((1, 9, 9, 1000), 136, 3)
    yield conv((5, 39, 39, 80), 80, 3, dilation=2)
    yield conv((6, 72, 45, 45), 88, 3, format="NCHW")
    yield conv((7, 2001, 48), 80, 5)
    yield conv((2, 11, 23, 23, 24), 40, 3)
    yield from with_twin(conv((6, 59, 59, 72), 72, 3, groups=72))
    yield conv((6, 59, 59, 72), 72, 5, strides=2, groups=72)
    yield conv((5, 1001, 200), 200, 4, groups=200)
    yield conv((7, 35, 35, 96), 96, 3, groups=12)
    yield _convolving("conv", (1, 29, 3), 5, 4, JIT, strides=2)
    yield _convolving("conv", (5, 27, 27, 136), 168, 3, JIT)

    transposed = functools.partial(_convolving, "ConvTranspose")
    yield transposed((1, 7, 5, 6), 5, 3, SMALL, strides=2)
    yield from with_twin(transposed((7, 27, 27, 88), 40, 4, LARGE, strides=2))
    yield transposed((1, 99, 99, 48), 48, 3, strides=2)
    yield transposed((5, 41, 41, 56), 3, 4, strides=2)
    yield transposed((5, 1001, 80), 40, 8, strides=4)
    yield transposed((1, 7, 15, 15, 40), 24, 3, strides=2)
    yield transposed((5, 48, 35, 35), 48, 3, dilation=2, groups=2, format="NCHW")
    yield _convolving("conv_transpose", (1, 29, 3), 5, 4, JIT, strides=2)
    yield _convolving("conv_transpose", (3, 13, 13, 1000), 56, 2, JIT, strides=2)


def _pools(layer: str, op: str) -> Iterator[Work]:
    yield _pool(layer, (1, 13, 11, 5), 2, 2, SMALL)
    # Rounding to bfloat16 makes maxima tie, and the contenders share their gradient differently.
    yield from with_twin(_pool(layer, (6, 75, 75, 72), 3, 2, LARGE), compared=_totals)
    yield _pool(layer, (9, 199, 199, 3), 2, 2)
    yield _pool(layer, (2, 19, 19, 1000), 5, 1)
    yield _pool(layer, (9, 13, 13, 1000), 13, 13)
    yield _pool(layer, (6, 72, 75, 75), 2, 2, format="NCHW")
    yield _pool(layer, (3, 13, 35, 35, 40), 2, 2)
    yield _pool(op, (1, 29, 3), 3, 2, JIT)
    yield _pool(op, (7, 4001, 48), 4, 3, JIT)


def _totals(x: Any) -> Any:
    return x.sum((1, 2))


def works() -> Iterator[Work]:
    yield from _convolutions()
    yield from _pools("MaxPool", "max_pool")
    yield from _pools("AvgPool", "avg_pool")
    for method in ("nearest", "bilinear"):
        yield _upsample("Upsample", (1, 7, 9, 5), 2, method, SMALL)
        yield from with_twin(_upsample("Upsample", (7, 41, 41, 72), 2, method, LARGE))
        yield _upsample("Upsample", (3, 151, 151, 3), 2, method)
    yield _upsample("Upsample", (5, 40, 37, 37), 2, "bilinear", format="NCHW")
    yield _upsample("Upsample", (1, 9, 19, 19, 24), 2, "bilinear")
    yield _upsample("upsample", (1, 29, 3), 3, "bilinear", JIT)
    yield _upsample("upsample", (3, 19, 19, 1000), 1.75, "nearest", JIT)
