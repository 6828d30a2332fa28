"""Copies tokens to their rows and sums the rows of each token, on a GPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from ccvjax.pallas.launch import gpu_kernel

Ref = Any

# One element for each thread of a warpgroup.
WIDTH_MULTIPLE = 128
_WIDEST = 2048


def spread(
    x: Float[Array, "tokens width"], places: Int[Array, "tokens k"], *, interpret: bool
) -> Float[Array, "rows width"]:
    """Row `places[t, j]` is token t. A token is read once, where a gather reads it k times."""

    def move(x: Ref, rows: Ref, token: Array, places: list[Array]) -> None:
        values = x[token]
        for place in places:
            rows[place] = values

    return _for_each_token("spread_tokens", move, x, places, places.size, interpret)


def collect(
    rows: Float[Array, "rows width"], places: Int[Array, "tokens k"], *, interpret: bool
) -> Float[Array, "tokens width"]:
    """Token t is the sum of the rows `places[t]`."""

    def move(rows: Ref, y: Ref, token: Array, places: list[Array]) -> None:
        parts = [rows[place] for place in places]
        y[token] = functools.reduce(jnp.add, (x.astype(jnp.float32) for x in parts)).astype(y.dtype)

    return _for_each_token("collect_tokens", move, rows, places, len(places), interpret)


def _for_each_token(
    name: str, move: Callable[..., None], source: Array, places: Array, rows: int, interpret: bool
) -> Array:
    width = source.shape[1]
    size = math.gcd(width, _WIDEST)

    def body(source: Ref, places: Ref, target: Ref) -> None:
        token, part = (f(lax.axis_index("piece"), width // size) for f in (lax.div, lax.rem))
        columns = pl.ds(pl.multiple_of(part * size, size), size)
        own = [places[token, choice] for choice in range(places.shape[1])]
        move(source.at[:, columns], target.at[:, columns], token, own)

    return gpu_kernel(
        body,
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct((rows, width), source.dtype),
        grid=(len(places) * width // size,),
        grid_names=("piece",),
        kernel_name=name,
        # No thread reads what another has written.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )(source, places)
