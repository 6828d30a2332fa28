"""Shorthand for testing layers."""

import jax


def run(layer, *inputs, **options):
    """The result of a layer that has no variables, as one compiled program."""
    return jax.jit(lambda *inputs: layer.apply({}, *inputs, **options))(*inputs)


def gradient(layer, *inputs, weights=1.0):
    """The gradients of `sum(weights · first output)` for all inputs, as lists."""

    def total(*inputs):
        return (jax.tree.leaves(layer.apply({}, *inputs))[0] * weights).sum()

    gradients = jax.jit(jax.grad(total, tuple(range(len(inputs)))))(*inputs)
    return [g.tolist() for g in gradients]
