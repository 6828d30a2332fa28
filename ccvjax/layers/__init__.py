"""Linen modules: parameters, shapes and containers."""

from ccvjax.layers.containers import Lambda, Sequential
from ccvjax.layers.dense import Dense

__all__ = ["Dense", "Lambda", "Sequential"]
