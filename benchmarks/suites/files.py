"""Loading weights against safetensors alone, and decoding palettes against a plain read."""

import atexit
import functools
import shutil
import sqlite3
import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import ccvjax as cx
from benchmarks.harness import OURS, Case


@functools.cache
def scratch():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def sample(arrays):
    """Enough to check agreement, without the harness widening a gigabyte."""
    return [np.asarray(arrays[name]).ravel()[::9973].copy() for name in sorted(arrays)]


def loading(count, shape):
    like = {f"layer{index}": jax.ShapeDtypeStruct(shape, np.float32) for index in range(count)}

    @functools.cache
    def path():
        values = np.random.default_rng(0).random(shape, np.float32)
        file = scratch() / f"{count}.safetensors"
        safetensors.numpy.save_file({name: values + i for i, name in enumerate(like)}, file)
        return file

    return Case(
        f"load {count} x {list(shape)}, {count * np.prod(shape) * 4 / 1e9:.2f} GB",
        {
            OURS: lambda: sample(cx.load(path(), like=like, progress=False)),
            "safetensors": lambda: sample(safetensors.numpy.load_file(path())),
        },
    )


def palettes(bits, block, count=2**25):
    @functools.cache
    def paths():
        rng = np.random.default_rng(0)
        blocks = rng.integers(
            256, size=(count // block, (2 << bits) + block * bits // 8), dtype="B"
        )
        blocks[:, : 2 << bits] = rng.random((len(blocks), 1 << bits)).astype(np.float16).view("B")
        coded, plain = scratch() / f"q{bits}p.sqlite3", scratch() / f"plain{bits}.sqlite3"
        cx.save(coded, {"w": np.zeros(count, np.float16)})
        with sqlite3.connect(coded) as database:
            type_ = (0x8A1E0B | bits << 4) << 32 | 1
            data = np.uint32(block).tobytes() + blocks.tobytes()
            database.execute("UPDATE tensors SET type = ?, data = ?", (type_, data))
        cx.convert(coded, plain, progress=False)
        return coded, plain

    return Case(
        f"decode q{bits}p, {2 * count / 1e6:.0f} MB of float16",
        {
            OURS: lambda: sample(cx.load(paths()[0], progress=False)),
            "the same, stored plain": lambda: sample(cx.load(paths()[1], progress=False)),
        },
    )


def cases():
    yield loading(64, (2048, 2048))
    yield loading(1000, (512, 512))
    for bits, block in [(4, 512), (5, 1024), (6, 4096), (7, 8192), (8, 16384)]:
        yield palettes(bits, block)
