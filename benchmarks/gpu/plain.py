"""Operations that have a form for CPUs, against what a user would write in JAX or Flax."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.harness import OURS, Case, lazy
from ccvjax import layers as L
from ccvjax import ops

Function = Callable[..., Any]

IMAGES, ROWS = (64, 56, 56, 256), (32768, 4096)


def case(
    name: str, ours: Function, plain: Function, *shapes: tuple[int, ...], backward: bool = True
) -> Case:
    """The first argument is in bfloat16, and the others are float32 parameters."""

    def contender(function: Function) -> Callable[[], Any]:
        def passes(cotangent: Any, *args: Any) -> Any:
            y, pull_back = jax.vjp(function, *args)
            return y, pull_back(cotangent)

        x, *parameters = (
            jax.random.normal(jax.random.key(seed), shape) for seed, shape in enumerate(shapes)
        )
        args = [x.astype(jnp.bfloat16), *parameters]
        if not backward:
            return functools.partial(jax.jit(function), *args)
        like = jax.eval_shape(function, *args)
        cotangent = jax.random.normal(jax.random.key(9), like.shape, like.dtype)
        return functools.partial(jax.jit(passes), cotangent, *args)

    contenders = {OURS: lazy(lambda: contender(ours)), "JAX": lazy(lambda: contender(plain))}
    passes = "forward+backward" if backward else "forward only"
    return Case(f"{name} {passes}, {'x'.join(map(str, shapes[0]))}", contenders, 5e-2)


def group_norm(x: Any, scale: Any, bias: Any) -> Any:
    return nn.GroupNorm(dtype=x.dtype).apply({"params": {"scale": scale, "bias": bias}}, x)


def layer_norm(x: Any, scale: Any, bias: Any) -> Any:
    return nn.LayerNorm(1e-5, dtype=x.dtype).apply({"params": {"scale": scale, "bias": bias}}, x)


def rms_norm(x: Any, scale: Any) -> Any:
    return nn.RMSNorm(1e-5, dtype=x.dtype).apply({"params": {"scale": scale}}, x)


def hadamard(x: Any) -> Any:
    index = jnp.arange(x.shape[-1])
    return x @ (1 - 2 * (lax.population_count(index[:, None] & index) % 2)).astype(x.dtype)


def cases() -> Iterator[Case]:
    for rows, width in ((131072, 768), ROWS):
        yield case("layer_norm", ops.layer_norm, layer_norm, (rows, width), (width,), (width,))
        yield case("rms_norm", ops.rms_norm, rms_norm, (rows, width), (width,))
    yield case(
        "group_norm",
        functools.partial(ops.group_norm, groups=32),
        group_norm,
        IMAGES,
        IMAGES[-1:],
        IMAGES[-1:],
    )
    yield case(
        "avg_pool 3x3",
        lambda x: ops.avg_pool(x, 3, strides=2),
        lambda x: nn.avg_pool(x, (3, 3), (2, 2)),
        IMAGES,
    )
    for method in ("nearest", "bilinear"):
        yield case(
            f"upsample {method}",
            functools.partial(ops.upsample, size=(112, 112), method=method),
            functools.partial(jax.image.resize, shape=(16, 112, 112, 256), method=method),
            (16, 56, 56, 256),
        )
    yield case(
        "argmax",
        functools.partial(L.Argmax(-1).apply, {}),
        functools.partial(jnp.argmax, axis=-1, keepdims=True),
        ROWS,
        backward=False,
    )
    yield case(
        "partition, top 16",
        lambda x: ops.partition(x, 16, descending=True)[0],
        lambda x: lax.top_k(x, 16)[0],
        (4096, 4096),
        backward=False,
    )
    for shape in ((262144, 256), (65536, 1024), (16384, 4096)):
        yield case("Hadamard", ops.walsh_hadamard_transform, hadamard, shape, backward=False)
