"""GPT-2."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array, Float, Int

from ccvjax import layers as L
from ccvjax.models.blocks import ACTIVATIONS, MLP, Network, SelfAttention
from ccvjax.models.tokens import Cache, Tokens, located


class GPT2(Network):
    """GPT-2: token ids `[batch, length]` → logits `[batch, length, vocab_size]`.

    The defaults give the model of 124 million parameters, without dropout. `hidden` defaults to
    four times the width. The inputs, `tied_head` and `repeat` are as for `Decoder`.
    """

    vocab_size: int = 50257
    width: int = 768
    depth: int = 12
    heads: int = 12
    hidden: int | None = None
    max_length: int = 1024
    activation: str = "gelu_tanh"
    epsilon: float = 1e-5
    tied_head: bool = True
    dropout: float = 0.0
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    repeat: bool = False

    def check(self) -> None:
        self.require_positive("vocab_size", "width", "depth", "heads", "max_length")
        self.require_positive_if_given("hidden")
        self.require(self.width % self.heads == 0, "heads", f"a divisor of the width {self.width}")
        self.require(self.activation in ACTIVATIONS, "activation", f"in {list(ACTIVATIONS)}")

    def forward(
        self,
        ids: Int[Array, "batch length"],
        segment_ids: Any = None,
        positions: Any = None,
        *,
        cache: Cache | None = None,
    ) -> Float[Array, "batch length vocab"]:
        tokens = located(ids, segment_ids, positions, cache)
        is_one_text = segment_ids is None and positions is None and cache is None
        if is_one_text and ids.shape[1] > self.max_length:
            raise ValueError(f"It has positions for at most {self.max_length} tokens.")
        words = L.Embedding(self.vocab_size, self.width, name="embedding")
        places = L.Embedding(self.max_length, self.width, name="positions")
        # Unlike `+`, `Add` sums the gradient of what it broadcasts in float32.
        x = L.Dropout(self.embedding_dropout)(L.Add()(words(tokens.ids), places(tokens.positions)))
        x = self.through_blocks(self._block, [None] * self.depth, self.repeat, x, tokens)
        x = L.LayerNorm(self.epsilon, name="norm")(x if cache is None else x[:, -1:])
        head = words.attend if self.tied_head else L.Dense(self.vocab_size, False, name="head")
        return head(x)

    @nn.nowrap
    def _block(self, _: None, x: Array, tokens: Tokens) -> Array:
        size = self.width // self.heads
        attention = SelfAttention(
            self.heads, self.heads, size, dropout=self.attention_dropout, name="attention"
        )
        mlp = MLP(self.hidden or 4 * self.width, self.activation, name="mlp")
        x += L.Dropout(self.dropout)(attention(L.LayerNorm(self.epsilon, name="norm1")(x), tokens))
        return x + L.Dropout(self.dropout)(mlp(L.LayerNorm(self.epsilon, name="norm2")(x)))
