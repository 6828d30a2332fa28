"""Gives a checkpoint's tensors our names and axes."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ccvjax.io.tensors import Tensor
from ccvjax.models.blocks import Network

View = Callable[[np.ndarray], np.ndarray]


class Rule(NamedTuple):
    """A tensor whose whole name matches `pattern` gives `view(tensor)` under the name `target`.

    Several rules may take parts of one tensor. A target of None drops it.
    """

    pattern: str
    target: str | Callable[[re.Match[str]], str] | None
    view: View = np.asarray


class Family(NamedTuple):
    model: Network
    # An input that gives the parameters their shapes.
    example: Any
    rules: Sequence[Rule]


def translated(
    tensors: Mapping[str, Tensor], rules: Sequence[Rule], path: Path
) -> dict[str, Tensor]:
    """A tensor that no rule takes keeps its name, and is then reported as left over."""
    patterns = [re.compile(rule.pattern) for rule in rules]
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        found = [(x.fullmatch(name), rule) for x, rule in zip(patterns, rules, strict=True)]
        if not any(match for match, _ in found):
            result[name] = tensor
        for match, (_, target, view) in found:
            if not match or target is None:
                continue
            new = target(match) if callable(target) else match.expand(target)
            if new in result:
                raise ValueError(f"{path} has {new} twice, the second time as {name}.")
            try:
                result[new] = _viewed(tensor, view)
            except (ValueError, IndexError):
                raise ValueError(
                    f"{path} has {name} of shape {list(tensor.shape)}, which its config rules out."
                ) from None
    return result


def _viewed(tensor: Tensor, view: View) -> Tensor:
    result = view(np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape))
    return Tensor(result.shape, result.dtype, lambda: view(tensor.read()))


def _under(target: Any, name: str) -> Any:
    return (lambda match: f"{target(match)}/{name}") if callable(target) else f"{target}/{name}"


def linear(pattern: str, target: Any, outputs: View = np.asarray) -> list[Rule]:
    """PyTorch's `Linear`, or those of its outputs that `outputs` picks from the last axis."""
    return [
        Rule(rf"{pattern}\.weight", _under(target, "kernel"), lambda x: outputs(x.T)),
        Rule(rf"{pattern}\.bias", _under(target, "bias"), outputs),
    ]


def conv(pattern: str, target: Any) -> list[Rule]:
    return [
        Rule(rf"{pattern}\.weight", _under(target, "kernel"), lambda x: x.transpose(2, 3, 1, 0)),
        Rule(rf"{pattern}\.bias", _under(target, "bias")),
    ]


def norm(pattern: str, target: Any, scale: View = np.asarray) -> list[Rule]:
    return [
        Rule(rf"{pattern}\.weight", _under(target, "scale"), scale),
        Rule(rf"{pattern}\.bias", _under(target, "bias")),
        Rule(rf"{pattern}\.running_mean", _under(target, "mean")),
        Rule(rf"{pattern}\.running_var", _under(target, "var")),
        Rule(rf"{pattern}\.num_batches_tracked", None),
    ]


def piece(sizes: Sequence[int], *indices: int, groups: int = 1) -> View:
    """Picks from a last axis that holds pieces of `sizes`, one such set after another."""

    def view(x: np.ndarray) -> np.ndarray:
        parts = np.split(x.reshape(*x.shape[:-1], groups, sum(sizes)), np.cumsum(sizes)[:-1], -1)
        picked = [parts[index].reshape(*x.shape[:-1], -1) for index in indices]
        return picked[0] if len(picked) == 1 else np.concatenate(picked, -1)

    return view
