"""Many copies of one block, compiled once."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ccvjax.layers.containers import Container, as_module, call
from ccvjax.ops.arrays import describe

__all__ = ["Repeat"]


class _NeedsWiderCarry(Exception):
    """Carries the block's output types out of a scan that began with narrower ones."""


class Repeat(Container):
    """Runs `n` independent copies of `block`, whose variables are stacked on a leading axis.

    The first input passes from copy to copy and must keep its shape. The others go to every copy.
    With `checkpoint=True`, each copy is recomputed on its own.
    """

    block: Any
    n: int

    recomputes_as_a_whole = False

    def __post_init__(self) -> None:
        self.block = as_module(self.block)
        super().__post_init__()

    def check(self) -> None:
        self.require_positive("n")

    def forward(self, x: Any, *shared: Any, **options: Any) -> Any:
        try:
            return self._scan(x, shared, options)
        except _NeedsWiderCarry as wider:
            return self._scan(_converted(x, wider.args[0]), shared, options)

    @nn.nowrap
    def _scan(self, x: Any, shared: tuple[Any, ...], options: dict[str, Any]) -> Any:
        output_types = []

        def one_copy(repeat: Repeat, x: Any) -> tuple[Any, None]:
            y = repeat.checkpointed(lambda r, x: call(r.block, x, *shared, **options), x)
            if jax.tree.map(jnp.shape, y) != jax.tree.map(jnp.shape, x):
                raise ValueError(f"The block must keep its input's shape, but gave {describe(y)}.")
            output_types.append(_types(y))
            carried = jax.tree.map(jnp.promote_types, _types(x), _types(y))
            if carried != _types(x):
                raise _NeedsWiderCarry(carried)
            return _converted(y, carried), None

        y, _ = nn.scan(
            one_copy,
            variable_axes={True: 0},
            split_rngs={True: True},
            length=self.n,
            metadata_params={nn.PARTITION_NAME: None},
            check_constancy_invariants=False,
        )(self, x)
        return _converted(y, output_types[-1])


def _types(tree: Any) -> Any:
    return jax.tree.map(jnp.result_type, tree)


def _converted(tree: Any, types: Any) -> Any:
    return jax.tree.map(jnp.asarray, tree, types)
