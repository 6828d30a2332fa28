"""Chooses what the backward pass recomputes, so that a step holds fewer activations.

The plan is made on the traced equations, so it serves any model, however it was written. They are
cut into segments where few bytes cross. A segment keeps everything, keeps only the results of its
matrix products, or keeps only its inputs. A `Repeat` is one segment whose every copy does so.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from ccvjax import context
from ccvjax.compiler.ordering import Ordering
from ccvjax.compiler.traces import (
    PRODUCTS,
    Trace,
    has_products,
    is_loop,
    nested,
    product_flops,
    size_in_bytes,
)

# What an elementwise result costs, where most fuse with their neighbours.
_FLOPS_PER_BYTE = 1
_SEGMENT_COUNTS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64)


class Keep(enum.IntEnum):
    ALL = 0
    PRODUCTS = 1
    INPUTS = 2


@dataclasses.dataclass(frozen=True)
class Segment:
    start: int
    stop: int
    # Indexed by `Keep`: the bytes held from its forward pass on, and the work done again.
    held: tuple[int, int, int]
    work: tuple[int, int, int]
    # The bytes that exist again while it is recomputed.
    rebuilt: int
    keep: Keep = Keep.ALL


class Recomputation:
    """Wraps a function so that, by estimate, it holds at most `allowance` bytes of activations."""

    def __init__(self, allowance: float, scale: float = 1.0) -> None:
        """`scale` is the share of what equations save that XLA really holds: it fuses the rest."""
        self._allowance, self._scale = allowance, scale
        # The latest trace and its plan.
        self._eqns: list[Any] = []
        self._plan: list[Segment] = []

    def __call__(self, function: Callable[..., Any], ordering: Ordering) -> Callable[..., Any]:
        def planned(*args: Any) -> Any:
            trace = Trace(function, *args)
            self._eqns = trace.eqns
            self._plan = _Planner(trace, self._scale).cheapest(self._allowance)

            def stretch(start: int, stop: int, keep: Keep) -> tuple[int, int, Callable[..., Any]]:
                run = _function(trace, start, stop, keep)
                if not is_loop(trace.eqns[start]):
                    run = ordering.in_order(run, trace.active(start, stop))
                return start, stop, run

            return trace.run(itertools.starmap(stretch, self.decisions()))

        return planned

    def estimate(self) -> int:
        return max(_footprints(self._plan), default=0)

    def decisions(self) -> tuple[tuple[int, int, Keep], ...]:
        return tuple((s.start, s.stop, s.keep) for s in self._plan if s.keep)

    def recomputed_scopes(self) -> Iterator[str]:
        """The named scopes of each equation that runs again."""
        for start, stop, keep in self.decisions():
            for eqn in self._eqns[start:stop]:
                kept_whole = keep is Keep.PRODUCTS and not is_loop(eqn) and has_products([eqn])
                for inner, _, scope in () if kept_whole else nested(eqn):
                    if keep is Keep.INPUTS or not product_flops(inner):
                        yield scope


class _Planner:
    def __init__(self, trace: Trace, scale: float) -> None:
        self._trace, self._scale = trace, scale
        count = len(trace.eqns)
        self._saved = trace.saved
        self._products = [has_products([eqn]) for eqn in trace.eqns]
        self._work = [_work(eqn) for eqn in trace.eqns]
        self._loops = {i: self._loop_segment(i) for i in range(count) if is_loop(trace.eqns[i])}

        self._new_bytes = [scale * size for size in trace.saved_bytes()]

    def cheapest(self, allowance: float) -> list[Segment]:
        """The plan with the least work among those that fit, or else the smallest."""
        total = sum(size for i, size in enumerate(self._new_bytes) if i not in self._loops)
        plans = [
            _relieved(self._segments(total / count, tapered), allowance)
            for count in _SEGMENT_COUNTS
            for tapered in (False, True)
        ]

        def rank(plan: list[Segment]) -> tuple[float, int]:
            return max(allowance, *_footprints(plan), 0), sum(s.work[s.keep] for s in plan)

        return min(plans, key=rank)

    def _segments(self, size: float, tapered: bool) -> list[Segment]:
        """If `tapered`, each leaves room for the inputs that those before it keep."""
        segments, start, room = [], 0, size
        while start < len(self._saved):
            segment = self._loops.get(start) or self._segment(start, self._cut(start, room))
            segments.append(segment)
            start, room = segment.stop, max(room - tapered * segment.held[Keep.INPUTS], size / 8)
        return segments

    def _cut(self, start: int, size: float) -> int:
        """The narrowest place to end a segment that saves at most `size` bytes."""
        saved, places = 0.0, list[int]()
        for index in range(start, len(self._saved)):
            if index in self._loops:
                return index
            saved += self._new_bytes[index]
            if saved > size and index > start:
                return 1 + min(
                    reversed(places or [index - 1]), key=self._trace.crossing.__getitem__
                )
            if saved >= size / 2:
                places.append(index)
        return len(self._saved)

    def _segment(self, start: int, stop: int) -> Segment:
        inside = range(start, stop)
        inputs = set(self._trace.inputs(start, stop)).difference(self._trace.given)
        saved = frozenset().union(*(self._saved[i].variables for i in inside))
        everything = _bytes(saved) + sum(self._saved[i].inner_bytes for i in inside)
        everything = round(self._scale * everything)
        results = {v for i in inside if self._products[i] for v in self._trace.eqns[i].outvars}
        results -= set(self._trace.outputs(start, stop)) - saved
        products = _bytes(inputs | results)
        products += sum(self._saved[i].inner_bytes for i in inside if self._products[i])
        cheap = sum(self._work[i] for i in inside if not self._products[i])
        work = (0, cheap, sum(self._work[start:stop]))
        return Segment(start, stop, (everything, products, _bytes(inputs)), work, everything)

    def _loop_segment(self, index: int) -> Segment:
        eqn = self._trace.eqns[index]
        saved = [self._saved[index]] + [
            self._trace.saved_by(index, _function(self._trace, index, index + 1, keep))
            for keep in (Keep.PRODUCTS, Keep.INPUTS)
        ]
        everything, products, inputs = (_bytes(x.variables) + x.inner_bytes for x in saved)
        cheap = self._work[index] - sum(times * product_flops(x) for x, times, _ in nested(eqn))
        work = (0, cheap, self._work[index])
        rebuilt = everything // eqn.params["length"]
        return Segment(index, index + 1, (everything, products, inputs), work, rebuilt)


def _relieved(segments: list[Segment], allowance: float) -> list[Segment]:
    """Gives up the bytes that are cheapest to recompute, until the rest fit or nothing helps."""
    while segments and (peak := max(footprints := _footprints(segments))) > allowance:
        fullest = footprints.index(peak)
        options = [
            ((s.work[keep] - s.work[s.keep]) / freed, index, keep)
            for index, s in enumerate(segments[: fullest + 1])
            for keep in Keep
            if (freed := s.held[s.keep] - s.held[keep]) > 0
            and (index < fullest or s.rebuilt < s.held[Keep.ALL])
        ]
        if not options:
            break
        _, index, keep = min(options)
        segments[index] = dataclasses.replace(segments[index], keep=keep)
    return segments


def _footprints(segments: list[Segment]) -> list[int]:
    """The bytes held during each segment's backward pass."""
    before = itertools.accumulate((s.held[s.keep] for s in segments), initial=0)

    def own(s: Segment) -> int:
        whole_at_once = s.rebuilt == s.held[Keep.ALL]
        return s.held[Keep.ALL] if whole_at_once or not s.keep else s.held[s.keep] + s.rebuilt

    return [earlier + own(s) for earlier, s in zip(before, segments, strict=False)]


def _function(trace: Trace, start: int, stop: int, keep: Keep) -> Callable[..., Any]:
    policy = POLICIES[keep]
    if is_loop(trace.eqns[start]):
        return trace.loop(
            start, functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        )
    return jax.checkpoint(trace.stretch(start, stop), policy=policy)


def _is_product(primitive: Any, *_: Any, **params: Any) -> bool:
    if primitive in PRODUCTS:
        return True
    return any(has_products(body.eqns) for body in jaxprs_in_params(params))


_marked = jax.checkpoint_policies.save_only_these_names(context.KEPT)
POLICIES = {
    Keep.INPUTS: _marked,
    Keep.PRODUCTS: jax.checkpoint_policies.save_from_both_policies(_marked, _is_product),
}


def _work(eqn: Any) -> int:
    return sum(
        times * (product_flops(inner) or _FLOPS_PER_BYTE * _bytes(inner.outvars))
        for inner, times, _ in nested(eqn)
    )


def _bytes(values: Any) -> int:
    return sum(map(size_in_bytes, values))
