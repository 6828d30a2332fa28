"""The parts that several networks share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import ccvjax as cx
from ccvjax import layers as L
from ccvjax.layers.dense import together
from ccvjax.models.tokens import Cache, Tokens

ACTIVATIONS: dict[str, Callable[[], cx.Layer]] = {
    "silu": L.Swish,
    "gelu": L.GELU,
    "gelu_tanh": functools.partial(L.GELU, tanh=True),
    "relu": L.ReLU,
}


class Network(cx.Layer):
    """A whole network. `checkpoint=True` recomputes each of its blocks on its own."""

    recomputes_as_a_whole = False
    takes_wide_indices = True

    def __post_init__(self) -> None:
        # A network is a static argument of `jit` in `generate`, so it must be hashable.
        for field in dataclasses.fields(self):
            if isinstance(value := getattr(self, field.name), list | range | np.ndarray):
                object.__setattr__(self, field.name, tuple(value))
        super().__post_init__()

    @nn.nowrap
    def require_positive_if_given(self, *fields: str) -> None:
        self.require_positive(*(field for field in fields if getattr(self, field) is not None))

    @nn.nowrap
    def through_blocks(
        self, block: Callable[..., Array], kinds: Sequence[Any], repeat: bool, *inputs: Any
    ) -> Array:
        """Runs `block(kind, x, *rest)` for each kind, under `blocks/0`, `blocks/1` and so on."""

        def layer(kind: Any, name: str) -> L.Lambda:
            return L.Lambda(functools.partial(block, kind), checkpoint=self.checkpoint, name=name)

        def unrolled(x: Array, *rest: Any) -> Array:
            for index, kind in enumerate(kinds):
                x = layer(kind, str(index))(x, *rest)
            return x

        if not repeat:
            return L.Lambda(unrolled, name="blocks")(*inputs)
        if len(set(kinds)) > 1:
            raise ValueError("repeat=True needs all blocks alike, and this network's differ.")
        one = layer(kinds[0], "unbound").clone(parent=None, name="block")
        return L.Repeat(one, len(kinds), name="blocks")(*inputs)


def require_images(images: Any) -> None:
    if getattr(images, "ndim", 0) != 4:
        raise ValueError("It needs images as [batch, height, width, channels].")
    if images.shape[1] in (1, 3) and images.shape[3] > 4:
        raise ValueError("It needs the channels last: use images.transpose(0, 2, 3, 1).")


class MLP(cx.Layer):
    """`down(activation(up(x)))`, or with `gated=True` `down(activation(gate(x)) · up(x))`."""

    hidden: int
    activation: str
    gated: bool = False
    use_bias: bool = True

    def forward(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        activation = ACTIVATIONS[self.activation]()
        y = L.Dense(self.hidden, self.use_bias, name="up")(x)
        if self.gated:
            y *= activation(L.Dense(self.hidden, self.use_bias, name="gate")(x))
        else:
            y = activation(y)
        return L.Dense(x.shape[-1], self.use_bias, name="down")(y)


class SelfAttention(cx.Layer):
    """Attention with its projections. Given `tokens`, it is causal and stays within documents.

    `norm_epsilon` adds an RMS norm to each head of the queries and keys, and `gated=True`
    multiplies the result by the sigmoid of one more projection.
    """

    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = True
    output_bias: bool = True
    window: int | None = None
    dropout: float = 0.0
    norm_epsilon: float | None = None
    gated: bool = False

    def forward(
        self, x: Float[Array, "batch length width"], tokens: Tokens | None = None
    ) -> Float[Array, "batch length width"]:
        def projected(name: str, heads: int) -> Array:
            return L.Dense(heads * self.head_size, self.qkv_bias, name=name)(x)

        def in_heads(y: Array) -> Array:
            return y.reshape(*x.shape[:2], y.shape[2] // self.head_size, self.head_size)

        # Once, so that the projections read one array.
        x = self.cast(x)
        roles = {"query": self.heads, "key": self.kv_heads, "value": self.kv_heads}
        q, k, v = map(in_heads, together(*map(projected, roles, roles.values())))
        if self.norm_epsilon is not None:
            q = L.RMSNorm(self.norm_epsilon, name="query_norm")(q)
            k = L.RMSNorm(self.norm_epsilon, name="key_norm")(k)
        if tokens and tokens.rotation:
            q, k = tokens.rotation(q), tokens.rotation(k)
        attend = L.Attention(causal=tokens is not None, window=self.window, dropout=self.dropout)
        if tokens and tokens.cache:
            y = self._with_cache(attend, q, k, v, tokens.cache)
        else:
            y = attend(q, k, v, segment_ids=tokens and tokens.documents)
        if self.gated:
            y *= L.Sigmoid()(in_heads(projected("gate", self.heads)))
        return L.Dense(x.shape[-1], self.output_bias, name="output")(jax.lax.collapse(y, 2))

    @nn.nowrap
    def _with_cache(self, attend: L.Attention, q: Array, k: Array, v: Array, cache: Cache) -> Array:
        """Each key head counts as an example, so that its keys lie together in the cache."""
        batch, length, _, size = q.shape

        def apart(x: Array) -> Array:
            x = x.reshape(batch, length, self.kv_heads, -1, size)
            return jax.lax.collapse(x.swapaxes(1, 2), 0, 2)

        def stored(name: str, new: Array) -> Array:
            shape = (len(new), cache.size, 1, size)
            held = self.variable("cache", name, jnp.zeros, shape, new.dtype)
            held.value = jax.lax.dynamic_update_slice_in_dim(held.value, new, cache.filled, 1)
            return held.value

        start = jnp.repeat(cache.start, self.kv_heads)[:, None]
        slots = cache.filled + jnp.arange(length), jnp.arange(cache.size)
        is_text = tuple((x >= start).astype(int) for x in slots)
        k, v = stored("keys", apart(k)), stored("values", apart(v))
        y = attend(apart(q), k, v, segment_ids=is_text, q_offset=cache.filled)
        return y.reshape(batch, self.kv_heads, *y.shape[1:]).swapaxes(1, 2).reshape(q.shape)
