"""A model's flow of data, for Graphviz."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from ccvjax import context
from ccvjax.compiler.reports import layer_name
from ccvjax.compiler.scopes import layer_finder
from ccvjax.compiler.steps import Steps
from ccvjax.compiler.traces import variables
from ccvjax.ops.arrays import describe
from ccvjax.training.state import State


def dot(steps: Steps, state: State) -> str:
    """A node for each innermost layer, and for each operation between them."""
    network = steps.network
    calls = network.survey.calls
    find = layer_finder(call.path for call in calls)
    containers = {a.path for a, b in itertools.pairwise(calls) if b.depth > a.depth}
    layers = {call.path: call for call in calls if call.path not in containers}
    nodes: dict[Any, str] = {}
    edges: dict[tuple[Any, Any], None] = {}
    # The node that each variable comes from. Parameters and constants come from none.
    sources: dict[Any, Any] = {}

    def add(node: Any, label: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        nodes.setdefault(node, label)
        edges.update({(sources[v], node): None for v in variables(inputs) if v in sources})
        sources.update(dict.fromkeys(outputs, node))

    def forward(given: Sequence[Any], to: Sequence[Any]) -> None:
        sources.update(
            {
                b: sources[a]
                for a, b in zip(given, to, strict=True)
                if variables([a]) and a in sources
            }
        )

    def walk(eqns: Sequence[JaxprEqn], outer: str) -> None:
        for eqn in eqns:
            scope = f"{outer}/{eqn.source_info.name_stack}"
            bodies = list(jaxprs_in_params(eqn.params))
            if call := layers.get(find(scope)):
                label = f"{layer_name(call.path)}\n{call.kind}\n{describe(call.outputs)}"
                add(call.path, label, eqn.invars, eqn.outvars)
            elif len(bodies) == 1 and len(bodies[0].invars) == len(eqn.invars):
                forward(eqn.invars, bodies[0].invars)
                walk(bodies[0].eqns, scope)
                forward(bodies[0].outvars, eqn.outvars)
            elif sources.keys() & set(variables(eqn.invars)):
                add(object(), eqn.primitive.name, eqn.invars, eqn.outvars)

    def run(inputs: Any, state: State) -> Any:
        with context.taking_notes(fuse=False):
            return steps.run(
                state.params, state.collections, inputs, state.key, True, state.collections
            )[0]

    jaxpr = jax.make_jaxpr(run)(network.specs, state).jaxpr
    for index, spec in enumerate(jax.tree.leaves(network.specs)):
        add(object(), f"input {index}\n{describe(spec)}", [], [jaxpr.invars[index]])
    walk(jaxpr.eqns, "")
    for index, output in enumerate(jaxpr.outvars):
        add(object(), f"output {index}\n{describe(output.aval)}", [output], [])

    ids = {node: f"n{index}" for index, node in enumerate(nodes)}
    lines = [f'{ids[node]} [label="{_escaped(label)}"];' for node, label in nodes.items()]
    lines += [f"{ids[a]} -> {ids[b]};" for a, b in edges if a != b]
    return "digraph model {\n  " + "\n  ".join(["node [shape=box];", *lines]) + "\n}\n"


def _escaped(label: str) -> str:
    return label.translate(str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"}))
