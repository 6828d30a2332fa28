"""Linen modules: parameters, shapes and containers."""

from ccvjax.layers.attention import Attention
from ccvjax.layers.batch_norm import BatchNorm
from ccvjax.layers.containers import Lambda, Sequential
from ccvjax.layers.convolution import Conv
from ccvjax.layers.dense import Dense
from ccvjax.layers.experts import MixtureOfExperts, SegmentedDense, SegmentedSwiGLU
from ccvjax.layers.norms import GroupNorm, LayerNorm, RMSNorm
from ccvjax.layers.pooling import AvgPool, MaxPool
from ccvjax.layers.relu import ReLU

__all__ = [
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Dense",
    "GroupNorm",
    "Lambda",
    "LayerNorm",
    "MaxPool",
    "MixtureOfExperts",
    "RMSNorm",
    "ReLU",
    "SegmentedDense",
    "SegmentedSwiGLU",
    "Sequential",
]
