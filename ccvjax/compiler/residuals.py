"""The forms in which a pullback's arrays wait for the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.struct
import jax


class Residuals(flax.struct.PyTreeNode):
    """Returned from `jit` or a conditional, an argument would be copied. This leaves them out."""

    saved: list[Any]
    # For each leaf of the pullback: an index into the known arrays, or None for the next saved one.
    sources: tuple[int | None, ...] = flax.struct.field(pytree_node=False)
    structure: Any = flax.struct.field(pytree_node=False)

    @classmethod
    def of(cls, pullback: Any, known: Sequence[Any]) -> "Residuals":
        positions = {id(x): index for index, x in enumerate(known)}
        leaves, structure = jax.tree.flatten(pullback)
        saved = [x for x in leaves if id(x) not in positions]
        return cls(saved, tuple(positions.get(id(x)) for x in leaves), structure)

    def pullback(self, known: Sequence[Any]) -> Any:
        saved = iter(self.saved)
        return self.structure.unflatten(
            next(saved) if i is None else known[i] for i in self.sources
        )


class Packed(flax.struct.PyTreeNode):
    """A saved array in a smaller form."""

    data: Any
    unpack: Callable[[Any], Any] = flax.struct.field(pytree_node=False)


def unpacked(tree: Any) -> Any:
    def is_packed(x: Any) -> bool:
        return isinstance(x, Packed)

    return jax.tree.map(lambda x: x.unpack(x.data) if is_packed(x) else x, tree, is_leaf=is_packed)
