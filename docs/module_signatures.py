"""Gives mkdocstrings the arguments and inputs of Linen modules, which declare no `__init__`."""

import inspect
from typing import Any

import flax.linen as nn
import griffe

import ccvjax as cx

# Linen's own, those of every layer, and the two that `Model` fills in itself.
_UNLISTED = {"parent", "name", "dtype", "trainable", "checkpoint", "on_notify", "layers", "graph"}


class ModuleSignatures(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        module = griffe.dynamic_import(cls.path)
        if not issubclass(module, nn.Module) or module is cx.Layer:
            return
        parameters = griffe.Parameters(griffe.Parameter("self"), *_arguments(module))
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
        if cls.docstring:
            call = module.forward if issubclass(module, cx.Layer) else module.__call__
            cls.docstring.value = f"Called on `{_inputs(call)}`.\n\n{cls.docstring.value}"


def _arguments(module: type) -> list[griffe.Parameter]:
    return [
        griffe.Parameter(
            x.name, kind=griffe.ParameterKind[x.kind.name.lower()], default=_default(x)
        )
        for x in inspect.signature(module).parameters.values()
        if x.name not in _UNLISTED or not (x.kind is x.KEYWORD_ONLY or x.name in ("parent", "name"))
    ]


def _default(parameter: inspect.Parameter) -> str | None:
    if parameter.default is parameter.empty:
        return None
    return getattr(parameter.default, "__name__", None) or repr(parameter.default)


def _inputs(call: Any) -> inspect.Signature:
    _, *inputs = inspect.signature(call).parameters.values()
    return inspect.Signature([x.replace(annotation=x.empty) for x in inputs])
