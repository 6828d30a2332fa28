"""A damaged file gets a quick error that names it, and costs little memory."""

import contextlib
import io
import json
import pickle
import sqlite3
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ccvjax as cx
from tests.io.support import EXTERNAL, EZM7, ZIP, deflated, random, row, write_store

RECORDED = Path(__file__).parents[1] / "conformance" / "data" / "checkpoints"
X, HALVES, HUGE, Q4P = random(4), np.ones(4, np.float16), (2**31 - 1, 2**31 - 1), 0x8A1E4B


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


def with_exponents(exponents):
    return struct.pack("<i", len(deflated(exponents))) + deflated(exponents) + bytes(4)


BAD_ROWS = {
    "needs 16 bytes, but it has 12": row("w", X, bytes(12)),
    "needs 16 bytes, but it has 20": row("w", X, bytes(20)),
    "needs 16 bytes, but it has 0": (*row("w", X)[:-1], None),
    "needs 18446744056529682436 bytes": row("w", X, shape=HUGE),
    "negative size": row("w", X, shape=(-2, -2)),
    "element type 0x3000 is unknown": row("w", X, datatype=0x3000),
    "quantization 0x9 is no palette": row("w", X, datatype=8 << 32 | 0x40904),
    "do not hold three integers": ("w", "one", *row("w", X)[2:]),
    "block size 0 is impossible": row("w", X, bytes(70), Q4P),
    "block size 3 is impossible": row("w", X, struct.pack("<I", 3) + bytes(130), Q4P),
    "need 66 bytes, but it has 65": row("w", X, struct.pack("<I", 8) + bytes(65), Q4P),
    "need 66 bytes, but it has 99": row("w", X, struct.pack("<I", 8) + bytes(99), Q4P),
    "too few for its codec's header": row("w", X, bytes(3), Q4P),
    "more than a DEFLATE stream of": row("w", X, deflated(bytes(16)), ZIP, shape=HUGE),
    "holds more than the 16 bytes": row("w", X, deflated(bytes(40 * 2**20)), ZIP),
    "breaks off after 8 of 16": row("w", X, deflated(bytes(8)), ZIP),
    "DEFLATE stream is damaged": row("w", X, b"\xff" * 9, ZIP),
    "ezm7 needs 4 ": row("w", HALVES, struct.pack("<i", -1) + bytes(9), EZM7),
    "exponent 32 does not fit": row("w", HALVES, with_exponents(bytes([1, 2, 32, 4])), EZM7),
    "ends at byte 33, past the end": row("w", X, struct.pack("<QQ", 17, 16), EXTERNAL),
    "past the end": row("w", X, struct.pack("<QQ", 2**64 - 1, 2**64 - 1), EXTERNAL | ZIP),
    "pointer needs 24 bytes": row("w", X, struct.pack("<QQ", 0, 16), EXTERNAL | Q4P),
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_row_is_named_with_its_file(tmp_path, message):
    path = write_store(tmp_path / "a.sqlite3", [BAD_ROWS[message]])
    (tmp_path / "a.sqlite3-tensordata").write_bytes(bytes(32))

    expected = f'a.sqlite3, tensor "w": .*{message}'
    with little_memory(), pytest.raises(cx.FileFormatError, match=expected):
        cx.load(path)


def with_header(header, data=bytes(16)):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape=(4,), offsets=(0, 16), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


BAD_FILES = {
    "it is empty": b"",
    "it is truncated: it has 5 bytes": bytes(5),
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0",
    "pickle.*safetensors.torch.save_file": pickle.dumps({"weight": [1.0]}),
    "pickle or a zip archive": archive(),
    "neither safetensors nor": b"<!DOCTYPE html><title>Not found</title>",
    "header needs 4000000008 bytes": struct.pack("<Q", 4 * 10**9) + b"{}",
    "header is damaged": with_header('{"w": '),
    "header is damaged: .*nested too deeply": with_header('{"w":' + "[" * 100_000),
    "a name occurs twice": with_header('{"w": 1, "w": 2}'),
    '"w": it ends at byte .* truncated': with_header({"w": entry()}, bytes(15)),
    '"w": .* needs 20 bytes, but it has 16': with_header({"w": entry([5])}),
    '"w": .* claims more than any file': with_header({"w": entry([0, 2**62], [0, 0])}),
    '"w": its entry in the header is damaged': with_header({"w": entry([-4])}),
    '"w": its type F4 is not': with_header({"w": entry(dtype="F4")}),
    "it is damaged": with_header({"w": entry(), "overlapping": entry()}),
    "format version 2.*Upgrade": with_header({"__metadata__": {"ccvjax_version": "2"}}, b""),
    "no weight_map": b'{"hidden_size": 8}',
    "truncated: it needs 20480 bytes": (RECORDED / "tensors.sqlite3").read_bytes()[:-1],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_says_what_it_is(tmp_path, message):
    (path := tmp_path / "model.safetensors").write_bytes(BAD_FILES[message])

    expected = f"model.safetensors.*{message}"
    with little_memory(), pytest.raises(cx.FileFormatError, match=expected):
        cx.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE ccvjax SET value = '2'", "format version 2"),
        ("DROP TABLE tensors", 'no table "tensors"'),
        ("ALTER TABLE tensors DROP COLUMN dim", "no such column"),
    ],
)
def test_a_store_of_another_shape_is_refused(tmp_path, change, message):
    cx.save(path := tmp_path / "a.sqlite3", {"w": X})
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(change)

    with pytest.raises(cx.FileFormatError, match=message):
        cx.load(path)


