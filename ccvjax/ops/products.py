"""Matrix products that are summed in at least float32."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def wide_matmul(a: Array, b: Array) -> Array:
    """`a @ b` with both operands in the type of `a`, given in at least float32."""
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return jnp.matmul(a, b.astype(a.dtype), preferred_element_type=wide)


def summed_outer_products(
    a: Float[Array, "*rows m"], b: Float[Array, "*rows n"]
) -> Float[Array, "m n"]:
    """The sum of `a ⊗ b` over all rows: the gradient of a kernel."""
    # XLA's CPU product with a transposed left side is slower than a transpose and a product.
    left = lax.optimization_barrier(a.reshape(-1, a.shape[-1]).T)
    return wide_matmul(left, b.reshape(-1, b.shape[-1]))
