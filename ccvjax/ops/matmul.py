"""The matrix product of `Dense` and `Matmul`."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from ccvjax.ops.arrays import narrow
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.dispatch import Lowering, dispatch
from ccvjax.ops.products import is_widened, summed_outer_products, transposed, wide_matmul

# With fewer rows, rounding a float32 kernel takes longer than the narrower product saves.
_ROWS_WORTH_ROUNDING = 64


def matmul(
    a: Float[Array, "*batch m k"], b: Float[Array, "*#batch k n"], bias: Array | None = None
) -> Float[Array, "*batch m n"]:
    """`a @ b + bias` in the type of `a`. `b` and `bias` may have the types they are stored in."""
    is_stack = a.ndim > 2 and a.shape[:-2] == b.shape[:-2]
    has_form = is_stack or (a.ndim > 1 and b.ndim == 2)
    if not (is_widened(a) and has_form and isinstance(a.size, int) and a.size and b.size):
        y = a @ b.astype(a.dtype)
        return y if bias is None else y + bias.astype(a.dtype)
    if b.dtype == jnp.float32 and math.prod(a.shape[:-1]) < _ROWS_WORTH_ROUNDING:
        y = a @ b
    else:
        y = _in_bfloat16(a, b, is_stack)
    return narrow(y if bias is None else y + bias.astype(y.dtype), a.dtype)


def _in_bfloat16(a: Array, b: Array, is_stack: bool) -> Array:
    """JAX's own gradient would have a float32 side, and a transposed one."""

    def forward(a: Array, b: Array) -> tuple[Array, Array]:
        rounded = narrow(b, a.dtype)
        return wide_matmul(a, rounded), rounded

    def backward(args: Args, rounded: Array, g: Array) -> Args:
        a, b, g = *args, g.astype(rounded.dtype)
        to_b = wide_matmul(transposed(a), g) if is_stack else summed_outer_products(a, g)
        return narrow(wide_matmul(g, transposed(rounded)), a.dtype), narrow(to_b, b.dtype)

    lowerings = [
        Lowering("xla", "bfloat16 products", with_gradient(wide_matmul, forward, backward)),
        Lowering("reference", "dot", wide_matmul),
    ]
    return dispatch("matmul", lowerings, (a, b), backend=None, batched=(True, is_stack))
