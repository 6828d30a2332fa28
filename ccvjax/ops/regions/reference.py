"""ROI align written plainly: each box weighs its whole map."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ccvjax.ops.arrays import widen
from ccvjax.tiling.sampling import Maps, Regions, box_spans, weight_matrix, within


def pool(maps: Maps, regions: Regions, *, ratio: int | None) -> Float[Array, "box p q channel"]:
    wide = [widen(features) for features in maps]

    # Recomputing keeps the backward pass from saving a mask of the map for every box.
    @jax.checkpoint
    def pool_box(box: Regions) -> Array:
        total = box.fill
        for level, features in enumerate(wide):
            y, x = jnp.arange(features.shape[1]), jnp.arange(features.shape[2])
            covered = within(y, box_spans(box.rows))[:, None] & within(x, box_spans(box.columns))
            read = (covered & (box.level == level))[..., None]
            total += jnp.einsum(
                "py,yxc,qx->pqc",
                weight_matrix(box.rows, y, ratio),
                jnp.where(read, features[box.image], 0),
                weight_matrix(box.columns, x, ratio),
                precision=lax.Precision.HIGHEST,
            )
        return total

    return lax.map(pool_box, regions).astype(maps[0].dtype)
