"""Reductions along the last axis, and along another."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
import torch

from benchmarks.sweep.work import APPLY, LARGE, SMALL, Work, distinct
from ccvjax import layers as L

TABLE = [
    (L.ReduceSum, jnp.sum, torch.sum),
    (L.ReduceMean, jnp.mean, torch.mean),
    (L.ReduceMax, jnp.max, torch.amax),
    (L.ReduceMin, jnp.min, torch.amin),
    (L.ReduceNorm2, jnp.linalg.vector_norm, torch.linalg.vector_norm),
    (L.Argmax, jnp.argmax, torch.argmax),
    (L.Argmin, jnp.argmin, torch.argmin),
]
SIZES = [((1, 37, 1000), -1, SMALL), ((7, 211, 1000), -1, LARGE), ((9, 1301, 100), 1, APPLY)]


def works() -> Iterator[Work]:
    for layer, plain, pytorch in TABLE:
        for shape, axis, through in SIZES:
            work = Work(
                layer.__name__,
                layer(axis),
                functools.partial(plain, axis=axis, keepdims=True),
                functools.partial(pytorch, dim=axis, keepdim=True),
                [distinct(*shape)],
                f"axis {axis}",
                through,
            )
            yield work
            if layer is L.ReduceMean and through is LARGE:
                yield work.in_bfloat16()
