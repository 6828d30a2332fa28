"""Pure functions on arrays."""

from ccvjax.ops.attend.entry import attention
from ccvjax.ops.convolution.entry import conv
from ccvjax.ops.lssc import lssc_compress, lssc_decompress
from ccvjax.ops.normalize.entry import batch_norm, group_norm, layer_norm, rms_norm
from ccvjax.ops.pooling import avg_pool, max_pool
from ccvjax.ops.segmented.entry import segmented_matmul, segmented_swiglu

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "group_norm",
    "layer_norm",
    "lssc_compress",
    "lssc_decompress",
    "max_pool",
    "rms_norm",
    "segmented_matmul",
    "segmented_swiglu",
]
