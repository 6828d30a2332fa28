"""A small MLP, where overhead is everything: a loop of steps, and a whole `fit`."""

import itertools
from collections.abc import Iterator

import flax.linen as nn
import jax
import numpy as np
import torch

import ccvjax as cx
from benchmarks import peers
from benchmarks.harness import OURS, Case
from ccvjax import layers as L

SIZES = [((32, 64, 64, 10), 32), ((64, 128, 128, 10), 64), ((784, 128, 10), 64)]
STEPS = 512


def _stack(dense, relu, widths):
    layers = [(dense(index, *pair), relu) for index, pair in enumerate(itertools.pairwise(widths))]
    return list(itertools.chain.from_iterable(layers))[:-1]


def _in_a_row(step, count):
    """Waiting for each step would time the wake-up of threads, which a training loop never pays."""
    return lambda: [step() for _ in range(count)][-1]


def _cases(widths: tuple[int, ...], batch: int) -> Iterator[Case]:
    random = np.random.default_rng(0)
    x = random.standard_normal((STEPS * batch, widths[0]), np.float32)
    y = random.integers(0, widths[-1], len(x), np.int32)
    model = cx.Sequential(_stack(lambda _, __, n: L.Dense(n), L.ReLU(), widths))
    program = peers.compile_ours(model, x[:batch])
    state = program.init(jax.random.key(0))

    class Plain(nn.Module):
        @nn.compact
        def __call__(self, x):
            for width in widths[1:-1]:
                x = nn.relu(nn.Dense(width)(x))
            return nn.Dense(widths[-1])(x)

    def torch_step(compiled: bool):
        def linear(index, *_):
            return peers.torch_linear(state.params[f"Dense_{index}"])

        net = torch.nn.Sequential(*_stack(linear, torch.nn.ReLU(), widths))
        return peers.torch_step(
            net, torch.tensor(x[:batch]), torch.tensor(y[:batch]).long(), compiled
        )

    name = f"mlp {'-'.join(map(str, widths))} batch {batch}"
    first = x[:batch], y[:batch]
    steps = {
        OURS: peers.our_step(program, program.init(jax.random.key(0)), *first),
        "flax": peers.flax_step(Plain(), state.variables, *first),
        "torch": torch_step(False),
        "torch.compile": torch_step(True),
    }
    yield Case(f"{name}, 100 steps", {who: _in_a_row(step, 100) for who, step in steps.items()})

    update, carry = peers.flax_update(Plain(), state.variables)

    def python_loop():
        nonlocal carry
        losses = []
        for start in range(0, len(x), batch):
            carry, loss = update(carry, x[start : start + batch], y[start : start + batch])
            losses.append(loss)
        return losses[-1]

    def fit():
        _, history = program.fit(state, (x, y), batch_size=batch, shuffle=False, progress=False)
        return history.steps["loss"][-1]

    yield Case(f"{name}, fit of {STEPS} steps", {OURS: fit, "flax loop": python_loop})


def cases() -> Iterator[Case]:
    for widths, batch in SIZES:
        yield from _cases(widths, batch)
