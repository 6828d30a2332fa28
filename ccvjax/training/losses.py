"""Losses. Each gives one value per example or element, in at least float32.

Targets are never broadcast. `compile` takes the mean.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.activations import SigmoidOf, SoftmaxOf
from ccvjax.layers.dense import Projection
from ccvjax.layers.reporting import Summable, Weighted
from ccvjax.ops.arrays import as_array, as_float, describe, widen
from ccvjax.ops.derivatives import with_tangent_of
from ccvjax.ops.elementary import softplus
from ccvjax.ops.extremes import apart
from ccvjax.ops.head.entry import Head, has_many_logits
from ccvjax.ops.labels import class_ids, is_dense, marked
from ccvjax.ops.sorting import take
from ccvjax.ops.vectorising import widened_copy

__all__ = [
    "binary_cross_entropy",
    "categorical_cross_entropy",
    "mse",
    "sigmoid_binary_cross_entropy",
    "smooth_l1",
    "softmax_cross_entropy",
]


def softmax_cross_entropy(
    logits: Float[Array, "*batch classes"],
    labels: Any,
    label_smoothing: float = 0.0,
    ignore_index: int | None = -100,
) -> Weighted:
    """`−Σ target · log_softmax(logits)` for class ids `[*batch]` or dense targets.

    A row labelled `ignore_index` has value and weight 0. Smoothing moves that share of each
    target's mass evenly to all classes.
    """
    return _cross_entropy(as_float(logits), labels, label_smoothing, ignore_index, True)


def categorical_cross_entropy(
    probabilities: Float[Array, "*batch classes"],
    labels: Any,
    label_smoothing: float = 0.0,
    ignore_index: int | None = -100,
) -> Weighted:
    """As `softmax_cross_entropy`, on probabilities. After a `Softmax` layer it uses the logits."""
    if softmax := context.origin_of(probabilities, SoftmaxOf):
        context.note_fusion("Softmax and its cross-entropy are computed from the logits")
        return softmax_cross_entropy(softmax.logits, labels, label_smoothing, ignore_index)
    return _cross_entropy(as_float(probabilities), labels, label_smoothing, ignore_index, False)


def _cross_entropy(
    scores: Array, labels: Any, smoothing: float, ignore_index: int | None, are_logits: bool
) -> Weighted:
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {smoothing}.")
    dense, classes = is_dense(scores, labels), scores.shape[-1]
    head = context.origin_of(scores, Projection) if are_logits and not dense else None
    if head and has_many_logits(head.x, head.kernel):
        return _fused_with(head, labels, smoothing, ignore_index)
    scores = widened_copy(scores) if are_logits else widen(scores)
    if dense:
        targets = widen(as_float(labels))
        counted = valid = jnp.ones(scores.shape[:-1], bool)
    else:
        ids, valid, counted = class_ids(labels, classes, ignore_index)
        # On several GPUs, XLA would gather all labels for a sum over one-hot rows.
        picked = take(scores, ids[..., None])[..., 0]
        if are_logits:
            peak, log_total = _normaliser(_shielded(scores, counted))
            values = _product(jnp.asarray(1 - smoothing, peak.dtype), peak - picked) + log_total
            if smoothing:
                values += smoothing * (peak - scores.mean(-1))
            return _weighted(values, valid, counted)
        if not smoothing:
            return _weighted(-jnp.log(jnp.where(counted, picked, 1)), valid, counted)
        scores = jnp.where(counted[..., None], scores, 1)
        targets = jax.nn.one_hot(ids, classes, dtype=scores.dtype)
    if smoothing:
        targets = (1 - smoothing) * targets + smoothing / classes * targets.sum(-1, keepdims=True)
    if not are_logits:
        return _weighted(-_times_log(targets, scores).sum(-1), valid, counted)
    peak, log_total = _normaliser(scores)
    is_one_cpu = context.platform() == "cpu" and context.current().mesh is None
    gap = _expected_gap_on_cpu if is_one_cpu else _expected_gap
    values = gap(targets, peak, scores) + log_total * targets.sum(-1)
    return _weighted(values, valid, counted)


def _normaliser(logits: Array) -> tuple[Array, Array]:
    """Two terms that add up to `ln Σ exp(logits)`: the maximum, held constant, and the rest."""
    peak = apart(lax.stop_gradient(logits).max(-1))
    return peak, jnp.log(jnp.exp(logits - peak[..., None]).sum(-1))


def _expected_gap(targets: Array, peak: Array, logits: Array) -> Array:
    """`Σ target · (peak − logit)` for each row."""
    return _product(targets, peak[..., None] - logits).sum(-1)


@functools.partial(with_tangent_of, _expected_gap)
@jax.jit
def _expected_gap_on_cpu(targets: Array, peak: Array, logits: Array) -> Array:
    """One call of the kernel library, which cannot select, unless that meets 0 · ∞."""
    # With its sign changed, the peak shares no broadcast that XLA would have to write out.
    total = -(targets * (logits + apart(-peak)[..., None])).sum(-1)
    return lax.cond(jnp.isnan(total).any(), _expected_gap, lambda *_: total, targets, peak, logits)


@jax.custom_jvp
def _shielded(scores: Array, counted: Array) -> Array:
    """`scores`, with no gradient for the rows that are not counted, which may hold NaN."""
    return scores


_shielded.defjvps(lambda tangent, _, __, counted: jnp.where(counted[..., None], tangent, 0), None)


def _weighted(values: Array, valid: Array, counted: Array) -> Weighted:
    return Weighted(marked(values, valid, counted), counted.astype(values.dtype))


def _fused_with(
    projection: Projection, labels: Any, smoothing: float, ignore_index: int | None
) -> Weighted:
    context.note_fusion("The head and its cross-entropy run as linear_cross_entropy")
    ids, valid, counted = class_ids(labels, projection.kernel.shape[1], ignore_index)
    head = Head(*projection[:3], ids, counted, smoothing, projection.is_transposed)
    values = marked(head.losses(), valid, counted)
    summable = Summable(
        lambda w: head.weighted_sum(jnp.where(w == 0, w, marked(w, valid, counted)))
    )
    return Weighted(context.note_origin(values, summable), counted.astype(values.dtype))


def sigmoid_binary_cross_entropy(logits: Array, targets: Any, pos_weight: float = 1.0) -> Array:
    """`−pos_weight · t · ln σ(z) − (1 − t) · ln σ(−z)` for each element."""
    z, t = _pair("sigmoid_binary_cross_entropy", logits, targets)
    # Both logarithms share ln(1 + e^−|z|). Unlike `abs`, this agrees with `against` at 0.
    size, against = jnp.where(z > 0, z, -z), jnp.where(z > 0, 1 - t, pos_weight * t)
    values = (pos_weight * t + (1 - t)) * softplus(-size) + _product(against, size)
    # Or else the sum that follows would take in half of the steps, and have the others stored.
    return with_tangent_of(lambda x: x, apart)(values)


def binary_cross_entropy(probabilities: Array, targets: Any, pos_weight: float = 1.0) -> Array:
    """`−pos_weight · t · ln p − (1 − t) · ln(1 − p)`. After a `Sigmoid` it uses the logits."""
    if sigmoid := context.origin_of(probabilities, SigmoidOf):
        context.note_fusion("Sigmoid and its cross-entropy are computed from the logits")
        return sigmoid_binary_cross_entropy(sigmoid.logits, targets, pos_weight)
    p, t = _pair("binary_cross_entropy", probabilities, targets)
    return _binary_entropy(p, pos_weight * t, 1 - t)


@jax.custom_jvp
def _binary_entropy(p: Array, positive: Array, negative: Array) -> Array:
    return -_times_log(positive, p) - _times_log(negative, 1 - p)


@functools.partial(_binary_entropy.defjvp, symbolic_zeros=True)
def _as_one_quotient(primals: Any, tangents: Any) -> tuple[Array, Array]:
    p, positive, negative = primals
    yes, no = _where_needed(positive, p), _where_needed(negative, 1 - p)
    slopes = (negative * yes - positive * no) / (yes * no), -jnp.log(yes), -jnp.log(no)
    pairs = zip(tangents, slopes, strict=True)
    terms = [t * slope for t, slope in pairs if not isinstance(t, SymbolicZero)]
    return _binary_entropy(*primals), functools.reduce(jnp.add, terms)


def mse(predictions: Array, targets: Any, reduce: str | None = None) -> Array:
    """`(prediction − target)²` for each element, or its "mean" or "sum" over the last axis."""
    if reduce not in (None, "mean", "sum"):
        raise ValueError(f'reduce must be None, "mean" or "sum", got {reduce!r}.')
    squares = jnp.square(jnp.subtract(*_pair("mse", predictions, targets)))
    return squares if reduce is None else getattr(squares, reduce)(-1)


def smooth_l1(predictions: Array, targets: Any, beta: float = 1.0, per_row: bool = False) -> Array:
    """`d² / (2 · beta)` where `|d| < beta`, else `|d| − beta / 2`, for each difference `d`.

    `per_row=True` is ccv's form: both `|d|` and `d²` are first summed over the last axis.
    """
    if not beta >= 0:
        raise ValueError(f"beta must not be negative, got {beta}.")
    difference = jnp.subtract(*_pair("smooth_l1", predictions, targets))
    # Unlike `abs`, this has gradient 0 at 0.
    size, square = difference * jnp.sign(difference), jnp.square(difference)
    if beta and not per_row and context.platform() == "cpu":
        # The square then serves 0, and the shorter loop wakes no thread.
        size = abs(difference)
    if per_row:
        size, square = size.sum(-1), square.sum(-1)
    return jnp.where(size < beta, square / (2 * beta), size - beta / 2) if beta else size


def _pair(name: str, predictions: Any, targets: Any) -> tuple[Array, Array]:
    if targets is None:
        raise ValueError(f"{name} needs targets, but none came.")
    predictions, targets = as_array(predictions), as_array(targets)
    if predictions.shape != targets.shape:
        raise ValueError(
            f"{name} got predictions {describe(predictions)} and targets {describe(targets)}. "
            f"Targets are never broadcast: reshape them to {list(predictions.shape)}."
        )
    return widen(as_float(predictions)), widen(as_float(targets))


def _product(mass: Array, logarithm: Array) -> Array:
    """`mass · logarithm`, where no mass gives 0 even against an infinity."""
    return mass * jnp.where((mass == 0) & jnp.isinf(logarithm), 0, logarithm)


def _times_log(mass: Array, p: Array) -> Array:
    """`mass · ln p`, where no mass gives 0, and a gradient of 0 to `p`, whatever `p` is."""
    return mass * jnp.log(_where_needed(mass, p))


def _where_needed(mass: Array, p: Array) -> Array:
    return jnp.where((mass == 0) & ~(p > 0), 1, p)
