"""One decoder for the Llama family."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ccvjax import layers as L
from ccvjax.models.blocks import ACTIVATIONS, MLP, Network, SelfAttention
from ccvjax.models.delta import Delta, DeltaBlock
from ccvjax.models.rotary import Rotary
from ccvjax.models.tokens import Cache, Tokens, located


@dataclasses.dataclass(frozen=True)
class Experts:
    """A `Decoder`'s mixtures of experts: see `L.MixtureOfExperts`.

    They replace the MLP in `layers`, by default in all. `shared_hidden` adds an expert that every
    token takes, behind a sigmoid gate.
    """

    count: int
    hidden: int
    top_k: int = 2
    renormalize: bool = True
    shared_hidden: int | None = None
    balance_weight: float = 0.01
    layers: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.layers is not None:
            object.__setattr__(self, "layers", tuple(self.layers))


class _Kind(NamedTuple):
    window: int | None
    delta: Delta | None
    experts: Experts | None


class Decoder(Network):
    """A Llama-style decoder: token ids `[batch, length]` → logits `[batch, length, vocab_size]`.

    For packed text, pass `segment_ids` too. Each run of equal ids is a document, which sees no
    other and whose positions start at 0, unless `positions` are given. A negative segment id marks
    padding, which may hold any token id and takes no expert.

    `cache` is for `generate`, and gives the last logits only.

    Args:
        hidden: the gated MLP's width, by default four times the model's.
        kv_heads, head_size: by default `heads` and `width / heads`.
        max_length: the longest text that `generate` may produce.
        window: how many keys a query sees, in `window_layers` or else in all.
        qk_norm: an RMS norm on each head of the queries and keys, as in Qwen3.
        gated_attention: a sigmoid gate on attention's result, as in Qwen3-Next.
        experts, delta: what replaces the MLP and attention, and in which layers.
        tied_head: whether the embedding also serves as the output head.
        padding_id: a token whose embedding gets no gradient from being looked up.
        repeat: stacks the blocks, which must be alike, and compiles one. See `L.Repeat`.
    """

    vocab_size: int
    width: int
    depth: int
    heads: int
    hidden: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    max_length: int | None = None
    rotary: Rotary = Rotary()
    window: int | None = None
    window_layers: Sequence[int] | None = None
    qk_norm: bool = False
    gated_attention: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: float = 0.0
    activation: str = "silu"
    epsilon: float = 1e-6
    experts: Experts | None = None
    delta: Delta | None = None
    tied_head: bool = False
    padding_id: int | None = None
    repeat: bool = False

    def check(self) -> None:
        self.require_positive("vocab_size", "width", "depth", "heads")
        self.require_positive_if_given("hidden", "kv_heads", "head_size", "max_length", "window")
        self.require(self.head_size or self.width % self.heads == 0, "heads", "a divisor of width")
        self.require(self.heads % (self.kv_heads or 1) == 0, "kv_heads", "a divisor of heads")
        self.require(isinstance(self.rotary, Rotary), "rotary", "a models.Rotary")
        self.require(isinstance(self.experts, Experts | None), "experts", "a models.Experts")
        self.require(isinstance(self.delta, Delta | None), "delta", "a models.Delta")
        is_id = self.padding_id is None or self.padding_id in range(self.vocab_size)
        self.require(is_id, "padding_id", "a token id")
        known = ["silu"] if self.experts or self.delta else list(ACTIVATIONS)
        self.require(self.activation in known, "activation", f"in {known}")
        self.require(self.window or not self.window_layers, "window", "given with window_layers")
        for field in ("window_layers", "experts", "delta"):
            layers = getattr(getattr(self, field), "layers", getattr(self, field)) or ()
            self.require(set(layers) <= set(range(self.depth)), field, f"in {self.depth} layers")

    def forward(
        self,
        ids: Int[Array, "batch length"],
        segment_ids: Any = None,
        positions: Any = None,
        *,
        cache: Cache | None = None,
    ) -> Float[Array, "batch length vocab"]:
        tokens = located(ids, segment_ids, positions, cache)
        tokens = tokens._replace(rotation=self.rotary.rotation(tokens.positions, self._head_size))
        words = L.Embedding(self.vocab_size, self.width, name="embedding")
        x = words(tokens.ids)
        if self.padding_id is not None:
            x = jnp.where(
                (ids.astype(int) == self.padding_id)[..., None], jax.lax.stop_gradient(x), x
            )
        kinds = [self._kind(layer) for layer in range(self.depth)]
        x = self.through_blocks(self._block, kinds, self.repeat, x, tokens)
        x = L.RMSNorm(self.epsilon, name="norm")(x if cache is None else x[:, -1:])
        head = words.attend if self.tied_head else L.Dense(self.vocab_size, False, name="head")
        return head(x)

    @property
    def _head_size(self) -> int:
        return self.head_size or self.width // self.heads

    @nn.nowrap
    def _kind(self, layer: int) -> _Kind:
        def among(layers: Sequence[int] | None) -> bool:
            return layers is None or layer in layers

        return _Kind(
            self.window if among(self.window_layers) else None,
            self.delta if self.delta and self.delta.replaces(layer) else None,
            self.experts if self.experts and among(self.experts.layers) else None,
        )

    @nn.nowrap
    def _block(self, kind: _Kind, x: Array, tokens: Tokens) -> Array:
        mixer = self._delta(kind.delta) if kind.delta else self._attention(kind.window)
        x += mixer(L.RMSNorm(self.epsilon, name="norm1")(x), tokens)
        normed = L.RMSNorm(self.epsilon, name="norm2")(x)
        if kind.experts:
            return x + _mixture(kind.experts, normed, tokens)
        hidden = self.hidden or 4 * self.width
        return x + MLP(hidden, self.activation, True, self.mlp_bias, name="mlp")(normed)

    @nn.nowrap
    def _attention(self, window: int | None) -> SelfAttention:
        return SelfAttention(
            self.heads,
            self.kv_heads or self.heads,
            self._head_size,
            self.qkv_bias,
            self.output_bias,
            window=window,
            dropout=self.attention_dropout,
            norm_epsilon=self.epsilon if self.qk_norm else None,
            gated=self.gated_attention,
            name="attention",
        )

    @nn.nowrap
    def _delta(self, delta: Delta) -> DeltaBlock:
        heads = delta.heads, delta.key_heads or delta.heads
        sizes = delta.key_size, delta.value_size or delta.key_size
        return DeltaBlock(*heads, *sizes, delta.conv_size, self.epsilon, name="delta")


def _mixture(experts: Experts, x: Array, tokens: Tokens) -> Array:
    y = L.MixtureOfExperts(
        experts.count,
        experts.hidden,
        experts.top_k,
        experts.renormalize,
        experts.balance_weight,
        name="experts",
    )(x, tokens.real)
    if not experts.shared_hidden:
        return y
    shared = MLP(experts.shared_hidden, "silu", gated=True, use_bias=False, name="shared")(x)
    return y + shared * L.Sigmoid()(L.Dense(1, use_bias=False, name="shared_gate")(x))
