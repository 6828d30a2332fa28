"""Everything that reaches into Linen's private parts."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax.linen import module as linen_module


def running_module() -> nn.Module | None:
    """The innermost module whose method is running."""
    return linen_module._context.module_stack[-1]


def inside_another_model(module: nn.Module | None = None) -> bool:
    """Whether the running modules, and then `module`, include a second `apply` within the first."""
    stack = itertools.takewhile(
        lambda m: m is not None, reversed(linen_module._context.module_stack)
    )
    bound = [m for m in [*reversed(list(stack)), module] if m is not None and m.scope]
    # A lifted transformation also enters its module again, as one of its class on the same path.
    return any(
        not b.path and a.scope is not b.scope and (a.path or type(a) is not type(b))
        for a, b in itertools.pairwise(bound)
    )


@contextlib.contextmanager
def unbound_construction() -> Iterator[None]:
    """Modules made inside belong to no parent, as at the top level of a program."""
    linen_module._context.module_stack.append(None)
    try:
        yield
    finally:
        linen_module._context.module_stack.pop()


def identity(module: nn.Module) -> int:
    """What tells one module object from an equal one. It grows in order of construction."""
    return module._id.id


def modules_in(module: nn.Module) -> Iterator[nn.Module]:
    """`module` and all those that its fields hold, at any depth."""
    yield module
    names = [field.name for field in dataclasses.fields(module) if field.name != "parent"]
    for leaf in jax.tree.leaves([getattr(module, name, None) for name in names]):
        if isinstance(leaf, nn.Module):
            yield from modules_in(leaf)


def bound_copy(module: nn.Module, parent: nn.Module) -> nn.Module:
    """A copy of an unbound module as a child of `parent`, with its inner sharing kept."""
    return module.clone(parent=parent, _deep_clone=True)


class Adopting(nn.Module):
    """A module that names the children in its `layers` or `block` field by class and count.

    A name given twice is numbered from its second use: `fc`, `fc_1`.
    """

    preserve_adopted_names = True

    @nn.nowrap
    def _register_submodules(self, name: str, val: Any) -> None:
        if name == "layers":
            object.__setattr__(self, name, self._adopt(val))
        elif name == "block":
            object.__setattr__(self, name, self._adopt([val])[0])
        else:
            super()._register_submodules(name, val)

    @nn.nowrap
    def _adopt(self, layers: Sequence[nn.Module]) -> tuple[nn.Module, ...]:
        given = {layer.name for layer in layers}
        taken: set[str | None] = set()
        adopted: dict[int, nn.Module] = {}
        counts: dict[str, int] = {}

        def free_name(layer: nn.Module) -> str:
            if layer.name is not None and layer.name not in taken:
                return layer.name
            stem = layer.name or type(layer).__name__
            for count in itertools.count(counts.get(stem, int(layer.name is not None))):
                if (name := f"{stem}_{count}") not in given and name not in taken:
                    break
            counts[stem] = count
            return name

        for layer in layers:
            if id(layer) not in adopted:
                named = layer if layer.scope is not None else _renamed(layer, free_name(layer))
                super()._register_submodules("_adopted", named)
                child = adopted[id(layer)] = self.__dict__.pop("_adopted")
                # A layer that another container holds already keeps the path that it got there.
                if child.parent is self:
                    taken.add(child.name)
        return tuple(adopted[id(layer)] for layer in layers)


def _renamed(module: nn.Module, name: str) -> nn.Module:
    copy = module.clone(name=name, parent=None)
    # Linen shares weights by this id, and a clone gets a new one.
    object.__setattr__(copy, "_id", module._id)
    return copy
