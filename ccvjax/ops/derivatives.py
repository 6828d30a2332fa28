"""Gives a tuned lowering its hand-written gradient, without losing higher derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ccvjax import context
from ccvjax.ops.arrays import is_float
from ccvjax.ops.sharding import varying_like

Args = tuple[Any, ...]


def with_gradient(
    reference: Callable[..., Any],
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[[Args, Any, Any], Args],
    inference: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """A function that equals `reference(*args)` and runs the tuned passes.

    `forward(*args)` gives `(output, residuals)`. `backward(args, residuals, cotangent)` gives one
    gradient for each argument, or None for zero. `inference(*args)`, if given, serves calls that
    are not differentiated. Second derivatives come from `reference`, so the passes need not be
    differentiable. They are traced outside the context and must not read it.
    """
    save = context.keep if context.current().recompute is False else lambda tree: tree
    # A pass may be traced after the caller has left its `jax.default_matmul_precision`.
    precision = jax.default_matmul_precision.value

    def as_called(function: Callable[..., Any], *args: Any) -> Any:
        with jax.default_matmul_precision(precision):
            return function(*args)

    reference, forward, backward = (partial(as_called, f) for f in (reference, forward, backward))

    def reference_backward(args: Args, cotangent: Any) -> Args:
        return _gradients_for(args, jax.vjp(reference, *args)[1](cotangent))

    @jax.custom_vjp
    def forward_pass(args: Args) -> tuple[Any, Any]:
        return varying_like(forward(*args), args)

    forward_pass.defvjp(
        lambda args: (forward_pass(args), args),
        lambda args, cotangents: (reference_backward(args, cotangents[0]),),
    )

    @jax.custom_vjp
    def backward_pass(args: Args, residuals: Any, cotangent: Any) -> Args:
        return varying_like(_gradients_for(args, backward(args, residuals, cotangent)), args)

    def second_derivative(saved: tuple[Args, Any], direction: Args) -> tuple[Args, None, Any]:
        # The residuals are a function of the arguments, so the reference already accounts for them.
        to_args, to_cotangent = _gradients_for(
            saved, jax.vjp(reference_backward, *saved)[1](direction)
        )
        return to_args, None, to_cotangent

    backward_pass.defvjp(
        lambda args, residuals, g: (backward_pass(args, residuals, g), (args, g)),
        second_derivative,
    )

    @jax.custom_vjp
    def op(args: Args) -> Any:
        return varying_like(inference(*args) if inference else forward(*args)[0], args)

    def op_forward(args: Args) -> tuple[Any, Any]:
        output, residuals = save(forward_pass(args))
        return output, (args, residuals)

    op.defvjp(op_forward, lambda saved, cotangent: (backward_pass(*saved, cotangent),))
    return lambda *args: op(varying_like(args, args))


def with_tangent_of(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, with the derivatives of `plain`, which it equals. Forward mode works too."""
    function = jax.custom_jvp(fast)
    function.defjvp(lambda xs, tangents: (function(*xs), jax.jvp(plain, xs, tangents)[1]))
    return function


def _gradients_for(args: Any, gradients: Any) -> Any:
    """One gradient of the right type for each floating-point leaf of `args`, None for the rest."""

    def fit(x: Any, gradient: Any) -> Any:
        if not is_float(x):
            return None
        return jnp.zeros_like(x) if gradient is None else gradient.astype(x.dtype)

    return jax.tree.map(fit, args, tuple(gradients), is_leaf=lambda x: x is None)
