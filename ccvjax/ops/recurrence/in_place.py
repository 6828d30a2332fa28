"""One direction of an LSTM layer with one product in each step, and one buffer for all gates.

The buffer first holds the inputs' share of every step, from one large product. The forward loop
overwrites it with the gates, and the backward loop with their gradients, from which three more
large products give the gradients of the inputs and of both kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ccvjax.ops.arrays import narrow
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.loops import read, write
from ccvjax.ops.products import summed_outer_products, wide_matmul
from ccvjax.ops.recurrence.reference import by_step
from ccvjax.ops.sharding import varying_like


def in_place(reverse: bool) -> Callable[..., Any]:
    """A function that equals `by_step`."""
    return with_gradient(
        functools.partial(by_step, reverse=reverse),
        functools.partial(_forward, reverse=reverse),
        functools.partial(_backward, reverse=reverse),
        lambda *args: _forward(*args, reverse=reverse, keeps_gates=False)[0],
    )


def _forward(*args: Any, reverse: bool, keeps_gates: bool = True) -> tuple[Any, Any]:
    x, real, h, c, input_kernel, hidden_kernel, bias, projection = args
    steps, hidden = x.shape[1], c.shape[1]
    hidden_kernel = hidden_kernel.astype(x.dtype)
    # σ(z) is tanh(z / 2) / 2 + 1 / 2, so one pass serves all four gates.
    half = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), hidden)
    # These gates keep `c`, and have no gradient.
    idle = np.repeat(np.array([0, 1, 0, 0], np.float32), hidden)

    def step(count: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        gates, cells, y, h, c = carry
        t = steps - 1 - count if reverse else count
        active = jnp.tanh(
            (read(gates, t) + wide_matmul(narrow(h, x.dtype), hidden_kernel) + bias) * half
        )
        active = _where_real(real, t, active * half + (1 - half), idle)
        if keeps_gates:
            gates, cells = write(gates, active, t), write(cells, c, t)
            active = read(gates, t)
        i, f, g, o = jnp.split(active, 4, axis=1)
        c = f * c + i * g
        output = o * jnp.tanh(c)
        h = _where_real(
            real,
            t,
            output if projection is None else wide_matmul(output.astype(x.dtype), projection),
            h,
        )
        return gates, cells, write(y, h, t), h, c

    gates = wide_matmul(x.swapaxes(0, 1), input_kernel)
    # XLA would convert a whole bfloat16 buffer for each write to it.
    buffers = gates, jnp.zeros((steps, *c.shape), c.dtype), jnp.zeros((steps, *h.shape), h.dtype)
    gates, cells, y, h, c = lax.fori_loop(0, steps, step, varying_like((*buffers, h, c), args))
    y = narrow(y, x.dtype)
    return (y.swapaxes(0, 1), h, c), (gates, cells, y)


def _backward(args: Args, residuals: Any, cotangent: Any, *, reverse: bool) -> Args:
    x, real, first_h, first_c, input_kernel, hidden_kernel, _, projection = args
    gates, cells, y = residuals
    steps, dy = x.shape[1], cotangent[0].swapaxes(0, 1).astype(first_c.dtype)
    back = hidden_kernel.astype(x.dtype).T

    def time(count: Array | int) -> Array:
        return jnp.clip(count if reverse else steps - 1 - count, 0, steps - 1)

    def step(count: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        gates, dy, current, dh, dc = carry
        t = time(count)
        i, f, g, o = jnp.split(current, 4, axis=1)
        earlier = read(cells, t)
        squashed = jnp.tanh(f * earlier + i * g)
        dh = d_output = dh + read(dy, t)
        if projection is not None:
            dy, d_output = write(dy, dh, t), wide_matmul(dh.astype(x.dtype), projection.T)
        dc = dc + d_output * o * (1 - squashed * squashed)
        each = [
            dc * g * i * (1 - i),
            dc * earlier * f * (1 - f),
            dc * i * (1 - g * g),
            d_output * squashed * o * (1 - o),
        ]
        d_gates = jnp.concatenate(each, axis=1)
        gates = write(gates, d_gates, t)
        dh = _where_real(real, t, wide_matmul(narrow(d_gates, x.dtype), back), dh)
        # Reading ahead, after the write, is what lets XLA update the buffer without a copy.
        return gates, dy, read(gates, time(count + 1)), dh, dc * f

    first = varying_like((gates, dy, read(gates, time(0)), *cotangent[1:]), args, cotangent)
    d_gates, dy, _, dh, dc = lax.fori_loop(0, steps, step, first)
    d_projection = None
    if projection is not None:
        i, f, g, o = jnp.split(gates, 4, axis=2)
        d_projection = summed_outer_products((o * jnp.tanh(f * cells + i * g)).astype(x.dtype), dy)
    start = first_h[None].astype(y.dtype)
    earlier_h = jnp.concatenate([y[1:], start] if reverse else [start, y[:-1]])
    # Always 1, but known only after the loop. Without it XLA would transpose both inputs early,
    # and keep the copies alive throughout.
    one = (jnp.isnan(dc[0, 0]) | (dc[0, 0] <= jnp.inf)).astype(x.dtype)
    return (
        wide_matmul(narrow(d_gates, x.dtype), input_kernel.T).swapaxes(0, 1),
        None,
        dh,
        dc,
        summed_outer_products(x.swapaxes(0, 1) * one, d_gates),
        summed_outer_products(earlier_h * one, d_gates),
        d_gates.sum((0, 1)),
        d_projection,
    )


def _where_real(real: Array | None, t: Array, value: Array, otherwise: Any) -> Array:
    return value if real is None else jnp.where(read(real.T, t)[:, None], value, otherwise)
