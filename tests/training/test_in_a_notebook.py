"""What a notebook shows of a run, without starting a kernel."""

import sys
import types

import jax
import numpy as np
import optax
from matplotlib import pyplot

import ccvjax as cx
from ccvjax.training.progress import progress_bar


def test_a_plot_is_shown_once_whether_or_not_it_ends_the_cell(monkeypatch):
    monkeypatch.setattr(pyplot, "get_backend", lambda: "inline")
    history = cx.History()
    history.add_steps({"loss": np.ones(3)})

    figure = history.plot()
    assert pyplot.fignum_exists(figure.number)
    assert figure._repr_mimebundle_(include=None, exclude=None) is None
    assert not pyplot.fignum_exists(figure.number)


def test_without_ipywidgets_the_bar_is_text_and_nothing_warns(monkeypatch, capsys, recwarn):
    stand_ins = {
        "ipykernel": types.ModuleType("ipykernel"),
        "ipykernel.zmqshell": types.ModuleType("zmqshell"),
        "IPython": types.SimpleNamespace(get_ipython=object),
        "ipywidgets": None,
    }
    for name in [name for name in sys.modules if name.startswith(("tqdm.auto", "tqdm.notebook"))]:
        monkeypatch.delitem(sys.modules, name)
    for name, module in stand_ins.items():
        monkeypatch.setitem(sys.modules, name, module)

    with progress_bar(None, total=3) as bar:
        bar.update(3)
    assert "3/3" in capsys.readouterr().err
    assert not recwarn.list


def test_a_program_and_its_state_take_a_line_each():
    program = cx.compile(cx.layers.Dense(500), np.ones((2, 3)), optimizer=optax.sgd(0.1, 0.9))
    state = jax.eval_shape(program.init, jax.random.key(0)).replace(step=7)

    assert repr(program) == "<Program of Dense: float32[2, 3] -> float32[2, 500]>"
    assert repr(state) == "<State at step 7, params: 2,000 values, opt_state: 2,000 values>"
    assert repr(jax.tree.map(lambda _: object(), state)).startswith("<State at step <object")
