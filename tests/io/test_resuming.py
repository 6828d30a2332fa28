"""A run that stops and goes on has the bits of one that never stopped."""

import shutil

import jax
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from ccvjax.io import folder
from tests.io.support import assert_same, random

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# Five whole batches and a short one.
DATA, BATCH = (random(22, 3), np.arange(22) % 2), 4


@pytest.fixture(scope="module")
def program():
    model = cx.Sequential([L.Dense(4), L.BatchNorm(), L.Dropout(0.3), L.Dense(2)])
    optimizer = optax.adam(optax.linear_schedule(0.1, 0.01, 20))
    return cx.compile(model, DATA[0], loss=cx.losses.softmax_cross_entropy, optimizer=optimizer)


@pytest.fixture(scope="module")
def start(program):
    return program.init(jax.random.key(0))


@pytest.fixture
def fit(program, start, tmp_path):
    def fit(data=DATA, state=start, checkpoint=tmp_path, **options):
        return program.fit(state, data, checkpoint=checkpoint, **{"batch_size": BATCH, **options})

    return fit


def assert_same_run(got, expected):
    assert_same(got[0], expected[0])
    assert_same(got[1].steps, expected[1].steps)
    assert got[1].report_steps == expected[1].report_steps
    for name, values in expected[1].items():
        assert got[1][name] == pytest.approx(values, rel=1e-12)


class Loader:
    """Shuffles anew each time it starts, and raises `error` in place of its batch number `at`."""

    def __init__(self, at=None, error=None):
        self._rng, self._left, self._error = np.random.default_rng(0), at, error

    def __iter__(self):
        for rows in self._rng.permutation(22)[:20].reshape(5, BATCH):
            if self._left == 0:
                raise self._error
            self._left = self._left and self._left - 1
            yield DATA[0][rows], DATA[1][rows]


def test_more_epochs_go_on_from_the_last_whatever_state_is_passed(fit, program, capsys):
    fit(epochs=2)
    seen = []

    resumed = fit(
        state=program.init(jax.random.key(9)),
        epochs=4,
        callback=lambda state, _: seen.append(int(state.step)),
    )

    assert seen == [18, 24] and "Resuming from step 12" in capsys.readouterr().err
    assert_same_run(resumed, fit(epochs=4, checkpoint=None))
    for finished in ({"epochs": 4}, {"epochs": 1}, {"steps": 3}):
        assert_same_run(fit(**finished), resumed)


def test_from_every_save_in_the_middle_of_an_epoch(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(cx.training.checkpoints, "_REST_FOR_EACH_SECOND_OF_SAVING", 0)
    monkeypatch.setattr(folder.Writer, "is_busy", lambda writer: writer.wait())
    expected = fit(steps=14, every=4, checkpoint=None)

    first = fit(steps=14, every=4, checkpoint=cx.Checkpoints(tmp_path, keep=99, seconds=0))

    assert_same_run(first, expected)
    saves = sorted(tmp_path.glob("*-step-*"))
    assert {int(x.name.split("-")[-1]) for x in saves} == {4, 5, 6, 8, 11, 12, 14}
    for latest in reversed(saves[1:]):
        shutil.rmtree(latest)
        shutil.copytree(tmp_path, copy := tmp_path.with_name(tmp_path.name + latest.name))
        assert_same_run(fit(steps=14, every=4, checkpoint=copy), expected)


def test_ctrl_c_and_a_failing_loader_lose_nothing(fit):
    assert fit(Loader(10, KeyboardInterrupt), epochs=4)[1].interrupted
    with pytest.raises(ConnectionError) as error:
        fit(Loader(9, ConnectionError), epochs=4)
    # Ten steps before, and nine batches now, of which two only restart the earlier epochs.
    assert error.value.state.step == 17

    assert_same_run(fit(Loader(), epochs=4), fit(Loader(), epochs=4, checkpoint=None))


def test_other_data_or_another_model_is_never_resumed_in_silence(fit, start):
    fit(steps=3)

    with pytest.raises(ValueError, match="had 6 batches in an epoch, and this one has 11"):
        fit(steps=5, batch_size=2)
    with pytest.raises(ValueError, match=r"(?s)extra: opt_state/0/mu.*another model or optimizer"):
        fit(steps=5, state=start.replace(opt_state=()))
    with pytest.warns(UserWarning, match="Epoch 1 begins with another batch"):
        fit(steps=5, shuffle=False)


def test_a_state_saved_by_hand_is_where_a_run_begins(fit, tmp_path):
    state, _ = fit(steps=2, checkpoint=None)
    cx.save(tmp_path, state)

    assert_same_run(fit(epochs=1), fit(state=state, epochs=1, checkpoint=None))


def test_a_wrong_folder_is_refused_before_any_step(fit, tmp_path):
    (tmp_path / "notes.txt").touch()
    unread = Loader(0, AssertionError)

    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        fit(unread)
    with pytest.raises(ValueError, match="needs a folder"):
        fit(unread, checkpoint=tmp_path / "a.safetensors")
    with pytest.raises(TypeError, match="must be a folder"):
        fit(unread, checkpoint=True)


def test_a_save_that_fails_ends_the_run_with_its_state(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(cx.training.checkpoints, "_REST_FOR_EACH_SECOND_OF_SAVING", 1e9)

    def take_the_folder_away(state, history):
        if state.step == 12:
            (tmp_path / "run").rename(tmp_path / "moved")

    with pytest.warns(UserWarning, match="No such file"), pytest.raises(OSError) as error:
        fit(epochs=3, callback=take_the_folder_away, checkpoint=tmp_path / "run")

    assert_same(error.value.state, fit(epochs=3, checkpoint=None)[0])
