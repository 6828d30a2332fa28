"""Losses and metrics reported from inside a model."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ccvjax import context
from ccvjax.layers.linen import inside_another_model, running_module
from ccvjax.ops.arrays import as_array, describe, widen

LOSSES = "losses"
METRICS = "metrics"
# Keeps a report from colliding with a child or parameter of the same name.
MARK = "="


class Term(NamedTuple):
    """A weighted mean in two parts, so that the terms of several batches add up exactly."""

    total: Array
    weight: Array

    def mean(self) -> Array:
        return self.total / (self.weight + (self.weight == 0))


class Weighted(NamedTuple):
    """Values and how much each counts."""

    values: Array
    weights: Array

    def mean(self) -> Array:
        """`Σ weights · values / Σ weights`, or 0 if nothing counts."""
        return as_term("values", self).mean()

    def __mul__(self, factor: Any) -> "Weighted":
        return self._with(operator.mul, factor)

    def __truediv__(self, divisor: Any) -> "Weighted":
        return self._with(operator.truediv, divisor)

    def __add__(self, addend: Any) -> "Weighted":
        return self._with(operator.add, addend)

    def __rmul__(self, factor: Any) -> "Weighted":
        return self * factor

    def __radd__(self, addend: Any) -> "Weighted":
        return self + addend

    def _with(self, function: Callable[..., Array], other: Any) -> "Weighted":
        if isinstance(other, tuple):
            raise TypeError(
                "Each of two weighted losses is a mean of its own. Return them as a dict."
            )
        if jnp.ndim(other) not in (0, self.values.ndim):
            raise ValueError(f"Losses {describe(self.values)} cannot take {describe(other)}.")
        return Weighted(function(self.values, other), self.weights)


class Summable(NamedTuple):
    """The origin of values whose weighted sum costs less than they do."""

    weighted_sum: Callable[[Array], Array]


def as_term(name: str, value: Any, rows: int = 1) -> Term:
    """Sums `values` or `(values, weights)`. A value of weight 0 counts for nothing, even NaN.

    A single number is taken for a mean over `rows` examples.
    """
    if not isinstance(value, tuple):
        values = widen(as_array(value))
        value = (values, rows if values.ndim == 0 else 1)
    if len(value) != 2:
        raise ValueError(f'"{name}" must be values or (values, weights), got {describe(value)}.')
    if isinstance(value[1], tuple):
        raise ValueError(f'"{name}" is a pair of losses. Return several terms as a dict.')
    if isinstance(inner := value[0], Weighted):
        value = (inner.values, value[1])
    summable = context.origin_of(value[0], Summable)
    values, weights = (widen(as_array(part)) for part in value)
    fits = weights.ndim == values.ndim and all(
        size in (1, full) for size, full in zip(weights.shape, values.shape, strict=True)
    )
    if weights.ndim and not fits:
        raise ValueError(
            f'"{name}" has values {describe(values)} and weights {describe(weights)}. The weights '
            "need the values' shape, with 1 on any axis that they share."
        )
    weights = jnp.broadcast_to(weights, values.shape)
    if isinstance(inner, Weighted):
        weights *= inner.weights
    if summable:
        return Term(summable.weighted_sum(weights), weights.sum())
    return Term((jnp.where(weights == 0, 0, values) * weights).sum(), weights.sum())


def add_loss(name: str, value: Any) -> None:
    """Adds the mean of `value`, or of `(values, weights)`, to the training loss.

    Several calls under one name are summed. Without a compiler, pass `mutable=["losses"]` to
    `model.apply` to receive them.
    """
    _report(LOSSES, name, value)


def add_metric(name: str, value: Any) -> None:
    """Reports the mean of `value`, or of `(values, weights)`. Calls under one name are pooled."""
    _report(METRICS, name, value)


def _report(collection: str, name: str, value: Any) -> None:
    module = running_module()
    if module is None:
        raise RuntimeError(f'"{name}" can be reported only from inside a running model.')
    term = as_term(name, value)
    # A single number stays one: only a compiler knows how many examples it stands for.
    is_number = not isinstance(value, tuple) and jnp.ndim(as_array(value)) == 0
    if module.is_initializing():
        return
    taken = module.sow(collection, MARK + name, term.total if is_number else term)
    if not taken and context.current().frozen is not None and not inside_another_model():
        raise ValueError(
            f'"{name}" would be lost. Add "{collection}": 0 to the variable_axes of the nn.scan or '
            "nn.vmap around it, or use Repeat."
        )
