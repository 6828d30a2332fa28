"""Checks values and gradients against a NumPy function alone."""

import jax
import numpy as np

from tests.support.checks import assert_close, normal, value_and_gradients


def assert_follows(fn, loop, *args, tolerance=1e-4):
    """`fn` has the outputs of `loop`, and the slopes that float64 differences of `loop` give.

    Each array in `args` is moved along two seeded directions.
    """
    output, gradients = value_and_gradients(fn, *args)
    leaves, structure = jax.tree.flatten(jax.tree.map(lambda x: np.asarray(x, np.float64), args))
    assert_close(
        jax.tree.leaves(output), jax.tree.leaves(loop(*structure.unflatten(leaves))), tolerance
    )

    def total(index, step):
        moved = [x + step if i == index else x for i, x in enumerate(leaves)]
        outputs = jax.tree.leaves(loop(*structure.unflatten(moved)))
        return sum((y * normal(7, *y.shape)).sum() for y in outputs)

    for index, gradient in enumerate(jax.tree.leaves(gradients)):
        for seed in (1, 2):
            direction = normal(seed, *gradient.shape, dtype=np.float64)
            slope = (total(index, 1e-6 * direction) - total(index, -1e-6 * direction)) / 2e-6
            terms = np.asarray(gradient) * direction
            limit = tolerance * (1 + np.linalg.norm(terms))
            assert abs(terms.sum() - slope) <= limit, f"gradient {index}: {terms.sum()} != {slope}"
