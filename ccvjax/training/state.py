"""Everything that training changes."""

from collections.abc import Mapping
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


class State(flax.struct.PyTreeNode):
    """An immutable pytree. `state.replace(params=...)` gives a changed copy."""

    params: Any
    """The parameters, as nested dicts by path."""
    collections: dict[str, Any]
    """`batch_stats`, and any other collection of the model."""
    opt_state: Any
    """What the optimizer keeps for the trainable parameters."""
    grads: Any
    """None unless `backward` has accumulated some. A frozen parameter's entry is None."""
    step: Array
    """The number of updates so far."""
    key: Array
    """A raw key, as from `jax.random.PRNGKey`. Each pass in training mode moves it on."""

    @property
    def variables(self) -> dict[str, Any]:
        """What `model.apply` takes."""
        return {"params": self.params, **self.collections}

    def __repr__(self) -> str:
        """Counts in place of values, which would fill pages."""
        names = ("params", "collections", "opt_state", "grads")
        sizes = {name: sum(map(np.size, jax.tree.leaves(getattr(self, name)))) for name in names}
        held = "".join(f", {name}: {size:,} values" for name, size in sizes.items() if size)
        return f"<State at step {self.step}{held}>"


def variables_of(variables: State | Mapping[str, Any]) -> dict[str, Any]:
    """The collections of a model with parameters, from a `State` or as they are."""
    if isinstance(variables, State):
        return variables.variables
    if not isinstance(variables, Mapping) or "params" not in variables:
        got = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
        raise TypeError(f'Expected a State, or variables as {{"params": ...}}, got {got}.')
    return dict(variables)


def normalised(state: State) -> State:
    """`state` with its step and key in their own types, whatever a user replaced them with."""
    if not isinstance(state, State):
        raise TypeError(f"Expected a State, as from program.init, got {type(state).__name__}.")
    if isinstance(state.step, (int, np.integer)):
        state = state.replace(step=jnp.int32(state.step))
    # A typed key has no axis.
    return state if state.key.ndim else state.replace(key=jax.random.key_data(state.key))
