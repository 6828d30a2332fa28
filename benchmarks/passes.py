"""A function's forward and backward pass as a contender, in JAX or in PyTorch.

Each gives the output, then the gradients of the floating-point arguments under one seeded
cotangent. Nothing is built before the first call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"

Arrays = Callable[[], Sequence[np.ndarray]]


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class JaxPasses:
    def __init__(self, function: Callable[..., Any], arrays: Arrays) -> None:
        self.function, self.arrays = function, arrays

    @functools.cached_property
    def built(self) -> tuple[Any, list[Any]]:
        """The executable and its arguments."""
        args = [jnp.asarray(array) for array in self.arrays()]

        def passes(cotangent: Any, *args: Any) -> Any:
            output, pull_back = jax.vjp(self.function, *args)
            return output, [g for g in pull_back(cotangent) if g.dtype != jax.dtypes.float0]

        args.insert(0, jnp.asarray(normal(99, *jax.eval_shape(self.function, *args).shape)))
        return jax.jit(passes).lower(*args).compile(), args

    def __call__(self) -> Any:
        executable, args = self.built
        return executable(*args)

    def workspace(self) -> int:
        return self.built[0].memory_analysis().temp_size_in_bytes


class TorchPasses:
    """`orders[i]` lists the axes of argument i in the order that PyTorch prefers in memory."""

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: Arrays,
        orders: dict[int, tuple[int, ...]] | None = None,
    ) -> None:
        self.function, self.arrays, self.orders = function, arrays, orders or {}

    @functools.cached_property
    def built(self) -> tuple[list[torch.Tensor], torch.Tensor]:
        args = [torch.tensor(array, device=DEVICE) for array in self.arrays()]
        for i, order in self.orders.items():
            args[i] = args[i].permute(order).contiguous().permute(*np.argsort(order).tolist())
        args = [x.requires_grad_() if x.is_floating_point() else x.long() for x in args]
        return args, torch.tensor(normal(99, *self.function(*args).shape), device=DEVICE)

    def __call__(self) -> Any:
        args, cotangent = self.built
        output = self.function(*args)
        return output, torch.autograd.grad(output, [x for x in args if x.requires_grad], cotangent)
