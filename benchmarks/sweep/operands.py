"""The arrays of one piece of work, for JAX and for PyTorch."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.sweep.work import Work, drawn
from ccvjax.ops.arrays import is_float


class Operands:
    """Seeded NumPy inputs, targets and variables. Variables are float32 in any compute type."""

    def __init__(self, work: Work) -> None:
        self.work, self.random = work, np.random.default_rng(0)
        self.inputs = [self._draw(spec) for spec in work.inputs]
        self.targets = None if work.loss.targets is None else self._draw(work.loss.targets)
        # The positions of the inputs that have a gradient.
        self.moving = [
            i for i, x in enumerate(self.inputs) if is_float(x) and not drawn(work.inputs[i]).fixed
        ]
        shapes: Any = {}
        if work.is_layer:
            shapes = jax.eval_shape(work.ours.init, jax.random.key(0), *self.inputs)
        self.variables = jax.tree.map(self._variable, shapes)

    def _draw(self, spec: Any) -> np.ndarray:
        shape, draw, fixed = drawn(spec)
        x = draw(self.random, shape)
        return x.astype(jnp.dtype(self.work.dtype)) if is_float(x) and not fixed else x

    def _variable(self, like: Any) -> np.ndarray:
        if like.ndim < 2:
            return self.random.uniform(0.5, 1.5, like.shape).astype(like.dtype)
        inputs = math.prod(like.shape[:-1])
        return self.random.standard_normal(like.shape, np.float32) / math.sqrt(inputs)

    def cotangent(self, like: Any) -> np.ndarray:
        return self.random.standard_normal(like.shape, np.float32).astype(like.dtype)

    def torch_inputs(self) -> list[torch.Tensor]:
        return [to_torch(x, self.work.orders.get(i)) for i, x in enumerate(self.inputs)]

    def torch_variables(self, variables: Any) -> Any:
        return jax.tree.map_with_path(
            lambda path, x: to_torch(x, self.work.orders.get(path[-1].key)), variables
        )


def to_torch(x: np.ndarray, order: tuple[int, ...] | None = None) -> torch.Tensor:
    is_short = x.dtype == jnp.bfloat16
    tensor = torch.tensor(x.astype(np.float32)).bfloat16() if is_short else torch.tensor(x)
    if order:
        tensor = tensor.permute(order).contiguous().permute(np.argsort(order).tolist())
    return tensor.long() if tensor.dtype == torch.int32 else tensor


def to_numpy(x: Any) -> np.ndarray:
    if isinstance(x, torch.Tensor):
        x = x.detach().float() if x.is_floating_point() else x
    return np.asarray(x).astype(np.float32 if is_float(np.asarray(x)) else np.int64)
