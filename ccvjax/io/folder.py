"""Whole training states, in a folder of Orbax checkpoints.

Each save is a new subfolder, which Orbax renames into place once it is whole, and only then are
older ones removed. They are numbered in order of saving, since a step may repeat or go back.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccvjax.io.atomic import is_draft, replacing
from ccvjax.io.leaves import filled, named_leaves, pinned_sharding, spans_hosts
from ccvjax.io.tensors import (
    VERSION_KEY,
    Contents,
    FileFormatError,
    Tensor,
    blaming,
    json_object,
    require_version,
)
from ccvjax.training.batches import require_count
from ccvjax.training.selectors import only
from ccvjax.training.state import State

FORMAT, VERSION, KEEP = "training state", 1, 3
_READ_AHEAD = 2**25
_MARKER = "ccvjax.json"
_SAVE = re.compile(r"(\d+)-step-\d+(\.orbax-checkpoint-tmp.*)?")
_TRAINING = ("opt_state", "grads", "step", "key")
# Arrays that belong to a `fit` and not to its state.
_RUN = "ccvjax_run/"


class Writer:
    """Saves states in the background, one at a time. Every process must make the same calls."""

    def __init__(self, folder: Path, keep: int = KEEP) -> None:
        require_count("keep", keep)
        self._folder, self._keep = folder.resolve(), keep
        _claim(self._folder)
        # Weights hardly compress, and trying takes the processor from training.
        handler = _orbax().PyTreeCheckpointHandler(use_compression=False)
        self._checkpointer = _orbax().AsyncCheckpointer(handler)
        self._watcher = concurrent.futures.ThreadPoolExecutor(1)
        self._pending: concurrent.futures.Future[None] | None = None
        self.began = self.ended = time.monotonic()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: Any) -> None:
        with self._watcher:
            self.wait()
            self._checkpointer.close()

    def start(
        self, state: Any, run: Any = None, run_arrays: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Begins a save. The arrays of `state` must not be donated until it ends."""
        self.wait()
        self.began = time.monotonic()
        leaves = named_leaves(_parts(state))
        if not all(isinstance(x, jax.Array | np.ndarray) for x in leaves.values()):
            raise TypeError("This state holds only shapes, so there is nothing to save.")
        tensors = {name: [x.dtype.name, x.shape] for name, x in leaves.items()}
        leaves |= {_RUN + name: x for name, x in (run_arrays or {}).items()}
        # Orbax refuses an empty array, and of several processes one that only this one holds.
        alone = jax.process_count() == 1
        arrays = {
            name: x if alone or spans_hosts({name: x}) else np.asarray(x)
            for name, x in leaves.items()
            if x.size
        }
        serial = max(_saves(self._folder), default=0) + 1
        step = int(state.step) if isinstance(state, State) else 0
        notes = {VERSION_KEY: VERSION, "tensors": tensors, "run": run}
        with self._as_os_error(), jax.set_mesh(None):
            target = self._folder / f"{serial:04d}-step-{step}"
            self._checkpointer.save(target, arrays, custom_metadata=notes)
        self._pending = self._watcher.submit(self._finish, serial)

    def is_busy(self) -> bool:
        """Also raises the error of a save that failed."""
        if self._pending and self._pending.done():
            self.wait()
        return self._pending is not None

    def wait(self) -> None:
        if self._pending:
            concurrent.futures.wait([self._pending])
            ended, self._pending = self._pending, None
            ended.result()

    def _finish(self, serial: int) -> None:
        try:
            with self._as_os_error():
                self._checkpointer.wait_until_finished()
        finally:
            if jax.process_index() == 0:
                self._prune(serial)
            self.ended = time.monotonic()

    def _prune(self, serial: int) -> None:
        """Removes the oldest saves, and what this one and those before left unfinished."""
        oldest_kept = min(sorted(_saves(self._folder))[-self._keep :], default=0)
        for entry in self._folder.iterdir():
            match = _SAVE.fullmatch(entry.name)
            if match and int(match[1]) < (serial + 1 if match[2] else oldest_kept):
                shutil.rmtree(entry, ignore_errors=True)

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            message = f"Could not save into {self._folder}, whose earlier states are as they were"
            raise OSError(f"{message}: {error}") from error


@dataclasses.dataclass(frozen=True)
class Saved(Contents):
    """One state in a folder."""

    path: Path
    # What `fit` recorded beside the state, if it made this save.
    run: Any

    def run_arrays(self, names: list[str]) -> dict[str, np.ndarray]:
        arrays = _restored(self.path, {_RUN + name: None for name in names})
        return {name: arrays[_RUN + name] for name in names}

    def filled(
        self, like: Any, match: Callable[[dict[str, Any]], dict[str, Tensor]], progress: bool | None
    ) -> Any:
        """`like` with the tensors that `match` finds for its leaves."""
        parts = _parts(like)
        is_state = isinstance(like, State)
        if is_state:
            parts["grads"] = self._gradients_like(like)
        leaves = named_leaves(parts)
        tensors = match(leaves)
        keys = {id(tensor): key for key, tensor in self.tensors.items() if tensor.nbytes}
        # Each device reads only its own share of an array that needs no conversion.
        direct = {
            name: keys[id(tensor)]
            for name, tensor in tensors.items()
            if id(tensor) in keys and tensor.dtype == leaves[name].dtype
        }
        shardings = {key: pinned_sharding(leaves[name]) for name, key in direct.items()}
        arrays = _restored(self.path, shardings)
        for name, key in direct.items():
            tensors[name] = dataclasses.replace(
                tensors[name], read=functools.partial(arrays.pop, key)
            )
        loaded = filled(parts, tensors, progress)
        if not is_state:
            return jax.tree.map(_as_like, like, loaded)
        gradients = loaded.pop("grads")
        if not any(name.startswith("grads/") for name in tensors):
            gradients = None if "step" in tensors else like.grads
        training = {name: loaded.pop(name) for name in _TRAINING if name in loaded}
        state = State(params=loaded.pop("params"), collections=loaded, grads=None, **training)
        return jax.tree.map(_as_like, like.replace(grads=None), state).replace(grads=gradients)

    def _gradients_like(self, state: State) -> Any:
        """A state has gradients only while it accumulates, so the save decides if there are any."""
        paths = {name.removeprefix("grads/") for name in self.tensors if name.startswith("grads/")}

        def wide(x: Any) -> jax.ShapeDtypeStruct:
            dtype = jnp.promote_types(x.dtype, jnp.float32)
            return jax.ShapeDtypeStruct(x.shape, dtype, sharding=pinned_sharding(x))

        return jax.tree.map(wide, only(state.params, paths))


