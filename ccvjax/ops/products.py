"""Matrix products that are summed in at least float32, in the forms that XLA runs well."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.ops.arrays import narrow

# The elements of a product's result up to which memory, not arithmetic, limits it.
NARROW_PRODUCT = 2048
# XLA's CPU back end hands a sum of at least this many elements to its kernel library.
LIBRARY_SUM = 4096


def wide_matmul(a: Array, b: Array) -> Array:
    """`a @ b` with both operands in the type of `a`, given in at least float32."""
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.matmul(a, narrow(b, a.dtype), preferred_element_type=wide)


def summed_outer_products(a: Float[Array, "*rows m"], b: Array) -> Float[Array, "m n"]:
    """The sum of `a ⊗ b` over all rows: the gradient of a kernel. Each row of `b` is flattened."""
    left = a.reshape(-1, a.shape[-1])
    rows, m = left.shape
    n = b.size // rows if rows else b.shape[-1]
    if m * n <= NARROW_PRODUCT:
        return unfused(lambda a, b: wide_matmul(a.T, b.reshape(rows, n)))(left, b)
    # XLA's CPU back end would fold the transpose into a product of half the speed, in float32.
    return unfused(lambda a, b: wide_matmul(a, b.reshape(rows, n)))(left.T, b)


def unfused(fn: Callable[..., Array]) -> Callable[..., Array]:
    """`fn`, which on a CPU XLA will not fuse with the code around it.

    A loop that ends in a reshape of its last axis is not vectorised, and a product that is taken
    into a later sum runs several times slower.
    """
    if context.platform() != "cpu":
        return fn
    return lambda *args: set_xla_metadata(jax.jit(fn)(*args), inlineable="false")


def unfused_linear(fn: Callable[..., Array]) -> Callable[..., Array]:
    """`unfused` for a linear function, whose transpose in the backward pass is kept apart too."""

    def inner(*args: Array) -> Array:
        with set_xla_metadata(inlineable="true"):
            return fn(*args)

    def outer(*args: Array) -> Array:
        with set_xla_metadata(inlineable="false"):
            return jax.jit(inner)(*args)

    return outer
