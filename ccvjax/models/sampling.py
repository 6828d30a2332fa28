"""Picks the next token from logits."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ccvjax.layers.arguments import is_integer


class Sampler(NamedTuple):
    """Every setting is an array, so that changing one compiles nothing. ∞ turns a cut off."""

    key: Array
    temperature: Any
    top_k: Any
    top_p: Any

    @staticmethod
    def checked(temperature: Any, top_k: Any, top_p: Any, key: Any) -> "Sampler":
        def within(x: Any, most: float) -> bool:
            return isinstance(x, numbers.Real) and 0 <= float(x) <= most and math.isfinite(x)

        if temperature is not None and not within(temperature, math.inf):
            raise ValueError(f"temperature must be a number from 0, got {temperature!r}.")
        if top_k is not None and not (is_integer(top_k) and top_k > 0):
            raise ValueError(f"top_k must be a positive integer, got {top_k!r}.")
        if top_p is not None and not (within(top_p, 1) and top_p > 0):
            raise ValueError(f"top_p must be in (0, 1], got {top_p!r}.")
        if temperature is None:
            temperature = 0 if top_k is None and top_p is None else 1
        if not temperature:
            key = jax.random.key(0)
        elif not hasattr(key, "dtype"):
            raise TypeError(f"Sampling needs a key such as key=jax.random.key(0), got {key!r}.")
        elif not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
        settings = (temperature, top_k or math.inf, math.inf if top_p in (None, 1) else top_p)
        return Sampler(key, *map(np.float32, settings))

    def pick(self, logits: Float[Array, "batch vocab"], step: Array) -> Int[Array, " batch"]:
        def drawn(x: Array) -> Array:
            x = (x - x.max(-1, keepdims=True)) / self.temperature
            x = _cut(x, jnp.ones_like(x), self.top_k)
            x = _cut(x, jax.nn.softmax(x), self.top_p)
            return jax.random.categorical(jax.random.fold_in(self.key, step), x)

        logits = logits.astype(jnp.float32)
        return lax.cond(self.temperature > 0, drawn, lambda x: x.argmax(-1), logits).astype("int32")


def _cut(logits: Float[Array, "batch vocab"], weights: Array, enough: Array) -> Array:
    """Keeps the fewest top logits, and their ties, whose weights reach `enough`. The top one is 0.

    It finds the bound one bit at a time: 31 sums cost a CPU far less than sorting a vocabulary.
    """
    # The bits of a float that is not negative rise with its value.
    gaps = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def one_bit(index: Array, bound: Array) -> Array:
        higher = bound | jnp.left_shift(1, 30 - index).astype(jnp.int32)
        reached = jnp.where(gaps < higher, weights, 0).sum(-1, keepdims=True) >= enough
        return jnp.where(reached, bound, higher)

    def cut() -> Array:
        bound = lax.fori_loop(0, 31, one_bit, jnp.zeros_like(gaps[:, :1]))
        return jnp.where(gaps <= bound, logits, -jnp.inf)

    return lax.cond(enough < jnp.inf, cut, lambda: logits)
