"""The most that the card does: its rate of bfloat16 products, and its memory bandwidth."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch

from benchmarks.harness import OURS, Case, lazy, measure

SIDE = 8192
COPIED_BYTES = 2**30


def _square(seed: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), (SIDE, SIDE), jnp.bfloat16)


def _product() -> Callable[[], Any]:
    return functools.partial(jax.jit(jnp.matmul), _square(0), _square(1))


def _torch_product() -> Callable[[], Any]:
    return functools.partial(torch.matmul, *(torch.from_dlpack(_square(seed)) for seed in (0, 1)))


def _copy() -> Callable[[], Any]:
    """Negates in place, so that queued calls need no memory of their own."""
    x = jax.random.normal(jax.random.key(0), (COPIED_BYTES // 4,))
    negate = jax.jit(jnp.negative, donate_argnums=0)

    def run() -> jax.Array:
        nonlocal x
        x = negate(x)
        return x

    return run


def cases() -> Iterator[Case]:
    products = {OURS: lazy(_product), "torch": lazy(_torch_product)}
    yield Case(f"ceiling: bfloat16 product of side {SIDE}", products, 2e-2, flops=2 * SIDE**3)

    def bandwidth() -> str:
        return f"{2 * COPIED_BYTES / measure(copy)[OURS] / 1e12:.2f} TB/s read and written"

    copy = Case(f"ceiling: copy of {COPIED_BYTES >> 20} MiB", {OURS: lazy(_copy)}, note=bandwidth)
    yield copy
