"""The gated delta rule in bfloat16, at the sizes of large language models."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import ccvjax as cx
from benchmarks.harness import OURS, Case, lazy
from ccvjax import ops


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def tokens(batch: int, time: int, key_heads: int, heads: int, size: int) -> list[jax.Array]:
    """A cotangent, then q, k, v, decay and beta."""
    keys = iter(jax.random.split(jax.random.key(0), 6))
    q, k = (jax.random.normal(next(keys), (batch, time, key_heads, size)) for _ in range(2))
    q, k = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v, cotangent = (jax.random.normal(next(keys), (batch, time, heads, size)) for _ in range(2))
    decay, beta = (jax.random.uniform(next(keys), (batch, time, heads)) for _ in range(2))
    return [x.astype(jnp.bfloat16) for x in (cotangent, q, k, v)] + [-0.1 * decay, beta]


def delta_case(
    batch: int, time: int, key_heads: int, heads: int, size: int, backward: bool
) -> Case:
    def contender(backend: str) -> Callable[[], Any]:
        def step(cotangent: Any, *args: Any) -> Any:
            with cx.backend(backend):
                y, pull_back = jax.vjp(lambda *xs: ops.gated_delta(*xs)[0], *args)
            return (y, *pull_back(cotangent)) if backward else y

        return functools.partial(jax.jit(step), *tokens(batch, time, key_heads, heads, size))

    name = (
        f"gated_delta {'forward+backward' if backward else 'forward only'}, {batch}x{time}, "
        f"{key_heads} key heads and {heads} value heads of {size}"
    )
    contenders = {
        OURS: lazy(lambda: contender("pallas")),
        "our XLA lowering": lazy(lambda: contender("xla")),
    }
    return Case(name, contenders, 2e-2)


def cases() -> Iterator[Case]:
    for shape in ((1, 8192, 16, 32, 128), (8, 2048, 16, 16, 64), (1, 500, 4, 4, 128)):
        for backward in (False, True):
            yield delta_case(*shape, backward)
