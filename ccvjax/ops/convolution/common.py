"""The plain convolution, and what the tuned ones share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.sharding import varying_like
from ccvjax.ops.windows import Window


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


def tuned(forward: Callable[..., Array], backward: Callable[..., Any], window: Window) -> Any:
    """A convolution from `forward(x, kernel, window)` and `backward(x, kernel, g, window)`."""
    return functools.partial(_run, forward, backward, window)


# Jitted, so that equal layers are traced once and a call outside `jit` compiles once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(forward: Any, backward: Any, window: Window, x: Array, kernel: Array) -> Array:
    return with_gradient(
        functools.partial(plain, window=window),
        lambda x, kernel: (forward(x, kernel, window).astype(x.dtype), None),
        lambda args, _, g: backward(*args, g, window),
    )(x, kernel)


def unfused(fn: Callable[..., Array]) -> Callable[..., Array]:
    """`fn`, kept apart from the loops that make its arguments.

    A loop that ends in a reshape of its last axis is not vectorised.
    """
    return lambda *args: set_xla_metadata(jax.jit(fn)(*args), inlineable="false")


def over_slices(
    fn: Callable[..., tuple[Any, Any]], most: int, x: Array, *others: Array
) -> tuple[Any, Any]:
    """Runs `fn` on at most `most` examples at a time, to keep its scratch space in the cache.

    `fn(x, *others)` gives a result for each example and a sum over them; either may be None. Only
    the sum may depend on `x` if there is one, and an `x` of zeros must add nothing to it.
    """
    count = -(-len(x) // max(most, 1))
    if count <= 1:
        return fn(x, *others)
    size = -(-len(x) // count)
    fn = jax.jit(fn)
    rows, total = jax.eval_shape(fn, *(a[:size] for a in (x, *others)))

    def step(i: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        # The last slice may overlap the one before it, so that one program serves them all.
        start = jnp.minimum(i * size, len(x) - size)
        first, *rest = (lax.dynamic_slice_in_dim(a, start, size) for a in (x, *others))
        if total is not None and len(x) % size:
            seen = lax.broadcasted_iota(jnp.int32, first.shape, 0) < i * size - start
            first = jnp.where(seen, 0, first)
        part, term = fn(first, *rest)
        return (
            None if part is None else lax.dynamic_update_slice_in_dim(carry[0], part, start, 0),
            None if term is None else carry[1] + term,
        )

    # XLA would merge constant fills, and keep them alive from the start of the program.
    anything = lax.stop_gradient((x, *others)[-1].ravel()[0])
    return lax.fori_loop(
        0,
        count,
        step,
        (
            None if rows is None else jnp.full((len(x), *rows.shape[1:]), anything, rows.dtype),
            None if total is None else varying_like(jnp.zeros(total.shape, total.dtype), x),
        ),
    )