def write(folder: Path, state: Any) -> None:
    with Writer(folder) as writer:
        writer.start(state)


def latest(folder: Path) -> Path | None:
    return max(_saves(folder).items(), default=(0, None))[1]


def holds_states(folder: Path) -> bool:
    return (folder / _MARKER).is_file() or bool(_SAVE.fullmatch(folder.name))


def read(folder: Path) -> Saved:
    """The latest state in `folder`, which may also be one of the subfolders."""
    folder = folder.resolve()
    path = latest(folder) if _is_marked(folder) else folder
    if path is None:
        raise FileNotFoundError(f"{folder} holds no state yet: its first save never finished.")

    ahead: dict[str, np.ndarray] = {}

    def array(name: str) -> np.ndarray:
        if not tensors[name].nbytes:
            return np.zeros(tensors[name].shape, tensors[name].dtype)
        if name not in ahead:
            ahead.clear()
            ahead.update(_restored(path, dict.fromkeys(_with_the_next(name, tensors))))
        return ahead.pop(name)

    def tensor(name: str, dtype: str, shape: list[int]) -> Tensor:
        return Tensor(tuple(shape), jnp.dtype(dtype), functools.partial(array, name))

    with _as_format_error(path):
        notes = json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]
        require_version(notes[VERSION_KEY], VERSION)
        tensors = {name: tensor(name, *entry) for name, entry in notes["tensors"].items()}
        metadata = {VERSION_KEY: str(notes[VERSION_KEY]), "save": path.name}
        return Saved(FORMAT, tensors, metadata, path, notes["run"])


def _with_the_next(first: str, tensors: Mapping[str, Tensor]) -> list[str]:
    """Each call to Orbax reads the whole save's metadata, so small arrays are read together."""
    names = [name for name, tensor in tensors.items() if tensor.nbytes]
    names = names[names.index(first) :]
    ends = np.cumsum([tensors[name].nbytes for name in names])
    return names[: max(1, int(np.searchsorted(ends, _READ_AHEAD)))]


def _orbax() -> Any:
    # It takes longer to import than all the rest.
    import orbax.checkpoint

    return orbax.checkpoint


def _parts(state: Any) -> Any:
    """All of a state as one dict, with random keys as plain integers."""
    if isinstance(state, State):
        if taken := state.collections.keys() & _TRAINING:
            raise ValueError(f"The collections {sorted(taken)} need other names to be saved.")
        state = state.variables | {name: getattr(state, name) for name in _TRAINING}
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, state)


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_like(like: Any, x: Any) -> Any:
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if _is_key(like) else x


def _restored(path: Path, shardings: Mapping[str, Any]) -> dict[str, Any]:
    """The named arrays: on their devices, or for a sharding of None on the host."""
    if not shardings:
        return {}
    from etils import epath

    orbax = _orbax()
    how = {
        name: orbax.RestoreArgs(restore_type=np.ndarray)
        if sharding is None
        else orbax.ArrayRestoreArgs(sharding=sharding)
        for name, sharding in shardings.items()
    }
    arguments = orbax.args.PyTreeRestore(dict.fromkeys(how, 0), how, partial_restore=True)
    handler = orbax.PyTreeCheckpointHandler()
    with _as_format_error(path), jax.set_mesh(None), contextlib.closing(handler):
        return handler.restore(epath.Path(path), args=arguments)


def _saves(folder: Path) -> dict[int, Path]:
    matches = ((_SAVE.fullmatch(entry.name), entry) for entry in folder.iterdir())
    return {int(match[1]): entry for match, entry in matches if match and not match[2]}


def _is_marked(folder: Path) -> bool:
    if not (marker := folder / _MARKER).is_file():
        return False
    with blaming(marker):
        require_version(json_object(marker.read_bytes(), "text").get(VERSION_KEY), VERSION)
    return True


def _claim(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"A training state needs a folder, but {folder} is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    # Listed first, because another process may mark the folder and begin to save at any moment.
    others = sorted(entry.name for entry in folder.iterdir() if not is_draft(entry))
    if _is_marked(folder):
        return
    if others:
        raise FileExistsError(
            f"{folder} holds other things than training states, such as {others[:3]}. "
            "Nothing was changed. Name a new or an empty folder."
        )
    if jax.process_index() == 0:
        with replacing(folder / _MARKER) as draft:
            draft.write_text(json.dumps({"format": FORMAT, VERSION_KEY: VERSION}) + "\n")


@contextlib.contextmanager
def _as_format_error(path: Path) -> Iterator[None]:
    with blaming(path):
        try:
            yield
        except (FileFormatError, MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:
            raise FileFormatError(
                f"this save is damaged ({type(error).__name__}: {error!s:.500}). "
                "An earlier one beside it can be loaded by its own path."
            ) from error
