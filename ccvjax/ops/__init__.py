"""Pure functions on arrays."""

from ccvjax.ops.attend.entry import attention
from ccvjax.ops.convolution.entry import conv
from ccvjax.ops.delta_rule.entry import gated_delta
from ccvjax.ops.gather import index_select, scatter_add
from ccvjax.ops.hadamard import walsh_hadamard_transform
from ccvjax.ops.head.entry import linear_cross_entropy
from ccvjax.ops.lssc import lssc_compress, lssc_decompress
from ccvjax.ops.normalize.entry import batch_norm, group_norm, layer_norm, rms_norm
from ccvjax.ops.pooling import avg_pool, max_pool
from ccvjax.ops.recurrence.entry import LSTMState, LSTMWeights, lstm
from ccvjax.ops.regions.entry import roi_align
from ccvjax.ops.resample import upsample
from ccvjax.ops.segmented.entry import segmented_matmul, segmented_swiglu
from ccvjax.ops.suppression import nms
from ccvjax.ops.top_k import partition
from ccvjax.ops.transposed_conv import conv_transpose

__all__ = [
    "LSTMState",
    "LSTMWeights",
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "gated_delta",
    "group_norm",
    "index_select",
    "layer_norm",
    "linear_cross_entropy",
    "lssc_compress",
    "lssc_decompress",
    "lstm",
    "max_pool",
    "nms",
    "partition",
    "rms_norm",
    "roi_align",
    "scatter_add",
    "segmented_matmul",
    "segmented_swiglu",
    "upsample",
    "walsh_hadamard_transform",
]
