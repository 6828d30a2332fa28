"""Where each token of a batch stands: in its document, and in the cache."""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ccvjax.models.rotary import Rotation
from ccvjax.ops.arrays import as_array, describe


class Cache(flax.struct.PyTreeNode):
    """The layout of the collection "cache", whose rows are padded on the left.

    Of its `size` slots the first `filled` are written, and a row's text begins at slot `start`.
    """

    size: int = flax.struct.field(pytree_node=False)
    filled: Int[Array, ""]
    start: Int[Array, " batch"]


class Tokens(NamedTuple):
    ids: Int[Array, "batch length"]
    positions: Int[Array, "#batch length"]
    # How many tokens of its document come before each one.
    preceding: Int[Array, "#batch length"]
    # False for padding. None where there is none, and likewise with one document to a row.
    real: Bool[Array, "batch length"] | None = None
    documents: Int[Array, "batch length"] | None = None
    cache: Cache | None = None
    rotation: Rotation | None = None


def located(ids: Any, segment_ids: Any, positions: Any, cache: Cache | None) -> Tokens:
    """Checks a language model's inputs. A document is a run of equal `segment_ids`."""
    if getattr(ids, "ndim", 0) != 2:
        raise ValueError("It needs token ids as [batch, length]. For one text, use ids[None].")
    index = jnp.arange(ids.shape[1])[None]
    if cache is not None:
        if segment_ids is not None or positions is not None:
            raise ValueError("A cache cannot be combined with segment_ids or positions.")
        preceding = index + cache.filled - cache.start[:, None]
        real, preceding = preceding >= 0, jnp.maximum(preceding, 0)
        return Tokens(ids, preceding, preceding, real, cache=cache)

    if positions is not None:
        positions = _like(ids, positions, "positions")
    if segment_ids is None:
        return Tokens(ids, index if positions is None else positions, index)
    segment_ids = _like(ids, segment_ids, "segment_ids")
    changes = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    first = jax.lax.cummax(jnp.where(changes, index, 0), axis=1)
    real, preceding = segment_ids >= 0, index - first
    # Padding may hold any id and position, and one out of range would spread NaN.
    looked_up = as_array(ids), preceding if positions is None else positions
    ids, positions = (jnp.where(real, x, 0) for x in looked_up)
    return Tokens(ids, positions, preceding, real, first)


def _like(ids: Array, value: Any, name: str) -> Array:
    x = as_array(value)
    if x.shape not in (ids.shape, ids.shape[1:], (1, ids.shape[1])) or x.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers of shape {list(ids.shape)}, got {describe(x)}.")
    return jnp.broadcast_to(x, ids.shape)
