"""Activation functions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ccvjax import context
from ccvjax.layers.base import Layer
from ccvjax.ops.arrays import as_float, narrow, widen
from ccvjax.ops.elementary import sigmoid, softplus
from ccvjax.ops.normalize.entry import sorted_axes
from ccvjax.ops.pointwise import gelu, swish, widely
from ccvjax.ops.vectorising import vectorised_copy

__all__ = ["GELU", "LeakyReLU", "Sigmoid", "Softmax", "Softplus", "Swish", "SwishMul", "Tanh"]


class SigmoidOf(NamedTuple):
    """The origin of a sigmoid's result."""

    logits: Array


class SoftmaxOf(NamedTuple):
    """The origin of a softmax over the last axis."""

    logits: Array


class LeakyReLU(Layer):
    """`x` where `x ≥ 0`, else `negative_slope · x`."""

    negative_slope: float = 0.01

    def check(self) -> None:
        self.require_finite("negative_slope")

    def forward(self, x: Array) -> Array:
        x = as_float(x)
        return jnp.where(x >= 0, x, float(self.negative_slope) * x)


class Sigmoid(Layer):
    """`1 / (1 + e⁻ˣ)`."""

    def forward(self, x: Array) -> Array:
        x = as_float(x)
        return context.note_origin(widely(sigmoid, x), SigmoidOf(x))


class Tanh(Layer):
    """The hyperbolic tangent."""

    def forward(self, x: Array) -> Array:
        return widely(jnp.tanh, as_float(x))


class Softplus(Layer):
    """`ln(1 + eˣ)`, without overflow."""

    def forward(self, x: Array) -> Array:
        return softplus(as_float(x))


class Swish(Layer):
    """`x · σ(beta · x)`. With `beta=1` it is SiLU."""

    beta: float = 1.0

    def check(self) -> None:
        self.require_finite("beta")

    def forward(self, x: Array) -> Array:
        return swish(as_float(x), float(self.beta))


class SwishMul(Layer):
    """`scale · value · gate · σ(beta · gate)`. The second input is the gate."""

    beta: float = 1.0
    scale: float = 1.0

    def check(self) -> None:
        self.require_finite("beta", "scale")

    def forward(self, value: Array, gate: Array) -> Array:
        if value.shape != gate.shape:
            raise ValueError("The value and the gate need the same shape.")
        scale, beta = float(self.scale), float(self.beta)
        return widely(lambda v, g: scale * v * swish(g, beta), as_float(value), as_float(gate))


class GELU(Layer):
    """`x · Φ(x)`, or its tanh approximation, which is `jax.nn.gelu`'s default but not ours."""

    tanh: bool = False

    def check(self) -> None:
        self.require(self.tanh in (True, False), "tanh", "True or False")

    def forward(self, x: Array) -> Array:
        return gelu(as_float(x), self.tanh)


class Softmax(Layer):
    """Softmax over one axis or a tuple of axes, computed in at least float32."""

    axis: int | tuple[int, ...] = -1

    def check(self) -> None:
        axes = self.axis if isinstance(self.axis, tuple | list) else (self.axis,)
        valid = axes and all(isinstance(axis, int) for axis in axes)
        self.require(valid, "axis", "an integer or a tuple of them")

    def forward(self, x: Array) -> Array:
        x = as_float(x)
        axes = sorted_axes(self.axis, x.ndim)
        y = _softmax(x, axes)
        return context.note_origin(y, SoftmaxOf(x)) if axes == (x.ndim - 1,) else y


def _softmax(x: Array, axes: tuple[int, ...]) -> Array:
    y = jax.nn.softmax(widen(x), axes)
    # Transposed, the copy speeds up the widening of the gradient.
    return y if y.dtype == x.dtype else narrow(vectorised_copy(y), x.dtype)
