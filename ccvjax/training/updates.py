"""From gradients to new parameters: groups, clipping and float32 copies of 16-bit parameters."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from ccvjax.ops.arrays import widen
from ccvjax.training.selectors import by_path, matching, only, overlaid


class WithCopies(NamedTuple):
    """Optimizer state, with a float32 copy of each 16-bit parameter for small updates to add to."""

    copies: Any
    inner: Any


class Updater:
    """Applies an optimizer to the trainable parameters. In its trees the frozen ones are None."""

    def __init__(
        self, optimizer: Any, params: Any, trainable: Collection[str], clip_norm: float | None
    ) -> None:
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm must be positive, got {clip_norm}.")
        if isinstance(optimizer, Mapping):
            optimizer = _grouped(optimizer, by_path(params), trainable)
        self._optimizer = _checked(optimizer)
        self._clip_norm = clip_norm
        self.clips = clip_norm is not None

    def init(self, params: Any) -> Any:
        wide = jax.tree.map(widen, params)
        state = self._optimizer.init(wide)
        narrow = [path for path, x in by_path(params).items() if x.dtype.itemsize < 4]
        return WithCopies(only(wide, narrow), state) if narrow else state

    def check_state(self, params: Any, opt_state: Any) -> None:
        needed: Any = jax.tree.structure(jax.eval_shape(self.init, params))
        if needed != jax.tree.structure(opt_state):
            raise ValueError(
                "This state was made for another optimizer, or other trainable parameters. Keep "
                "its weights with program.init(key, variables=state.variables)."
            )

    def update(self, params: Any, opt_state: Any, grads: Any, **extra: Array) -> tuple[Any, Any]:
        """The new parameters and optimizer state."""
        if self._clip_norm is not None:
            norm = global_norm(grads)
            scale = jnp.where(norm <= self._clip_norm, 1, self._clip_norm / norm)
            # A norm that overflows would otherwise turn the step into one of no length.
            scale = jnp.where(jnp.isinf(norm), jnp.nan, scale)
            grads = jax.tree.map(lambda g: g * scale, grads)
        if not isinstance(opt_state, WithCopies):
            updates, opt_state = self._optimizer.update(grads, opt_state, params, **extra)
            return optax.apply_updates(params, updates), opt_state

        def current(x: Array, copy: Array) -> Array:
            # A parameter that was set or loaded since the last update outranks its copy.
            return jnp.where(copy.astype(x.dtype) == x, copy, widen(x))

        narrow = by_path(opt_state.copies)
        wide = overlaid(params, jax.tree.map(current, only(params, narrow), opt_state.copies))
        updates, inner = self._optimizer.update(grads, opt_state.inner, wide, **extra)
        wide = optax.apply_updates(wide, updates)
        params = jax.tree.map(lambda x, new: new.astype(x.dtype), params, wide)
        return params, WithCopies(only(wide, narrow), inner)


def global_norm(grads: Any) -> Array:
    return jnp.sqrt(sum((jnp.square(g).sum() for g in jax.tree.leaves(grads)), jnp.zeros(())))


def _checked(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an optax transformation such as optax.adamw(1e-3), or a dict from "
            f"selectors to them, got {optimizer!r}."
        )
    return optax.with_extra_args_support(optimizer)


def _grouped(
    optimizers: Mapping[Any, Any], paths: Collection[str], trainable: Collection[str]
) -> optax.GradientTransformationExtraArgs:
    """One transformation, whose state is a tuple with an entry for each selector."""
    groups = []
    left = set(trainable)
    for selector, optimizer in optimizers.items():
        members = matching(paths, selector) & left
        groups.append((members, _checked(optimizer)))
        left -= members
    if left:
        raise ValueError(
            f"No optimizer covers the parameters {sorted(left)}. "
            'End the dict with a "*" entry, or freeze them with trainable=.'
        )

    def init(params: Any) -> Any:
        return tuple(optimizer.init(only(params, members)) for members, optimizer in groups)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        states = []
        for (members, optimizer), own in zip(groups, state, strict=True):
            part, own = optimizer.update(
                only(updates, members), own, only(params, members), **extra
            )
            updates = overlaid(updates, part)
            states.append(own)
        return updates, tuple(states)

    return optax.GradientTransformationExtraArgs(init, update)