def test_no_file_is_a_file_not_found_error_and_none_is_made(tmp_path):
    for name in ("a.safetensors", "a.sqlite3", "run", ""):
        with pytest.raises(FileNotFoundError, match=str(tmp_path / name)):
            cx.load(tmp_path / name)
    assert not list(tmp_path.iterdir())


def loads_or_is_refused(path):
    try:
        with little_memory():
            assert all(isinstance(x, np.ndarray) for x in cx.load(path).values())
    except cx.FileFormatError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("name", ["codecs.sqlite3", "tensors.sqlite3", "mlp_float16.safetensors"])
@settings(max_examples=100)
@given(seed=st.integers(0, 2**32))
def test_any_damage_to_a_file_loads_or_is_refused(tmp_path, name, seed):
    rng = np.random.default_rng(seed)
    data = np.fromfile(RECORDED / name, np.uint8)
    places = rng.choice(np.flatnonzero(data), rng.integers(1, 40 if len(data) > 999 else 3))
    data[places] = rng.integers(256, size=len(places))
    data[: rng.integers(len(data)) if seed % 8 == 1 else None].tofile(tmp_path / name)
    external = "codecs.sqlite3-tensordata"
    (tmp_path / external).write_bytes((RECORDED / external).read_bytes())

    loads_or_is_refused(tmp_path / name)


@settings(max_examples=200)
@given(
    codec=st.sampled_from([0, ZIP, EZM7, Q4P, 0x8A1E7B]),
    external=st.sampled_from([0, 0, EXTERNAL]),
    datatype=st.sampled_from([0x4000, 0x20000, 8 << 32 | 0x40520]) | st.integers(-(2**63), 2**62),
    shape=st.lists(st.integers(-1, 4) | st.integers(0, 2**31 - 1), max_size=4),
    data=st.binary(max_size=80) | st.text(max_size=20) | st.integers(0, 9999),
)
def test_any_row_loads_or_is_refused(tmp_path, codec, external, datatype, shape, data):
    (tmp_path / "a.sqlite3-tensordata").write_bytes(bytes(64))
    rows = [row("w", X, data, codec | external, datatype=datatype, shape=shape)]

    loads_or_is_refused(write_store(tmp_path / "a.sqlite3", rows))
