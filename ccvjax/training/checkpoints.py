"""`fit(checkpoint=...)`: when to save, and what a run needs beside its state to go on."""

import contextlib
import dataclasses
import functools
import os
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ccvjax.io import folder, formats
from ccvjax.io.folder import KEEP
from ccvjax.io.leaves import as_the_first_process_says, misfits, require_fit
from ccvjax.io.tensors import Tensor
from ccvjax.layers.reporting import Term
from ccvjax.training.batches import DataSet
from ccvjax.training.objective import Terms
from ccvjax.training.passes import Passes, Place, seed_of

# Saving competes with training for the host, so it gets at most a tenth of the time.
_REST_FOR_EACH_SECOND_OF_SAVING = 9
# Hosts that must agree on when to save ask each other this rarely between reports.
_CALLS_BETWEEN_AGREEMENTS = 64
_START_ANEW = "To start another run from those weights, cx.load them and name a new folder."


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Where `fit` saves its state, and goes on from. A plain path stands for the defaults.

    It saves in the background at each report, and between reports after `seconds`, unless the last
    save is too recent. It always saves at the end. The latest `keep` saves stay.
    """

    folder: formats.PathLike
    keep: int = KEEP
    seconds: float = 60

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(f"checkpoint must be a folder or Checkpoints, got {self.folder!r}.")
        if not self.seconds >= 0:
            raise ValueError(f"seconds must be 0 or more, got {self.seconds}.")


class Keeper:
    """Saves nothing."""

    def offer(self, at_report: bool) -> None:
        """Saves in the background, if it is time."""

    def finish(self) -> None:
        """Saves, and waits until that is done."""

    def rescue(self) -> None:
        """As `finish`, for a run that is being cut short."""


@contextlib.contextmanager
def keeping(checkpoint: Any, run: Any, passes: Passes, data: DataSet) -> Iterator[Keeper]:
    """Brings the loop's `run` and `passes` to where the latest save was made, if there is one."""
    if checkpoint is None:
        yield Keeper()
        return
    plan = checkpoint if isinstance(checkpoint, Checkpoints) else Checkpoints(checkpoint)
    path = formats.local(plan.folder)
    if formats.format_to_write(path, is_for_ccv=False) != folder.FORMAT:
        raise ValueError(f"checkpoint needs a folder, but {path} is named like a file of weights.")
    passes.takes_checksums = True
    with folder.Writer(path, plan.keep) as writer:
        if folder.latest(path):
            _resume(folder.read(path), run, passes, data)
        yield _FolderKeeper(writer, plan.seconds, run, passes, data)


class _FolderKeeper(Keeper):
    def __init__(
        self, writer: folder.Writer, seconds: float, run: Any, passes: Passes, data: DataSet
    ) -> None:
        self._writer, self._seconds = writer, seconds
        self._run, self._passes, self._data = run, passes, data
        self._saved = self._progress()
        self._saves = self._offers = 0

    def offer(self, at_report: bool) -> None:
        self._offers += 1
        alone = jax.process_count() == 1
        if not (alone or at_report or self._offers % _CALLS_BETWEEN_AGREEMENTS == 0):
            return
        writer = self._writer
        if at_report and self._saves == 1:
            # However short its epochs, a run has one whole save by its second report.
            writer.wait()
        busy = writer.is_busy()
        rest = _REST_FOR_EACH_SECOND_OF_SAVING * (writer.ended - writer.began)
        due = not busy and time.monotonic() - writer.ended >= max(
            rest, 0 if at_report else self._seconds
        )
        if due if alone else as_the_first_process_says(due):
            self._save()

    def finish(self) -> None:
        self._save()
        self._writer.wait()

    def rescue(self) -> None:
        # A save takes every process, and the others may have gone on or died.
        if jax.process_count() > 1:
            return
        try:
            self.finish()
        except OSError as error:
            warnings.warn(str(error), stacklevel=2)

    def _progress(self) -> tuple[int, int]:
        return self._run.step, len(self._run.history.report_steps)

    def _save(self) -> None:
        run = self._run
        run.finish()
        if self._progress() == self._saved:
            return
        steps = run.history.steps
        notes = {
            "seed": self._passes.seed,
            "place": self._passes.place._asdict(),
            "batches": self._data.batch_count(),
            "first_step": run.history.first_step,
            "report_steps": list(run.history.report_steps),
            "reports": {name: list(values) for name, values in run.history.items()},
            "steps": list(steps),
            "since_report": jax.tree.map(lambda x: np.asarray(x).tolist(), run.since_report),
        }
        # The run goes on donating its own state.
        self._writer.start(run.runner.copy(run.state), notes, steps)
        self._saved, self._saves = self._progress(), self._saves + 1


def _resume(saved: folder.Saved, run: Any, passes: Passes, data: DataSet) -> None:
    notes = saved.run
    if notes and notes["batches"] != data.batch_count():
        raise ValueError(
            f"The run in {saved.path} had {notes['batches']} batches in an epoch, and this one has "
            f"{data.batch_count()}. Pass the same data and batch_size. {_START_ANEW}"
        )
    run.state = saved.filled(run.state, functools.partial(_whole, saved), progress=None)
    run.step = run.history.first_step = int(run.state.step)
    run.bar.write(f"Resuming from step {run.step}, saved in {saved.path}.", sys.stderr)
    if not notes:
        # `cx.save` wrote it, so a run begins there.
        passes.seed = seed_of(run.state)
        return
    history = run.history
    history.first_step = notes["first_step"]
    for index, step in enumerate(notes["report_steps"]):
        # A run that went on with validation added has shorter lists for that.
        left = len(notes["report_steps"]) - index
        history.add_report(
            step, {k: x[-left] for k, x in notes["reports"].items() if len(x) >= left}
        )
    history.add_steps(saved.run_arrays(notes["steps"]))
    if notes["since_report"]:
        run.since_report = Terms(*map(_terms, notes["since_report"]))
    done = run.step - history.first_step
    passes.return_to(notes["seed"], Place(**notes["place"]), done, data.iterable is not None)
    run.bar.update(done)


def _whole(saved: folder.Saved, leaves: dict[str, Any]) -> dict[str, Tensor]:
    advice = f"It was saved with another model or optimizer. {_START_ANEW}"
    require_fit(saved.path, misfits(saved.tensors, leaves), advice)
    return dict(saved.tensors)


def _terms(sums: dict[str, Any]) -> dict[str, Term]:
    return {name: Term._make(np.array(x) for x in pair) for name, pair in sums.items()}
