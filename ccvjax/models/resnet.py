"""Residual networks."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array, Float

import ccvjax as cx
from ccvjax import layers as L
from ccvjax.models.blocks import Network, require_images


class ResNet(Network):
    """A residual network: images `[batch, height, width, channels]` → logits `[batch, classes]`.

    Stage i has `depths[i]` blocks of `widths[i]` channels, and all stages but the first halve the
    image. The defaults give ResNet-18. `bottlenecks` has each stage's inner width and selects the
    block of three convolutions, whose middle one has `groups` and the stride. `stem` has the widths
    of one 7×7 convolution or of several 3×3 ones. `pooled_shortcuts=True` averages where a shortcut
    would skip pixels, as in ResNet-D.

    The parameters are under `trunk/` and `head/`, so `trainable="head/*"` freezes the trunk. With
    `classes=None` there is no head, and the result is the pooled features.
    """

    classes: int | None = 1000
    depths: Sequence[int] = (2, 2, 2, 2)
    widths: Sequence[int] = (64, 128, 256, 512)
    bottlenecks: Sequence[int] | None = None
    groups: int = 1
    stem: Sequence[int] = (64,)
    pooled_shortcuts: bool = False

    def check(self) -> None:
        stages = len(self.depths)
        self.require(min(self.depths, default=0) > 0, "depths", "a list of positive counts")
        self.require(len(self.widths) == stages, "widths", f"{stages} sizes, one for each stage")
        self.require(len(self.stem), "stem", "one or more widths")
        self.require_positive_if_given("classes")
        if self.bottlenecks is None:
            self.require(self.groups == 1, "groups", "1 without bottlenecks")
        else:
            self.require(len(self.bottlenecks) == stages, "bottlenecks", f"{stages} sizes")

    def forward(
        self, images: Float[Array, "batch height width channel"]
    ) -> Float[Array, "batch classes"]:
        require_images(images)
        x = L.Lambda(self._trunk, name="trunk")(images)
        x = L.AvgPool(None)(x)[:, 0, 0]
        return x if self.classes is None else L.Dense(self.classes, name="head")(x)

    @nn.nowrap
    def _trunk(self, x: Array) -> Array:
        size = 7 if len(self.stem) == 1 else 3
        for index, width in enumerate(self.stem):
            x = L.ReLU()(ConvNorm(width, size, 1 if index else 2, name=f"stem{index}")(x))
        x = L.MaxPool(3, 2, padding=1)(x)
        for stage, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True)):
            for index in range(depth):
                x = ResidualBlock(
                    width,
                    stride=2 if stage and not index else 1,
                    bottleneck=None if self.bottlenecks is None else self.bottlenecks[stage],
                    groups=self.groups,
                    pooled_shortcut=self.pooled_shortcuts,
                    checkpoint=self.checkpoint,
                    name=f"stage{stage + 1}_{index}",
                )(x)
        return x


class ResidualBlock(cx.Layer):
    width: int
    stride: int
    bottleneck: int | None
    groups: int
    pooled_shortcut: bool

    def forward(self, x: Array) -> Array:
        units: list[tuple[int, ...]]
        if self.bottleneck is None:
            units = [(self.width, 3, self.stride), (self.width, 3)]
        else:
            middle = (self.bottleneck, 3, self.stride, self.groups)
            units = [(self.bottleneck, 1), middle, (self.width, 1)]
        y = x
        for index, unit in enumerate(units):
            y = ConvNorm(*unit, name=f"unit{index}")(L.ReLU()(y) if index else y)
        if self.stride > 1 and self.pooled_shortcut:
            x = ConvNorm(self.width, 1, name="shortcut")(L.AvgPool(self.stride, padding="same")(x))
        elif self.stride > 1 or x.shape[-1] != self.width:
            x = ConvNorm(self.width, 1, self.stride, name="shortcut")(x)
        return L.ReLU()(x + y)


class ConvNorm(cx.Layer):
    width: int
    size: int
    stride: int = 1
    groups: int = 1

    def forward(self, x: Array) -> Array:
        padding = self.size // 2
        conv = L.Conv(
            self.width,
            self.size,
            self.stride,
            padding,
            groups=self.groups,
            use_bias=False,
            name="conv",
        )
        return L.BatchNorm(name="norm")(conv(x))
