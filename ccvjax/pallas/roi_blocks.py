"""The blocks that ROI align's kernels work in. This module does not import Pallas."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ccvjax.pallas.requirements import tpu_obstacle, vmem_bytes
from ccvjax.tiling.sampling import Bands, Maps, Regions, Samples, boxes_by_image

LANES = 128
# The sign bit stays clear.
BOXES_PER_WORD = 31

TPU_TILE = (8, 16)
# Rows of a 16-bit tile in VMEM, to which whatever is copied there must be aligned.
TPU_ROWS = 16
TPU_STAGES = 4
# Half the scalar memory of a TPU v4 or later.
TPU_SMEM_WORDS = 2**17


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def padded(x: Array, multiples: Sequence[int]) -> Array:
    """`x` with zeros that bring its last axes to multiples of the given sizes."""
    multiples = [1] * (x.ndim - len(multiples)) + list(multiples)
    return jnp.pad(x, [(0, -size % m) for size, m in zip(x.shape, multiples, strict=True)])


def channel_block(channels: int) -> int:
    return 2 * LANES if round_up(channels, LANES) % (2 * LANES) == 0 else LANES


def box_sets(
    regions: Regions, level: int, images: int, rows: Bands, columns: Bands
) -> tuple[Int[Array, "image band word"], Int[Array, "band word"]]:
    """The boxes that read each band of rows and each band of columns, a bit for each box.

    The boxes that read a tile are those in both its sets, so no list is kept for each tile.
    """

    def packed(reads: Bool[Array, "*band box"]) -> Array:
        bits = padded(reads, [BOXES_PER_WORD]).reshape(*reads.shape[:-1], -1, BOXES_PER_WORD)
        return (bits << jnp.arange(BOXES_PER_WORD, dtype=jnp.int32)).sum(-1, dtype=jnp.int32)

    on_image = packed(boxes_by_image(regions, level, images))
    return on_image[:, None] & packed(rows.bins > 0), packed(columns.bins > 0)


def tpu_limit(maps: Maps, boxes: int, output_size: tuple[int, int]) -> str | None:
    """Why the TPU kernels cannot hold this call, or None."""
    bins, channels = output_size[0] * output_size[1], channel_block(maps[0].shape[-1])
    pixels, dtype = TPU_TILE[0] * TPU_TILE[1], maps[0].dtype
    table = (2 * len(Samples._fields), bins)
    # Both passes at once, each with two float32 copies of what it multiplies.
    vmem = vmem_bytes(
        blocks=[((bins, channels), dtype), ((pixels, channels), dtype), (table, jnp.float32)],
        scratch=[
            ((TPU_STAGES, bins + pixels, channels), dtype),
            ((TPU_STAGES, *table), jnp.float32),
            ((2, bins + pixels, channels), jnp.float32),
            ((2, pixels, bins), jnp.float32),
        ],
    )
    bands = max(len(x) * -(-x.shape[1] // TPU_TILE[0]) - (-x.shape[2] // TPU_TILE[1]) for x in maps)
    words = max(7 * boxes, boxes + bands * -(-boxes // BOXES_PER_WORD))
    too_many = f"{boxes} boxes on these maps do not fit its scalar memory"
    return tpu_obstacle(vmem) or (too_many if words > TPU_SMEM_WORDS else None)
