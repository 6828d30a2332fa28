"""Replaces a file so that a crash or a full disk leaves its old contents or its new ones."""

import contextlib
import os
import secrets
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file to write to, which takes the place of `path` if the block succeeds."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise FileExistsError(f"Cannot write the file {path}: a folder or a device has that name.")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is write-protected.")
    path.parent.mkdir(parents=True, exist_ok=True)
    # The file's own name may be as long as a name can be.
    stem = f".ccvjax-{zlib.crc32(os.fsencode(path.name)):08x}-"
    _remove_abandoned(path.parent, stem)
    draft = path.with_name(f"{stem}{secrets.token_hex(8)}.partial")
    try:
        with open(draft, "xb") as file:
            locked = _lock(file.fileno(), wait=True)
            if path.exists():
                os.chmod(draft, path.stat().st_mode)
            yield draft
            os.fsync(file.fileno())
            if not locked:
                # Windows cannot rename an open file.
                file.close()
            os.replace(draft, path)
    except OSError as error:
        error.add_note(f"Nothing was saved, and {path} is as it was.")
        raise
    finally:
        draft.unlink(missing_ok=True)
    with _opened(path.parent) as folder, contextlib.suppress(OSError):
        os.fsync(folder)


@contextlib.contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Keeps out other processes that would read, change and replace a file in the same folder."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    with _opened(folder) as descriptor:
        _lock(descriptor, wait=True)
        yield


def is_draft(path: Path) -> bool:
    return path.match(".ccvjax-*.partial")


def _remove_abandoned(folder: Path, stem: str) -> None:
    """A draft with contents that nobody holds a lock on is what a killed save left."""
    for draft in folder.glob(f"{stem}*.partial"):
        with _opened(draft) as descriptor, contextlib.suppress(OSError):
            if draft.stat().st_size and _lock(descriptor, wait=False):
                draft.unlink()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    """A descriptor, or −1 where there is none to be had, as for a folder on Windows."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        descriptor = -1
    try:
        yield descriptor
    finally:
        if descriptor >= 0:
            os.close(descriptor)


def _lock(descriptor: int, wait: bool) -> bool:
    """Whether the lock was taken. Some file systems have none."""
    if sys.platform == "win32" or descriptor < 0:
        return False
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True
