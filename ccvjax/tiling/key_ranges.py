"""Which keys each query of an attention sees, and so which tiles need work."""

import dataclasses

import jax
from jaxtyping import Array, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """What positions and packing let a query see."""

    causal: bool = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})
    # Query i stands at key i + q_offset. None aligns the last query with the last key.
    q_offset: Int[Array, "batch #query"] | None
    q_segments: Int[Array, "batch query"] | None
    # None where the keys are the queries' own tokens, with the same segments.
    k_segments: Int[Array, "batch key"] | None
