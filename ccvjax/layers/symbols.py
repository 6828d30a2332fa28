"""Symbols: the placeholders from which a graph model is built."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax

_ages = itertools.count()


class Symbol:
    """The future result of calling `function` on `inputs`, some of which are symbols."""

    # Makes NumPy leave `array + symbol` to the symbol.
    __array_ufunc__ = None

    def __init__(self, function: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.function = function
        self.inputs = inputs
        self.options = options
        self.dependencies: tuple[Symbol, ...] = ()
        self.age = next(_ages)

    def pipe(self, function: Callable[..., Any], *others: Any, **options: Any) -> "Symbol":
        """Applies any Linen module or function to this symbol and `others`."""
        return Symbol(function, (self, *others), options)

    def add_dependencies(self, *symbols: "Symbol") -> "Symbol":
        """Makes `symbols` part of the model and runs them first, with no data passed."""
        self.dependencies += tuple(symbols_in(symbols))
        return self

    def __getitem__(self, index: Any) -> "Symbol":
        return Operator(operator.getitem, (self, index), {})

    def __neg__(self) -> "Symbol":
        return Operator(operator.neg, (self,), {})

    def __add__(self, other: Any) -> "Symbol":
        return Operator(operator.add, (self, other), {})

    def __radd__(self, other: Any) -> "Symbol":
        return Operator(operator.add, (other, self), {})

    def __sub__(self, other: Any) -> "Symbol":
        return Operator(operator.sub, (self, other), {})

    def __rsub__(self, other: Any) -> "Symbol":
        return Operator(operator.sub, (other, self), {})

    def __mul__(self, other: Any) -> "Symbol":
        return Operator(operator.mul, (self, other), {})

    def __rmul__(self, other: Any) -> "Symbol":
        return Operator(operator.mul, (other, self), {})

    def __truediv__(self, other: Any) -> "Symbol":
        return Operator(operator.truediv, (self, other), {})

    def __rtruediv__(self, other: Any) -> "Symbol":
        return Operator(operator.truediv, (other, self), {})

    def __matmul__(self, other: Any) -> "Symbol":
        return Operator(operator.matmul, (self, other), {})

    def __rmatmul__(self, other: Any) -> "Symbol":
        return Operator(operator.matmul, (other, self), {})

    def __iter__(self) -> Any:
        raise TypeError("A symbol cannot be unpacked. Pick each output by index: s[0], s[1].")

    def __bool__(self) -> bool:
        raise TypeError("A symbol has no value yet. Branch inside a function given to s.pipe().")


class Operator(Symbol):
    """The result of `+ - * / @ []`, which needs no layer."""


class Input(Symbol):
    """A placeholder for one input of a graph `Model`."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(None, (), {})
        self.name = name


def symbols_in(tree: Any) -> list[Symbol]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Symbol)]
