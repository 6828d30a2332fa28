"""Which tensors ccv keeps for each kind of layer, in what order, and with their axes where."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import numpy as np

from ccvjax import layers
from ccvjax.io.tensors import NCHW, NHWC, Tensor, part_at
from ccvjax.layers.norms import AxisNorm
from ccvjax.layers.spatial import CHANNELS_FIRST

PARAMETER, STATE = "t", "r"
_DENSE = ("params/kernel", "params/bias")
_NORM = ("params/scale", "params/bias")
_TENSORS: dict[type, tuple[str, ...]] = {
    layers.Dense: _DENSE,
    layers.Conv: _DENSE,
    layers.ConvTranspose: _DENSE,
    layers.Attention: _DENSE,
    layers.SegmentedDense: _DENSE,
    layers.SegmentedSwiGLU: ("params/gate_kernel", "params/up_kernel"),
    layers.BatchNorm: (*_NORM, "batch_stats/mean", "batch_stats/var"),
    layers.GroupNorm: _NORM,
    AxisNorm: _NORM,
    layers.Embedding: ("params/embedding",),
    layers.Parameter: ("params/value",),
    layers.LSTM: (),
    layers.CmdExec: (),
}


@dataclasses.dataclass(frozen=True)
class Row:
    """One tensor of ccv's: the variables `names`, each with its axes moved, end to end."""

    names: tuple[str, ...]
    # Which copy, inside each `Repeat` around it.
    index: tuple[int, ...]
    layer: str = dataclasses.field(compare=False)
    kind: str | None = dataclasses.field(compare=False)
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(compare=False)
    format: int = dataclasses.field(default=NHWC, compare=False)
    # ccv's shape, where that is not just the variable's with its axes moved.
    reshaped: tuple[int, ...] | None = dataclasses.field(default=None, compare=False)
    # Whether it lies outside the layers that ccv has.
    foreign: bool = dataclasses.field(default=False, compare=False)

    @property
    def copy(self) -> str:
        return "".join(f"[{index}]" for index in self.index)

    @property
    def letter(self) -> str:
        return PARAMETER if self.names[0].startswith("params/") else STATE

    @property
    def shape(self) -> tuple[int, ...]:
        return self.reshaped or tuple(self.shapes[0][axis] for axis in self._axes(0)) or (1,)

    def fitted_to(self, tensor: Tensor) -> "Row | None":
        """This row in the layout that `tensor` has, if it can be that tensor at all."""
        # A convolution's weights may have another format than its input. Their tag says which.
        formats = (NCHW, NHWC) if tensor.format == NCHW else (NHWC, NCHW)
        for row in (dataclasses.replace(self, format=format_) for format_ in formats):
            ones_are_free = not row.names[0].endswith("kernel") or len(row.shape) != len(
                tensor.shape
            )
            squeezed = [[size for size in x if size != 1] for x in (row.shape, tensor.shape)]
            if row.shape == tensor.shape or (ones_are_free and squeezed[0] == squeezed[1]):
                return row
        return None

    def packed(self, variables: Mapping[str, Tensor]) -> Tensor:
        def read() -> np.ndarray:
            parts = [
                part_at(variables[name].read(), self.index).transpose(self._axes(part))
                for part, name in enumerate(self.names)
            ]
            joined = parts[0] if len(parts) == 1 else np.concatenate(parts, None, dtype=dtype)
            return joined.reshape(self.shape)

        dtype = variables[self.names[0]].dtype
        return Tensor(self.shape, dtype, read, format=self.format)

    def unpacked(self, dtype: np.dtype, read: Callable[[], np.ndarray]) -> dict[str, Tensor]:
        ends = np.cumsum([0, *map(math.prod, self.shapes)])

        def variable(part: int) -> Tensor:
            axes, shape = self._axes(part), self.shapes[part]

            def cut() -> np.ndarray:
                flat = read().reshape(-1)[ends[part] : ends[part + 1]]
                return flat.reshape([shape[axis] for axis in axes]).transpose(*np.argsort(axes))

            return Tensor(shape, dtype, cut)

        return {name: variable(part) for part, name in enumerate(self.names)}

    def _axes(self, part: int) -> tuple[int, ...]:
        """ccv's tensor is `variable.transpose(axes)`."""
        axes = tuple(range(len(self.shapes[part])))
        if len(axes) < 2 or self.kind == "CmdExec" or not self.names[part].endswith("kernel"):
            return axes
        *window, inputs, outputs = axes
        if self.kind not in ("Conv", "ConvTranspose"):
            return (*window, outputs, inputs)
        first, channels = (outputs, inputs) if self.kind == "Conv" else (inputs, outputs)
        return (first, channels, *window) if self.format == NCHW else (first, *window, channels)


