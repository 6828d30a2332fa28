"""The SQLite file, and the external data beside it or at its end."""

import contextlib
import errno
import functools
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ccvjax.io.atomic import replacing, taking_turns
from ccvjax.io.ccv.rows import Outside, Span, columns, tensor_of
from ccvjax.io.tensors import (
    VERSION_KEY,
    Contents,
    FileFormatError,
    Tensor,
    blaming,
    bytes_of,
    each_array,
    fill,
    require_version,
)

FORMAT, MAGIC, VERSION = "ccv store", b"SQLite format 3\0", 1
_PIECE = 2**18
_TRAILER_ALIGNMENT = 16384
# SQLite's usual limit on a row, less room for the other columns.
_LONGEST_BLOB = 10**9 - 2**12
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS tensors (
        name TEXT, type INTEGER, format INTEGER, datatype INTEGER, dim BLOB, data BLOB,
        PRIMARY KEY (name));
    CREATE TABLE IF NOT EXISTS ccvjax (name TEXT, value TEXT, PRIMARY KEY (name));
"""


class _Header(NamedTuple):
    uses_log: bool
    # Where the external data starts, if the file has a trailer.
    trailer: int | None


def read(path: Path, files: contextlib.ExitStack, tensor_data: Path | None = None) -> Contents:
    with blaming(path), _as_format_error():
        header = _header(path)
        # Even a reader leaves files beside a database that uses a write-ahead log.
        immutable = header.uses_log and not _unsettled(path)
        database = _connect(path, "immutable=1" if immutable else "mode=ro")
        files.callback(database.close)
        database.execute("BEGIN")
        tables = {x for (x,) in database.execute("SELECT name FROM sqlite_master WHERE rootpage")}
        if "tensors" not in tables:
            raise FileFormatError('it is a SQLite database, but has no table "tensors".')
        metadata = {}
        if "ccvjax" in tables:
            metadata = {
                str(x): str(y) for x, y in database.execute("SELECT name, value FROM ccvjax")
            }
        require_version(metadata.get(VERSION_KEY, VERSION), VERSION)
        outside = _outside(path, header, tensor_data, files)
        rows = database.execute(
            "SELECT rowid, name, length(data), type, format, datatype, substr(dim, 1, 64) "
            "FROM tensors ORDER BY rowid"
        )
        tensors = {}
        for rowid, name, size, *description in rows.fetchall():
            if not isinstance(name, str) or name in tensors:
                raise FileFormatError(f"the key {name!r:.200} is not text, or occurs twice.")
            data = Span(functools.partial(_fill_from_blob, database, rowid), 0, size or 0)
            tensors[name] = tensor_of(path, name, tuple(description), data, outside)
    return Contents(FORMAT, tensors, metadata)


def write(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    progress: bool | None,
    outdated: Callable[[str], bool] | None = None,
) -> None:
    """Adds or replaces rows, drops the `outdated` ones, and keeps all else.

    It changes a copy: after a kill, a transaction in place would leave a journal that no
    read-only reader can roll back.
    """
    rows = {name: columns(name, tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if tensor.nbytes > _LONGEST_BLOB:
            raise ValueError(f'"{name}" has {tensor.nbytes} bytes, and SQLite holds 1 GB in a row.')

    def insert(name: str, array: np.ndarray) -> None:
        query = "INSERT OR REPLACE INTO tensors VALUES (?, ?, ?, ?, ?, zeroblob(?))"
        rowid = database.execute(query, (*rows[name], array.nbytes)).lastrowid or 0
        with database.blobopen("tensors", "data", rowid) as blob:
            blob.write(bytes_of(array).data)

    with taking_turns(path), replacing(path) as draft, _as_os_error(path):
        old_keys, trailer = _copy_database(path, draft)
        with contextlib.closing(_connect(draft, "nolock=1")) as database:
            database.executescript(f"PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; {_SCHEMA}")
            database.execute("BEGIN")
            dropped = [(key,) for key in old_keys if key in rows or (outdated and outdated(key))]
            database.executemany("DELETE FROM tensors WHERE name = ?", dropped)
            notes = {**metadata, VERSION_KEY: str(VERSION)}
            database.executemany("INSERT OR REPLACE INTO ccvjax VALUES (?, ?)", notes.items())
            each_array("Saving", tensors, progress, insert)
            database.execute("COMMIT")
        if trailer is not None:
            _append_trailer(path, trailer, draft)


def _connect(path: Path, options: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.resolve().as_uri()}?{options}", uri=True, isolation_level=None)


def _header(path: Path) -> _Header:
    with open(path, "rb") as file:
        head, size = file.read(100), os.fstat(file.fileno()).st_size
    if not head.startswith(MAGIC):
        raise FileFormatError("it is not a SQLite database.")
    page_size, pages, mark = (int.from_bytes(head[a:b]) for a, b in [(16, 18), (28, 32), (60, 64)])
    # An old SQLite did not keep the page count up to date, which these two counters show.
    needed = (65536 if page_size == 1 else page_size) * pages if head[24:28] == head[92:96] else 0
    if size < max(needed, 100) and not _unsettled(path):
        raise FileFormatError(f"it is truncated: it needs {needed or 100} bytes, and has {size}.")
    return _Header(head[18:19] == b"\2", mark if max(needed, 100) <= mark <= size else None)


def _unsettled(path: Path) -> Path | None:
    """A log or journal with changes that the database itself may lack."""
    logs = (Path(f"{path.resolve()}-{suffix}") for suffix in ("wal", "journal"))
    return next((log for log in logs if log.exists() and log.stat().st_size), None)


def _outside(
    path: Path, header: _Header, given: Path | None, files: contextlib.ExitStack
) -> Outside:
    base = 0 if given else header.trailer or 0
    home = given or (path if base else Path(f"{path}-tensordata"))

    @functools.cache
    def opened() -> BinaryIO:
        if not home.is_file():
            raise FileFormatError(
                f"its data is in a second file, and there is no {home}. Name it with tensor_data=."
            )
        return files.enter_context(open(home, "rb"))

    def span(offset: int, length: int) -> Span:
        file, end = opened(), base + offset + length
        if end > (size := os.fstat(file.fileno()).st_size):
            raise FileFormatError(f"its data ends at byte {end}, past the end of {home} at {size}.")
        return Span(lambda array, start: fill(array, file, start), base + offset, length)

    return span


def _fill_from_blob(
    database: sqlite3.Connection, rowid: int, array: np.ndarray, offset: int
) -> np.ndarray:
    if not array.size:
        return array
    room = bytes_of(array).data
    with _as_format_error(), database.blobopen("tensors", "data", rowid, readonly=True) as blob:
        if len(blob) < offset + len(room):
            raise FileFormatError("its data is not a blob.")
        blob.seek(offset)
        for start in range(0, len(room), _PIECE):
            room[start : start + _PIECE] = blob.read(min(_PIECE, len(room) - start))
    return array


def _copy_database(path: Path, draft: Path) -> tuple[list[str], int | None]:
    """Starts `draft` as the database at `path`, if any. Gives its keys and its trailer's place."""
    if log := _unsettled(path):
        raise FileExistsError(
            f"{log} holds changes that are not yet in the database: another program has it open, "
            "or was killed. Close that program, or open the file once with sqlite3."
        )
    if not path.exists() or not path.stat().st_size:
        return [], None
    with contextlib.ExitStack() as files:
        keys = list(read(path, files).tensors)
    trailer = _header(path).trailer
    with open(path, "rb") as old, open(draft, "wb") as new:
        shutil.copyfileobj(old, new, _PIECE)
        new.truncate(trailer)
        # These two bytes say "no write-ahead log".
        new.seek(18)
        new.write(b"\1\1")
    return keys, trailer


def _append_trailer(path: Path, trailer: int, draft: Path) -> None:
    start = draft.stat().st_size + -draft.stat().st_size % _TRAILER_ALIGNMENT
    if start >= 2**32:
        raise ValueError(f"{path} has a trailer, and its database cannot grow past 4 GB.")
    with open(path, "rb") as old, open(draft, "r+b") as new:
        new.seek(60)
        new.write(start.to_bytes(4))
        new.truncate(start)
        old.seek(trailer)
        new.seek(start)
        shutil.copyfileobj(old, new, _PIECE)


@contextlib.contextmanager
def _as_format_error() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise FileFormatError(f"SQLite cannot read it: {error}.") from None


@contextlib.contextmanager
def _as_os_error(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        raise OSError(errno.ENOSPC if full else errno.EIO, str(error), str(path)) from None
