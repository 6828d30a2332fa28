"""`fit` and `evaluate`.

Calls to the device return at once, so the loop reads and sends the next batches while earlier ones
are computed. It looks at results only when they are several calls old.
"""

import collections
import contextlib
import dataclasses
import inspect
import itertools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, Protocol

import jax
import numpy as np

from ccvjax.training.batches import Chunk, DataSet, Reader, require_count
from ccvjax.training.checkpoints import keeping
from ccvjax.training.history import VALIDATION, History
from ccvjax.training.objective import TOTAL, Terms
from ccvjax.training.passes import Passes, seed_of
from ccvjax.training.progress import progress_bar
from ccvjax.training.state import State

_CALLS_IN_FLIGHT = 2
_USUAL_CAUSES = "Look for an id out of range, or try a lower learning rate or clip_norm."


class TrainingError(RuntimeError):
    """An update was not finite and was not applied. `state` is the last good one."""

    def __init__(self, message: str, step: int, state: State, history: History) -> None:
        super().__init__(message)
        self.step, self.state, self.history = step, state, history

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self.step, self.state, self.history)


class Runner(Protocol):
    """What the loops need from a compiled model."""

    def read(self, data: DataSet, seed: Any) -> Reader:
        """One pass over `data`, in chunks that are ready for `train` and `test`."""

    def copy(self, state: State) -> State: ...

    def train(self, state: State, healthy: Any, chunk: Chunk) -> tuple[State, Any, Terms]:
        """Consumes `state`. Gives the next, whether it took the chunk, and each batch's terms."""

    def test(self, state: State, chunk: Chunk) -> Terms:
        """The terms of each batch."""

    def fault_in(self, state: State, batch: Any) -> str | None:
        """What is wrong with a batch that gave NaN, if the data shows it."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    epochs: int | None
    steps: int | None
    every: int | None

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if value is not None:
                require_count(name, value)

    def length(self, data: DataSet) -> int | None:
        batches = data.batch_count()
        whole = batches * self.epochs if batches and self.epochs else None
        return min(filter(None, [whole, self.steps]), default=None)

    def chunks(self, passes: Passes, done: int) -> Iterator[Chunk | None]:
        """The chunks of a run that has made `done` steps, with None wherever a report is due."""
        if self.every and done % self.every == 0:
            # A resumed run may have stopped just short of this report.
            yield None
        for epoch in itertools.islice(itertools.count(), passes.place.epoch, self.epochs):
            if self.steps and done >= self.steps:
                break
            start = passes.begin(epoch, done)
            while done != self.steps and (chunk := passes.take(self._steps_to_next_stop(done))):
                yield chunk
                done += chunk.count
                if self.every and done % self.every == 0:
                    yield None
            if done == start:
                raise _dry(epoch)
            if not self.every:
                yield None
        yield None

    def _steps_to_next_stop(self, done: int) -> int:
        to_end = self.steps - done if self.steps else sys.maxsize
        return min(to_end, self.every - done % self.every) if self.every else to_end


def _dry(epoch: int) -> ValueError:
    if epoch == 0:
        return ValueError("The data set is empty: it gave no batch. An iterator may be used up.")
    return ValueError(
        f"The data is exhausted after epoch {epoch}: an iterator or generator can be read only "
        "once. Pass something that starts anew each time, such as a list or a loader."
    )


class _Sent(NamedTuple):
    chunk: Chunk
    applied: Any
    terms: Terms


class _Run:
    """The state of a `fit`, and the results that it has yet to look at."""

    def __init__(self, runner: Runner, state: State, bar: Any) -> None:
        self.runner, self.bar = runner, bar
        self.state = runner.copy(state)
        self.history = History()
        self.step = self.history.first_step = int(state.step)
        self._healthy: Any = np.True_
        self._in_flight: collections.deque[_Sent] = collections.deque()
        self.since_report: Terms | None = None

    def train(self, chunk: Chunk) -> None:
        # Between a donating call and the assignment of its result there is no valid state.
        with _interrupts_deferred():
            self.state, self._healthy, terms = self.runner.train(self.state, self._healthy, chunk)
            self._in_flight.append(_Sent(chunk, self._healthy, terms))
            self._collect(_CALLS_IN_FLIGHT)

    def report(self, validate: Callable[[State], dict[str, float]] | None) -> bool:
        """Closes a period of the history, if it had any steps."""
        with _interrupts_deferred():
            self._collect(0)
        if self.since_report is None:
            return False
        values = _floats(self.since_report)
        if validate:
            values |= {VALIDATION + name: x for name, x in validate(self.state).items()}
        self.history.add_report(self.step, values)
        self.since_report = None
        self.bar.set_postfix(values)
        return True

    def finish(self) -> None:
        with _interrupts_deferred():
            self._collect(0)

    def _collect(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            chunk, *results = self._in_flight.popleft()
            applied, terms = jax.device_get(results)
            if not applied:
                self._in_flight.clear()
                self._stop_at_bad_step(chunk)
            terms = _first(chunk.count, terms)
            self.history.add_steps(means := terms.means())
            self.since_report = _summed(terms, self.since_report)
            self.step += chunk.count
            self.bar.set_postfix({TOTAL: float(means[TOTAL].mean())}, refresh=False)
            self.bar.update(chunk.count)

    def _stop_at_bad_step(self, chunk: Chunk) -> NoReturn:
        """Runs a refused chunk again batch by batch, to keep its good steps."""
        self._healthy = np.True_
        for index in range(chunk.count - 1):
            self.train(Chunk(jax.tree.map(lambda x, i=index: np.roll(x, -i, 0), chunk.batches), 1))
            self._collect(0)
        raise self._failure(_batch(chunk, chunk.count - 1))

    def _failure(self, batch: Any) -> TrainingError:
        cause = self.runner.fault_in(self.state, batch) or _USUAL_CAUSES
        message = (
            f"The loss or update of step {self.step + 1} is not finite, and was not applied. "
            f"{cause} This error's `state` is the one after step {self.step}."
        )
        return TrainingError(message, self.step + 1, self.state, self.history)


def fit(
    runner: Runner,
    state: State,
    data: DataSet,
    schedule: Schedule,
    validation: DataSet | None,
    callback: Callable[[State, History], Any] | None,
    progress: bool | None,
    checkpoint: Any,
) -> tuple[State, History]:
    if inspect.isgenerator(data.iterable) and not schedule.steps and schedule.epochs != 1:
        raise _dry(1)
    passes = Passes(lambda seed: runner.read(data, seed), seed_of(state))
    validate = (lambda state: evaluate(runner, state, validation)) if validation else None
    with (
        progress_bar(progress, total=schedule.length(data), unit="step") as bar,
        keeping(checkpoint, run := _Run(runner, state, bar), passes, data) as keeper,
    ):
        try:
            for chunk in schedule.chunks(passes, run.step - run.history.first_step):
                if chunk:
                    run.train(chunk)
                    keeper.offer(at_report=False)
                elif run.report(validate):
                    keeper.offer(at_report=True)
                    # The callback may keep what it is given, and the run's own state gets donated.
                    stop = callback and callback(runner.copy(run.state), run.history)
                    if isinstance(stop, bool | np.bool_) and stop:
                        break
            keeper.finish()
        except KeyboardInterrupt:
            run.history.interrupted = True
            run.finish()
            keeper.rescue()
            bar.write(f"Interrupted: fit returns the state after step {run.step}.", sys.stderr)
        except TrainingError:
            raise
        except Exception as error:
            run.finish()
            keeper.rescue()
            if run.step > run.history.first_step:
                vars(error).update(state=run.state, history=run.history)
                error.add_note(f"This error's `state` and `history` reach to step {run.step}.")
            raise
    return run.state, run.history


def evaluate(runner: Runner, state: State, data: DataSet) -> dict[str, float]:
    reader = runner.read(data, None)
    in_flight: collections.deque[tuple[Chunk, Terms]] = collections.deque()
    total = None
    while (chunk := reader.take(sys.maxsize)) or in_flight:
        if chunk:
            in_flight.append((chunk, runner.test(state, chunk)))
        while len(in_flight) > (_CALLS_IN_FLIGHT if chunk else 0):
            total = _summed(_checked(runner, state, *in_flight.popleft()), total)
    if total is None:
        raise ValueError("The validation or test data set is empty. An iterator may be used up.")
    return _floats(total)


def _checked(runner: Runner, state: State, chunk: Chunk, terms: Terms) -> Terms:
    terms = _first(chunk.count, jax.device_get(terms))
    spoilt = np.flatnonzero(np.isnan(sum(terms.means().values())))
    if spoilt.size and (fault := runner.fault_in(state, _batch(chunk, int(spoilt[0])))):
        raise ValueError(fault)
    return terms


def _first(count: int, stacked: Terms) -> Terms:
    return jax.tree.map(lambda x: x[:count], stacked)


def _batch(chunk: Chunk, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], chunk.batches)


def _summed(stacked: Terms, total: Terms | None) -> Terms:
    terms = jax.tree.map(lambda x: x.sum(0, np.float64), stacked)
    return terms if total is None else jax.tree.map(np.add, total, terms)


def _floats(terms: Terms) -> dict[str, float]:
    return {name: float(value) for name, value in terms.means().items()}


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if caught:
        signal.raise_signal(signal.SIGINT)
