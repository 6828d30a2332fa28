"""Class labels, as losses and metrics read them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ccvjax.ops.arrays import as_array, checked_indices, describe, is_float


def is_dense(scores: Array, labels: Any) -> bool:
    """Whether `labels` holds a value for each class, and not one class id for each row."""
    if labels is None:
        raise ValueError("Class labels are needed, but no targets came.")
    labels = as_array(labels)
    if scores.ndim == 0 or labels.shape not in (scores.shape, scores.shape[:-1]):
        raise ValueError(
            f"Scores {describe(scores)} need labels of shape {list(scores.shape[:-1])} (class ids) "
            f"or {list(scores.shape)} (dense targets), got {describe(labels)}. "
            "Labels are never broadcast."
        )
    return labels.shape == scores.shape


def class_ids(
    labels: Any, classes: int, ignore_index: int | None
) -> tuple[Int[Array, "*batch"], Bool[Array, "*batch"], Bool[Array, "*batch"]]:
    """Ids that are safe to gather with, which of them name a class, and which are not ignored."""
    traced = isinstance(labels, jax.core.Tracer)
    labels = labels if traced else np.asarray(labels)
    whole = True
    if is_float(labels):
        whole = labels % 1 == 0
        if not traced and not np.all(whole):
            raise ValueError(f"The class label {labels[~whole][0]} is not a whole number.")
    if is_float(labels) or labels.dtype.itemsize < 4:
        labels = labels.astype(np.int32 if traced else np.int64)
    ids, valid = checked_indices(labels, classes, "class label", allow=ignore_index)
    can_be_ignored = ignore_index is not None and (ignore_index >= 0 or labels.dtype.kind == "i")
    counted = labels != ignore_index if can_be_ignored else np.ones(labels.shape, bool)
    return ids, valid & whole, jnp.asarray(counted)


def marked(values: Array, valid: Array, counted: Array) -> Array:
    """`values` with 0 for ignored rows. A bad label gives NaN, in the gradient too."""
    return jnp.where(counted, values * jnp.where(valid | ~counted, 1, jnp.nan), 0)
