"""Layers that pick or add up rows by index."""

from typing import ClassVar

from jaxtyping import Array, Int

from ccvjax.layers.base import Layer
from ccvjax.ops.gather import index_select, scatter_add
from ccvjax.ops.top_k import partition

__all__ = ["IndexSelect", "Partition", "ScatterAdd"]


class IndexSelect(Layer):
    """`(table, indices)` → `table[indices]`. See `ops.index_select`: float indices interpolate."""

    # Float indices would lose their whole part in 16 bits.
    converts_inputs: ClassVar[bool] = False

    def forward(self, table: Array, indices: Array) -> Array:
        return index_select(table if self.dtype is None else table.astype(self.dtype), indices)


class Partition(Layer):
    """The `kth` smallest or largest values along `axis`, and their indices. See `ops.partition`.

    ccv calls the axis `along_axis`, and has no gradient.
    """

    kth: int
    axis: int = -1
    descending: bool = False

    def check(self) -> None:
        self.require_positive("kth")
        self.require(isinstance(self.axis, int), "axis", "an integer")

    def forward(self, x: Array) -> tuple[Array, Int[Array, "*shape"]]:
        return partition(x, self.kth, self.axis, self.descending)


class ScatterAdd(Layer):
    """`(x, indices)` → `bincount` rows, with `y[indices[i]] += x[i]`. See `ops.scatter_add`.

    `count_per_output` is ccv's promise that every row receives that many. Here it is only checked
    against the number of indices, and changes nothing.
    """

    bincount: int
    count_per_output: int = 0

    def check(self) -> None:
        self.require_positive("bincount")
        if self.count_per_output:
            self.require_positive("count_per_output")

    def forward(self, x: Array, indices: Int[Array, "*rows"]) -> Array:
        if self.count_per_output and indices.size != self.bincount * self.count_per_output:
            raise ValueError(
                f"bincount={self.bincount} with count_per_output={self.count_per_output} needs "
                f"{self.bincount * self.count_per_output} indices."
            )
        return scatter_add(x, indices, self.bincount)
