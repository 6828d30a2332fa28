"""Everything that training changes."""

from typing import Any

import flax.struct
from jaxtyping import Array


@flax.struct.dataclass
class State:
    """An immutable pytree. `state.replace(params=...)` gives a changed copy."""

    params: Any
    # `batch_stats`, and any other collection of the model.
    collections: dict[str, Any]
    opt_state: Any
    # None unless `backward` has accumulated some. A frozen parameter's entry is None.
    grads: Any
    step: Array
    # A raw key, as from `jax.random.PRNGKey`. Each pass in training mode moves it on.
    key: Array

    @property
    def variables(self) -> dict[str, Any]:
        """What `model.apply` takes."""
        return {"params": self.params, **self.collections}
