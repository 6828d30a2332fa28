"""The fully connected layer."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.base import Layer, fan_in_uniform
from ccvjax.ops.matmul import matmul, times_kernel

__all__ = ["Dense"]


class Projection(NamedTuple):
    """The origin of `x @ kernel + bias`. The kernel and bias are in their stored type."""

    x: Array
    kernel: Array
    bias: Array | None


def project(x: Array, kernel: Array, bias: Array | None, is_transposed: bool = False) -> Array:
    """`x @ kernel + bias` in the type of `x`, noted so that its consumer can fuse with it."""
    # With several batch axes, XLA would copy the gradient into another layout for the kernel's.
    keeps_axes = x.ndim <= 2 or jax.typeof(x).sharding.mesh.explicit_axes
    product = functools.partial(matmul, is_transposed=True) if is_transposed else times_kernel
    y = product(x if keeps_axes else jax.lax.collapse(x, 0, -1), kernel, bias)
    y = y.reshape(*x.shape[:-1], kernel.shape[1])
    return context.note_origin(y, Projection(x, kernel, bias))


class Dense(Layer):
    """`x @ kernel + bias` over the last axis. The kernel starts uniform on ±√(6 / inputs)."""

    features: int
    use_bias: bool = True

    def check(self) -> None:
        self.require_positive("features")

    def forward(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        if x.ndim == 0:
            raise ValueError("The input needs at least one axis, the features.")
        inputs = x.shape[-1]
        kernel = self.weight("kernel", fan_in_uniform(inputs), (inputs, self.features))
        bias = (
            self.weight("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else None
        )
        return project(self.cast(x), kernel, bias)
