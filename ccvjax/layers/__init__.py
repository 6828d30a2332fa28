"""Linen modules: parameters, shapes and containers."""

from ccvjax.layers.attention import Attention
from ccvjax.layers.batch_norm import BatchNorm
from ccvjax.layers.containers import Lambda, Sequential
from ccvjax.layers.convolution import Conv
from ccvjax.layers.dense import Dense
from ccvjax.layers.detection import NMS, ROIAlign
from ccvjax.layers.enlarging import ConvTranspose, Upsample
from ccvjax.layers.experts import MixtureOfExperts, SegmentedDense, SegmentedSwiGLU
from ccvjax.layers.hadamard import WalshHadamardTransform
from ccvjax.layers.norms import GroupNorm, LayerNorm, RMSNorm
from ccvjax.layers.pooling import AvgPool, MaxPool
from ccvjax.layers.recurrent import LSTM, GatedDelta
from ccvjax.layers.relu import ReLU
from ccvjax.layers.selection import IndexSelect, Partition, ScatterAdd

__all__ = [
    "LSTM",
    "NMS",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dense",
    "GatedDelta",
    "GroupNorm",
    "IndexSelect",
    "Lambda",
    "LayerNorm",
    "MaxPool",
    "MixtureOfExperts",
    "Partition",
    "RMSNorm",
    "ROIAlign",
    "ReLU",
    "ScatterAdd",
    "SegmentedDense",
    "SegmentedSwiGLU",
    "Sequential",
    "Upsample",
    "WalshHadamardTransform",
]
