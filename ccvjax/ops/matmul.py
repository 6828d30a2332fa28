"""The matrix product of `Dense` and `Matmul`."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.ops.arrays import narrow, widen
from ccvjax.ops.dispatch import Lowering, dispatch

# The elements from which reading a kernel is all the time of one vector's product.
_LARGE_KERNEL = 2**18


def matmul(
    a: Float[Array, "*batch m k"], b: Float[Array, "*#batch k n"], bias: Array | None = None
) -> Float[Array, "*batch m n"]:
    """`a @ b + bias` in the type of `a`. `b` and `bias` may have the types they are stored in."""
    is_one_row = a.shape[:-1] == (1,) and b.ndim == 2 and a.dtype == jnp.float32
    product = _row_times if is_one_row and context.platform() == "cpu" else jnp.matmul
    return biased(product(a, b.astype(a.dtype)), bias)


# JAX's own gradient of the matrix is written out by columns, and then transposed.
_row_times = jax.custom_jvp(lambda row, matrix: row @ matrix)
_row_times.defjvps(
    lambda tangent, _, row, matrix: tangent @ matrix,
    lambda tangent, _, row, matrix: (row.T * tangent).sum(0, keepdims=True),
)


def biased(y: Array, bias: Array | None) -> Array:
    """`y + bias` in the type of `y`, with the bias's gradient summed in at least float32."""
    if bias is None:
        return y
    # XLA would round every partial sum on a GPU. On a CPU it widens them by itself.
    is_exact = y.dtype.itemsize >= 4 or context.platform() == "cpu"
    return _plus(y, bias) if is_exact else _summed_widely(y, bias)


def _plus(y: Array, bias: Array) -> Array:
    return y + bias.astype(y.dtype)


_summed_widely = jax.custom_jvp(_plus)
_summed_widely.defjvps(
    lambda tangent, *_: tangent,
    lambda tangent, y, *_: jnp.broadcast_to(widen(tangent), y.shape).astype(y.dtype),
)


def times_kernel(
    x: Float[Array, "*batch k"],
    kernel: Float[Array, "k n"],
    bias: Array | None,
    is_transposed: bool = False,
) -> Float[Array, "*batch n"]:
    """`matmul` with a stored kernel, or the transpose of one. A single vector reads it in order."""
    is_vector = x.shape[:-1] == (1,) and x.dtype.itemsize <= 4
    is_large = kernel.dtype == jnp.float32 and kernel.size >= _LARGE_KERNEL
    if not (is_vector and is_large) or context.platform() != "cpu" or context.is_training():
        return matmul(x, kernel, bias)
    if is_transposed:
        # XLA would fuse the transpose into a loop that is four times slower.
        tuned = Lowering("xla", "kernel first", lambda x, kernel: (kernel.T @ x.T).T)
    else:
        odd = "the kernel has an odd number of rows" if len(kernel) % 2 else None
        tuned = Lowering("xla", "two halves", _in_halves, cannot=odd)
    lowerings = [tuned, Lowering("reference", "dot", _row_times)]
    y = dispatch("matmul", lowerings, (x, kernel), backend=None)
    return narrow(y if bias is None else y + bias.astype(y.dtype), x.dtype)


def _in_halves(x: Float[Array, "1 k"], kernel: Float[Array, "k n"]) -> Float[Array, "1 n"]:
    """XLA's own loop for one vector reads memory at two thirds of the speed of a batch of two."""
    first, second = lax.optimization_barrier(
        x.reshape(2, 1, -1) @ kernel.reshape(2, -1, kernel.shape[1])
    )
    return first + second
