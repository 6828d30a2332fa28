"""Metrics. Like losses, each gives one value per example, and `compile` takes the mean."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.layers.dense import Projection
from ccvjax.layers.reporting import Weighted
from ccvjax.ops.arrays import as_array, as_float
from ccvjax.ops.extremes import place_of
from ccvjax.ops.head.entry import best_classes, has_many_logits
from ccvjax.ops.labels import class_ids, is_dense, marked
from ccvjax.ops.sorting import take

__all__ = ["accuracy"]


def accuracy(
    scores: Float[Array, "*batch classes"], labels: Any, ignore_index: int | None = -100
) -> Weighted:
    """1 where the first highest score is the labelled class, else 0. NaN scores give NaN."""
    scores = as_float(scores)
    dense = is_dense(scores, labels)
    if scores.shape[-1] == 1:
        raise ValueError(
            "accuracy compares classes, but there is one score per row. For a single logit, use "
            "lambda logits, targets: (logits > 0) == targets."
        )
    if dense:
        labels = as_array(labels).argmax(-1)
    ids, valid, counted = class_ids(labels, scores.shape[-1], ignore_index)
    head = context.origin_of(scores, Projection)
    if head and head.x.ndim > 1 and has_many_logits(head.x, head.kernel):
        best = best_classes(*lax.stop_gradient(head[:3]))
    else:
        best = place_of(jnp.max, scores, -1)
        best = jnp.where(jnp.isnan(take(scores, best)), -1, best)[..., 0]
    hits = marked((best == ids).astype(jnp.float32), valid & (best >= 0), counted)
    return Weighted(hits, counted.astype(jnp.float32))
