import jax
import jax.numpy as jnp
import pytest

import ccvjax as cx
from ccvjax import context
from ccvjax.ops.dispatch import Lowering, dispatch


def chosen(backend=None, **tuned):
    lowerings = [
        Lowering("pallas", "kernel", lambda x: x + 3, platform="cuda"),
        Lowering("xla", "tuned", lambda x: x + 2, **tuned),
        Lowering("reference", "plain", lambda x: x + 1),
    ]
    return int(dispatch("toy", lowerings, (jnp.zeros(()),), backend=backend))


def test_the_first_lowering_without_objection_runs():
    assert (chosen(), chosen(slower="small"), chosen(cannot="odd")) == (2, 1, 1)
    assert chosen("xla", slower="small") == 2


def test_an_unproven_kernel_runs_only_when_asked_for():
    with cx.backend(None, platform="cuda"), context.taking_notes() as notes:
        assert (chosen(), chosen("pallas")) == (2, 3)
    assert "real hardware" in dict(notes.choices[0].passed_over)["kernel"]


def test_an_argument_runs_or_raises_and_a_context_falls_back():
    with pytest.raises(ValueError, match="tuned: odd"):
        chosen("xla", cannot="odd")
    with pytest.raises(ValueError, match="no such backend"):
        chosen("cudnn")
    with pytest.raises(ValueError, match="must be one of"):
        cx.backend("triton")
    with cx.backend("xla"):
        assert (chosen(cannot="odd"), chosen("reference")) == (1, 1)


def test_the_backend_is_part_of_the_jit_cache_key():
    current = jax.jit(lambda: jnp.asarray(context.current().backend == "reference"))
    with cx.backend("reference"):
        assert current()
    assert not current()
