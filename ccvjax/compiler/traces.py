"""A traced function as a list of equations: what each costs, and running any stretch of them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun, jaxprs_in_params, primitives

from ccvjax.ops.arrays import is_float

PRODUCTS = (primitives.dot_general_p, primitives.conv_general_dilated_p)
# A loop of traced length does not say how often it runs.
_GUESSED_TRIPS = 8

# Each stands in for the equations from `start` up to `stop`: (start, stop, function), in order.
Stretches = Iterable[tuple[int, int, Callable[..., Any]]]


def size_in_bytes(value: Any) -> int:
    aval = getattr(value, "aval", value)
    return aval.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def variables(atoms: Iterable[Any]) -> list[Var]:
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def nested(eqn: JaxprEqn, times: int = 1, scope: str = "") -> Iterator[tuple[JaxprEqn, int, str]]:
    """The innermost equations of `eqn`, each with how often it runs and its named scopes."""
    scope = f"{scope}/{eqn.source_info.name_stack}"
    bodies = list(jaxprs_in_params(eqn.params))
    if not bodies or eqn.primitive.name.startswith(("scatter", "reduce", "pallas")):
        yield eqn, times, scope
        return
    if eqn.primitive is primitives.scan_p:
        times *= eqn.params["length"]
    elif eqn.primitive is primitives.while_p:
        times *= _GUESSED_TRIPS
    elif eqn.primitive is primitives.cond_p:
        bodies = [max(bodies, key=lambda body: len(body.eqns))]
    for body in bodies:
        for inner in body.eqns:
            yield from nested(inner, times, scope)


def product_flops(eqn: Any) -> int:
    """Twice the multiplications of a matrix product or convolution, and 0 for anything else."""
    if eqn.primitive not in PRODUCTS:
        return 0
    right = eqn.invars[1].aval.shape
    if eqn.primitive is primitives.dot_general_p:
        depth = math.prod(right[axis] for axis in eqn.params["dimension_numbers"][0][1])
    else:
        depth = math.prod(right[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:])
    return 2 * depth * eqn.outvars[0].aval.size


def is_loop(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.scan_p and eqn.params["length"] > 1


def has_products(eqns: Iterable[JaxprEqn]) -> bool:
    return any(inner.primitive in PRODUCTS for eqn in eqns for inner, _, _ in nested(eqn))


def _makes_keys(eqn: JaxprEqn) -> bool:
    """Whether all results are keys, or the few integers that keys are made from."""
    return not eqn.effects and all(
        not is_float(v.aval) and size_in_bytes(v) <= 4096 for v in eqn.outvars
    )


@dataclasses.dataclass(frozen=True)
class Saved:
    """What the backward pass of some equations needs."""

    variables: frozenset[Var]
    # The bytes of the arrays that are neither their inputs nor their outputs.
    inner_bytes: int


class Trace:
    """`function(*args)`, without the equations that no result needs."""

    def __init__(self, function: Callable[..., Any], *args: Any, is_outermost: bool = True) -> None:
        self.is_outermost = is_outermost
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        self._jaxpr = closed.jaxpr
        self._results: Any = jax.tree.structure(shapes)
        self.given: dict[Var, Any] = dict(zip(self._jaxpr.constvars, closed.consts, strict=True))
        self.given |= zip(self._jaxpr.invars, jax.tree.leaves(args), strict=True)

        self.last_use = dict.fromkeys(variables(self._jaxpr.outvars), math.inf)
        needed, live = set(self.last_use), []
        for eqn in reversed(self._jaxpr.eqns):
            if eqn.effects or needed.intersection(eqn.outvars):
                live.append(eqn)
                needed.update(variables(eqn.invars))
        self.eqns: list[Any] = []
        for eqn in reversed(live):
            if _makes_keys(eqn) and self.given.keys() >= set(inputs := variables(eqn.invars)):
                # A key that left a custom gradient would get a tangent, which JAX cannot pass on.
                values = self._function_of([eqn], inputs, eqn.outvars)(*map(self.given.get, inputs))
                self.given.update(zip(eqn.outvars, values, strict=True))
            else:
                self.eqns.append(eqn)
        for index in reversed(range(len(self.eqns))):
            for variable in variables(self.eqns[index].invars):
                self.last_use.setdefault(variable, index)

        self._differentiated = {v for v in self._jaxpr.invars if is_float(v.aval)}
        for eqn in self.eqns:
            if self._differentiated.intersection(variables(eqn.invars)):
                self._differentiated.update(v for v in eqn.outvars if is_float(v.aval))

    def inputs(self, start: int, stop: int) -> list[Var]:
        eqns = self.eqns[start:stop]
        made = {v for eqn in eqns for v in eqn.outvars}
        return [v for v in variables(x for eqn in eqns for x in eqn.invars) if v not in made]

    def active(self, start: int, stop: int) -> list[bool]:
        """Which of the `inputs` have a gradient."""
        return [v in self._differentiated for v in self.inputs(start, stop)]

    def is_held_anyway(self, variable: Var) -> bool:
        """Whether it is a parameter or an input, and not an activation or the carry of a loop."""
        carried = not self.is_outermost and variable.aval in [v.aval for v in self._jaxpr.outvars]
        return variable in self.given and not carried

    @functools.cached_property
    def crossing(self) -> list[int]:
        """The bytes that cross a cut after each equation."""
        changes = [0] * (len(self.eqns) + 1)
        for index, eqn in enumerate(self.eqns):
            for v in eqn.outvars:
                changes[index] += size_in_bytes(v)
                changes[int(min(self.last_use.get(v, index), len(self.eqns)))] -= size_in_bytes(v)
        return list(itertools.accumulate(changes))

    def outputs(self, start: int, stop: int) -> list[Var]:
        made = (v for eqn in self.eqns[start:stop] for v in eqn.outvars)
        return [v for v in made if self.last_use.get(v, -1) >= stop]

    def stretch(self, start: int, stop: int, eqns: Sequence[JaxprEqn] = ()) -> Callable[..., Any]:
        """The function from `inputs` to `outputs`. `eqns` stand in for the equations there."""
        ends = self.inputs(start, stop), self.outputs(start, stop)
        return self._function_of(eqns or self.eqns[start:stop], *ends)

    def _function_of(
        self, eqns: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: Sequence[Var]
    ) -> Callable[..., Any]:
        part = self._jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=list(eqns))
        return lambda *values: jax.core.eval_jaxpr(part, [], *values)

    def loop(self, index: int, wrap: Callable[..., Any]) -> Callable[..., Any]:
        """The loop at `index`, with `wrap(body)` for its body."""
        eqn = self.eqns[index]
        body = eqn.params["jaxpr"]
        params = {**eqn.params, "jaxpr": jax.make_jaxpr(wrap(jaxpr_as_fun(body)))(*body.in_avals)}
        return self.stretch(index, index + 1, [eqn.replace(params=params)])

    def run(self, stretches: Stretches) -> Any:
        """The traced function's result, with some of its equations replaced."""
        values = dict(self.given)

        def run(start: int, stop: int, function: Callable[..., Any]) -> None:
            results = function(*(values[v] for v in self.inputs(start, stop)))
            values.update(zip(self.outputs(start, stop), results, strict=True))

        done = 0
        for start, stop, function in stretches:
            run(done, start, self.stretch(done, start))
            run(start, done := stop, function)
        run(done, len(self.eqns), self.stretch(done, len(self.eqns)))
        return self._results.unflatten(
            values[v] if isinstance(v, Var) else jax.numpy.asarray(v.val, v.aval.dtype)  # type: ignore[attr-defined]
            for v in self._jaxpr.outvars
        )

    @functools.cached_property
    def saved(self) -> list[Saved]:
        return [self.saved_by(index) for index in range(len(self.eqns))]

    def saved_bytes(self) -> list[int]:
        """What each equation saves for the backward pass that no earlier one has."""
        sizes, seen = [], set[Var]()
        for saved in self.saved:
            sizes.append(sum(map(size_in_bytes, saved.variables - seen)) + saved.inner_bytes)
            seen |= saved.variables
        return sizes

    def saved_by(self, index: int, function: Callable[..., Any] | None = None) -> Saved:
        """What one equation, or a `function` in its place, saves for the backward pass."""
        inputs, run = self.inputs(index, index + 1), function or self.stretch(index, index + 1)
        active = [v for v in inputs if v in self._differentiated]
        if not active:
            return Saved(frozenset(), 0)
        found = []

        def look(*arrays: Any) -> None:
            values = dict(zip(inputs, arrays, strict=True))

            def of_active(*changed: Any) -> Any:
                return run(*(values | dict(zip(active, changed, strict=True))).values())

            results, pullback = jax.vjp(of_active, *(values[v] for v in active))
            values.update(zip(self.outputs(index, index + 1), results, strict=True))
            named = {id(array): v for v, array in values.items()}
            residuals = {id(x): x for x in jax.tree.leaves(pullback)}
            own = frozenset(named[key] for key in residuals if key in named).difference(self.given)
            inner = sum(size_in_bytes(x) for key, x in residuals.items() if key not in named)
            found.append(Saved(own, inner))

        jax.make_jaxpr(look)(*(v.aval for v in inputs))
        return found[0]


def rewritten(
    function: Callable[..., Any], replace: Callable[[Trace], Stretches], is_outermost: bool = True
) -> Callable[..., Any]:
    """`function` with the stretches that `replace` gives, in the bodies of its loops too."""

    def run(*args: Any) -> Any:
        trace = Trace(function, *args, is_outermost=is_outermost)
        stretches = list(replace(trace))
        replaced = {index for start, stop, _ in stretches for index in range(start, stop)}
        stretches += [
            (index, index + 1, trace.loop(index, lambda body: rewritten(body, replace, False)))
            for index, eqn in enumerate(trace.eqns)
            if is_loop(eqn) and index not in replaced
        ]
        return trace.run(sorted(stretches, key=lambda stretch: stretch[0]))

    return run
