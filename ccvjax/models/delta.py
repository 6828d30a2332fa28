"""The gated delta block, which stands in for attention with a state of fixed size."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import ccvjax as cx
from ccvjax import layers as L
from ccvjax.models.tokens import Tokens


@dataclasses.dataclass(frozen=True)
class Delta:
    """A `Decoder`'s gated delta blocks, as in Qwen3-Next.

    They replace attention in `layers`, by default in three layers of every four. `key_heads` and
    `value_size` default to `heads` and `key_size`.
    """

    heads: int
    key_size: int
    key_heads: int | None = None
    value_size: int | None = None
    conv_size: int = 4
    layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.layers is not None:
            object.__setattr__(self, "layers", tuple(self.layers))

    def replaces(self, layer: int) -> bool:
        return layer % 4 != 3 if self.layers is None else layer in self.layers


class DeltaBlock(cx.Layer):
    """Projections, a short causal convolution, `L.GatedDelta` and a gated norm."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    conv_size: int
    epsilon: float

    def check(self) -> None:
        self.require_positive("heads", "key_heads", "key_size", "value_size", "conv_size")

    def forward(
        self, x: Float[Array, "batch length width"], tokens: Tokens
    ) -> Float[Array, "batch length width"]:
        def projected(name: str, features: int) -> Array:
            return L.Dense(features, use_bias=False, name=name)(x)

        def in_heads(y: Array, heads: int) -> Array:
            return y.reshape(*x.shape[:2], heads, y.shape[-1] // heads)

        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        mixed = L.Swish()(self._convolved(projected("qkv", 2 * keys + values), tokens))
        q, k, v = jnp.split(mixed, (keys, 2 * keys), axis=-1)
        q, k = (_unit_length(in_heads(y, self.key_heads)) for y in (q, k))

        beta = L.Sigmoid()(projected("beta", self.heads).astype(jnp.float32))
        rate = jnp.exp(self.weight("log_rate", _log_rates, (self.heads,)).astype(jnp.float32))
        step = projected("step", self.heads).astype(jnp.float32)
        step += self.weight("step_bias", nn.initializers.constant(-4), (self.heads,))
        # A document starts by forgetting the one before it.
        decay = jnp.where(tokens.preceding[..., None] == 0, -jnp.inf, -rate * L.Softplus()(step))

        state = self.get_variable("cache", "state") if tokens.cache else None
        q, v = q * self.key_size**-0.5, in_heads(v, self.heads)
        y, state = L.GatedDelta()(q, k, v, decay, beta, state)
        if tokens.cache:
            self.put_variable("cache", "state", state)
        gate = in_heads(projected("gate", values), self.heads)
        y = L.RMSNormGated(self.epsilon, name="norm")(y, gate)
        return L.Dense(x.shape[-1], use_bias=False, name="output")(jax.lax.collapse(y, 2))

    @nn.nowrap
    def _convolved(self, x: Array, tokens: Tokens) -> Array:
        """A depthwise convolution by hand, since no tap may reach into an earlier document."""
        batch, length, width = x.shape
        init = nn.initializers.normal(self.conv_size**-0.5)
        taps = self.weight("taps", init, (self.conv_size, width)).astype(jnp.float32)
        earlier = jnp.zeros((batch, self.conv_size - 1, width), x.dtype)
        if tokens.cache:
            earlier = self.get_variable("cache", "recent", earlier)
        whole = jnp.concatenate([earlier, x], axis=1)
        if tokens.cache:
            self.put_variable("cache", "recent", whole[:, length:])
        y = x * taps[-1]
        for back in range(1, self.conv_size):
            shifted = whole[:, self.conv_size - 1 - back : -back]
            y += jnp.where(tokens.preceding[..., None] >= back, shifted, 0) * taps[-1 - back]
        return y.astype(x.dtype)


def _unit_length(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _log_rates(key: Array, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    return jnp.log(jax.random.uniform(key, shape, dtype, 1, 16))
