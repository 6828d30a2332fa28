"""Rows, codecs and external data, from encoders that follow the format bit by bit."""

import contextlib
import sqlite3
import struct

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ccvjax as cx
from tests.io.support import (
    EXTERNAL,
    EZM7,
    TYPE_CODES,
    ZIP,
    assert_same,
    deflated,
    random,
    row,
    write_store,
)


def palettized(count, bits, block, dtype):
    """A payload and the elements that it stands for."""
    rng = np.random.default_rng([count, bits, block])
    payload, elements = b"", []
    for start in range(0, count, block):
        palette = rng.normal(size=2**bits).astype(dtype)
        indices = rng.integers(2**bits, size=min(block, count - start))
        stream = "".join(f"{index:0{bits}b}" for index in indices)
        stream += "0" * (-len(stream) % 8)
        payload += palette.tobytes() + int(stream, 2).to_bytes(len(stream) // 8, "big")
        elements.append(palette[indices])
    return payload, np.concatenate(elements)


def ezm7(array):
    words = array.view(np.uint16).ravel().tolist()
    exponents = deflated(bytes(word >> 10 & 31 for word in words))
    rest = bytes(word >> 15 << 7 | word >> 3 & 127 for word in words)
    return struct.pack("<i", len(exponents)) + exponents + rest


@settings(max_examples=60)
@given(
    count=st.integers(1, 700),
    bits=st.integers(4, 8),
    groups=st.integers(1, 40),
    dtype=st.sampled_from([np.float16, jnp.bfloat16, np.float32, np.float64]),
    padding=st.integers(0, 6),
)
@example(count=150_001, bits=5, groups=128, dtype=np.float16, padding=0)
@example(count=150_001, bits=7, groups=9_000, dtype=np.float32, padding=0)
def test_palettes_of_any_size(tmp_path, count, bits, groups, dtype, padding):
    block = groups * 8 // np.gcd(bits, 8).item()
    payload, expected = palettized(count, bits, block, dtype)
    payload += b"\xff" * padding
    datatype = block << 32 | 0x40000 | bits << 8 | TYPE_CODES[expected.dtype.name] >> 12
    rows = [
        row("ccv", expected, payload, datatype=datatype),
        row("s4nnc", expected, struct.pack("<I", block) + payload, codec=0x8A1E0B | bits << 4),
    ]

    loaded = cx.load(write_store(tmp_path / "a.sqlite3", rows))

    assert_same(loaded, {"ccv": expected, "s4nnc": expected})


def test_zip_and_ezm7_longer_than_one_piece(tmp_path):
    halves = (random(70_001).astype(np.float16).view(np.uint16) & 0xFFF8).view(np.float16)
    expected = {"noise": random(90, 100), "zeros": np.zeros(10**6, np.int64), "ezm7": halves}
    rows = [row(k, expected[k], deflated(expected[k].tobytes()), ZIP) for k in ("noise", "zeros")]
    path = write_store(tmp_path / "a.sqlite3", [*rows, row("ezm7", halves, ezm7(halves), EZM7)])

    assert_same(cx.load(path), expected)


def test_every_plain_type_and_odd_name_survives_both_conversions(tmp_path):
    arrays = {
        f'{name}\'); DROP "é" 名': np.arange(6).astype(jnp.dtype(name)) for name in TYPE_CODES
    }
    arrays |= {"empty": np.zeros(0, np.float32), "12": np.ones((2, 1, 3), np.float32)}
    first = write_store(tmp_path / "it's é #1?%20.ckpt", arrays)

    cx.convert(first, tmp_path / "b.safetensors")
    cx.convert(tmp_path / "b.safetensors", tmp_path / "c é?.sqlite3")

    for path in tmp_path.iterdir():
        assert_same(cx.load(path), arrays)


def test_a_short_dim_is_accepted(tmp_path):
    name, *columns, _, data = row("x", random(2, 3))
    path = write_store(tmp_path / "a.sqlite3", [(name, *columns, struct.pack("<2i", 2, 3), data)])

    assert_same(cx.load(path), {"x": random(2, 3)})


@pytest.fixture
def outside(tmp_path):
    """A store, the external data that it points into, and the tensors."""
    halves = np.array([1.5, -2, 0.25] * 9, np.float16)
    data = b"\xee" * 5 + random(7).tobytes() + ezm7(halves)
    rows = [
        row("raw", random(7), struct.pack("<QQ", 5, 28), EXTERNAL),
        row("unmarked", halves, struct.pack("<QQ", 33, len(data) - 33), EZM7),
    ]
    return write_store(tmp_path / "a.ckpt", rows), data, {"raw": random(7), "unmarked": halves}


def test_external_data_lies_beside_the_store_or_where_the_caller_says(outside, tmp_path):
    path, data, expected = outside
    (tmp_path / "elsewhere").write_bytes(data)

    with pytest.raises(cx.FileFormatError, match=r'"raw": .* no .*a.ckpt-tensordata'):
        cx.load(path)
    assert_same(cx.load(path, tensor_data=tmp_path / "elsewhere"), expected)
    (tmp_path / "elsewhere").rename(tmp_path / "a.ckpt-tensordata")
    assert_same(cx.load(path), expected)


def test_a_trailer_is_read_and_moves_when_the_database_grows(outside):
    path, data, expected = outside
    database = bytearray(path.read_bytes() + bytes(100))
    database[60:64] = struct.pack(">I", len(database))
    path.write_bytes(database + data)
    assert_same(cx.load(path), expected)

    cx.save(path, {"more": random(100, 100)})

    assert_same(cx.load(path), expected | {"more": random(100, 100)})


def test_a_store_with_a_write_ahead_log_is_read_and_never_disturbed(tmp_path):
    path = write_store(tmp_path / "a.ckpt", {"old": random(2)})
    expected = {"old": random(2), "new": random(3)}
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("PRAGMA journal_mode=WAL")
        writer.execute("INSERT INTO tensors VALUES (?, ?, ?, ?, ?, ?)", row("new", random(3)))
        assert_same(cx.load(path), expected)
        with pytest.raises(FileExistsError, match="another program has it open"):
            cx.save(path, {"more": random(4)})
    before = path.read_bytes()

    assert_same(cx.load(path), expected)

    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before
    cx.save(path, {"more": random(4)})
    assert_same(cx.load(path), expected | {"more": random(4)})


@pytest.mark.parametrize(
    ("codec", "name"), [(0xF7217, "fpzip"), (0x8A1EAE, "i8x IQ2_S"), (0xABC, "0xabc")]
)
def test_an_unknown_codec_is_refused_by_name_and_spoils_no_other_row(tmp_path, codec, name):
    rows = [row("good", random(2)), row("odd", random(2), codec=codec)]
    path = write_store(tmp_path / "a.sqlite3", rows)

    with pytest.raises(cx.FileFormatError, match=f'tensor "odd": its codec {name} cannot be read'):
        cx.load(path)
    assert_same(cx.load(path, skip="odd"), {"good": random(2)})


def test_saving_does_not_replace_a_file_that_is_no_store(tmp_path):
    (path := tmp_path / "notes.sqlite3").write_text("Not a database, and not to be lost.")

    with pytest.raises(cx.FileFormatError, match="not a SQLite database"):
        cx.save(path, {"x": random(2)})

    assert list(tmp_path.iterdir()) == [path] and path.read_text().startswith("Not a")
