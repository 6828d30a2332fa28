"""The order in which ccv builds a graph, on which the numbers in its ids depend."""

import collections
import operator
from collections.abc import Collection, Iterator
from typing import Any

import jax

from ccvjax.layers.graph import Graph, Slot

# For each node, by its index, the nodes that it reads in argument order, then those it waits for.
Edges = dict[int, list[int]]
SUM, FUNCTION = "sum", "function"


def build_order(graph: Graph) -> list[int]:
    return _ordered(*_wiring(graph))


def other_orders(graph: Graph, functions: Collection[int]) -> Iterator[tuple[str, list[int]]]:
    """The orders of other ccv graphs that this one may stand for, each with the reason.

    `a + b + c` may be one `sum` or two. One of the `functions` may be more than one layer, and
    may take its arguments in another order.
    """
    edges, outputs = _wiring(graph)
    readers = collections.Counter(node for sources in edges.values() for node in sources)
    sums = [node for node in edges if graph.nodes[node].function is operator.add]
    inner = [
        (node, term)
        for node in sums
        for term in edges[node]
        if term in sums and readers[term] == 1 and term not in outputs
    ]
    for merges in [inner, *([merge] for merge in inner)]:
        merged = dict(edges)
        for node, term in merges:
            at = merged[node].index(term)
            merged[node] = merged[node][:at] + merged.pop(term) + merged[node][at + 1 :]
        yield SUM, _ordered(merged, outputs)
    for node in functions:
        for variant in ({node: [-1], -1: edges[node]}, {node: edges[node][::-1]}):
            yield FUNCTION, [x for x in _ordered(edges | variant, outputs) if x >= 0]


def _wiring(graph: Graph) -> tuple[Edges, list[int]]:
    def nodes_in(tree: Any) -> list[int]:
        slots = [x.index for x in jax.tree.leaves(tree) if isinstance(x, Slot)]
        return [index - graph.input_count for index in slots if index >= graph.input_count]

    edges = {
        index: nodes_in((node.inputs, node.options, node.dependencies))
        for index, node in enumerate(graph.nodes)
    }
    return edges, nodes_in(graph.outputs)


def _ordered(edges: Edges, outputs: list[int]) -> list[int]:
    """Breadth first from the last output, taking a node once all its readers are in; reversed."""
    unseen = collections.Counter(node for sources in edges.values() for node in sources)
    queue = [node for node in dict.fromkeys(reversed(outputs)) if not unseen[node]]
    for node in queue:
        for source in edges[node]:
            unseen[source] -= 1
            if not unseen[source]:
                queue.append(source)
    return queue[::-1]
