"""Training steps of ccvjax and of its peers, each as a function that a `Case` can time.

All use AdamW with the same settings and mean cross-entropy in float32, and return the loss.
"""

from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import torch

import ccvjax as cx
from benchmarks.harness import on_gpu

RATE, DECAY = 1e-3, 1e-4


def compile_ours(model: Any, x: Any, **options: Any) -> cx.Program:
    optimizer = optax.adamw(RATE, weight_decay=DECAY)
    return cx.compile(
        model, x, loss=cx.losses.softmax_cross_entropy, optimizer=optimizer, donate=True, **options
    )


def our_step(program: cx.Program, state: cx.State, x: Any, y: Any) -> Callable[[], Any]:
    """Consumes `state`."""
    x, y = jax.device_put((x, y))

    def run() -> Any:
        nonlocal state
        state, metrics = program.step(state, x, y)
        return metrics["loss"]

    return run


def flax_update(model: nn.Module, variables: Any) -> tuple[Any, Any]:
    """A jitted, donating `update(carry, x, y) -> carry, loss`, and its first carry."""
    optimizer = optax.adamw(RATE, weight_decay=DECAY)
    rest = dict(jax.tree.map(jax.numpy.array, variables))
    params = rest.pop("params")

    def update(carry: Any, x: Any, y: Any) -> tuple[Any, Any]:
        params, rest, opt_state = carry

        def loss_of(params: Any) -> tuple[Any, Any]:
            logits, changed = model.apply({"params": params, **rest}, x, mutable=list(rest))
            losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), y)
            return losses.mean(), changed

        (loss, rest), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), rest, opt_state), loss

    return jax.jit(update, donate_argnums=0), (params, rest, optimizer.init(params))


def flax_step(model: nn.Module, variables: Any, x: Any, y: Any) -> Callable[[], Any]:
    return repeated(*flax_update(model, variables), x, y)


def repeated(update: Callable[..., Any], carry: Any, x: Any, y: Any) -> Callable[[], Any]:
    x, y = jax.device_put((x, y))

    def run() -> Any:
        nonlocal carry
        carry, loss = update(carry, x, y)
        return loss

    return run


def torch_step(
    model: torch.nn.Module,
    x: torch.Tensor,
    y: torch.Tensor,
    compiled: bool = False,
    dtype: torch.dtype | None = None,
) -> Callable[[], Any]:
    """Runs on the kind of device that JAX uses, under autocast if there is a `dtype`."""
    device = "cuda" if on_gpu() else "cpu"
    model, x, y = model.to(device), x.to(device), y.to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), RATE, weight_decay=DECAY, fused=True, capturable=on_gpu()
    )

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, dtype, enabled=dtype is not None):
            return torch.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

    forward = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def run() -> torch.Tensor:
        optimizer.zero_grad()
        loss = forward(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run


def as_cuda_graph(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """`step` as one CUDA graph, so that launching costs it nothing. Two plain calls come first."""
    if not on_gpu():
        return step

    def losses() -> Iterator[torch.Tensor]:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        for _ in range(2):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                loss = step()
            torch.cuda.synchronize()
            yield loss
        # JAX's own threads go on calling CUDA.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            loss = step()
        while True:
            graph.replay()
            yield loss

    return losses().__next__


def torch_linear(params: Any) -> torch.nn.Linear:
    """A PyTorch layer with the weights of a `Dense`."""
    layer = torch.nn.Linear(*params["kernel"].shape, bias="bias" in params)
    weights = {"weight": params["kernel"].T} | {
        name: x for name, x in params.items() if name == "bias"
    }
    layer.load_state_dict({name: torch.tensor(np.array(x)) for name, x in weights.items()})
    return layer
