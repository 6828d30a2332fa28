"""Gives mkdocstrings the arguments of classes that declare fields, and the inputs of layers."""

import dataclasses
import inspect
from typing import Any

import griffe

import ccvjax as cx

# The keywords of every layer, and the two that `Model` fills in itself.
_UNLISTED = ("dtype", "trainable", "checkpoint", "on_notify", "layers", "graph")


class ModuleSignatures(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        actual = griffe.dynamic_import(cls.path)
        if actual is cx.Program:  # Only `compile` makes one.
            cls.del_member("__init__")
        elif dataclasses.is_dataclass(actual) or hasattr(actual, "_fields"):
            parameters = griffe.Parameters(griffe.Parameter("self"), *_arguments(actual))
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
        if cx.Layer in actual.__mro__[1:] and cls.docstring:
            cls.docstring.value += f"\n\nInputs: `{_inputs(actual)}`"


def _arguments(cls: type) -> list[griffe.Parameter]:
    arguments = list(inspect.signature(cls).parameters.values())
    if issubclass(cls, cx.Layer):
        arguments = [x for x in arguments if x.name not in ("parent", "name")]
    if cx.Layer in cls.__mro__[1:]:
        arguments = [x for x in arguments if not (x.name in _UNLISTED and x.kind is x.KEYWORD_ONLY)]
    kinds = griffe.ParameterKind
    return [
        griffe.Parameter(x.name, kind=kinds[x.kind.name.lower()], default=_default(x))
        for x in arguments
    ]


def _default(parameter: inspect.Parameter) -> str | None:
    if parameter.default is parameter.empty:
        return None
    return getattr(parameter.default, "__name__", None) or repr(parameter.default)


def _inputs(layer: type[cx.Layer]) -> inspect.Signature:
    _, *inputs = inspect.signature(layer.forward).parameters.values()
    return inspect.Signature([x.replace(annotation=x.empty) for x in inputs])
