"""Metrics. Like losses, each gives one value per example, and `compile` takes the mean."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ccvjax.layers.reporting import Weighted
from ccvjax.ops.arrays import as_array, as_float
from ccvjax.training.labels import class_ids, is_dense, picked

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
    hits = (scores.argmax(-1) == ids).astype(jnp.float32)
    return picked(hits, valid & ~jnp.isnan(scores).any(-1), counted)
