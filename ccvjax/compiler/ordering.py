"""Keeps recomputation from running before the backward pass needs it.

XLA's CPU back end drops optimisation barriers before it orders a program, and then often
recomputes everything early, which saves nothing. It cannot move work out of a conditional.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from ccvjax.compiler.traces import Trace


def as_one_unit(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which starts only when all arguments are ready, and runs to its end."""
    jitted = jax.jit(function)
    zeros = jitted.eval_shape(*args)
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, jitted, lambda *_: jax.tree.map(jnp.zeros_like, zeros), *args)


def in_order(function: Callable[..., Any], active: Sequence[bool]) -> Callable[..., Any]:
    """`function`, with its whole backward pass as one unit. Only `active` arguments have gradients."""

    def call(*args: Any) -> Any:
        def of_active(*values: Any) -> Any:
            rest = iter(values)
            return function(*(next(rest) if a else x for x, a in zip(args, active, strict=True)))

        ordered = jax.custom_vjp(of_active)
        ordered.defvjp(
            lambda *values: jax.vjp(of_active, *values),
            lambda pullback, cotangents: as_one_unit(lambda back, g: back(g), pullback, cotangents),
        )
        return ordered(*itertools.compress(args, active))

    return call


def with_checkpoints_in_order(function: Callable[..., Any]) -> Callable[..., Any]:
    def is_checkpoint(eqn: Any) -> bool:
        return eqn.primitive is primitives.remat_p and bool(eqn.params["prevent_cse"])

    def ordered(*args: Any) -> Any:
        trace = Trace(function, *args)
        marks = [index for index, eqn in enumerate(trace.eqns) if is_checkpoint(eqn)]
        cuts = sorted({0, len(trace.eqns), *marks, *(index + 1 for index in marks)})

        def stretch(start: int, stop: int) -> Callable[..., Any]:
            run = trace.stretch(start, stop)
            return in_order(run, trace.active(start, stop)) if start in marks else run

        return trace.run((start, stop, stretch(start, stop)) for start, stop in itertools.pairwise(cuts))

    return ordered
