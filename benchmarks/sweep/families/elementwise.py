"""Activations, arithmetic and dropout."""

from collections.abc import Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.sweep.work import Work, integers, sized, uniform
from ccvjax import layers as L

SMALL, LARGE = (1, 37, 1000), (7, 211, 1000)

# layer, JAX, PyTorch
UNARY = [
    (L.ReLU(), jax.nn.relu, torch.relu),
    (L.LeakyReLU(), jax.nn.leaky_relu, F.leaky_relu),
    (L.Sigmoid(), jax.nn.sigmoid, torch.sigmoid),
    (L.Tanh(), jnp.tanh, torch.tanh),
    (L.Softplus(), jax.nn.softplus, F.softplus),
    (L.Swish(), jax.nn.silu, F.silu),
    (L.GELU(), lambda x: jax.nn.gelu(x, approximate=False), F.gelu),
    (L.Softmax(), jax.nn.softmax, lambda x: x.softmax(-1)),
    (L.Exp(), jnp.exp, torch.exp),
    (L.Sin(), jnp.sin, torch.sin),
    (L.Cos(), jnp.cos, torch.cos),
    (L.ScalarMul(0.3), lambda x: 0.3 * x, lambda x: 0.3 * x),
    (L.Clamp(-0.7, 0.9), lambda x: x.clip(-0.7, 0.9), lambda x: x.clamp(-0.7, 0.9)),
]
POSITIVE = [
    (L.Sqrt(), jnp.sqrt, torch.sqrt),
    (L.Log(), jnp.log, torch.log),
    (L.Pow(1.7), lambda x: x**1.7, lambda x: x**1.7),
]
BINARY = [
    (L.Sum(), jnp.add, torch.add),
    (L.Div(), jnp.divide, torch.div),
    (L.Min(), jnp.minimum, torch.minimum),
    (L.Max(), jnp.maximum, torch.maximum),
    (L.SwishMul(), lambda x, gate: x * jax.nn.silu(gate), lambda x, gate: x * F.silu(gate)),
]
BROADCASTING = [(L.Add(1, -1), jnp.subtract, torch.sub), (L.Mul(), jnp.multiply, torch.mul)]
IN_BFLOAT16 = {"ReLU", "Sigmoid", "Tanh", "Swish", "GELU", "Softmax", "SwishMul", "Add", "Mul"}


def _each(table: list, inputs, **options) -> Iterator[Work]:
    for layer, *peers in table:
        name = type(layer).__name__
        yield from sized(
            name, layer, *peers, inputs(SMALL), inputs(LARGE), name in IN_BFLOAT16, **options
        )


def works() -> Iterator[Work]:
    yield from _each(UNARY, lambda shape: [shape])
    yield from _each(POSITIVE, lambda shape: [uniform(0.5, 2, *shape)])
    yield from _each(BINARY, lambda shape: [shape, uniform(0.5, 2, *shape)])
    yield from _each(BROADCASTING, lambda shape: [shape, (shape[0], 1, shape[2])])
    masked = (
        L.MaskedFill(0, -9.0),
        lambda x, mask: jnp.where(mask == 0, -9.0, x),
        lambda x, mask: x.masked_fill(mask == 0, -9.0),
    )
    yield from _each([masked], lambda shape: [shape, integers(2, 1, *shape[1:])])
    tanh_gelu = L.GELU(tanh=True), jax.nn.gelu, lambda x: F.gelu(x, approximate="tanh")
    yield Work("GELU", *tanh_gelu, [LARGE], "tanh")
    yield Work("Pow", L.Pow(3), lambda x: x**3, lambda x: x**3, [LARGE], "cube")
    for shape, axis in (((200003, 3), -1), ((9, 21, 5003), 1)):
        peers = lambda x, a=axis: jax.nn.softmax(x, a), lambda x, a=axis: x.softmax(a)
        yield Work("Softmax", L.Softmax(axis), *peers, [shape], f"axis {axis}")

    key = jax.random.key(1)
    dropout = (
        L.Dropout(0.2),
        lambda x: nn.Dropout(0.2, deterministic=False).apply({}, x, rngs={"dropout": key}),
        lambda x: F.dropout(x, 0.2),
    )
    # The masks differ, so the contenders agree only on average.
    options = {"compared": lambda x: np.abs(x).mean(), "tolerance": 3e-2}
    yield from _each([dropout], lambda shape: [shape], train=True, **options)
