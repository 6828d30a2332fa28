"""Hand-made files, and small states that cost no compilation."""

import contextlib
import os
import sqlite3
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import numpy as np

import ccvjax as cx

TYPE_CODES = {"uint8": 0x1000, "int32": 0x2000, "float32": 0x4000, "int64": 0x8000}
TYPE_CODES |= {"float64": 0x10000, "float16": 0x20000, "bfloat16": 0x80000}
ZIP, EZM7, EXTERNAL = 0x217, 0x511, 1 << 28


def row(name, array, data=None, codec=0, tag=2, datatype=None, shape=None):
    shape = array.shape if shape is None else shape
    dim = struct.pack("<12i", *shape, *[0] * (12 - len(shape)))
    data = array.tobytes() if data is None else data
    return name, codec << 32 | 1, tag, datatype or TYPE_CODES[array.dtype.name], dim, data


def write_store(path, rows):
    """A store as ccv makes it, from rows or from a dict of arrays."""
    if isinstance(rows, dict):
        rows = [row(name, array) for name, array in rows.items()]
    path.unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA synchronous=OFF")
        database.execute(
            "CREATE TABLE tensors (name TEXT, type INTEGER, format INTEGER, datatype INTEGER, "
            "dim BLOB, data BLOB, PRIMARY KEY (name))"
        )
        database.executemany("INSERT INTO tensors VALUES (?, ?, ?, ?, ?, ?)", rows)
    return path


def python(*arguments, **environment):
    """Starts another interpreter on the CPU, in the repository's root."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finished(process, status=0):
    """Its output."""
    with process:
        try:
            output, _ = process.communicate(timeout=400)
        finally:
            process.kill()
    assert process.returncode == status, output
    return output


def deflated(data):
    return zlib.compress(data, wbits=-15)


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def state_of(model, *inputs, seed=0):
    """A state whose variables are positive random NumPy arrays, all different."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), *inputs))
    variables = jax.tree.map(lambda x: rng.uniform(0.1, 1, x.shape).astype(x.dtype), shapes)
    params = variables.pop("params")
    return cx.State(params, variables, None, None, np.array(0, np.int32), np.zeros(2, np.uint32))


def assert_same(got, expected):
    """The same structure, types, shapes and bits."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.dtype, x.shape) == (y.dtype, y.shape), path
        assert x.tobytes() == y.tobytes(), path
