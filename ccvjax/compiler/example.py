"""The shapes of a state and a batch, for planning and reports before any step has run."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp

from ccvjax.compiler.steps import Batch, Steps
from ccvjax.training.state import State


class Example:
    def __init__(self, steps: Steps, targets: Any) -> None:
        self._steps, self._given_targets = steps, targets

    @functools.cached_property
    def state(self) -> State:
        state = jax.eval_shape(self._steps.init, jax.eval_shape(jax.random.key, 0), {})
        return self._steps.placement.abstract_state(state)

    @property
    def batch(self) -> Batch:
        targets = self._possible_targets[0] if self.knows_targets else None
        return self._steps.placement.abstract_batch((self._steps.network.specs, targets))

    @property
    def knows_targets(self) -> bool:
        return bool(self._possible_targets)

    @property
    def can_train(self) -> bool:
        return self._steps.updater is not None and self.knows_targets

    def require_targets(self) -> None:
        if not self.knows_targets:
            raise ValueError("The targets of this loss are not known. Give compile targets=.")

    @functools.cached_property
    def _possible_targets(self) -> list[Any]:
        """The given targets, or else the first guess that the loss takes."""
        if self._given_targets is not None or not self._steps.objective.reads_targets:
            return [self._given_targets]
        outputs = self._steps.network.survey.outputs
        guesses = [
            jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], jnp.int32), outputs),
            jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), outputs),
            None,
        ]
        for guess in guesses:
            # A user's loss may refuse a wrong guess with any kind of error.
            with contextlib.suppress(Exception):
                jax.eval_shape(self._steps.test, self.state, (self._steps.network.specs, guess))
                return [guess]
        return []
