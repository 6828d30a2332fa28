"""Several dense layers of one input, whose gradients are two products in all."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.arrays import widen
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.matmul import biased


def projections(
    x: Float[Array, "rows inputs"], kernels: Sequence[Array], biases: Sequence[Array | None]
) -> list[Array]:
    """`x @ kernel + bias` for each pair, with the kernels in the type of `x`.

    Apart, the kernels' gradients are each too small to fill a GPU.
    """

    def reference(x: Array, kernels: list[Array], biases: list[Array | None]) -> list[Array]:
        return [biased(x @ kernel, bias) for kernel, bias in zip(kernels, biases, strict=True)]

    def backward(args: Args, _: None, gs: list[Array]) -> Args:
        x, kernels, _ = args
        cuts = list(itertools.accumulate(kernel.shape[1] for kernel in kernels[:-1]))
        g, to_biases = _joined_and_summed(gs)
        to_x, to_kernels = g @ jnp.hstack(kernels).T, x.T @ g
        # XLA would put off all but the first to the end, when `g` has left the cache.
        to_x, to_kernels = lax.optimization_barrier((to_x, to_kernels))
        return to_x, jnp.split(to_kernels, cuts, 1), jnp.split(to_biases, cuts)

    run = with_gradient(reference, lambda *args: (reference(*args), None), backward)
    return run(x, list(kernels), list(biases))


def _joined_and_summed(parts: list[Array]) -> tuple[Array, Array]:
    """As a sum of padded parts, since XLA would not fuse a concatenation with the columns' sums."""
    ends = list(itertools.accumulate(part.shape[1] for part in parts))
    joined: Any = sum(
        jnp.pad(part, [(0, 0), (end - part.shape[1], ends[-1] - end)])
        for part, end in zip(parts, ends, strict=True)
    )
    return joined, widen(joined).sum(0)
