"""Ten times the usual size, forward and backward.

The peer is ccvjax at the usual size, run as many times as makes the same arithmetic. A ratio of 1
or more means that time grows no faster than the arithmetic.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import ccvjax as cx
from benchmarks import networks, peers
from benchmarks.harness import OURS, Case
from benchmarks.passes import JaxPasses, normal
from ccvjax import layers as L
from ccvjax import ops


class Built(NamedTuple):
    run: Callable[[], Any]
    workspace: Callable[[], int]


def passes(function: Callable[..., Any], *arrays: Any) -> Built:
    """An array may be given as a shape."""
    arrays = [normal(i, *x) / 8 if isinstance(x, tuple) else x for i, x in enumerate(arrays)]
    both = JaxPasses(function, lambda: arrays)
    return Built(both, both.workspace)


def attention(batch: int, length: int, window: int | None = None) -> Built:
    attend = functools.partial(ops.attention, causal=True, window=window)
    return passes(attend, *[(batch, length, 4, 64)] * 3)


def lstm(batch: int, length: int) -> Built:
    def run(x: Any, *weights: Any) -> Any:
        return ops.lstm(x, [ops.LSTMWeights(*weights)])[0]

    return passes(run, (batch, length, 128), (128, 512), (128, 512))


def gated_delta(length: int) -> Built:
    gates = np.full((1, length, 4), 0.1, np.float32)
    return passes(lambda *a: ops.gated_delta(*a)[0], *[(1, length, 4, 64)] * 3, -gates, gates)


def boxes(count: int, field: float, side: float) -> np.ndarray:
    corner, extent = np.random.default_rng(0).random((2, count, 2), np.float32)
    return np.hstack([corner * (field - side), corner * (field - side) + (1 + extent) * side / 2])


def roi_align(count: int) -> Built:
    corners = boxes(count, 64, 24)
    return passes(lambda x, b: ops.roi_align(x, b, 7), (1, 64, 64, 128), corners)


def nms(count: int) -> Built:
    def run(corners: Any, scores: Any) -> Any:
        return scores[ops.nms(corners, scores, 0.5, count)[0]]

    return passes(run, boxes(count, 1000, 100), (count,))


def segmented(experts: int) -> Built:
    counts = np.random.default_rng(0).multinomial(128 * experts, [1 / experts] * experts)
    return passes(ops.segmented_matmul, (128 * experts, 256), (experts, 256, 256), np.int32(counts))


def head(rows: int) -> Built:
    labels = np.arange(rows, dtype=np.int32) % 8000
    return passes(ops.linear_cross_entropy, (rows, 128), (128, 8000), labels)


def step(model: Any, x: np.ndarray, y: np.ndarray) -> Built:
    program = peers.compile_ours(model, x)
    return Built(peers.our_step(program, program.init(jax.random.key(0)), x, y), program.memory)


def residual_net(batch: int) -> Built:
    return step(networks.residual_net(1, 32), normal(0, batch, 32, 32, 3), np.zeros(batch, "i"))


def decoder(layers: int) -> Built:
    size = networks.Decoder(layers, 128, 1000, batch=2, length=128)
    return step(size.ours(repeat=True), *size.data())


def fit(rows: int) -> Built:
    x, y = normal(0, rows, 100), np.zeros(rows, np.int32)
    program = peers.compile_ours(cx.Sequential([L.Dense(100), L.ReLU(), L.Dense(10)]), x[:50])
    state = program.init(jax.random.key(0))
    return Built(lambda: program.fit(state, (x, y), batch_size=50, progress=False), program.memory)


def case(name: str, build: Callable[[int], Built], usual: int, arithmetic: int = 10) -> Case:
    @functools.cache
    def built(size: int) -> tuple[Built, float]:
        """With the processor time of the first call, less that of the second."""
        work, times = build(size), [time.process_time()]
        for _ in range(2):
            jax.block_until_ready(work.run())
            times.append(time.process_time())
        return work, 2 * times[1] - times[0] - times[2]

    def run(size: int, calls: int) -> None:
        for _ in range(calls):
            jax.block_until_ready(built(size)[0].run())

    def note() -> str:
        (small, first), (large, second) = built(usual), built(10 * usual)
        return (
            f"workspace {small.workspace() / 1e6:.3g} to {large.workspace() / 1e6:.3g} MB, "
            f"compiling {first:.2f} to {second:.2f} s"
        )

    contenders = {
        OURS: functools.partial(run, 10 * usual, 1),
        f"{arithmetic} calls at {usual}": functools.partial(run, usual, arithmetic),
    }
    return Case(f"{name} {10 * usual}", contenders, note=note)


def cases() -> Iterator[Case]:
    yield case("causal attention, length", functools.partial(attention, 1), 600, arithmetic=100)
    yield case("attention with a window, length", lambda n: attention(1, n, window=128), 1000)
    yield case("causal attention, batch", lambda n: attention(n, 512), 2)
    yield case("lstm, length", functools.partial(lstm, 16), 100)
    yield case("lstm, batch", lambda n: lstm(n, 100), 16)
    yield case("gated_delta, length", gated_delta, 1000)
    yield case("roi_align, boxes", roi_align, 200)
    yield case("nms, boxes", nms, 2000, arithmetic=100)
    yield case("segmented_matmul, experts of 128 rows", segmented, 16)
    yield case("linear_cross_entropy, rows", head, 500)
    yield case("residual network, batch", residual_net, 16)
    yield case("decoder in Repeat, layers", decoder, 4)
    yield case("fit, rows", fit, 10000)
