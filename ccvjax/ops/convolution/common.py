"""The plain convolution, and what the tuned ones share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import narrow, widen
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.normalize.channels import Rescaling
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.windows import Window

Convolve = Callable[[Array, Array, Window], Array]


def plain(x: Array, kernel: Array, window: Window) -> Array:
    axes = "DHW"[-len(window.size) :]
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=x.shape[-1] // kernel.shape[-2],
    )


class Source(NamedTuple):
    """An input as the array that it is made from, so that no pass has to store the input itself.

    With `rescaling` as `(mean, gain, bias, floor)` for each channel, the input is
    `max((x − mean) · gain + bias, floor)`. Without, it is `x`.
    """

    x: Array
    rescaling: tuple[Array, ...] | None = None

    def read(self) -> Array:
        return self.x if self.rescaling is None else narrow(self.read_wide(), self.x.dtype)

    def read_wide(self) -> Array:
        """The input in at least float32, without being rounded on the way."""
        if self.rescaling is None:
            return widen(self.x)
        *statistics, floor = self.rescaling
        y = Rescaling(widen(self.x), *statistics).run()
        return jnp.maximum(y, floor.astype(y.dtype))


def tuned(forward: Callable[..., Array], backward: Callable[..., Any], window: Window) -> Any:
    """A function of `x, kernel, *source`, where the optional `source` equals `x`.

    It runs `forward(source, kernel, window)` and `backward(source, kernel, g, window)`.
    """
    return functools.partial(_run, forward, backward, window)


# Jitted, so that equal layers are traced once and a call outside `jit` compiles once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(forward: Any, backward: Any, window: Window, *args: Any) -> Array:
    def forward_pass(x: Array, kernel: Array, *source: Any) -> tuple[Array, None]:
        # With `narrow`, XLA would repeat the pass for each reader, and store its taps for them.
        return forward(Source(*source or [x]), kernel, window).astype(x.dtype), None

    def backward_pass(args: Args, _: None, g: Array) -> Args:
        x, kernel, *source = args
        # Without the barrier, XLA would keep the input that the forward pass read.
        again = Source(source[0], lax.optimization_barrier(source[1])) if source else Source(x)
        to_x, to_kernel = backward(again, kernel, g, window)
        return narrow(to_x, x.dtype), to_kernel, *jax.tree.map(lambda _: None, source)

    return with_gradient(reference(window), forward_pass, backward_pass)(*args)


def reference(window: Window) -> Callable[..., Array]:
    return lambda x, kernel, *source: plain(x, kernel, window)


def over_slices(
    fn: Callable[..., tuple[Any, Any]], wanted: int, source: Source, *others: Array
) -> tuple[Any, Any]:
    """Runs `fn` on about `wanted` examples at a time, to keep its scratch space in the cache.

    `fn(x, *others)` gives a result for each example and a sum over them; either may be None. If
    there is a sum, only it may depend on `x`, and an `x` of zeros must add nothing to it.
    """
    arrays, batch = (source.x, *others), len(source.x)
    if batch <= max(2 * wanted, 1):
        return fn(source.read(), *others)
    # The size near the one wanted whose slices overlap least.
    sizes = range(max(2 * wanted // 3, 1), max(3 * wanted // 2, 1) + 1)
    size = min(sizes, key=lambda n: (-batch % n > batch // 32, abs(n - wanted)))
    count = -(-batch // size)
    fn = jax.jit(fn)
    rows, total = jax.eval_shape(fn, *(a[:size] for a in arrays))

    def step(i: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        # The last slice may overlap the one before it, so that one program serves them all.
        start = jnp.minimum(i * size, batch - size)
        x, *rest = (lax.dynamic_slice_in_dim(_bits(a), start, size).view(a.dtype) for a in arrays)
        x = source._replace(x=x).read()
        if total is not None and batch % size:
            x = jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 0) < i * size - start, 0, x)
        part, term = fn(x, *rest)
        if part is not None:
            part = lax.dynamic_update_slice_in_dim(carry[0], _bits(part), start, 0)
        return part, None if term is None else carry[1] + term

    # XLA would merge constant fills, and keep them alive from the start of the program.
    anything = arrays[-1].ravel()[0]
    first = (
        None if rows is None else _bits(jnp.full((batch, *rows.shape[1:]), anything, rows.dtype)),
        None if total is None else jnp.zeros(total.shape, total.dtype),
    )
    stacked, summed = lax.fori_loop(0, count, step, varying_like(first, arrays))
    return None if rows is None else stacked.view(rows.dtype), summed


def _bits(x: Array) -> Array:
    """`x`, or the bits of a narrow float. XLA would convert all of those to slice a few."""
    return x.view(jnp.uint16) if x.dtype.itemsize == 2 else x
