"""The gated delta rule and the LSTM, forward and backward."""

from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.harness import OURS, Case
from benchmarks.passes import JaxPasses, TorchPasses, normal
from ccvjax import ops


def scan_over_tokens(q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any) -> Any:
    def step(state: Any, token: Any) -> Any:
        q, k, v, decay, beta = token
        state *= jnp.exp(decay).reshape(*beta.shape, 1, -1)
        delta = beta[..., None] * (v - jnp.einsum("bhvk,bhk->bhv", state, k))
        state += delta[..., None] * k[..., None, :]
        return state, jnp.einsum("bhvk,bhk->bhv", state, q)

    tokens = [x.swapaxes(0, 1) for x in (q, k, v, decay, beta)]
    return jax.lax.scan(step, state, tokens)[1].swapaxes(0, 1)


def delta_case(batch: int, time: int, heads: int, size: int, per_column: bool = False) -> Case:
    def arrays() -> list[np.ndarray]:
        q, k, v, decay = (normal(seed, batch, time, heads, size) for seed in range(4))
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
        decay = -0.1 * np.abs(decay if per_column else decay[..., 0])
        beta = 1 / (1 + np.exp(normal(4, batch, time, heads)))
        return [q, k, v, decay, beta, normal(5, batch, heads, size, size)]

    ours = JaxPasses(lambda *args: ops.gated_delta(*args)[0], arrays)
    scan = JaxPasses(scan_over_tokens, arrays)
    return Case(
        f"gated_delta {batch}x{time}, {heads} heads of {size}{', per column' * per_column}",
        {OURS: ours, "lax.scan": scan},
        note=lambda: (
            f"workspace {ours.workspace() / 1e6:.3g} MB, scan {scan.workspace() / 1e6:.3g} MB"
        ),
    )


def lstm_case(batch: int, time: int, width: int = 256, layers: int = 2) -> Case:
    """The arguments are x, then an input kernel, a hidden kernel and a bias for each layer."""

    def arrays() -> list[np.ndarray]:
        shapes = [(width, 4 * width), (width, 4 * width), (4 * width,)] * layers
        weights = [normal(seed, *shape) / (2 * width**0.5) for seed, shape in enumerate(shapes)]
        return [normal(50, batch, time, width), *weights]

    def by_layer(weights: Any) -> list[Any]:
        return [weights[i : i + 3] for i in range(0, len(weights), 3)]

    def ours(x: Any, *weights: Any) -> Any:
        return ops.lstm(x, [ops.LSTMWeights(*cell) for cell in by_layer(weights)])[0]

    def flax(x: Any, *weights: Any) -> Any:
        for cell in by_layer(weights):
            params = {}
            for gate, *parts in zip("ifgo", *(jnp.split(w, 4, -1) for w in cell), strict=True):
                params[f"i{gate}"] = {"kernel": parts[0]}
                params[f"h{gate}"] = {"kernel": parts[1], "bias": parts[2]}
            x = nn.RNN(nn.OptimizedLSTMCell(width)).apply({"params": {"cell": params}}, x)
        return x

    def pytorch(x: Any, *weights: Any) -> Any:
        # What `torch.nn.LSTM` calls, which takes the weights as arguments.
        flat = [w for i, h, b in by_layer(weights) for w in (i.T, h.T, b, torch.zeros_like(b))]
        zeros = x.new_zeros(layers, batch, width)
        return torch.lstm(x, (zeros, zeros), flat, True, layers, 0.0, True, False, True)[0]

    transposed = {1 + i: (1, 0) for i in range(3 * layers) if i % 3 < 2}
    return Case(
        f"LSTM {batch}x{time}, {layers} layers of {width}",
        {
            OURS: JaxPasses(ours, arrays),
            "Flax": JaxPasses(flax, arrays),
            "PyTorch": TorchPasses(pytorch, arrays, transposed),
        },
    )


def cases() -> Iterator[Case]:
    yield delta_case(1, 1000, 4, 64)
    yield delta_case(1, 4000, 4, 64)
    yield delta_case(2, 1000, 2, 128)
    yield delta_case(1, 2000, 2, 32)
    yield delta_case(1, 2000, 1, 32)
    yield delta_case(1, 2000, 4, 64, per_column=True)
    yield lstm_case(1, 100)
    yield lstm_case(8, 128)
    yield lstm_case(32, 64)
    yield lstm_case(32, 128)
    yield lstm_case(64, 100)
