import contextlib
import resource

import jax
import numpy as np
import pytest

import ccvjax as cx
from tests.io.killer import version
from tests.io.support import assert_same, finished, python, random, state_of


def test_a_kill_at_any_moment_leaves_one_version_whole(tmp_path):
    names = ["a.safetensors"] * 12 + ["a.sqlite3"] * 12 + ["run"] * 6
    paths = [tmp_path / str(trial) / name for trial, name in enumerate(names)]

    finished(python("-m", "tests.io.killer", *paths, JAX_NUM_CPU_DEVICES="1"))

    for path in paths:
        loaded = cx.load(path)
        number = loaded["tensor 0"][0]
        assert number >= 1
        assert_same(loaded, version(number))
        cx.save(path, version(-1))
        assert_same(cx.load(path), version(-1))
        leftovers = [x for x in path.parent.iterdir() if x != path and x.stat().st_size]
        assert not leftovers and not list(path.parent.glob("run/*tmp*"))


@contextlib.contextmanager
def no_room_beyond(size):
    """Writes fail as they do on a full disk, after part of the data."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["a.safetensors", "a.sqlite3", "run"])
def test_a_full_disk_leaves_the_old_version(tmp_path, name):
    path = tmp_path / name
    cx.save(path, {"x": random(4)})
    before = sorted(tmp_path.glob("*")), sorted(tmp_path.glob("*/*"))

    with no_room_beyond(2**22), pytest.raises(OSError):
        cx.save(path, {"x": random(2**21)})

    assert_same(cx.load(path), {"x": random(4)})
    assert (sorted(tmp_path.glob("*")), sorted(tmp_path.glob("*/*"))) == before


def test_a_full_disk_leaves_the_old_export(tmp_path):
    (path := tmp_path / "model.jaxexport").write_bytes(b"old")
    model, x = cx.layers.Dense(2048), np.ones((1, 1024), np.float32)

    with no_room_beyond(2**22), pytest.raises(OSError):
        cx.export(cx.compile(model, x), state_of(model, x), path, platforms=jax.default_backend())

    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("existing", "name"),
    [("run/notes.txt", "run"), ("run", "run"), ("a.safetensors/notes.txt", "a.safetensors")],
)
def test_a_place_that_holds_other_things_is_refused_and_left_alone(tmp_path, existing, name):
    (other := tmp_path / existing).parent.mkdir(exist_ok=True)
    other.write_text("keep me")
    before = set(tmp_path.rglob("*"))

    with pytest.raises(FileExistsError):
        cx.save(tmp_path / name, {"x": random(4)})

    assert set(tmp_path.rglob("*")) == before and other.read_text() == "keep me"
