"""Turns a model's outputs into named loss and metric terms."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from ccvjax import context
from ccvjax.layers.reporting import LOSSES, MARK, METRICS, Term, as_term
from ccvjax.ops.arrays import describe, is_float, widen
from ccvjax.training.signature import rows_of

TOTAL = "loss"


class Terms(NamedTuple):
    """The terms of one batch. Those of several batches add up leaf by leaf.

    A loss holds a vector with an entry for each place that reported it; their means are summed.
    """

    losses: dict[str, Term]
    metrics: dict[str, Term]

    def means(self) -> dict[str, Any]:
        losses = {name: term.mean().sum(-1) for name, term in self.losses.items()}
        metrics = {name: term.mean() for name, term in self.metrics.items()}
        return {**losses, **({TOTAL: sum(losses.values())} if losses else {}), **metrics}


@dataclasses.dataclass(frozen=True)
class Objective:
    loss: Callable[..., Any] | None
    metrics: Any

    def __post_init__(self) -> None:
        if not (self.loss is None or callable(self.loss)):
            raise TypeError(f"loss must be a function of (outputs, targets), got {self.loss!r}.")
        if not all(map(callable, self._named_metrics().values())):
            raise TypeError(
                f"metrics must map names to functions of (outputs, targets), got {self.metrics!r}."
            )

    @property
    def reads_targets(self) -> bool:
        return bool(self.loss or self._named_metrics())

    def terms(self, inputs: Any, outputs: Any, targets: Any, reported: Terms) -> Terms:
        """All terms: those of the loss and metric functions, and those that the model reported."""
        _check_lengths(inputs, outputs, targets)
        outputs, rows = jax.tree.map(_widened, outputs), rows_of(inputs)

        def evaluated(name: str, function: Callable[..., Any]) -> list[tuple[str, Term]]:
            with _refusing_outer_broadcast(outputs, targets):
                result = function(outputs, targets)
            named = result if isinstance(result, Mapping) else {name: result}
            return [(name, as_term(name, value, rows)) for name, value in named.items()]

        own = evaluated(TOTAL, self.loss) if self.loss else []
        losses = [(name, jax.tree.map(_joined, term)) for name, term in own]
        losses += reported.losses.items()
        metrics = [x for named in self._named_metrics().items() for x in evaluated(*named)]
        metrics += reported.metrics.items()
        names = [name for name, _ in losses + metrics] + [TOTAL] * (TOTAL not in dict(losses))
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"The names {repeated} are each used for two losses or metrics.")
        return Terms(dict(losses), dict(metrics))

    def _named_metrics(self) -> Mapping[str, Any]:
        if isinstance(self.metrics, Mapping):
            return self.metrics
        functions = self.metrics if isinstance(self.metrics, list | tuple) else [self.metrics]
        return {getattr(f, "__name__", f"metric_{i}"): f for i, f in enumerate(functions) if f}


def reported_terms(collections: Mapping[str, Any], rows: int) -> Terms:
    """The terms from `add_loss` and `add_metric`. Inside a `Repeat` they arrive stacked."""

    def gathered(collection: str) -> dict[str, Term]:
        by_name: dict[str, list[Term]] = {}
        for path, calls in flatten_dict(dict(collections.get(collection, {}))).items():
            if path[-1].startswith(MARK):
                by_name.setdefault(path[-1].removeprefix(MARK), []).extend(
                    x if isinstance(x, Term) else Term(x * rows, jnp.full_like(x, rows))
                    for x in calls
                )
        return {name: jax.tree.map(_joined, *terms) for name, terms in by_name.items()}

    return Terms(gathered(LOSSES), jax.tree.map(jnp.sum, gathered(METRICS)))


def _check_lengths(inputs: Any, outputs: Any, targets: Any) -> None:
    def lengths(tree: Any) -> set[int]:
        return {x.shape[0] for x in jax.tree.leaves(tree) if jnp.ndim(x)}

    if not rows_of(inputs):
        raise ValueError(f"The batch is empty: its inputs are {describe(inputs)}.")
    if lengths(targets) and lengths(targets).isdisjoint(lengths((inputs, outputs))):
        raise ValueError(
            f"Inputs and targets must have the same length, but the inputs are {describe(inputs)} "
            f"and the targets {describe(targets)}."
        )


@contextlib.contextmanager
def _refusing_outer_broadcast(outputs: Any, targets: Any) -> Iterator[None]:
    """Keeps a user's loss from pairing each of `[n, 1]` outputs with all of `[n]` targets."""
    shapes = [getattr(x, "shape", ()) for x in (outputs, targets)]
    short, long = sorted(shapes, key=len)
    if not short or long != (*short, 1):
        yield
        return
    try:
        with jax.numpy_rank_promotion("raise"):
            yield
    except ValueError as error:
        if "rank_promotion" not in str(error):
            raise
        raise ValueError(
            f"The outputs {describe(outputs)} and the targets {describe(targets)} differ in rank, "
            "and are never broadcast against each other. Reshape one to match the other."
        ) from error


def _joined(*parts: Array) -> Array:
    return jnp.concatenate([part.ravel() for part in parts])


def _widened(x: Any) -> Any:
    if not is_float(x) or x.dtype.itemsize >= 4:
        return x
    return context.note_origin(widen(x), context.origin_of(x, object))
