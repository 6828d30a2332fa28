"""PyTorch's names and axes."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ccvjax.io.matching import Layout
from ccvjax.io.names import bare
from ccvjax.io.structure import Structure
from ccvjax.io.tensors import Tensor, transposed

_ENDINGS = {
    "weight": ["kernel", "scale", "embedding", "value"],
    "running_mean": ["mean"],
    "running_var": ["var"],
}
_RECURRENT = re.compile(r"(weight|bias)_((?:ih|hh|hr)_l\d+(?:_reverse)?)")


class TorchLayout(Layout):
    """`flattened` has the channels of the image that each of some dense layers reads flattened."""

    def __init__(
        self, structure: Structure, leaves: Mapping[str, Any], flattened: Mapping[str, int] | None
    ) -> None:
        self._structure, self._flattened = structure, flattened
        self._kernels = {_layer(name): x.shape for name, x in leaves.items() if _is_kernel(name)}
        self._assumed: dict[str, str] = {}
        self._loaded: set[str] = set()
        for layer, channels in (flattened or {}).items():
            shape = self._kernels.get(layer, ())
            if len(shape) != 2 or channels < 1 or shape[0] % channels:
                raise ValueError(
                    f"flattened= needs dense layers and the channels that they read, but {layer!r} "
                    f"has no kernel with a multiple of {channels} rows."
                )

    def endings(self, last: str) -> list[str]:
        if match := _RECURRENT.fullmatch(last):
            return [last, f"{match[2]}/{'kernel' if match[1] == 'weight' else 'bias'}"]
        return [last, *_ENDINGS.get(last, ())]

    def ignores(self, name: str) -> bool:
        return name.endswith("num_batches_tracked")

    def convert(self, tensor: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
        rank, layer = len(tensor.shape), _layer(name)
        if rank < 2 or not _is_kernel(name):
            return tensor
        self._loaded.add(layer)
        if rank == 2:
            channels = (self._flattened or {}).get(layer)
            tensor = transposed(tensor, (1, 0))
            return _by_pixel(tensor, channels) if channels and tensor.shape == shape else tensor
        options = {
            "Conv": (*range(2, rank), 1, 0),
            "ConvTranspose": (*range(2, rank), 0, 1),
            "SegmentedDense": (*range(rank - 2), rank - 1, rank - 2),
        }
        kind = "SegmentedDense" if name.endswith("_kernel") else self._structure.kind(layer)
        if kind not in options:
            fitting = [x for x in options if transposed(tensor, options[x]).shape == shape]
            kind = fitting[0] if fitting else "Conv"
            if fitting != ["Conv"] and fitting and max(shape[-2:]) > 1:
                self._assumed[layer] = kind
        return transposed(tensor, options[kind])

    def warn(self) -> None:
        if self._assumed:
            warnings.warn(
                f"The kinds of these layers were assumed: {self._assumed}. PyTorch orders the axes "
                "of Conv and ConvTranspose differently, and here the shapes do not prove which it "
                "is. Pass the compiled program as model= to be sure.",
                stacklevel=2,
            )
        if self._flattened is None and (suspects := self._after_flatten()):
            warnings.warn(
                f"The layers {list(suspects)} seem to read a flattened image. PyTorch flattens it "
                "channel by channel, so a model with channels last needs their rows reordered: "
                f"pass flattened={suspects}, the image's channels. If the orders agree already, "
                "pass flattened={}.",
                stacklevel=2,
            )

    def _after_flatten(self) -> dict[str, int]:
        """Dense layers whose width nothing gives, but that is a multiple of a convolution's."""
        widths = {shape[-1] for shape in self._kernels.values()}
        channels = {
            shape[-1]
            for layer, shape in self._kernels.items()
            if len(shape) > 2
            and self._structure.kind(layer) in (None, "Conv", "ConvTranspose")
            and not self._structure.has_channels_first(layer)
        }
        return {
            layer: max(fitting)
            for layer, shape in self._kernels.items()
            if layer in self._loaded and len(shape) == 2 and shape[0] not in widths
            if (fitting := [count for count in channels if count > 1 and shape[0] % count == 0])
        }


def _layer(name: str) -> str:
    return bare(name).rpartition("/")[0]


def _is_kernel(name: str) -> bool:
    return name.endswith(("kernel", "/router"))


def _by_pixel(kernel: Tensor, channels: int) -> Tensor:
    """A kernel whose rows go channel by channel, with its rows pixel by pixel."""

    def read() -> np.ndarray:
        by_channel = kernel.read().reshape(channels, -1, kernel.shape[1])
        return by_channel.swapaxes(0, 1).reshape(kernel.shape)

    return Tensor(kernel.shape, kernel.dtype, read)
