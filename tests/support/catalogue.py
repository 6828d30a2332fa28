"""An example of every layer: good arguments and inputs, and wrong ones."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

import ccvjax as cx
from ccvjax import layers as L


@dataclasses.dataclass(frozen=True)
class Example:
    """An input is an array, or the shape of one that holds random positive floats."""

    arguments: dict[str, Any]
    inputs: list[Any]
    # Arguments of a plausible type that must be refused, one at a time.
    wrong_arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Inputs that must be refused, and how the error says what is needed. A layer that takes any
    # shape has none, and is given one input too many.
    wrong_inputs: list[Any] | None = None
    need: str = "takes the inputs"
    # Inputs that are positions, not data: they have no gradient and stay float32.
    coordinates: tuple[int, ...] = ()
    # The type of its floating-point results, where that is not the type of its inputs.
    dtypes: tuple[Any, ...] | None = None


def _graph():
    x = cx.Input()
    return {"inputs": x, "outputs": L.Dense(3)(x) + x}


ROWS, IMAGE, HEADS = (2, 4), (2, 5, 5, 4), (1, 3, 2, 4)
IDS, COUNTS = np.array([1, 0]), np.array([1, 1])
BOXES = np.array([[0.1, 0.2, 0.5, 0.6]], np.float32)
MIX = [(3, 8), (3,), (8,)]
NO_AXIS = "axes of an input of rank 2"


def _any_shape(arguments=None, **wrong_arguments):
    return Example(arguments or {}, [ROWS], wrong_arguments)


def _along_axis(arguments=None, **wrong_arguments):
    arguments = {"axis": 2, **(arguments or {})}
    return Example(arguments, [(2, 3, 4)], {"axis": 0.5, **wrong_arguments}, [ROWS], NO_AXIS)


def _pair(need, **wrong_arguments):
    return Example({}, [ROWS, ROWS], wrong_arguments, [ROWS, (3, 4)], need)


def _on_images(arguments, **wrong_arguments):
    return Example(arguments, [IMAGE], wrong_arguments, [ROWS], "batch")


EXAMPLES = {
    **{name: _any_shape() for name in ("Contiguous", "Copy", "Identity")},
    **{name: _any_shape() for name in ("Cos", "Exp", "Log", "Sin", "Sqrt")},
    **{name: _any_shape() for name in ("ReLU", "Sigmoid", "Softplus", "Tanh")},
    **{name: _pair("equal shapes") for name in ("Div", "Max", "Min", "Sum")},
    **{name: _along_axis() for name in ("Argmax", "Argmin", "Sort")},
    **{f"Reduce{kind}": _along_axis() for kind in ("Max", "Mean", "Min", "Norm2", "Sum")},
    "Add": _pair("need to broadcast", p=np.nan),
    "AllToAll": Example(
        {"count": 2, "axis": 1}, [ROWS, ROWS], {"count": 0}, [(2, 3), (2, 3)], "multiple of 2"
    ),
    "Attention": Example(
        {"causal": True, "project_output": True},
        [HEADS] * 3,
        {"window": 0},
        [ROWS] * 3,
        r"\[batch, length, heads, depth\]",
    ),
    "AvgPool": _on_images({"window": (2, 2)}, strides=0),
    "BatchNorm": Example({}, [IMAGE], {"momentum": 2}, [(4,)], "a batch axis and a channel axis"),
    "Cast": Example({}, [ROWS, (1,)], {}, [ROWS], "dtype or a second input"),
    "Chunk": Example({"n": 2}, [ROWS], {"n": 0}, [(2, 3)], "multiple of 2"),
    "Clamp": _any_shape({"min": 0.8, "max": 1.2}, max=0.5),
    "CmdExec": Example(
        {"op": lambda x, w: x @ w, "params": {"w": np.ones((4, 3))}},
        [ROWS],
        {"constants": {"w": 1}},
        [(2, 5)],
        "contracting dimensions",
    ),
    "Cmul": Example({}, [ROWS, (4,)], {}, [(2, 3), (3,)], "even size"),
    "Concat": _pair("same size on every axis but -1", axis=0.5),
    "Conv": _on_images({"features": 2, "kernel_size": (3, 3)}, groups=3),
    "ConvTranspose": _on_images({"features": 2, "kernel_size": (3, 3), "strides": 2}, groups=3),
    "Debug": Example({"function": lambda *_: None}, [ROWS], {}, [], "at least 1 input"),
    "Dense": Example({"features": 3}, [ROWS], {"features": 0}, [()], "at least one axis"),
    "Dropout": _any_shape({"rate": 0.5}, rate=1.5),
    "Dynamic": Example(
        {"build": lambda x: L.Chunk(x.shape[0])}, [ROWS], {}, [(3, 4)], "multiple of 3"
    ),
    "Embedding": Example(
        {"vocab_size": 3, "features": 2},
        [IDS],
        {"vocab_size": 0},
        [ROWS],
        "must be an integer",
    ),
    "Extract": Example({"index": 1}, [ROWS, (3,)], {"index": -1}, [ROWS], "at least 2 inputs"),
    "Flatten": Example({}, [IMAGE], {}, [()], "batch axis"),
    "GELU": _any_shape(tanh=2),
    "GatedDelta": Example(
        {},
        [HEADS, HEADS, HEADS, HEADS[:3], HEADS[:3]],
        {"state_checkpoint_count": -1},
        [HEADS, HEADS, HEADS, HEADS[:3], ROWS],
        "beta",
        dtypes=(jnp.bfloat16, jnp.float32),
    ),
    "GroupNorm": Example({"groups": 2}, [IMAGE], {"groups": 0}, [(2, 3)], r"one of \[1, 3\]"),
    "HyperConnection": Example(
        {"count": 2, "operation": "reduce"},
        [*MIX, (3, 2, 5)],
        {"sinkhorn_iterations": 0, "epsilon": -1, "operation": 1},
        [*MIX, (3, 4, 5)],
        r"residual needs the shape \[3, 2, 5\]",
    ),
    "IndexSelect": Example({}, [ROWS, IDS], {}, [(), IDS], "a table with rows"),
    "LSTM": Example({"hidden_size": 3}, [(2, 3, 4)], {"proj_size": 4}, [(4,)], "time, inputs"),
    "Lambda": Example({"function": jnp.dot}, [ROWS, (4,)], {}, [ROWS, (3,)], "contracting"),
    "LayerNorm": _along_axis(epsilon=-1),
    "LeakyReLU": _any_shape(negative_slope=np.nan),
    "MaskedFill": Example(
        {"eq": 0, "fill": 9}, [(3, 2), IDS], {}, [ROWS, IDS], r"broadcast to \[2, 4\]"
    ),
    "Matmul": Example({}, [ROWS, (4, 3)], {"transpose_a": (0, 0)}, [ROWS, ROWS], "needs 4 rows"),
    "MaxPool": _on_images({"window": (2, 2)}, padding="full"),
    "MixtureOfExperts": Example(
        {"experts": 3, "hidden_features": 2}, [ROWS], {"top_k": 4}, [()], "at least one axis"
    ),
    "Model": Example(_graph(), [(2, 3)], {}, [(2, 3), (2, 3)], "1 input"),
    "Move": Example({"offset": (0, 1)}, [(2, 2), ROWS], {"offset": (-1,)}, [ROWS, (2, 2)], "fit"),
    "Mul": _pair("need to broadcast", p=np.inf),
    "NMS": Example({"iou_threshold": 0.9}, [(3, 5)], {"iou_threshold": -1}, [ROWS], r"\[M, 5\]"),
    "Pad": Example(
        {"begin": (0, 1), "end": (1, 2), "mode": "edge"},
        [ROWS],
        {"begin": (0, -1), "end": (1,), "mode": "wrap"},
        [(4,)],
        "at least the 2 axes",
    ),
    "Parameter": Example({"shape": (3,)}, [], {"init_bound": -1, "param_dtype": jnp.int32}),
    "Partition": Example({"kth": 3}, [ROWS], {"kth": 0}, [(2, 2)], "3"),
    "Permute": Example({"axes": (1, 0)}, [ROWS], {"axes": (0, 0)}, [IMAGE], "needs 2 axes"),
    "Pow": _any_shape({"exponent": 1.5}, exponent=np.nan),
    "RMSNorm": _along_axis(epsilon=-1),
    "RMSNormCmul": Example({}, [ROWS, (4,)], {"epsilon": -1}, [ROWS, (3, 4)], "broadcast to"),
    "RMSNormGated": _pair("equal shapes", epsilon=-1),
    "ROIAlign": Example(
        {"output_size": 2},
        [IMAGE, BOXES],
        {"output_size": 0, "outside": "wrap"},
        [ROWS, BOXES],
        "4 axes",
        coordinates=(1,),
    ),
    "Repeat": Example({"block": L.Dense(4), "n": 2}, [ROWS], {"n": 0}, [(2, 3)], "keep its input"),
    "Reshape": Example(
        {"shape": (-1, 4)},
        [IMAGE],
        {"shape": (-1, -1), "offset": (1,), "strides": (1, -1)},
        [(2, 3)],
        "multiple of 4",
    ),
    "RotateHalf": Example({}, [ROWS], {}, [(2, 3)], "even size"),
    "Scalar": Example({"value": 2}, [ROWS]),
    "ScalarMul": _any_shape({"a": 3}, a=np.nan),
    "ScatterAdd": Example({"bincount": 3}, [ROWS, IDS], {"bincount": 0}, [(3, 4), IDS], "indices"),
    "SegmentedDense": Example(
        {"segments": 2, "features": 3},
        [ROWS, IDS, COUNTS],
        {"segments": 0},
        [IMAGE, IDS, COUNTS],
        "rows",
    ),
    "SegmentedSwiGLU": Example(
        {"segments": 2, "features": 3},
        [ROWS, IDS, COUNTS, (2,)],
        {"clamp": -1},
        [IMAGE, IDS, COUNTS, (2,)],
        "rows",
    ),
    "Send": _any_shape({"device_id": 0}, device_id=[1, 0], source=-1),
    "Sequential": Example(
        {"layers": [L.Dense(4), L.RotateHalf()]}, [ROWS], {"layers": []}, [()], "at least one axis"
    ),
    "Set": _any_shape({"value": 2}),
    "Softmax": Example({"axis": 2}, [IMAGE], {"axis": ()}, [ROWS], NO_AXIS),
    "Swish": _any_shape(beta=np.nan),
    "SwishMul": _pair("same shape", scale=np.nan),
    "Transpose": Example({"axis_a": 2}, [IMAGE], {"axis_b": 0.5}, [ROWS], NO_AXIS),
    "UniqueConsecutive": Example({}, [(4,)], {"bincount": -1}, [ROWS], "exactly one axis"),
    "Upsample": _on_images({"scale": 1.5, "method": "bilinear"}, scale=0.5),
    "Variable": Example({"shape": (3,)}, [], {"shape": (-1,)}),
    "WalshHadamardTransform": Example({}, [ROWS], {}, [(2, 3)], "power of 2"),
}
