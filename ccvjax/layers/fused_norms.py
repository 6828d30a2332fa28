"""RMS norms that go on to gate or rotate their result."""

from typing import ClassVar

from jaxtyping import Array, Float

from ccvjax.layers.norms import AxisNorm
from ccvjax.layers.operands import require_broadcast_to, require_equal_shapes
from ccvjax.layers.rotary import complex_product
from ccvjax.ops.arrays import narrow, widen
from ccvjax.ops.normalize.entry import rms_norm, sorted_axes
from ccvjax.ops.pointwise import swish

__all__ = ["RMSNormCmul", "RMSNormGated"]


class RMSNormGated(AxisNorm):
    """`(x, gate)` of one shape → `RMSNorm(x) · gate · σ(gate)`.

    The gate applies after the norm, and stays out of its statistic.
    """

    def forward(
        self, x: Float[Array, "*shape"], gate: Float[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        require_equal_shapes(x, gate)
        y = rms_norm(self.cast(x), self.affine("scale", x), axis=self.axis, epsilon=self.epsilon)
        return narrow(y * swish(widen(gate), 1.0), y.dtype)


class RMSNormCmul(AxisNorm):
    """`(x, rotation)` → `Cmul()(RMSNorm(x), rotation)`, with the norm over the last axis.

    `rotation` has that axis too, and broadcasts to `x` on the others.
    """

    converts_inputs: ClassVar[bool] = False

    def forward(
        self, x: Float[Array, "*batch width"], rotation: Float[Array, "*#batch width"]
    ) -> Float[Array, "*batch width"]:
        if sorted_axes(self.axis, x.ndim) != (x.ndim - 1,):
            raise ValueError(f"axis needs to be the last one, {x.ndim - 1}, got {self.axis}.")
        require_broadcast_to(x, rotation, "rotation")
        y = rms_norm(self.cast(x), self.affine("scale", x), axis=self.axis, epsilon=self.epsilon)
        return narrow(complex_product(y, rotation), y.dtype)
