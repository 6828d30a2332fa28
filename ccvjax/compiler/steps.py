"""The pure functions of training and testing, before `jit`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ccvjax import context
from ccvjax.compiler.launches import in_company
from ccvjax.compiler.microbatches import over_microbatches
from ccvjax.compiler.network import Network
from ccvjax.compiler.placement import Placement
from ccvjax.compiler.saving import Saving
from ccvjax.compiler.scopes import LOSS, UPDATE, scope_of
from ccvjax.layers.reporting import Term
from ccvjax.ops.arrays import widen
from ccvjax.ops.dispatch import unless_gpu
from ccvjax.training.objective import TOTAL, Objective, Terms
from ccvjax.training.selectors import only, overlaid
from ccvjax.training.state import State
from ccvjax.training.updates import Updater, global_norm

GRAD_NORM = "grad_norm"
Batch = tuple[tuple[Any, ...], Any]


@dataclasses.dataclass(frozen=True)
class Steps:
    network: Network
    objective: Objective
    updater: Updater | None
    placement: Placement
    microbatches: int
    saving: Saving

    @property
    def joins_loops(self) -> bool:
        """Not where memory is short, since a joined loop needs all its arrays at once."""
        saves = self.saving != Saving() or any(x.recomputed for x in self.network.survey.calls)
        with self.network.tracing(train=True):
            return not (saves or unless_gpu())

    def vjp(self, function: Callable[..., Any], *args: Any) -> tuple[Any, Any, Any]:
        """`jax.vjp` with `has_aux`, under the options that save memory."""
        return jax.vjp(self.saving.applied(function, self.network), *args, has_aux=True)

    def init(self, key: Array, given: dict[str, Any]) -> State:
        variables = {**self.network.init(key), **given}
        params = variables.pop("params")
        opt_state = self.updater.init(self.trainable(params)) if self.updater else None
        key = jax.random.bits(jax.random.fold_in(key, 2), jax.random.PRNGKey(0).shape, jnp.uint32)
        state = State(params, variables, opt_state, None, jnp.zeros((), jnp.int32), key)
        # A weakly typed leaf would change its type in the first step, which would compile again.
        return self.placement.settled(
            jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
        )

    def trainable(self, params: Any) -> Any:
        return only(params, self.network.trainable)

    def step(self, state: State, batch: Batch) -> tuple[State, dict[str, Array]]:
        update, terms = self.prepared_step(state, batch)
        return update(state), terms.means()

    def prepared_step(self, state: State, batch: Batch) -> tuple[Callable[[State], State], Terms]:
        """The update that a batch asks for, not yet applied, and the batch's terms."""
        grads, collections, terms = self.gradients(state, batch)
        loss = terms.means()[TOTAL]
        return lambda state: self.updated(advanced(state, collections), grads, value=loss), terms

    def run(
        self, params: Any, collections: Any, inputs: Any, key: Any, train: bool, mutable: Any
    ) -> tuple[Any, dict[str, Any]]:
        """The outputs and the `mutable` collections."""
        params = overlaid(lax.stop_gradient(params), self.trainable(params))
        with self.network.tracing(train):
            outputs, collections, _ = self.network.run(params, collections, inputs, key, mutable)
        changed = {name: collections[name] for name in mutable}
        return self.placement.returned((outputs, changed), inputs)

    def predict(self, params: Any, collections: Any, key: Array, *inputs: Any) -> Any:
        return self.run(params, collections, inputs, key, False, ())[0]

    def test(self, state: State, batch: Batch) -> Terms:
        with self.network.tracing(train=False):
            return self.terms(state.params, state.collections, state.key, batch, False)[2]

    def terms(
        self, params: Any, collections: Any, key: Array, batch: Batch, update: bool
    ) -> tuple[Any, Any, Terms]:
        """The outputs, collections and terms. Call it inside `network.tracing`."""
        inputs, targets = batch
        mutable = list(collections) if update else []
        outputs, collections, reported = self.network.run(params, collections, inputs, key, mutable)
        with scope_of(LOSS), context.inside_layer(LOSS), context.outside_the_model():
            divided, targets = self.placement.divided((outputs, targets))
            terms = self.objective.terms(inputs, divided, targets, reported)
        return outputs, collections, terms

    def gradients(self, state: State, batch: Batch) -> tuple[Any, Any, Terms]:
        """The float32 gradients of the whole batch's loss, the new collections, and the terms."""

        def forward(
            trainable: Any, collections: Any, key: Array, batch: Batch
        ) -> tuple[Any, Terms]:
            params = overlaid(state.params, trainable)
            if self.joins_loops and self.network.dtype not in (None, jnp.float32):
                params = in_company(params)
            with self.network.tracing(train=True):
                _, collections, terms = self.terms(params, collections, key, batch, True)
            if not terms.losses:
                raise ValueError("There is no loss to train on. Give compile a loss=.")
            return collections, terms

        trainable = self.trainable(state.params)

        def differentiate(
            collections: Any, key: Array, batch: Batch, whole: Terms | None = None
        ) -> tuple[Any, Any, Terms]:
            def share_of_loss(trainable: Any) -> tuple[Array, Any]:
                changed, terms = forward(trainable, collections, key, batch)
                shares = terms.losses
                if whole:
                    shares = {name: _share(x, whole.losses[name]) for name, x in shares.items()}
                return Terms(shares, {}).means()[TOTAL], (changed, terms)

            loss, pullback, (changed, terms) = self.vjp(share_of_loss, trainable)
            (grads,) = pullback(jnp.ones_like(loss))
            return self.placement.settled(jax.tree.map(widen, grads)), changed, terms

        if self.microbatches == 1:
            grads, collections, terms = differentiate(state.collections, state.key, batch)
        else:
            grads, collections, terms = over_microbatches(
                lambda *args: forward(trainable, *args),
                differentiate,
                state,
                batch,
                self.microbatches,
            )
        if self.updater and self.updater.clips:
            terms = terms._replace(
                metrics={**terms.metrics, GRAD_NORM: Term(global_norm(grads), jnp.ones(()))}
            )
        return grads, collections, terms

    def updated(self, state: State, grads: Any, **extra: Array) -> State:
        if self.updater is None:
            raise ValueError("This program cannot train. Give compile an optimizer=.")
        trainable = self.trainable(state.params)
        self.updater.check_state(trainable, state.opt_state)
        with scope_of(UPDATE):
            grads = in_company(grads) if self.joins_loops else grads
            trainable, opt_state = self.updater.update(trainable, state.opt_state, grads, **extra)
        params = overlaid(state.params, trainable)
        return self.placement.settled(
            state.replace(params=params, opt_state=opt_state, step=state.step + 1)
        )


def _share(part: Term, whole: Term) -> Term:
    """A term with this part's share of the gradient of the whole's mean, also through weights."""
    return Term(part.total - whole.mean() * part.weight, whole.weight)


def advanced(state: State, collections: Any) -> State:
    """The state after a pass in training mode."""
    # Random bits come from the key through a block cipher, so counting is as good as splitting.
    return state.replace(collections=collections, key=state.key + 1)