def takes_a_number(layer: nn.Module) -> bool:
    """Whether it is of a kind that can own tensors, even if this one has none."""
    if isinstance(layer, layers.Attention):
        return layer.project_output
    return isinstance(layer, tuple(_TENSORS))


def rows_of(
    layer: nn.Module, path: str, index: tuple[int, ...], leaves: Mapping[str, Any], rank: int | None
) -> list[Row]:
    """The tensors of a layer that `takes_a_number`. `rank` is that of its input, if known."""

    def present(entries: tuple[str, ...]) -> tuple[str, ...]:
        parts = (entry.split("/", 1) for entry in entries)
        names = ("/".join(filter(None, [collection, path, own])) for collection, own in parts)
        return tuple(name for name in names if name in leaves)

    base = next(kind for kind in type(layer).__mro__ if kind in _TENSORS)
    format_ = NCHW if getattr(layer, "format", None) in CHANNELS_FIRST else NHWC
    rows = []
    for names in filter(None, map(present, _entries(layer, base))):
        shapes = tuple(leaves[name].shape[len(index) :] for name in names)
        reshaped = _reshaped(layer, shapes, rank)
        rows.append(Row(names, index, path, base.__name__, shapes, format_, reshaped))
    return rows


def _entries(layer: Any, base: type) -> list[tuple[str, ...]]:
    if base is layers.CmdExec:
        fields = ("params", "constants")
        return [(f"{field}/{name}",) for field in fields for name in getattr(layer, field) or ()]
    if base is layers.LSTM:
        # cuDNN's buffer: every cell's matrices, and after them every cell's biases.
        cells = [f"l{n}{suffix}" for n in range(layer.num_layers) for suffix in ("", "_reverse")]
        parts = [f"{part}_{cell}" for cell in cells for part in ("ih", "hh", "hr")]
        return [tuple(f"params/{part}/{own}" for own in ("kernel", "bias") for part in parts)]
    return [(entry,) for entry in _TENSORS[base]]


def _reshaped(
    layer: nn.Module, shapes: tuple[tuple[int, ...], ...], rank: int | None
) -> tuple[int, ...] | None:
    if isinstance(layer, layers.LSTM):
        return sum(map(math.prod, shapes)) // layer.hidden_size, layer.hidden_size
    # A norm's parameters have the rank of its input. ccv ignores the shape when it loads, so the
    # smallest likely rank serves where no program tells the true one.
    if isinstance(layer, AxisNorm):
        axes = np.ravel(layer.axis)
        rank = rank or int(max(axes.max() + 1, 1 - axes.min(), len(axes) + 1))
    elif isinstance(layer, layers.GroupNorm):
        channels = 1 if layer.format in CHANNELS_FIRST else -1
        axes, rank = np.ravel(channels if layer.group_axis is None else layer.group_axis), rank or 4
    else:
        return None
    sizes = dict(zip(sorted(axes % rank), shapes[0], strict=False))
    return tuple(sizes.get(axis, 1) for axis in range(rank))
