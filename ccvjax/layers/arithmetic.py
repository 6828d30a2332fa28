"""Elementwise arithmetic and the matrix product."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.base import Layer
from ccvjax.layers.operands import (
    operands,
    require_broadcast,
    require_broadcast_to,
    require_equal_shapes,
    rounded_once,
)
from ccvjax.ops.arrays import as_float, is_float
from ccvjax.ops.elementary import power
from ccvjax.ops.matmul import matmul
from ccvjax.ops.vectorising import vectorised_copy

__all__ = [
    "Add",
    "Clamp",
    "Cos",
    "Div",
    "Exp",
    "Log",
    "MaskedFill",
    "Matmul",
    "Max",
    "Min",
    "Mul",
    "Pow",
    "ScalarMul",
    "Sin",
    "Sqrt",
    "Sum",
]


def _broadcast(function: Callable[..., Array], a: Array, b: Array) -> Array:
    require_broadcast(jnp.shape(a), jnp.shape(b))
    return rounded_once(function, a, b)


def _spread(x: Array, other: Array) -> Array:
    shape = jnp.broadcast_shapes(x.shape, other.shape)
    is_whole = x.shape == shape or context.platform() != "cpu"
    return x if is_whole else vectorised_copy(jnp.broadcast_to(x, shape))


class Sum(Layer):
    """The sum of any number of inputs of one shape, accumulated in at least float32."""

    def forward(self, *inputs: Any) -> Array:
        arrays = operands(inputs)
        require_equal_shapes(*arrays)
        return rounded_once(lambda *xs: functools.reduce(jnp.add, xs), *arrays)


class Add(Layer):
    """`p · a + q · b`, with broadcasting. `Add(1, -1)` subtracts."""

    p: float = 1
    q: float = 1

    def check(self) -> None:
        self.require_finite("p", "q")

    def forward(self, a: Array, b: Array) -> Array:
        return _broadcast(lambda a, b: self.p * a + self.q * b, a, b)


class Mul(Layer):
    """`p · a · b`, with broadcasting."""

    p: float = 1

    def check(self) -> None:
        self.require_finite("p")

    def forward(self, a: Array, b: Array) -> Array:
        is_narrow = jnp.result_type(a, b).itemsize < 4

        def product(a: Array, b: Array) -> Array:
            if a.shape != b.shape and is_narrow:
                # The gradient of the smaller side then sums one array. A CPU would copy both
                # factors to widen them.
                a, b = _spread(a, b), _spread(b, a)
            return self.p * a * b

        return _broadcast(product, a, b)


class ScalarMul(Layer):
    """`a · x` for a constant `a`."""

    a: float

    def check(self) -> None:
        self.require_finite("a")

    def forward(self, x: Array) -> Array:
        return rounded_once(lambda x: self.a * x, x)


class Div(Layer):
    """`a / b` for two inputs of one shape, or `1 / x` for one input if `reciprocal`."""

    reciprocal: bool = False

    def forward(self, *inputs: Any) -> Array:
        arrays = operands(inputs, 1 if self.reciprocal else 2)
        require_equal_shapes(*arrays)
        return 1 / arrays[0] if self.reciprocal else arrays[0] / arrays[1]


class Sqrt(Layer):
    """`√x`, with no epsilon."""

    def forward(self, x: Array) -> Array:
        return jnp.sqrt(x)


class Exp(Layer):
    """`eˣ`."""

    def forward(self, x: Array) -> Array:
        return jnp.exp(x)


class Log(Layer):
    """`ln x`, with no epsilon."""

    def forward(self, x: Array) -> Array:
        return jnp.log(x)


class Sin(Layer):
    """`sin x`, in radians."""

    def forward(self, x: Array) -> Array:
        return jnp.sin(x)


class Cos(Layer):
    """`cos x`, in radians."""

    def forward(self, x: Array) -> Array:
        return jnp.cos(x)


class Pow(Layer):
    """`x` to the power of a constant `exponent`. A negative `x` needs a whole exponent.

    On a CPU a fractional exponent goes through `exp` and `log`, with a relative error of up to
    `10⁻⁷ · |ln x|`.
    """

    exponent: float

    def check(self) -> None:
        self.require_finite("exponent")

    def forward(self, x: Array) -> Array:
        return rounded_once(lambda x: power(x, float(self.exponent)), as_float(x))


class Min(Layer):
    """The smaller of two inputs of one shape. A tie halves the gradient, where ccv doubles it."""

    def forward(self, a: Array, b: Array) -> Array:
        require_equal_shapes(a, b)
        return jnp.minimum(a, b)


class Max(Layer):
    """The larger of two inputs of one shape. Ties are as in `Min`."""

    def forward(self, a: Array, b: Array) -> Array:
        require_equal_shapes(a, b)
        return jnp.maximum(a, b)


class Clamp(Layer):
    """`x` held between `min` and `max`. None or NaN is no bound.

    The gradient is 0 where `x` is exactly on a bound, as in ccv; PyTorch's is 1 there.
    """

    min: float | None = None
    max: float | None = None

    def check(self) -> None:
        if self.min is not None and self.max is not None:
            self.require(not self.max < self.min, "max", f"at least min={self.min}")

    def forward(self, x: Array) -> Array:
        def clamp(x: Array) -> Array:
            for bound, beyond in ((self.min, jnp.less_equal), (self.max, jnp.greater_equal)):
                if bound is not None:
                    x = jnp.where(beyond(x, bound), bound, x)
            return x

        return rounded_once(clamp, x)


class MaskedFill(Layer):
    """`(x, mask)` → `fill` where `mask == eq`, else `x`. The mask broadcasts to `x`.

    An integer or boolean mask is compared with the whole number nearest to `eq`. What is filled
    reaches neither the output nor the gradient, even if it is NaN.
    """

    eq: float
    fill: float

    converts_inputs: ClassVar[bool] = False

    def check(self) -> None:
        self.require_finite("eq")

    def forward(self, x: Array, mask: Array) -> Array:
        require_broadcast_to(x, mask, "mask")
        if is_float(mask):
            hit = mask == float(self.eq)
        else:
            hit = mask.astype(jnp.int32) == math.floor(self.eq + 0.5)
        x = x if self.dtype is None else self.cast(x)
        return rounded_once(lambda x: jnp.where(hit, self.fill, x), x)


class Matmul(Layer):
    """`a @ b`, after swapping the last two axes of either. The leading axes broadcast.

    As in ccv, a vector is a row `[1, n]` on either side, where NumPy takes one on the right as a
    column: use `transpose_b=True` for that. A vector times a matrix is a vector. `precision` is
    that of `jnp.matmul`, and stands for ccv's `flags`.
    """

    transpose_a: bool = False
    transpose_b: bool = False
    precision: Any = None

    def check(self) -> None:
        known = isinstance(self.precision, lax.Precision | lax.DotAlgorithmPreset)
        names = (None, "default", "high", "highest")
        self.require(known or self.precision in names, "precision", f"one of {names}")

    def forward(self, a: Array, b: Array) -> Float[Array, "*batch rows columns"]:
        a, b = self.cast(a), self.cast(b)
        if 0 in (a.ndim, b.ndim):
            raise ValueError("Each input needs at least one axis.")
        left = jnp.atleast_2d(a).mT if self.transpose_a else jnp.atleast_2d(a)
        right = jnp.atleast_2d(b).mT if self.transpose_b else jnp.atleast_2d(b)
        if left.shape[-1] != right.shape[-2]:
            raise ValueError(
                f"As matrices they are {list(left.shape[-2:])} and {list(right.shape[-2:])}: the "
                f"second needs {left.shape[-1]} rows. See transpose_a and transpose_b."
            )
        require_broadcast(left.shape[:-2], right.shape[:-2], what="leading axes")
        if self.precision is None and left.dtype == right.dtype:
            y = matmul(left, right)
        else:
            y = jnp.matmul(left, right, precision=self.precision)
        return y[0] if a.ndim == 1 and y.ndim == 2 and not self.transpose_a else y
