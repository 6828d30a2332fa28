import itertools
import signal

import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close
from tests.support.programs import assert_equal, examples, mlp, scalar_weight, started

X, Y = examples(22)
BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in range(0, 22, 4)]


@pytest.fixture(scope="module")
def noisy():
    metrics = {"accuracy": cx.metrics.accuracy}
    return started(mlp(L.BatchNorm(), L.Dropout(0.1)), X[:4], metrics=metrics)


def stepped(program, state, batches):
    losses = []
    for x, y in batches:
        state, metrics = program.step(state, x, y)
        losses.append(metrics["loss"])
    return state, np.array(losses)


class RefillingLoader:
    """Yields lists, like PyTorch's loader, and reuses its buffers."""

    def __iter__(self):
        x, y = np.zeros((4, 4)), np.zeros(4, np.int64)
        for own_x, own_y in BATCHES:
            x[: len(own_x)], y[: len(own_y)] = own_x, own_y
            yield [x[: len(own_x)], y[: len(own_y)]]


@pytest.mark.parametrize("data", [(X, Y), (X.tolist(), Y.tolist()), BATCHES, RefillingLoader()])
def test_fit_equals_a_loop_of_steps_and_leaves_its_argument_alone(noisy, data):
    program, state = noisy
    trained, history = program.fit(state, data, batch_size=4, epochs=2, shuffle=False)
    expected, losses = stepped(program, state, 2 * BATCHES)
    assert_close((trained, history.steps["loss"]), (expected, losses), 1e-5)
    by_epoch = np.average(losses.reshape(2, 6), 1, weights=[4, 4, 4, 4, 4, 2])
    assert_close(np.array(history["loss"]), by_epoch, 1e-5)
    assert history.report_steps == [6, 12]


def test_shuffling_is_seeded_new_each_epoch_and_misses_no_row():
    program, state = scalar_weight(optimizer=optax.sgd(0.0))
    data = (np.arange(10.0)[:, None], None)
    orders = [program.fit(state, data, batch_size=1, epochs=2)[1].steps["loss"] for _ in range(2)]
    first, second = orders[0].reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert_equal(*orders)


@pytest.mark.parametrize("loss", [lambda out, _: out, lambda out, _: out.mean()])
def test_evaluate_counts_every_example_once(loss):
    program, state = scalar_weight(loss=loss)
    assert program.evaluate(state, (np.arange(10.0)[:, None], None), batch_size=4) == {"loss": 4.5}


def test_validation_and_callbacks_come_at_each_report(noisy):
    program, state = noisy
    kept = []

    def callback(state, history):
        kept.append(state)
        return len(history["loss"]) == 3

    options = {"batch_size": 4, "validation": (X, Y), "callback": callback}
    trained, history = program.fit(state, (X, Y), steps=100, every=5, **options)
    assert [int(state.step) for state in kept] == history.report_steps == [5, 10, 15]
    assert_equal(kept[-1], trained)
    assert history["val_accuracy"] == [program.evaluate(s, BATCHES)["accuracy"] for s in kept]
    figure = history.plot("loss")
    assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == [
        history.steps["loss"][-1],
        history["loss"][-1],
        history["val_loss"][-1],
    ]


def test_steps_takes_no_more_from_an_endless_stream_than_it_uses(noisy):
    program, state = noisy
    counter = itertools.count()
    trained, _ = program.fit(state, (BATCHES[0] for _ in counter), steps=7)
    assert trained.step == next(counter) == 7


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda x, y: (x * np.nan, y), "hold NaN"), (lambda x, y: (x, y * 0 + 3), "class label 3")],
)
def test_a_bad_step_is_not_applied_and_the_error_carries_the_work(noisy, stacked, spoil, cause):
    program, state = noisy
    if not stacked:
        program, _ = started(program.model, X[:4], memory_budget=2**30)
    batches = [*BATCHES[:3], spoil(*BATCHES[3]), *BATCHES[:5]]
    with pytest.raises(cx.TrainingError, match=f"step 4 .*{cause}") as caught:
        program.fit(state, batches)
    expected, losses = stepped(noisy[0], state, BATCHES[:3])
    assert_close((caught.value.state, caught.value.history.steps["loss"]), (expected, losses), 1e-5)


@pytest.mark.parametrize("budget", [None, 2**30])
def test_an_update_that_overflows_from_a_finite_gradient_is_refused(budget):
    program, state = scalar_weight(optimizer=optax.sgd(1e30), memory_budget=budget)
    with pytest.raises(cx.TrainingError, match="step 2 ") as caught:
        program.fit(state, ([[0.0], [1e30], [0.0]], None), batch_size=1, shuffle=False)
    assert caught.value.state.params["kernel"] == 1


def test_evaluate_names_a_bad_id():
    program, state = started(cx.Sequential([L.Embedding(3, 3, name="words")]), Y)
    with pytest.raises(ValueError, match=r'Embedding "words".*id 3 .*size 3'):
        program.evaluate(state, ([0, 3], [0, 0]))


@pytest.fixture
def keyboard():
    """A process started in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_returns_the_work_done(noisy, keyboard):
    program, state = noisy

    def interrupt(state, history):
        signal.raise_signal(signal.SIGINT)

    trained, history = program.fit(state, BATCHES, epochs=9, callback=interrupt)
    assert history.interrupted
    assert_close(trained, stepped(program, state, BATCHES)[0], 1e-5)


def test_ctrl_c_inside_a_donating_call_waits_for_its_end(noisy, keyboard, monkeypatch):
    program, state = noisy
    train = program._runner.train

    def interrupted(*args):
        result = train(*args)
        signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(program._runner, "train", interrupted)
    trained, history = program.fit(state, BATCHES, epochs=9)
    assert history.interrupted
    assert_close(trained, stepped(program, state, BATCHES[:5])[0], 1e-5)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_iterator_that_runs_dry_says_so_and_keeps_the_work(noisy):
    program, state = noisy
    with pytest.raises(ValueError, match="exhausted after epoch 1") as caught:
        program.fit(state, iter(BATCHES), epochs=2)
    assert caught.value.state.step == 6


def test_bad_data_names_its_cause(noisy):
    program, state = noisy
    cases = [
        ((X[:0], Y[:0]), {}, "data set is empty"),
        ([], {}, "data set is empty"),
        ((X, Y[:-1]), {}, r"same length.*\[22, 4\].*\[21\]"),
        ((X, Y[:, None]), {}, "never broadcast"),
        ([X, X, X], {}, "Batch 0 must be a pair"),
        (X, {}, r"pass \(inputs, None\)"),
        (BATCHES, {"shuffle": True}, "shuffle=True needs arrays"),
        ((X, Y), {"batch_size": 0}, "batch_size must be a positive integer"),
        ((batch for batch in BATCHES), {"epochs": 2}, "read only once"),
    ]
    for data, options, message in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            program.fit(state, data, **options)


def test_progress_shows_only_when_wanted(noisy, capsys):
    program, state = noisy
    program.fit(state, BATCHES)
    assert capsys.readouterr().err == ""
    program.fit(state, BATCHES, progress=True)
    assert "6/6" in capsys.readouterr().err


def test_several_inputs_and_two_batches_are_told_apart():
    program, state = started(lambda a, b: a + b, X, X, loss=lambda out, _: out)
    expected = {"loss": pytest.approx(2 * X.mean(), abs=1e-6)}
    halves = [((X[:11], X[:11]), Y[:11]), ((X[11:], X[11:]), Y[11:])]
    for data in [((X, X), Y), halves, tuple(halves), [[list(x), y] for x, y in halves]]:
        assert program.evaluate(state, data, batch_size=11) == expected
