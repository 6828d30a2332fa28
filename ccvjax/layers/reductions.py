"""Reductions. As in ccv, a reduced axis stays, with size 1."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ccvjax.layers.base import Layer
from ccvjax.layers.operands import rounded_once
from ccvjax.ops.arrays import as_float
from ccvjax.ops.extremes import place_of
from ccvjax.ops.normalize.entry import Axes, sorted_axes

__all__ = ["Argmax", "Argmin", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceNorm2", "ReduceSum"]


class Reduction(Layer):
    axis: Axes = -1
    keepdims: bool = True

    def check(self) -> None:
        self.require(np.unique(self.axis).size == np.size(self.axis), "axis", "free of repeats")

    @nn.nowrap
    def over(self, x: Array, empty_is_fine: bool = False) -> dict[str, Any]:
        """The arguments that make a NumPy reduction of `x` this layer's."""
        axes = sorted_axes(self.axis, x.ndim)
        if not empty_is_fine and any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"It needs at least one element along axis {self.axis}.")
        return {"axis": axes, "keepdims": self.keepdims}


class ReduceSum(Reduction):
    """The sum over one or more axes, accumulated in at least float32."""

    def forward(self, x: Array) -> Array:
        return rounded_once(lambda x: x.sum(**self.over(x, empty_is_fine=True)), x)


class ReduceMean(Reduction):
    """The mean over one or more axes, accumulated in at least float32."""

    def forward(self, x: Array) -> Array:
        return rounded_once(lambda x: x.mean(**self.over(x)), x)


class ReduceMax(Reduction):
    """The maximum over one or more axes. Ties share the gradient; in ccv each gets all of it."""

    def forward(self, x: Array) -> Array:
        return x.max(**self.over(x))


class ReduceMin(Reduction):
    """The minimum over one or more axes. Ties are as in `ReduceMax`."""

    def forward(self, x: Array) -> Array:
        return x.min(**self.over(x))


class ReduceNorm2(Reduction):
    """`√Σx²` over one or more axes. The gradient of a zero norm is 0, where ccv's is NaN."""

    def forward(self, x: Array) -> Array:
        def norm(x: Array) -> Array:
            total = jnp.square(x).sum(**self.over(x, empty_is_fine=True))
            return jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))

        return rounded_once(norm, as_float(x))


class IndexReduction(Reduction):
    axis: int = -1

    @nn.nowrap
    def locate(self, reduce: Callable[..., Array], x: Array) -> Int[Array, "..."]:
        (axis,) = self.over(x)["axis"]
        places = place_of(reduce, x, axis)
        return places if self.keepdims else places.squeeze(axis)


class Argmax(IndexReduction):
    """The int32 index of the maximum along `axis`. The first wins a tie, and NaN beats all."""

    def forward(self, x: Array) -> Int[Array, "..."]:
        return self.locate(jnp.max, x)


class Argmin(IndexReduction):
    """The int32 index of the minimum along `axis`. The first wins a tie, and NaN beats all."""

    def forward(self, x: Array) -> Int[Array, "..."]:
        return self.locate(jnp.min, x)
