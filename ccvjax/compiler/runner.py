"""The executables behind `fit` and `evaluate`.

Each runs a stack of batches in one call. A small step costs less than dispatching it and
allocating its workspace, which a stack pays for once.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ccvjax.compiler.budget import Planner
from ccvjax.compiler.executable import Executable
from ccvjax.compiler.hosts import InStep
from ccvjax.compiler.steps import Batch, Steps
from ccvjax.ops.arrays import describe, is_float
from ccvjax.ops.loops import read, write
from ccvjax.training.batches import Chunk, DataSet, Reader
from ccvjax.training.objective import TOTAL, Terms
from ccvjax.training.signature import rows_of
from ccvjax.training.state import State

# Under a second on a laptop, so that progress and Ctrl-C stay prompt.
_FLOPS_PER_CALL = 2e11
# A stack holds the state twice.
_MOST_STACKED_PARAMETERS = 2**24
_MOST_BATCHES_PER_CALL = 64


class Runner:
    def __init__(self, steps: Steps, budget: int | None) -> None:
        self._steps, self._placement = steps, steps.placement
        self._train = Planner(_train_stack, steps, budget, donate=True)
        self._batches_per_call = functools.cache(self._worth_stacking)
        self._test = Executable(self._test_stack, self._placement)
        self._copy = Executable(lambda state: jax.tree.map(jnp.copy, state), self._placement)

    def read(self, data: DataSet, seed: Any) -> Reader:
        if self._placement.spans_hosts:
            return InStep(data.read(seed, lambda _: 1))
        return data.read(seed, self._batches_per_call)

    def copy(self, state: State) -> State:
        return self._copy(self._placement.put_state(state))

    def train(self, state: State, healthy: Any, chunk: Chunk) -> tuple[State, Any, Terms]:
        args = (state, self._placement.put_variables(healthy), *self._put(chunk))
        plan, budget = self._train.closest(*args), self._train.budget
        if budget and plan.workspace > budget:
            warnings.warn(
                f"fit needs {plan.workspace} bytes of workspace, over memory_budget={budget}. It "
                "holds all gradients at once to check them, which a loop over step does not.",
                stacklevel=1,
            )
        return plan.executable(*args)

    def test(self, state: State, chunk: Chunk) -> Terms:
        return self._test(self._placement.put_state(state), *self._put(chunk))

    def fault_in(self, state: State, batch: Batch) -> str | None:
        # Traced with the batch as constants, the model and the loss can see a bad index.
        constants = jax.tree.map(jnp.asarray, batch)
        try:
            jax.eval_shape(lambda state: self._steps.test(state, constants), state)
        except ValueError as error:
            return str(error)
        for name, part in zip(("inputs", "targets"), batch, strict=True):
            for x in jax.tree.leaves(part):
                if is_float(x) and not np.isfinite(x).all():
                    return f"A batch's {name} {describe(x)} hold NaN or infinity."
        return None

    def _worth_stacking(self, rows: int) -> int:
        network = self._steps.network
        parameters = sum(x.size for x in jax.tree.leaves(network.survey.variables))
        if self._train.budget or parameters > _MOST_STACKED_PARAMETERS:
            return 1
        flops = network.survey.rough_flops(rows / max(rows_of(network.specs), 1))
        return int(np.clip(_FLOPS_PER_CALL // max(flops, 1), 1, _MOST_BATCHES_PER_CALL))

    def _put(self, chunk: Chunk) -> tuple[Any, Any]:
        return self._placement.put_batch(chunk.batches, axis=1), np.int32(chunk.count)

    def _test_stack(self, state: State, batches: Any, count: Any) -> Terms:
        def one(state: State, batch: Batch) -> tuple[State, Terms]:
            return state, self._steps.test(state, batch)

        return _scan_first(one, state, batches, count)[1]


def _train_stack(steps: Steps, state: State, healthy: Any, batches: Any, count: Any) -> Any:
    """Changes nothing unless every step stays finite, here and in all calls before."""
    if _room(batches) == 1:
        update, terms = steps.prepared_step(state, jax.tree.map(lambda x: x[0], batches))
        terms = jax.tree.map(lambda x: x[None], terms)
        # The check throws its own update away, so that the real one can work in place.
        healthy &= _stays_finite(state, update(state), terms)
        state = lax.cond(healthy, update, lambda state: state, state)
        return steps.placement.settled(state), healthy, terms

    def one(state: State, batch: Batch) -> tuple[State, Terms]:
        update, terms = steps.prepared_step(state, batch)
        return update(state), terms

    # Only small models are stacked. A second state costs them less than a check at each step, and
    # a value that is not finite stays so until the end of the stack.
    new, terms = _scan_first(one, state, batches, count)
    healthy &= _stays_finite(state, new, terms)
    state = jax.tree.map(lambda new, old: jnp.where(healthy, new, old), new, state)
    return steps.placement.settled(state), healthy, terms


def _stays_finite(old: State, new: State, terms: Terms) -> Any:
    def watched(state: State) -> list[Any]:
        parts = (state.params, state.opt_state, state.collections.get("batch_stats"))
        return [x for x in jax.tree.leaves(parts) if is_float(x)]

    checks = [jnp.isfinite(terms.means()[TOTAL]).all()]
    for before, after in zip(watched(old), watched(new), strict=True):
        if after is not before:
            checks.append((jnp.isfinite(after) | ~jnp.isfinite(before)).all())
    return jnp.stack(checks).all()


def _room(stack: Any) -> int:
    return jax.tree.leaves(stack)[0].shape[0]


def _scan_first(
    function: Callable[..., Any], carry: Any, stack: Any, count: Any
) -> tuple[Any, Any]:
    """`lax.scan` over the first `count` entries of `stack`, where `count` is traced."""
    room = _room(stack)
    first = jax.tree.map(lambda x: x[0], stack)
    if room == 1:
        carry, result = function(carry, first)
        return carry, jax.tree.map(lambda x: x[None], result)
    jitted = jax.jit(function)
    shapes = jitted.eval_shape(carry, first)[1]

    def body(index: Any, loop: tuple[Any, Any]) -> tuple[Any, Any]:
        carry, result = jitted(loop[0], jax.tree.map(lambda x: read(x, index), stack))
        return carry, jax.tree.map(lambda all_, x: write(all_, x, index), loop[1], result)

    results = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), shapes)
    return lax.fori_loop(0, count, body, (carry, results))
