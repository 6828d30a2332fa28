"""Graph models."""

import dataclasses
import graphlib
import heapq
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax

from ccvjax.layers.containers import Container, as_module, call, spread
from ccvjax.layers.symbols import Input, Operator, Symbol, symbols_in

__all__ = ["Model"]


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a value: the model's inputs come first, then the result of each node."""

    index: int


@dataclasses.dataclass(frozen=True)
class Node:
    # An index into the model's layers, or an operator.
    function: int | Callable[..., Any]
    inputs: tuple[Any, ...]
    options: dict[str, Any]
    dependencies: tuple[Slot, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The wiring of a model. It holds no layer, so copies of the model can share it."""

    input_count: int
    nodes: tuple[Node, ...]
    outputs: Any


class Model(Container):
    """The graph of layers between `inputs` and `outputs`, which are symbols or lists of them.

    Layers run, and unnamed ones are numbered, in the order in which they were applied. A layer
    that returns several arrays passes them all on; `symbol[i]` picks one.
    """

    inputs: Any
    outputs: Any
    _: dataclasses.KW_ONLY
    layers: Sequence[nn.Module] = ()
    graph: Any = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.graph is None:
            self.graph, self.layers = _wire(self.inputs, self.outputs)
            self.inputs = self.outputs = None
        super().__post_init__()

    def forward(self, *inputs: Any) -> Any:
        count = self.graph.input_count
        if len(inputs) == 1 < count and isinstance(inputs[0], list | tuple):
            inputs = tuple(inputs[0])
        if len(inputs) != count:
            raise ValueError(f"The model has {count} inputs, but {len(inputs)} came.")
        values = list(inputs)

        def fill(tree: Any) -> Any:
            return jax.tree.map(lambda x: values[x.index] if isinstance(x, Slot) else x, tree)

        for node in self.graph.nodes:
            if callable(node.function):
                values.append(node.function(*fill(node.inputs)))
                continue
            layer = self.layers[node.function]
            arguments: list[Any] = []
            for x in node.inputs:
                is_result = isinstance(x, Slot) and x.index >= count
                arguments += spread(fill(x), layer) if is_result else [fill(x)]
            values.append(call(layer, *arguments, **fill(node.options)))
        return fill(self.graph.outputs)


def _wire(inputs: Any, outputs: Any) -> tuple[Graph, tuple[nn.Module, ...]]:
    inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not all(isinstance(x, Input) for x in inputs) or len(set(inputs)) < len(inputs):
        raise ValueError(f"Model needs inputs to be distinct cx.Input() symbols, got {inputs!r}.")
    if not symbols_in(outputs) or symbols_in(outputs) != jax.tree.leaves(outputs):
        raise ValueError(f"Model needs outputs to be a symbol or a list of them, got {outputs!r}.")

    applied = [symbol for symbol in _in_order(symbols_in(outputs)) if symbol not in inputs]
    if any(isinstance(symbol, Input) for symbol in applied):
        raise ValueError("The outputs depend on a cx.Input() that is not among the Model's inputs.")
    slots = {symbol: Slot(index) for index, symbol in enumerate([*inputs, *applied])}

    def as_slots(tree: Any) -> Any:
        return jax.tree.map(lambda x: slots[x] if isinstance(x, Symbol) else x, tree)

    layers: list[nn.Module] = []
    nodes = []
    for symbol in applied:
        function: Any = len(layers)
        if isinstance(symbol, Operator):
            function = symbol.function
        else:
            layers.append(as_module(symbol.function))
        wiring = as_slots((symbol.inputs, symbol.options, symbol.dependencies))
        nodes.append(Node(function, *wiring))
    return Graph(len(inputs), tuple(nodes), as_slots(outputs)), tuple(layers)


def _in_order(outputs: list[Symbol]) -> list[Symbol]:
    """Every symbol that the outputs need, oldest first as far as dependencies allow."""
    needs: dict[Symbol, list[Symbol]] = {}
    unseen = list(outputs)
    while unseen:
        if (symbol := unseen.pop()) not in needs:
            needs[symbol] = symbols_in((symbol.inputs, symbol.options, symbol.dependencies))
            unseen += needs[symbol]
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        raise ValueError("add_dependencies made a layer depend on its own result.") from None
    ready: list[tuple[int, Symbol]] = []
    order = []
    while sorter.is_active():
        for symbol in sorter.get_ready():
            heapq.heappush(ready, (symbol.age, symbol))
        order.append(heapq.heappop(ready)[1])
        sorter.done(order[-1])
    return order
