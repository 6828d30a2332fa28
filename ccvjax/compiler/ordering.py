"""Keeps what is recomputed or unpacked from existing before the backward pass needs it."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from ccvjax.compiler.residuals import Residuals, unpacked
from ccvjax.compiler.traces import Stretches, Trace

# `pack(array, position)` gives what to save in its place. `position` is that among the arguments.
Pack = Callable[[Any, int | None], Any]


@dataclasses.dataclass(frozen=True)
class Ordering:
    needs_conditionals: bool

    def as_one_unit(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, begun when all arguments are ready and used when all results are."""
        if not self.needs_conditionals:
            return lax.optimization_barrier(function(*lax.optimization_barrier(args)))
        # XLA's CPU back end drops barriers before it orders a program, and then often recomputes
        # everything early, which saves nothing. It cannot move work out of a conditional.
        jitted = jax.jit(function)
        shapes = jitted.eval_shape(*args)
        always = lax.optimization_barrier(jnp.array(True))
        return lax.cond(always, jitted, lambda *_: jax.tree.map(jnp.zeros_like, shapes), *args)

    def in_order(
        self, function: Callable[..., Any], active: Sequence[bool], pack: Pack = lambda x, _: x
    ) -> Callable[..., Any]:
        """`function`, with each pass as one unit. Only the `active` arguments have gradients."""

        def merged(values: Sequence[Any], others: Sequence[Any]) -> tuple[Any, ...]:
            rest = iter(values)
            return tuple(next(rest) if a else x for x, a in zip(others, active, strict=True))

        def saving(*args: Any) -> tuple[Any, Residuals]:
            outputs, pullback = jax.vjp(
                lambda *values: function(*merged(values, args)), *itertools.compress(args, active)
            )
            positions = {id(x): index for index, x in enumerate(args)}
            packed = jax.tree.map(lambda x: pack(x, positions.get(id(x))), pullback)
            return outputs, Residuals.of(packed, args)

        def forward(*args: Any) -> tuple[Any, Any]:
            outputs, residuals = self.as_one_unit(saving, *args)
            return outputs, residuals.pullback(args)

        def backward(packed: Any, cotangents: Any) -> Any:
            gradients = self.as_one_unit(lambda x, g: unpacked(x)(g), packed, cotangents)
            return merged(gradients, [None] * len(active))

        ordered = jax.custom_vjp(lambda *args: function(*args))
        ordered.defvjp(forward, backward)
        return ordered if any(active) else function

    def within(self, trace: Trace) -> "Ordering":
        """In a loop, barriers do: the two passes are two loops, between which nothing moves."""
        return self if trace.is_outermost else Ordering(needs_conditionals=False)

    def checkpoints(self, trace: Trace) -> Stretches:
        """The layers with `checkpoint=True`. In a loop, each turn is a unit already."""
        for index, eqn in enumerate(trace.eqns if trace.is_outermost else ()):
            if eqn.primitive is primitives.remat_p and eqn.params["prevent_cse"]:
                span = index, index + 1
                yield *span, self.in_order(trace.stretch(*span), trace.active(*span))
