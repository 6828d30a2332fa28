"""Linen modules: parameters, shapes and containers."""

from ccvjax.layers.activations import (
    GELU,
    LeakyReLU,
    Sigmoid,
    Softmax,
    Softplus,
    Swish,
    SwishMul,
    Tanh,
)
from ccvjax.layers.attention import Attention
from ccvjax.layers.batch_norm import BatchNorm
from ccvjax.layers.containers import Lambda, Sequential
from ccvjax.layers.convolution import Conv
from ccvjax.layers.dense import Dense
from ccvjax.layers.detection import NMS, ROIAlign
from ccvjax.layers.dropout import Dropout
from ccvjax.layers.dynamic import Dynamic
from ccvjax.layers.embedding import Embedding
from ccvjax.layers.enlarging import ConvTranspose, Upsample
from ccvjax.layers.experts import MixtureOfExperts, SegmentedDense, SegmentedSwiGLU
from ccvjax.layers.flatten import Flatten
from ccvjax.layers.graph import Model
from ccvjax.layers.hadamard import WalshHadamardTransform
from ccvjax.layers.norms import GroupNorm, LayerNorm, RMSNorm
from ccvjax.layers.pooling import AvgPool, MaxPool
from ccvjax.layers.recurrent import LSTM, GatedDelta
from ccvjax.layers.relu import ReLU
from ccvjax.layers.repeat import Repeat
from ccvjax.layers.selection import IndexSelect, Partition, ScatterAdd

__all__ = [
    "GELU",
    "LSTM",
    "NMS",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Dynamic",
    "Embedding",
    "Flatten",
    "GatedDelta",
    "GroupNorm",
    "IndexSelect",
    "Lambda",
    "LayerNorm",
    "LeakyReLU",
    "MaxPool",
    "MixtureOfExperts",
    "Model",
    "Partition",
    "RMSNorm",
    "ROIAlign",
    "ReLU",
    "Repeat",
    "ScatterAdd",
    "SegmentedDense",
    "SegmentedSwiGLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Swish",
    "SwishMul",
    "Tanh",
    "Upsample",
    "WalshHadamardTransform",
]
