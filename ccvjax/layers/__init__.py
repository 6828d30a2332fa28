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
from ccvjax.layers.arithmetic import (
    Add,
    Clamp,
    Cos,
    Div,
    Exp,
    Log,
    MaskedFill,
    Matmul,
    Max,
    Min,
    Mul,
    Pow,
    ScalarMul,
    Sin,
    Sqrt,
    Sum,
)
from ccvjax.layers.attention import Attention
from ccvjax.layers.batch_norm import BatchNorm
from ccvjax.layers.containers import Lambda, Sequential
from ccvjax.layers.convolution import Conv
from ccvjax.layers.dense import Dense
from ccvjax.layers.detection import NMS, ROIAlign
from ccvjax.layers.devices import AllToAll, Send
from ccvjax.layers.dropout import Dropout
from ccvjax.layers.dynamic import Dynamic
from ccvjax.layers.embedding import Embedding
from ccvjax.layers.enlarging import ConvTranspose, Upsample
from ccvjax.layers.experts import MixtureOfExperts, SegmentedDense, SegmentedSwiGLU
from ccvjax.layers.flatten import Flatten
from ccvjax.layers.fused_norms import RMSNormCmul, RMSNormGated
from ccvjax.layers.graph import Model
from ccvjax.layers.hadamard import WalshHadamardTransform
from ccvjax.layers.hyper_connection import HyperConnection
from ccvjax.layers.norms import GroupNorm, LayerNorm, RMSNorm
from ccvjax.layers.plumbing import Cast, Contiguous, Copy, Debug, Extract, Identity, Move, Set
from ccvjax.layers.pooling import AvgPool, MaxPool
from ccvjax.layers.recurrent import LSTM, GatedDelta
from ccvjax.layers.reductions import (
    Argmax,
    Argmin,
    ReduceMax,
    ReduceMean,
    ReduceMin,
    ReduceNorm2,
    ReduceSum,
)
from ccvjax.layers.relu import ReLU
from ccvjax.layers.repeat import Repeat
from ccvjax.layers.rotary import Cmul, RotateHalf
from ccvjax.layers.selection import IndexSelect, Partition, ScatterAdd
from ccvjax.layers.shapes import Chunk, Concat, Pad, Permute, Reshape, Transpose
from ccvjax.layers.sorting import Sort, UniqueConsecutive
from ccvjax.layers.sources import CmdExec, Parameter, Scalar, Variable

__all__ = [
    "GELU",
    "LSTM",
    "NMS",
    "Add",
    "AllToAll",
    "Argmax",
    "Argmin",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Cast",
    "Chunk",
    "Clamp",
    "CmdExec",
    "Cmul",
    "Concat",
    "Contiguous",
    "Conv",
    "ConvTranspose",
    "Copy",
    "Cos",
    "Debug",
    "Dense",
    "Div",
    "Dropout",
    "Dynamic",
    "Embedding",
    "Exp",
    "Extract",
    "Flatten",
    "GatedDelta",
    "GroupNorm",
    "HyperConnection",
    "Identity",
    "IndexSelect",
    "Lambda",
    "LayerNorm",
    "LeakyReLU",
    "Log",
    "MaskedFill",
    "Matmul",
    "Max",
    "MaxPool",
    "Min",
    "MixtureOfExperts",
    "Model",
    "Move",
    "Mul",
    "Pad",
    "Parameter",
    "Partition",
    "Permute",
    "Pow",
    "RMSNorm",
    "RMSNormCmul",
    "RMSNormGated",
    "ROIAlign",
    "ReLU",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceNorm2",
    "ReduceSum",
    "Repeat",
    "Reshape",
    "RotateHalf",
    "Scalar",
    "ScalarMul",
    "ScatterAdd",
    "SegmentedDense",
    "SegmentedSwiGLU",
    "Send",
    "Sequential",
    "Set",
    "Sigmoid",
    "Sin",
    "Softmax",
    "Softplus",
    "Sort",
    "Sqrt",
    "Sum",
    "Swish",
    "SwishMul",
    "Tanh",
    "Transpose",
    "UniqueConsecutive",
    "Upsample",
    "Variable",
    "WalshHadamardTransform",
]
