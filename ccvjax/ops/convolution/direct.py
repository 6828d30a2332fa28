"""Any ungrouped convolution as matrix products, in the forms that XLA runs well on the CPU."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.convolution.common import Source, over_slices, plain, tuned, unfused
from ccvjax.ops.dispatch import Lowering, unless_cpu
from ccvjax.ops.windows import Window, pad_spatial, unit_window

# The elements of the patches that are held at one time.
SLICE = 2**20
# Below this many channels, the products of one pixel are too short to fill a vector.
FEW_CHANNELS = 8
# The elements of a product's result up to which memory, not arithmetic, limits it.
NARROW_PRODUCT = 2048


def lowering(x: Array, kernel: Array, window: Window) -> Lowering:
    name = "matrix product" if math.prod(window.size) == 1 else "patches"
    cannot = None if kernel.shape[-2] == x.shape[-1] else "it is for one group"
    run = tuned(_forward, _backward, window)
    return Lowering("xla", name, run, cannot=cannot, slower=unless_cpu())


def _forward(source: Source, kernel: Array, window: Window) -> Array:
    x, (inputs, features) = source.read(), kernel.shape[-2:]
    if math.prod(window.size) == 1:
        (pixels,) = window.taps(x)
        y = unfused(jnp.matmul)(pixels.reshape(-1, inputs), kernel.reshape(inputs, features))
        return y.reshape(*pixels.shape[:-1], features)
    if not _is_narrow(x, window):
        return unfused(functools.partial(plain, window=window))(x, kernel)
    # A row of the window is one run of memory, so it can count as a longer row of one channel.
    x = pad_spatial(x, window.padding)
    kernel = kernel.reshape(*window.size[:-1], -1, 1, features)
    strides = (*window.strides[:-1], window.strides[-1] * inputs)
    rows = Window(kernel.shape[:-2], strides, ((0, 0),) * len(strides), window.dilation)
    return unfused(functools.partial(plain, window=rows))(x.reshape(*x.shape[:-2], -1, 1), kernel)


def _is_narrow(x: Array, window: Window) -> bool:
    return x.shape[-1] < FEW_CHANNELS and window.dilation[-1] == 1


def _backward(source: Source, kernel: Array, g: Array, window: Window) -> tuple[Array, Array]:
    x = source.read()
    if math.prod(window.size) == 1:
        pixels, scatter = jax.vjp(lambda x: window.taps(x)[0], x)
        (to_x,) = scatter(_forward(Source(g), kernel.mT, unit_window(len(window.size))))
        return to_x, _summed_outer_products(pixels, g, x.ndim - 1).reshape(kernel.shape)
    (to_x,) = jax.linear_transpose(lambda x: plain(x, kernel, window), x)(g)
    if _is_narrow(x, window):
        return to_x, _narrow_kernel_gradient(x, g, window).reshape(kernel.shape)
    return to_x, _kernel_gradient(source, g, window).reshape(kernel.shape)


def _kernel_gradient(source: Source, g: Array, window: Window) -> Array:
    def of_slice(x: Array, g: Array) -> tuple[None, Array]:
        return None, _summed_outer_products(g, window.patches(x), g.ndim - 1)

    # Each slice also adds to the whole kernel, so it needs enough pixels to pay for that.
    pixels = max(SLICE // (math.prod(window.size) * source.x.shape[-1]), 4 * g.shape[-1])
    return over_slices(of_slice, pixels // math.prod(g.shape[1:-1]), source, g)[1].T


def _narrow_kernel_gradient(x: Array, g: Array, window: Window) -> Array:
    """Gathers patches along all axes but the last, and slides `g` over them along that one."""
    columns = window._replace(size=(*window.size[:-1], 1), strides=(*window.strides[:-1], 1))
    depth = math.prod(columns.size) * x.shape[-1]

    def slide(patches: Array, g: Array) -> Array:
        g = g.reshape(-1, g.shape[-2], 1, g.shape[-1])
        over = unit_window(2)._replace(size=g.shape[:2], dilation=(1, window.strides[-1] * depth))
        return plain(patches.reshape(1, len(g), -1, 1), g, over)

    sums = unfused(slide)(columns.patches(x), g)
    sums = sums[0, 0, : window.size[-1] * depth]
    return sums.reshape(window.size[-1], -1, x.shape[-1], g.shape[-1]).swapaxes(0, 1)


def _summed_outer_products(a: Array, b: Array, axes: int) -> Float[Array, "m n"]:
    """The sum over the first `axes` axes of `a ⊗ b`, each flattened over its other axes."""

    def multiply(a: Array, b: Array) -> Array:
        a, b = (v.reshape(math.prod(v.shape[:axes]), -1) for v in (a, b))
        # XLA folds a transpose into a product of half the speed, which pays only for a narrow one.
        left = a.T if a.shape[1] * b.shape[1] <= NARROW_PRODUCT else lax.optimization_barrier(a.T)
        return jnp.matmul(left, b, preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))

    return unfused(multiply)(a, b)
