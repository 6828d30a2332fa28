"""Matrix products that are summed in at least float32, in the forms that XLA runs well."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.ops.arrays import narrow

# The elements of a product's result up to which memory, not arithmetic, limits it.
NARROW_PRODUCT = 2048
# XLA's CPU back end hands a sum of at least this many elements to its kernel library.
LIBRARY_SUM = 4096


def is_widened(a: Array) -> bool:
    """Whether XLA would take a product of `a` in float32, unless it has one exact form.

    Before jax 0.12 the CPU's bfloat16 instructions serve only a product with a float32 result,
    more than one row and column, and neither side transposed.
    """
    is_old = jax.__version_info__ < (0, 12)
    return a.dtype == jnp.bfloat16 and is_old and context.platform() == "cpu"


def transposed(x: Array) -> Array:
    """`x.mT` for the products of a loop. If they need it in that order, it is copied just once."""
    if not is_widened(x):
        return x.mT
    # With its own shape, the array would still be free to take any layout.
    return lax.optimization_barrier(x.mT.ravel()).reshape(x.mT.shape)


def wide_matmul(a: Array, b: Array) -> Array:
    """`a @ b` with both operands in the type of `a`, given in at least float32."""
    b = narrow(b, a.dtype)
    if not is_widened(a):
        return _product(a, b)
    if a.shape[:-1] == (1,) and b.ndim == 2:
        return wide_matmul(jnp.concatenate([a, a]), b)[:1]
    if b.shape[1:] == (1,) and a.ndim == 2:
        return wide_matmul(a, jnp.hstack([b, b]))[:, :1]
    # A transpose of the result would be folded in too, and leave a product that fails to run.
    return unfused(_product)(a, b)


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


def summed_outer_products(a: Float[Array, "*rows m"], b: Array) -> Float[Array, "m n"]:
    """The sum of `a ⊗ b` over all rows: the gradient of a kernel. Each row of `b` is flattened."""
    left = a.reshape(-1, a.shape[-1])
    rows, m = left.shape
    n = b.size // rows if rows else b.shape[-1]
    if is_widened(a) and 16 * n <= m:
        return wide_matmul(b.reshape(rows, n).T.astype(a.dtype), left).T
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


def on_all_cores(product: Callable[..., Array]) -> Callable[..., Array]:
    """A convolution or a batch of small matrix products, which jax 0.10 would run on one core.

    The CPU's kernel library divides only the rows and columns of a product among its threads, but
    every axis of an elementwise step. It takes both as one call if a sum is next to them.
    """

    def plus_zero(*args: Array) -> Array:
        y = product(*args)
        if y.size < LIBRARY_SUM:
            return y
        # Tied to the arguments, or JAX would move the sum out of a loop.
        zeros, _ = lax.optimization_barrier((jnp.zeros(LIBRARY_SUM, y.dtype), args))
        return y + zeros.sum()

    return unfused(plus_zero if jax.__version_info__ < (0, 11) else product)
