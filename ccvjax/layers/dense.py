"""The fully connected layer."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.base import Layer, fan_in_uniform
from ccvjax.ops.arrays import as_rows
from ccvjax.ops.dispatch import unless_gpu
from ccvjax.ops.feed_forward import feed_forward
from ccvjax.ops.matmul import biased, times_kernel
from ccvjax.ops.pointwise import Activated
from ccvjax.ops.projections import projections

__all__ = ["Dense"]

# With fewer, the activations are too small to matter.
MANY_ROWS = 1024


class Projection(NamedTuple):
    """The origin of `x @ kernel + bias`. The kernel and bias are in their stored type."""

    x: Array
    kernel: Array
    bias: Array | None
    is_transposed: bool


def project(x: Array, kernel: Array, bias: Array | None, is_transposed: bool = False) -> Array:
    """`x @ kernel + bias` in the type of `x`, noted so that its consumer can fuse with it."""
    y = _after_activation(x, kernel, bias)
    # With several batch axes, XLA would copy the gradient into another layout for the kernel's.
    y = times_kernel(as_rows(x), kernel, bias, is_transposed) if y is None else y
    y = y.reshape(*x.shape[:-1], kernel.shape[1])
    return context.note_origin(y, Projection(x, kernel, bias, is_transposed))


def together(*outputs: Array) -> Sequence[Array]:
    """The results of dense layers that read one input, with their gradients joined on a GPU."""
    origins = [origin for y in outputs if (origin := context.origin_of(y, Projection))]
    if len(origins) < len(outputs) or not context.is_training() or unless_gpu():
        return outputs
    rows = as_rows(x := origins[0].x)
    is_large = rows.ndim == 2 and isinstance(rows.shape[0], int) and len(rows) >= MANY_ROWS
    if not is_large or x.dtype.itemsize > 2 or any(origin.x is not x for origin in origins):
        return outputs
    context.note_fusion("joins the gradients of the dense layers that read one input")
    kernels = [origin.kernel.astype(x.dtype) for origin in origins]
    results = projections(rows, kernels, [origin.bias for origin in origins])
    return [result.reshape(y.shape) for result, y in zip(results, outputs, strict=True)]


def _after_activation(x: Array, down: Array, bias: Array | None) -> Array | None:
    """`x @ down + bias` as rows, from the input of the dense layer that widened `x`, if any."""
    activated = context.origin_of(x, Activated)
    before = context.origin_of(activated.source, Projection) if activated else None
    if not (activated and before and context.is_training()) or unless_gpu():
        return None
    rows = as_rows(before.x)
    narrows = down.shape[0] > down.shape[1]
    if not (narrows and rows.ndim == 2 and len(rows) >= MANY_ROWS and rows.dtype == x.dtype):
        return None
    context.note_fusion("runs with the dense layer and the activation before it as feed_forward")
    up, down = before.kernel.astype(x.dtype), down.astype(x.dtype)
    up_bias = jnp.zeros(len(down)) if before.bias is None else before.bias
    return biased(feed_forward(rows, up, up_bias, down, activated.activation), bias)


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
