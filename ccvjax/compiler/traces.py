"""A traced function as a list of equations: what each costs, and running any stretch of them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params, primitives

from ccvjax.ops.arrays import is_float

PRODUCTS = (primitives.dot_general_p, primitives.conv_general_dilated_p)
# A loop of traced length does not say how often it runs.
_GUESSED_TRIPS = 8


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


def product_flops(eqn: JaxprEqn) -> int:
    """Twice the multiplications of a matrix product or convolution, and 0 for anything else."""
    if eqn.primitive not in PRODUCTS:
        return 0
    right = eqn.invars[1].aval.shape
    if eqn.primitive is primitives.dot_general_p:
        depth = math.prod(right[axis] for axis in eqn.params["dimension_numbers"][0][1])
    else:
        depth = math.prod(right[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:])
    return 2 * depth * eqn.outvars[0].aval.size


def has_products(eqns: Iterable[JaxprEqn]) -> bool:
    return any(inner.primitive in PRODUCTS for eqn in eqns for inner, _, _ in nested(eqn))


@dataclasses.dataclass(frozen=True)
class Saved:
    """What the backward pass of some equations needs."""

    variables: frozenset[Var]
    # The bytes of the arrays that are neither their inputs nor their outputs.
    inner_bytes: int


class Trace:
    """`function(*args)`, without the equations that no result needs."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        self._jaxpr = closed.jaxpr
        self._results = jax.tree.structure(shapes)
        self.given: dict[Var, Any] = dict(zip(self._jaxpr.constvars, closed.consts, strict=True))
        self.given |= zip(self._jaxpr.invars, jax.tree.leaves(args), strict=True)

        self.last_use = dict.fromkeys(variables(self._jaxpr.outvars), math.inf)
        needed, live = set(self.last_use), []
        for eqn in reversed(self._jaxpr.eqns):
            if eqn.effects or needed.intersection(eqn.outvars):
                live.append(eqn)
                needed.update(variables(eqn.invars))
        self.eqns: list[JaxprEqn] = live[::-1]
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

    def outputs(self, start: int, stop: int) -> list[Var]:
        made = (v for eqn in self.eqns[start:stop] for v in eqn.outvars)
        return [v for v in made if self.last_use.get(v, -1) >= stop]

    def stretch(self, start: int, stop: int, eqns: Sequence[JaxprEqn] = ()) -> Callable[..., Any]:
        """The function from `inputs` to `outputs`. `eqns` stand in for the equations there."""
        part = self._jaxpr.replace(
            constvars=[],
            invars=self.inputs(start, stop),
            outvars=self.outputs(start, stop),
            eqns=list(eqns or self.eqns[start:stop]),
        )
        return lambda *values: jax.core.eval_jaxpr(part, [], *values)

    def run(self, stretches: Iterable[tuple[int, int, Callable[..., Any]]]) -> Any:
        """The traced function's result, from stretches that cover all its equations."""
        values = dict(self.given)
        for start, stop, function in stretches:
            results = function(*(values[v] for v in self.inputs(start, stop)))
            values.update(zip(self.outputs(start, stop), results, strict=True))
        return self._results.unflatten(
            values[v] if isinstance(v, Var) else jax.numpy.asarray(v.val, v.aval.dtype)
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
