"""ccv's model API as a functional model compiler on JAX, Flax and optax."""

import importlib
from typing import Any

from ccvjax import layers, ops
from ccvjax.compiler.export import export
from ccvjax.compiler.program import Program, compile
from ccvjax.context import backend, is_training
from ccvjax.io.entry import convert, load, save
from ccvjax.io.tensors import FileFormatError
from ccvjax.layers import Dynamic, Model, Sequential
from ccvjax.layers.base import Layer
from ccvjax.layers.reporting import add_loss, add_metric
from ccvjax.layers.symbols import Input
from ccvjax.training import losses, metrics, optimizers
from ccvjax.training.checkpoints import Checkpoints
from ccvjax.training.history import History
from ccvjax.training.loop import TrainingError
from ccvjax.training.selectors import get_parameters, select, set_parameters
from ccvjax.training.state import State

__all__ = [
    "Checkpoints",
    "Dynamic",
    "FileFormatError",
    "History",
    "Input",
    "Layer",
    "Model",
    "Program",
    "Sequential",
    "State",
    "TrainingError",
    "add_loss",
    "add_metric",
    "backend",
    "compile",
    "convert",
    "export",
    "get_parameters",
    "is_training",
    "layers",
    "load",
    "losses",
    "metrics",
    "models",
    "ops",
    "optimizers",
    "save",
    "select",
    "set_parameters",
]


def __getattr__(name: str) -> Any:
    # The networks are built from this module's names, so they load on first use.
    if name == "models":
        return importlib.import_module("ccvjax.models")
    raise AttributeError(f"module 'ccvjax' has no attribute {name!r}")
