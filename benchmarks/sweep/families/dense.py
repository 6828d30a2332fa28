"""Matrix products."""

from collections.abc import Iterator

import jax.numpy as jnp
import torch
import torch.nn.functional as F

from benchmarks.sweep.work import Work, sized
from ccvjax import layers as L


def _dense(features: int, small: tuple[int, ...], large: tuple[int, ...]) -> Iterator[Work]:
    return sized(
        "Dense",
        L.Dense(features),
        lambda x, kernel, bias: x @ kernel + bias,
        lambda x, kernel, bias: F.linear(x, kernel.T, bias),
        [small],
        [large],
        bfloat16=True,
        note=f"to {features}",
        orders={"kernel": (1, 0)},
    )


def works() -> Iterator[Work]:
    yield from _dense(1000, (1, 301), (5, 131, 520))
    yield from _dense(3, (37, 1000), (9001, 200))
    small, large = [(3, 37, 50), (3, 50, 41)], [(6, 301, 200), (6, 200, 333)]
    yield from sized("Matmul", L.Matmul(), jnp.matmul, torch.matmul, small, large, bfloat16=True)
