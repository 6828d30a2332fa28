"""Dropout."""

from jaxtyping import Array

from ccvjax import context
from ccvjax.layers.base import Layer
from ccvjax.ops.arrays import as_float
from ccvjax.ops.pointwise import dropout

__all__ = ["Dropout"]


class Dropout(Layer):
    """In training, 0 with probability `rate` and otherwise `x / (1 − rate)`. In test mode, `x`.

    `entirety=True` draws once for the whole array, batch included.
    """

    rate: float
    entirety: bool = False

    def check(self) -> None:
        self.require_finite("rate")
        self.require(0 <= self.rate <= 1, "rate", "between 0 and 1")

    def forward(self, x: Array) -> Array:
        x = as_float(x)
        if self.rate == 0 or not context.is_training():
            return x
        mask_shape = () if self.entirety else x.shape
        return dropout(x, self.make_rng("dropout"), float(self.rate), mask_shape)
