"""The parts of ccv's optimizers that optax cannot say. The rest are optax's own."""

import numbers

import jax
import optax

__all__ = ["sgd"]


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float = 0.0,
    *,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    """ccv's SGD: `m ← momentum · m + (1 − dampening) · (g + weight_decay · w)`, `w ← w − rate · m`.

    Unlike PyTorch's, it also dampens the first step. With `nesterov` the step is
    `rate · (g + momentum · m)`: the decay reaches it only through `m`, where optax and PyTorch
    also add it to `g`.
    """
    if nesterov and isinstance(dampening, numbers.Real) and dampening != 0:
        raise ValueError(f"Nesterov momentum needs dampening=0, got {dampening}.")
    accumulate = optax.chain(
        optax.add_decayed_weights(weight_decay), optax.scale(1 - dampening), optax.trace(momentum)
    )

    def look_ahead(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        velocity, state = accumulate.update(updates, state, params)
        return jax.tree.map(lambda g, m: g + momentum * m, updates, velocity), state

    direction = (
        optax.GradientTransformation(accumulate.init, look_ahead) if nesterov else accumulate
    )
    return optax.chain(direction, optax.scale_by_learning_rate(learning_rate))
