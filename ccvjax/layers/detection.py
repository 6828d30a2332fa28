"""The layers of object detectors."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ccvjax.layers.base import Layer
from ccvjax.layers.spatial import CHANNELS_LAST, Spatial
from ccvjax.ops.arrays import as_float, widen
from ccvjax.ops.regions.entry import checked_options, is_pyramid, roi_align
from ccvjax.ops.suppression import check_threshold, nms

__all__ = ["NMS", "ROIAlign"]


class ROIAlign(Spatial):
    """Pools each box of a feature map to `output_size` bins, each a mean of bilinear samples.

    Call it as `layer(features, boxes, image_index=None, level=None)`. The arguments are those of
    `ops.roi_align`, but the defaults are ccv's: a box is (x, y, width, height) in fractions of the
    map, and samples off the map are left out of the mean. For torchvision's convention pass
    `box_format="xyxy", outside="zero"`.

    Without `image_index`, N images and boxes `[R, 4]` or `[4]` give max(N, R) results, as in ccv:
    result n is box n mod R on image n mod N. The gradient goes to the features alone.
    """

    output_size: int | tuple[int, int]
    spatial_scale: float | Sequence[float] = 1.0
    sampling_ratio: int | None = None
    aligned: bool = True
    box_format: str = "xywh_relative"
    outside: str = "skip"

    converts_inputs: ClassVar[bool] = False

    def check(self) -> None:
        checked_options(**self._options())
        is_float = self.dtype is None or jnp.issubdtype(self.dtype, jnp.floating)
        self.require(is_float, "dtype", "a floating-point type")

    def forward(
        self,
        features: Array | Sequence[Array],
        boxes: Float[Array, "*box 4"],
        image_index: Int[Array, " box"] | None = None,
        level: Int[Array, "*box"] | None = None,
    ) -> Array:
        maps = [as_float(x) for x in (features if is_pyramid(features) else [features])]
        if any(x.ndim != 4 for x in maps):
            raise ValueError(f"The features need 4 axes, {self.format}.")
        maps = [self.channels_last(x if self.dtype is None else self.cast(x)) for x in maps]
        boxes, images = jnp.atleast_2d(as_float(boxes)), len(maps[0])
        paired = image_index is None and boxes.ndim == 2 and images > 1 and len(boxes) > 0
        if paired:
            count = max(images, len(boxes))
            # Listed by image, each device of several keeps to its own maps.
            turn = jnp.arange(count + -count % images).reshape(-1, images).T % len(boxes)
            if level is not None and jnp.shape(level) != (len(boxes),):
                raise ValueError(f"{len(boxes)} boxes need a level each, got {jnp.shape(level)}.")
            boxes, level = boxes[turn], None if level is None else jnp.asarray(level)[turn]
        pooled = roi_align(maps, boxes, image_index=image_index, level=level, **self._options())
        if paired:
            pooled = pooled.swapaxes(0, 1).reshape(-1, *pooled.shape[2:])[:count]
        return pooled if self.format in CHANNELS_LAST else jnp.moveaxis(pooled, -1, -3)

    def _options(self) -> dict[str, Any]:
        names = (
            "output_size",
            "spatial_scale",
            "sampling_ratio",
            "aligned",
            "box_format",
            "outside",
        )
        return {name: getattr(self, name) for name in names}


class NMS(Layer):
    """Non-maximum suppression of ccv's rows (score, x, y, width, height), `[M, 5]` or `[N, M, 5]`.

    Going down the scores, each survivor suppresses the later boxes whose intersection over union
    with it is at least `iou_threshold` (in torchvision, above it). Gives the surviving rows, best
    first, and their int32 indices. The other slots have the lowest finite score, zeros and index
    −1. Further columns move with their row. A survivor's gradient goes back to where it came from.
    """

    iou_threshold: float

    converts_inputs: ClassVar[bool] = False

    def check(self) -> None:
        check_threshold(self.iou_threshold)

    def forward(
        self, rows: Float[Array, "*image box column"]
    ) -> tuple[Float[Array, "*image box column"], Int[Array, "*image box"]]:
        if rows.ndim not in (2, 3) or rows.shape[-1] < 5:
            raise ValueError(
                "The input needs rows (score, x, y, width, height): [M, 5] or [N, M, 5]."
            )

        def suppress(rows: Array) -> tuple[Array, Array]:
            corner, extent = widen(rows[:, 1:3]), widen(rows[:, 3:5])
            boxes = jnp.hstack([corner, corner + extent])
            indices, valid = nms(boxes, rows[:, 0], self.iou_threshold, len(rows), inclusive=True)
            unused = jnp.zeros(rows.shape[1], rows.dtype).at[0].set(jnp.finfo(rows.dtype).min)
            return jnp.where(valid[:, None], rows[indices], unused), indices

        return (suppress if rows.ndim == 2 else jax.vmap(suppress))(as_float(rows))
