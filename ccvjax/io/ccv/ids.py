"""Derives the ids that ccv gives a model's tensors, from its structure and its given names.

Paths cannot serve: they number layers by class and in order of application, where ccv counts all
kinds together, in its own build order, and every application of a shared layer.
"""

import collections
import dataclasses
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn

from ccvjax import layers
from ccvjax.io.ccv.layouts import STATE, Row, rows_of, takes_a_number
from ccvjax.io.ccv.order import build_order, other_orders
from ccvjax.io.structure import Structure
from ccvjax.layers.base import Layer
from ccvjax.layers.containers import Method, as_module
from ccvjax.layers.graph import Node
from ccvjax.layers.linen import modules_in, unbound_construction

_LONGEST_NAME = 63

# A parameter has one id, and state has one for each application. None is an id that is unknown.
Ids = dict[Row, list[str | None]]


@dataclasses.dataclass(eq=False)
class Application:
    """One use of a layer or container, with its children in build order."""

    name: str | None
    rows: list[Row] = dataclasses.field(default_factory=list)
    numbered: bool = False
    # It holds weights, but what it would be in ccv cannot be seen.
    opaque: bool = False
    children: list["Application"] = dataclasses.field(default_factory=list)
    # Other orders that the children may have had in ccv, and why.
    doubts: dict[tuple["Application", ...], str] = dataclasses.field(default_factory=dict)

    def walk(self) -> Iterator["Application"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def counts(self) -> bool:
        return any(x.name or x.numbered or x.opaque for x in self.walk())


def applications(structure: Structure, leaves: Mapping[str, Any]) -> Application:
    if structure.model is None:
        return Application(None)
    return _Walk(structure, leaves).visit(structure.model, structure.model.bind({}), (), ())


def ids_of(root: Application, reordered: Mapping[Application, Any] | None = None) -> Ids:
    """`reordered` gives some graphs' children in another order."""
    ids: Ids = {}

    def visit(node: Application, scopes: list[str] | None, bank: collections.Counter[Any]) -> None:
        if node.name or node.numbered:
            name = (node.name or "").encode()[:_LONGEST_NAME].decode(errors="ignore")
            scope = f"{name}-{bank[name]}" if name else str(bank[name])
            scopes = None if scopes is None or bank[None] else [*scopes, scope]
            bank[name] += 1
            bank = collections.Counter()
        # Nobody knows how many numbers it took, so all that follow in this scope are unknown.
        bank[None] += node.opaque
        counts: collections.Counter[str] = collections.Counter()
        for row in node.rows:
            if row.letter == STATE or row not in ids:
                id_ = scopes and "-".join([row.letter, *scopes, str(counts[row.letter])])
                ids.setdefault(row, []).append(id_ or None)
                counts[row.letter] += 1
        for child in (reordered or {}).get(node, node.children):
            visit(child, scopes, bank)

    visit(root, [], collections.Counter())
    return ids


def other_readings(root: Application) -> Iterator[tuple[str, Ids]]:
    """The ids under each other ccv graph that the model may stand for, with the reason."""
    for node in root.walk():
        for children, reason in node.doubts.items():
            yield reason, ids_of(root, {node: children})


class _Walk:
    """Goes through the model as written, which has the names, beside its bound copy with paths."""

    def __init__(self, structure: Structure, leaves: Mapping[str, Any]) -> None:
        self._structure, self._leaves = structure, leaves
        paths = [name.split("/")[1:] for name in leaves]
        self._holders = {"/".join(path[:end]) for path in paths for end in range(len(path))}

    def visit(
        self, layer: Any, bound: Any, prefix: tuple[str, ...], index: tuple[int, ...]
    ) -> Application:
        path = "/".join(prefix + bound.path)
        node = Application(layer.name)
        inputs = getattr(self._structure.layers.get(path), "inputs", None)
        forward = getattr(type(layer), "forward", None)
        if takes_a_number(layer):
            rank = getattr(inputs[0], "ndim", None) if inputs else None
            node.numbered, node.rows = True, rows_of(layer, path, index, self._leaves, rank)
        elif forward is layers.Sequential.forward:
            pairs = zip(layer.layers, bound.layers, strict=True)
            node.children = [self.visit(*pair, prefix, index) for pair in pairs]
        elif forward is layers.Model.forward:
            pairs = zip(layer.layers, bound.layers, strict=True)
            _arrange(node, layer, [self.visit(*pair, prefix, index) for pair in pairs])
        elif forward is layers.Repeat.forward:
            copies = [(*index, copy) for copy in range(layer.n)]
            node.children = [self.visit(layer.block, bound.block, prefix, at) for at in copies]
        elif forward is layers.Dynamic.forward and inputs is not None:
            with unbound_construction():
                built = as_module(layer.build(*inputs))
            inside = (*prefix, *bound.path, built.name or f"{type(built).__name__}_0")
            node.children = [self.visit(built, built.bind({}), inside, index)]
        elif not _only_ties_weights(layer):
            node.opaque = path in self._holders or any(map(takes_a_number, modules_in(layer)))
        return node


def _only_ties_weights(layer: nn.Module) -> bool:
    """ccv ties with a selector, which is no application of the weights' owner."""
    return isinstance(layer, Method) and layer.method in ("attend", "parameter")


def _arrange(node: Application, model: layers.Model, children: list[Application]) -> None:
    applied = {at: x.function for at, x in enumerate(model.graph.nodes) if not callable(x.function)}
    counted = {at: children[layer] for at, layer in applied.items() if children[layer].counts()}
    functions = [at for at, layer in applied.items() if _is_foreign(model.layers[layer])]
    functions += [at for at, x in enumerate(model.graph.nodes) if _is_slice(x)]
    node.children = [counted[at] for at in build_order(model.graph) if at in counted]
    for reason, order in other_orders(model.graph, functions):
        if (other := [counted[at] for at in order if at in counted]) != node.children:
            node.doubts.setdefault(tuple(other), reason)


def _is_slice(node: Node) -> bool:
    """`symbol[0]` is ccv's `extract`, but it has no one layer for every other index."""
    return node.function is operator.getitem and not isinstance(node.inputs[1], int)


def _is_foreign(layer: nn.Module) -> bool:
    return isinstance(layer, layers.Lambda) or not isinstance(layer, Layer)
