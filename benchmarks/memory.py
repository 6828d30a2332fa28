"""Workspace, planning and compile time. Run `python -m benchmarks.memory [part ...]`."""

import gzip
import pathlib
import sys
import time

import jax
import numpy as np
import optax

import ccvjax as cx
from benchmarks import harness, peers
from benchmarks.networks import Decoder, residual_net
from ccvjax.compiler.budget import workspace

# Where Debian's dataset-fashion-mnist puts it.
FASHION_MNIST = pathlib.Path("/usr/share/datasets/fashion-mnist")
KEY = jax.random.key(0)


def _step_times(programs, state, x, y):
    steps = {
        name: peers.our_step(program, program.init(KEY, state.variables), x, y)
        for name, program in programs.items()
    }
    case = harness.Case("", steps)
    harness.check_agreement(case)
    return harness.measure(case, seconds=0.5)


def against_flax():
    for size in [Decoder(3, 192, 5000, 2), Decoder(6, 512, 16000, 1)]:
        x, y = size.data()
        program = peers.compile_ours(size.ours(), x)
        update, carry = peers.flax_update(size.flax(), program.init(KEY).variables)
        ours, theirs = program.memory(), workspace(update.lower(carry, x, y).compile())
        print(f"{size}: {ours >> 20} MiB, Flax {theirs >> 20} MiB ({ours / theirs:.2f})")


def budget():
    decoder = Decoder(6, 192, 5000, 2)
    images = np.random.default_rng(0).random((32, 32, 32, 3), np.float32)
    for name, model, (x, y) in [
        (str(decoder), decoder.ours(), decoder.data()),
        ("24 residual blocks of 32 channels", residual_net(24, 32), (images, np.arange(32) % 10)),
    ]:
        free = peers.compile_ours(model, x)
        planned = peers.compile_ours(model, x, memory_budget=free.memory() // 4)
        times = _step_times({"free": free, harness.OURS: planned}, free.init(KEY), x, y)
        print(
            f"{name}: {free.memory() >> 20} to {planned.memory() >> 20} MiB, "
            f"{times[harness.OURS] / times['free'] - 1:+.0%} time"
        )


def depth():
    def first_step(make_step):
        jax.clear_caches()
        start = time.perf_counter()
        jax.block_until_ready(make_step()())
        return time.perf_counter() - start

    for layers in (12, 48):
        size = Decoder(layers, 128, 256, 2, length=256)
        x, y = size.data()

        def ours(size=size, x=x, y=y):
            program = peers.compile_ours(size.ours(repeat=True), x)
            return peers.our_step(program, program.init(KEY), x, y)

        def flax(size=size, x=x, y=y):
            return peers.flax_step(size.flax(), size.flax().init(KEY, x), x, y)

        print(f"{size}: first step after {first_step(ours):.1f} s, Flax {first_step(flax):.1f} s")
    unrolled = peers.compile_ours(size.ours(), x)
    steps = {
        "Repeat": ours(),
        "unrolled": peers.our_step(unrolled, unrolled.init(KEY), x, y),
        "Flax": flax(),
    }
    jax.block_until_ready([step() for step in steps.values()])
    times = harness.measure(harness.Case("", steps), seconds=0.5)
    print("step:", ", ".join(f"{name} {seconds * 1e3:.0f} ms" for name, seconds in times.items()))


def compression():
    def read(name, header):
        return np.frombuffer(gzip.decompress((FASHION_MNIST / name).read_bytes()), np.uint8)[
            header:
        ]

    train, test = (
        (
            read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1) / np.float32(255),
            read(f"{part}-labels-idx1-ubyte.gz", 8),
        )
        for part in ("train", "t10k")
    )
    for compress in (False, True):
        program = cx.compile(
            residual_net(6, 16, stride=2),
            train[0][:100],
            loss=cx.losses.softmax_cross_entropy,
            metrics={"accuracy": cx.metrics.accuracy},
            optimizer=optax.adam(optax.cosine_decay_schedule(1e-2, 1200)),
            memory_compression=compress,
        )
        start = time.perf_counter()
        state, _ = program.fit(program.init(KEY), train, batch_size=100, epochs=2)
        seconds = time.perf_counter() - start
        accuracy = program.evaluate(state, test, batch_size=100)["accuracy"]
        print(f"{compress=}: {program.memory() / 2**20:.1f} MiB, {accuracy:.2%}, {seconds:.0f} s")


if __name__ == "__main__":
    for part in (against_flax, budget, depth, compression):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
