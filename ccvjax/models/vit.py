"""The vision transformer."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from ccvjax import layers as L
from ccvjax.models.blocks import ACTIVATIONS, MLP, Network, SelfAttention, require_images


class ViT(Network):
    """A vision transformer: images `[batch, height, width, channels]` → logits `[batch, classes]`.

    The defaults give ViT-B/16, and `hidden` defaults to four times the width. There is a learned
    position for each patch, so the images keep the size that the parameters were made for.

    The parameters are under `trunk/` and `head/`. With `classes=None` there is no head, and the
    result is the class token. `repeat=True` stacks the blocks and compiles one: see `L.Repeat`.
    """

    classes: int | None = 1000
    width: int = 768
    depth: int = 12
    heads: int = 12
    hidden: int | None = None
    patch: int = 16
    activation: str = "gelu"
    epsilon: float = 1e-6
    qkv_bias: bool = True
    dropout: float = 0.0
    attention_dropout: float = 0.0
    repeat: bool = False

    def check(self) -> None:
        self.require_positive("width", "depth", "heads", "patch")
        self.require_positive_if_given("classes", "hidden")
        self.require(self.width % self.heads == 0, "heads", f"a divisor of the width {self.width}")
        self.require(self.activation in ACTIVATIONS, "activation", f"in {list(ACTIVATIONS)}")

    def forward(
        self, images: Float[Array, "batch height width channel"]
    ) -> Float[Array, "batch classes"]:
        require_images(images)
        x = L.Lambda(self._trunk, name="trunk")(images)
        return x if self.classes is None else L.Dense(self.classes, name="head")(x)

    @nn.nowrap
    def _trunk(self, images: Array) -> Array:
        if images.shape[1] % self.patch or images.shape[2] % self.patch:
            raise ValueError(f"The height and width must be multiples of the patch, {self.patch}.")
        x = L.Conv(self.width, self.patch, self.patch, name="patches")(images)
        # The grid has its two axes, so that an image of another shape cannot pass for this one.
        x = L.Add()(x, L.Parameter(x.shape[1:], 0.02, name="positions")())
        first = L.Parameter((self.width,), 0.02, name="class_token")()
        first += L.Parameter((self.width,), 0.02, name="class_position")()
        x = x.reshape(x.shape[0], x.shape[1] * x.shape[2], self.width)
        # `Add` sums the gradient of what it broadcasts in float32.
        x = jnp.concatenate([L.Add()(jnp.zeros_like(x[:, :1]), first.astype(x.dtype)), x], axis=1)
        x = L.Dropout(self.dropout)(x)
        x = self.through_blocks(self._block, [None] * self.depth, self.repeat, x)
        return L.LayerNorm(self.epsilon, name="norm")(x[:, 0])

    @nn.nowrap
    def _block(self, _: None, x: Array) -> Array:
        attention = SelfAttention(
            self.heads,
            self.heads,
            self.width // self.heads,
            self.qkv_bias,
            dropout=self.attention_dropout,
            name="attention",
        )
        mlp = MLP(self.hidden or 4 * self.width, self.activation, name="mlp")
        x += L.Dropout(self.dropout)(attention(L.LayerNorm(self.epsilon, name="norm1")(x)))
        return x + L.Dropout(self.dropout)(mlp(L.LayerNorm(self.epsilon, name="norm2")(x)))
