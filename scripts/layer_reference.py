"""Writes docs/layers.md from the docstrings. Run it as `python -m scripts.layer_reference`."""

import inspect
from pathlib import Path
from types import ModuleType
from typing import Any

import ccvjax as cx

PAGE = Path(__file__).parent.parent / "docs" / "layers.md"
SECTIONS = {"Layers": cx.layers, "Ops": cx.ops, "Losses": cx.losses, "Optimizers": cx.optimizers}
INTRODUCTION = """\
# Layer reference

<!-- Generated from the docstrings by `python -m scripts.layer_reference`. Edit those, not this. -->

Layers are in `ccvjax.layers`, the functions that they call in `ccvjax.ops`, and the rest in
`ccvjax.losses` and `ccvjax.optimizers`. [From ccv](from-ccv.md) maps ccv's names to these.

Every layer is a Linen module, and takes these keywords besides those listed with it. `dtype`,
`trainable` and `checkpoint` default to None, which inherits from the enclosing layer.

| Keyword | Meaning |
|---|---|
| `name` | its step in parameter paths, by default its class and a count (`Dense_0`) |
| `dtype` | the compute type; parameters keep their own |
| `trainable` | False freezes its parameters |
| `checkpoint` | True recomputes its activations in the backward pass |
| `on_notify` | a hook `(layer, tag, payload)` that `model.notify(tag, payload)` calls |
"""
# Those of every layer, and the two that `Model` fills in itself.
UNLISTED_KEYWORDS = ("dtype", "trainable", "checkpoint", "on_notify", "layers", "graph")


class Shown(str):
    """A default value that prints as it is written in code."""

    __repr__ = str.__str__


def signature(function: Any, hidden: tuple[str, ...] = ()) -> str:
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        is_hidden = parameter.name in hidden and parameter.kind is parameter.KEYWORD_ONLY
        if is_hidden or parameter.name in ("self", "parent", "name"):
            continue
        if isinstance(default, str):
            default = Shown(f'"{default}"')
        elif inspect.isclass(default) and default is not parameter.empty:
            default = Shown(default.__name__)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def entry(module: ModuleType, name: str) -> str:
    member = getattr(module, name)
    if inspect.isclass(member) and issubclass(member, cx.Layer):
        arguments, inputs = signature(member, UNLISTED_KEYWORDS), signature(member.forward)
        usage = f"`{name}{arguments}`, called on `{inputs}`"
    else:
        usage = f"`{module.__name__.rpartition('.')[2]}.{name}{signature(member)}`"
    return f"### {name}\n\n{usage}\n\n{inspect.cleandoc(member.__doc__)}\n"


def render() -> str:
    parts = [INTRODUCTION]
    for title, module in SECTIONS.items():
        names = sorted(module.__all__, key=str.lower)
        parts += [f"## {title}\n", ", ".join(f"`{name}`" for name in names) + "\n"]
        parts += [entry(module, name) for name in names]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
