"""ccv's model API as a functional model compiler on JAX, Flax and optax."""

from ccvjax import layers, ops
from ccvjax.context import backend, is_training
from ccvjax.layers import Sequential
from ccvjax.layers.base import Layer
from ccvjax.layers.reporting import add_loss, add_metric
from ccvjax.layers.symbols import Input

__all__ = [
    "Input",
    "Layer",
    "Sequential",
    "add_loss",
    "add_metric",
    "backend",
    "is_training",
    "layers",
    "ops",
]
