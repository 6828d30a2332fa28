"""Training in stages: forward, backward and update as separate calls."""

from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ccvjax.compiler.executable import Executable
from ccvjax.compiler.residuals import Residuals
from ccvjax.compiler.steps import Steps, advanced
from ccvjax.ops.arrays import describe, is_float, widen
from ccvjax.training.objective import TOTAL
from ccvjax.training.selectors import by_path, mismatches, overlaid
from ccvjax.training.signature import spec_of
from ccvjax.training.state import State


class Tape(flax.struct.PyTreeNode):
    """What one `forward` keeps for `backward`. It can be used any number of times."""

    # What the model reported through `add_loss` and `add_metric`.
    metrics: dict[str, Array]
    residuals: Residuals
    # The parameters of that pass: the very arrays of its state, not copies.
    params: Any
    outputs: Any = flax.struct.field(pytree_node=False)


class Stages:
    def __init__(self, steps: Steps, donate: bool) -> None:
        self._steps = steps
        placement = steps.placement
        self._forward = Executable(self._forward_pass, placement, trains=True)
        self._backward = Executable(
            self._backward_pass, placement, trains=True, static_argnums=(4, 5)
        )
        self.apply_gradients = Executable(self._apply, placement, donate_argnums=(0,) * donate)

    def forward(self, state: State, inputs: tuple[Any, ...]) -> tuple[State, Any, Tape]:
        collections, key, outputs, tape = self._forward(
            state.replace(opt_state=None, grads=None), inputs
        )
        return (
            state.replace(collections=collections, key=key),
            outputs,
            tape.replace(params=state.params),
        )

    def backward(
        self,
        state: State,
        tape: Tape,
        output_grads: Any,
        added_losses: float,
        params: bool,
        inputs: bool | Sequence[int],
    ) -> tuple[State, tuple[Any, ...]]:
        count = len(self._steps.network.specs)
        wanted = tuple(range(count * inputs) if isinstance(inputs, bool) else inputs)
        if not all(type(index) is int and 0 <= index < count for index in wanted):
            raise ValueError(
                f"inputs must be True, False or positions below {count}, got {inputs}."
            )
        accumulated = state.grads if params else None
        grads, input_grads = self._backward(
            accumulated, tape, output_grads, added_losses, params, wanted
        )
        return state.replace(grads=grads) if params else state, input_grads

    def _forward_pass(self, state: State, inputs: Any) -> tuple[Any, Array, Any, Tape]:
        network = self._steps.network

        def run(trainable: Any, inputs: Any) -> tuple[Any, Any]:
            params, collections = overlaid(state.params, trainable), state.collections
            with network.tracing(train=True):
                outputs, collections, reported = network.run(
                    params, collections, inputs, state.key, list(collections)
                )
            metrics = reported.means()
            return (outputs, jnp.float32(metrics.get(TOTAL, 0))), (collections, metrics)

        (outputs, _), pullback, (collections, metrics) = self._steps.vjp(
            run, self._steps.trainable(state.params), inputs
        )
        residuals = Residuals.of(pullback, jax.tree.leaves(state.params))
        specs, output_structure = jax.tree.flatten(spec_of(outputs))
        tape = Tape(metrics, residuals, None, (tuple(specs), output_structure))
        state = self._steps.placement.settled(advanced(state, collections))
        return (
            state.collections,
            state.key,
            *self._steps.placement.returned((outputs, tape), inputs),
        )

    def _backward_pass(
        self,
        accumulated: Any,
        tape: Tape,
        output_grads: Any,
        added_losses: Array,
        params: bool,
        wanted: tuple[int, ...],
    ) -> tuple[Any, tuple[Any, ...]]:
        self._steps.network.check_parameters(tape.params)
        pullback = tape.residuals.pullback(jax.tree.leaves(tape.params))
        cotangents = _cotangents(output_grads, *tape.outputs)
        grads, input_grads = pullback((cotangents, jnp.float32(added_losses)))
        grads = jax.tree.map(widen, grads)
        if accumulated is not None:
            grads = jax.tree.map(jnp.add, accumulated, grads)
        input_grads = tuple(
            jax.tree.map(lambda g: g if is_float(g) else None, x) if index in wanted else None
            for index, x in enumerate(input_grads)
        )
        placement = self._steps.placement
        grads = placement.settled(grads) if params else None
        return grads, placement.returned(input_grads, input_grads)

    def _apply(self, state: State) -> State:
        grads = state.grads
        trainable = self._steps.trainable(state.params)
        frozen = by_path(state.params).keys() - self._steps.network.trainable
        given = {path: g for path, g in by_path(grads).items() if path not in frozen}
        if problems := mismatches(given, by_path(trainable)):
            raise ValueError(
                "These gradients do not fit the parameters:\n  " + "\n  ".join(problems)
            )
        grads = jax.tree.map(widen, overlaid(trainable, grads))
        return self._steps.updated(state.replace(grads=None), grads)


def _cotangents(output_grads: Any, specs: tuple[Any, ...], structure: Any) -> Any:
    """One gradient for each output. As in ccv, a missing one is all ones."""
    outputs = structure.unflatten(specs)
    needed, given = by_path(outputs), by_path(output_grads)
    if any(path not in needed or g.shape != needed[path].shape for path, g in given.items()):
        raise ValueError(
            f"The forward pass of this tape gave {jax.tree.map(describe, outputs)}, but "
            f"output_grads is {jax.tree.map(describe, output_grads)}. It needs the same form."
        )

    def cotangent(g: Array | None, spec: Any) -> Any:
        if not is_float(spec):
            return np.zeros(spec.shape, jax.dtypes.float0)
        return jnp.ones_like(spec) if g is None else g.astype(spec.dtype)

    return structure.unflatten(cotangent(given.get(path), spec) for path, spec in needed.items())
