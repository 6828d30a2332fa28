"""The Pallas lowering: both operations and their gradients from a device's two kernels."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ccvjax import context
from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.segmented import reference
from ccvjax.pallas.requirements import gpu_obstacle, tpu_obstacle
from ccvjax.tiling import gating
from ccvjax.tiling.runs import NO_GRADIENT, Runs

_MODULES = {"cuda": "gpu", "tpu": "tpu"}
_TYPES = {"cuda": ("bfloat16", "float16"), "tpu": ("bfloat16", "float32")}


def obstacle(platform: str, x: Array, kernels: Array) -> str | None:
    """Why this platform's kernels cannot serve these operands, or None."""
    if x.dtype.name not in _TYPES[platform]:
        return f"it needs {' or '.join(_TYPES[platform])}, got {x.dtype}"
    if not (x.size and kernels.size):
        return "an operand is empty"
    if jax.enable_x64.value:
        return "it needs 32-bit indices, and jax_enable_x64 is on"
    # The TPU kernels choose blocks that fit the VMEM budget.
    return gpu_obstacle() if platform == "cuda" else tpu_obstacle()


def slower(rows: int, kernels: Array, runs: Runs) -> str | None:
    """Why a Hopper kernel should not be chosen for these operands, or None."""
    if (
        context.platform() == "cuda"
        and any(size % 64 for size in kernels.shape[1:])
        and rows < len(runs.end)
    ):
        return "its sizes are not multiples of 64, and padding every expert's kernel takes longer"
    return None


@jax.jit
def matmul(x: Array, kernels: Array, runs: Runs) -> Array:
    device, interpret = _device()

    def forward(x: Array, kernels: Array, runs: Runs) -> tuple[Array, None]:
        return device.multiply([(x, [kernels])], runs, interpret=interpret)[0], None

    def backward(args: tuple[Any, ...], _: None, g: Array) -> tuple[Any, ...]:
        x, kernels, runs = args
        return *_gradients(device, interpret, x, [kernels], [g], runs), NO_GRADIENT

    padded = _pad(device, x, [kernels], [], runs)
    y = with_gradient(reference.matmul, forward, backward)(*padded)
    return y[: len(x), : kernels.shape[2]]


@functools.partial(jax.jit, static_argnames="clamp")
def swiglu(
    x: Array,
    gate_kernels: Array,
    up_kernels: Array,
    weights: Array,
    runs: Runs,
    clamp: float | None,
) -> Array:
    device, interpret = _device()

    def forward(*args: Any, outputs: int = 3) -> tuple[Array, list[Array]]:
        x, *kernels, weights, runs = args
        y, *products = device.multiply(
            [(x, kernels)], runs, weights=weights, clamp=clamp, outputs=outputs, interpret=interpret
        )
        return y, products

    def backward(args: tuple[Any, ...], products: list[Array], g: Array) -> tuple[Any, ...]:
        x, *kernels, weights, runs = args
        activate = functools.partial(gating.swiglu, clamp=clamp)
        *gs, to_weights = jax.vjp(activate, *products, weights)[1](g)
        return *_gradients(device, interpret, x, kernels, gs, runs), to_weights, NO_GRADIENT

    y = with_gradient(
        functools.partial(reference.swiglu, clamp=clamp),
        forward,
        backward,
        lambda *args: forward(*args, outputs=1)[0],
    )(*_pad(device, x, [gate_kernels, up_kernels], [weights], runs))
    return y[: len(x), : gate_kernels.shape[2]]


@functools.partial(jax.jit, static_argnames="clamp")
def experts(
    x: Array,
    gate_kernels: Array,
    up_kernels: Array,
    down_kernels: Array,
    weights: Array,
    runs: Runs,
    clamp: float | None,
) -> Array:
    """`matmul` of `swiglu` on Hopper, with the activation's gradient inside a product's kernel."""
    device, interpret = _device()
    multiply = functools.partial(device.multiply, interpret=interpret)

    def plain(x: Array, gate: Array, up: Array, weights: Array, runs: Runs, down: Array) -> Array:
        return reference.matmul(reference.swiglu(x, gate, up, weights, runs, clamp), down, runs)

    def forward(*args: Any, outputs: int = 3) -> tuple[Array, list[Array]]:
        x, *kernels, weights, runs, down = args
        kept = multiply([(x, kernels)], runs, weights=weights, clamp=clamp, outputs=outputs)
        return multiply([(kept[0], [down])], runs)[0], kept

    def backward(args: tuple[Any, ...], kept: list[Array], g: Array) -> tuple[Any, ...]:
        (x, *kernels, weights, runs, down), (hidden, *products) = args, kept
        gs, to_weights = device.gated_gradient(
            g, down, products, weights, runs, clamp, interpret=interpret
        )
        (to_down,) = device.kernel_gradients(hidden, [g], runs, len(down), interpret=interpret)
        return (
            *_gradients(device, interpret, x, kernels, gs, runs),
            to_weights,
            NO_GRADIENT,
            to_down,
        )

    y = with_gradient(plain, forward, backward, lambda *args: forward(*args, outputs=1)[0])(
        *_pad(device, x, [gate_kernels, up_kernels], [weights], runs),
        _padded(down_kernels, 1, device.WIDTH_MULTIPLE, device.WIDTH_MULTIPLE),
    )
    return y[: len(x), : x.shape[1]]


def row_mover(width: int) -> Callable[[Array, Array, Array], Array] | None:
    """Hopper's stand-in for the gathers between tokens and rows, if it serves this width."""
    from ccvjax.pallas.segmented import rows

    interpret = context.current().interpret

    def move(source: Array, reads: Array, read_by: Array) -> Array:
        if reads.shape[1] == 1:
            return rows.spread(source, read_by, interpret=interpret)
        return rows.collect(source, reads, interpret=interpret)

    return None if width % rows.WIDTH_MULTIPLE else move


def _device() -> tuple[ModuleType, bool]:
    # Imported late, because older versions of JAX lack parts of Pallas that the kernels use.
    name = f"ccvjax.pallas.segmented.{_MODULES[context.platform()]}"
    return importlib.import_module(name), context.current().interpret


def _pad(
    device: ModuleType, x: Array, kernels: list[Array], weights: list[Array], runs: Runs
) -> tuple[Any, ...]:
    """The arguments, filled with zeros up to the sizes that the device's tiles need."""
    rows, width = device.ROW_MULTIPLE, device.WIDTH_MULTIPLE
    x = _padded(x, rows, width)
    return (
        x,
        *(_padded(kernel, 1, width, width) for kernel in kernels),
        *(_padded(column, rows, 1) for column in weights),
        runs._replace(end=runs.end.at[-1].set(len(x))),
    )


def _padded(array: Array, *multiples: int) -> Array:
    widths = [(0, -size % step) for size, step in zip(array.shape, multiples, strict=True)]
    return jnp.pad(array, widths) if any(after for _, after in widths) else array


def _gradients(
    device: ModuleType, interpret: bool, x: Array, kernels: list[Array], gs: list[Array], runs: Runs
) -> list[Array]:
    """The gradients of `x` and of each kernel, from `gs`, those of their products."""
    terms = [(g, [kernel]) for g, kernel in zip(gs, kernels, strict=True)]
    return [
        *device.multiply(terms, runs, transposed=True, interpret=interpret),
        *device.kernel_gradients(x, gs, runs, len(kernels[0]), interpret=interpret),
    ]
