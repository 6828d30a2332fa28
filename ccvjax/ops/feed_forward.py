"""Two dense layers with an activation between them, which hold one wide array instead of two."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.ops.arrays import widen
from ccvjax.ops.derivatives import Args, with_gradient
from ccvjax.ops.dispatch import Lowering, dispatch, unless_gpu
from ccvjax.ops.matmul import biased
from ccvjax.ops.pointwise import Activation
from ccvjax.pallas.requirements import product_obstacle


def feed_forward(
    x: Float[Array, "rows inputs"],
    up: Float[Array, "inputs hidden"],
    bias: Float[Array, " hidden"],
    down: Float[Array, "hidden outputs"],
    activation: Activation,
    backend: str | None = None,
) -> Float[Array, "rows outputs"]:
    """`activation(x @ up + bias) @ down`, with both kernels in the type of `x`.

    The activation is elementwise and runs in at least float32. The backward pass runs it again.
    """

    def reference(x: Array, up: Array, bias: Array, down: Array) -> Array:
        return _expand(activation, x, up, bias)[1] @ down

    def fused(expand: Any, pull_back: Any) -> Callable[..., Array]:
        def forward(x: Array, up: Array, bias: Array, down: Array) -> tuple[Array, Array]:
            hidden, active = expand(x, up, bias)
            return active @ down, hidden

        def backward(args: Args, hidden: Array, g: Array) -> Args:
            x, up, _, down = args
            to_hidden, active, to_bias = pull_back(g, down, hidden)
            to_x, to_up, to_down = to_hidden @ up.T, x.T @ to_hidden, active.T @ g
            # XLA would put off the kernels' gradients to the end, and hold both wide arrays.
            to_x, to_up, to_down = lax.optimization_barrier((to_x, to_up, to_down))
            return to_x, to_up, to_bias, to_down

        return with_gradient(reference, forward, backward)

    def on_kernels(*args: Array) -> Array:
        from ccvjax.pallas.products import epilogues

        halves = (epilogues.activated, epilogues.through_activation)
        passes = (
            functools.partial(half, activation.series, interpret=interpret) for half in halves
        )
        return fused(*passes)(*args)

    in_xla = (functools.partial(half, activation) for half in (_expand, _pull_back))
    interpret = context.current().interpret
    obstacle = product_obstacle(x.dtype, *x.shape, *down.shape)
    lowerings = [
        Lowering("pallas", "Hopper kernels", on_kernels, platform="cuda", cannot=obstacle),
        Lowering("xla", "activated twice", fused(*in_xla), slower=unless_gpu()),
        Lowering("reference", "layer by layer", reference),
    ]
    args, batched = (x, up, bias, down), (True, False, False, False)
    return dispatch("feed_forward", lowerings, args, backend=backend, batched=batched)


def _expand(activation: Activation, x: Array, up: Array, bias: Array) -> tuple[Array, Array]:
    hidden = biased(x @ up, bias)
    return hidden, activation.function(widen(hidden)).astype(x.dtype)


def _pull_back(activation: Activation, g: Array, down: Array, hidden: Array) -> Args:
    """The gradient of `hidden`, its activation, and the gradient of the bias."""

    def activate(hidden: Array) -> Array:
        return activation.function(widen(hidden)).astype(hidden.dtype)

    # XLA would store in float32 whatever two of the results have in common.
    hidden, to_active = lax.optimization_barrier((hidden, g @ down.T))
    (to_hidden,) = jax.vjp(activate, hidden)[1](to_active)
    hidden, to_hidden = lax.optimization_barrier((hidden, to_hidden))
    return to_hidden, activate(hidden), widen(to_hidden).sum(0)
