"""Attention in bfloat16: dense, with a window and sinks, on packed documents, and decoding.

FLOPs count the visible pairs alone, and a backward pass as 2.5 forward passes.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu import _attention_peers as peers
from benchmarks.harness import OURS, Case, lazy
from ccvjax import ops

COST = {"forward": 1, "backward": 2.5, "both": 3.5}


@dataclasses.dataclass(frozen=True)
class Work:
    batch: int
    length: int
    heads: int
    depth: int
    kv_heads: int | None = None
    causal: bool = True
    window: int | None = None
    sinks: bool = False
    documents: int | None = None
    # One query, against a cache of `length` slots of which this many are filled.
    filled: int | None = None

    def name(self) -> str:
        kind = "causal" if self.causal else "full"
        kind = "decode" if self.filled else "packed" if self.documents else kind
        sizes = f"{self.batch}x{self.length}x{self.heads}x{self.depth}"
        extras = ("kv_heads", "window", "sinks", "documents", "filled")
        given = [f"{name}={getattr(self, name)}" for name in extras if getattr(self, name)]
        return " ".join([kind, sizes, *given])

    def segment_ids(self) -> np.ndarray | None:
        if not self.documents:
            return None
        cuts = np.random.default_rng(0).integers(self.length, size=(self.batch, self.documents - 1))
        return (cuts[:, None] <= np.arange(self.length)[:, None]).sum(2, dtype=np.int32)

    def first_keys(self) -> np.ndarray:
        """Of each query, as `[batch, length]`."""
        if (ids := self.segment_ids()) is not None:
            return np.stack([np.searchsorted(row, row) for row in ids]).astype(np.int32)
        first = np.arange(self.length, dtype=np.int32) + 1 - (self.window or self.length)
        return np.tile(first.clip(0), (self.batch, 1))

    def flops(self) -> float:
        stops = np.arange(self.length) + 1 if self.causal else self.length
        pairs = (
            self.batch * self.filled if self.filled else (stops - self.first_keys()).sum(dtype=int)
        )
        return 4.0 * pairs * self.heads * self.depth


@functools.lru_cache(1)
def arrays(work: Work) -> tuple[jax.Array, ...]:
    """The cotangent, q, k, v, and the sinks or None."""
    q = work.batch, 1 if work.filled else work.length, work.heads, work.depth
    k = work.batch, work.length, work.kv_heads or work.heads, work.depth
    keys = jax.random.split(jax.random.key(0), 5)
    made = [jax.random.normal(key, x, "bfloat16") for key, x in zip(keys, (q, q, k, k))]  # noqa: B905
    return *made, 3 + jax.random.normal(keys[4], (work.heads,)) if work.sinks else None


DENSE = [
    Work(16384 // length, length, 2048 // depth, depth, causal=causal)
    for length in (4096, 1024, 16384)
    for depth in (128, 64)
    for causal in (True, False)
]
SPARSE = [
    Work(2, 8192, 64, 64, kv_heads=8, window=128, sinks=True),
    Work(2, 8192, 32, 128, kv_heads=8, window=1024, sinks=True),
    Work(1, 16384, 16, 128, documents=16),
    Work(4, 8000, 24, 64, documents=20),
]
OTHER = [
    Work(8, 1024, 12, 64),
    Work(2, 3000, 32, 128, kv_heads=8),
    Work(64, 196, 12, 64, causal=False),
]
DECODING = [Work(16, 8192, 32, 128, kv_heads=8, filled=5000)]


def cases() -> Iterator[Case]:
    groups = (
        (DENSE, ("forward", "backward")),
        (SPARSE, ("forward", "both")),
        (OTHER, ("forward", "both")),
        (DECODING, ("forward",)),
    )
    for works, kinds in groups:
        for work in works:
            yield from (case(work, passes) for passes in kinds)


def case(work: Work, passes: str) -> Case:
    functions = {OURS: ours, "cuDNN": peers.cudnn, "tokamax": peers.tokamax}
    if work not in SPARSE + DECODING:
        functions["kernel"] = functools.partial(ours, backend="pallas")
    builders = {name: functools.partial(in_jax, f, work, passes) for name, f in functions.items()}
    if work in SPARSE:
        builders["FlexAttention"] = lambda: peers.flex(work, passes, *arrays(work))
    contenders = {name: lazy(build) for name, build in builders.items()}
    return Case(f"{work.name()} {passes}", contenders, 3e-2, flops=work.flops() * COST[passes])


def ours(work: Work, backend: str | None = None) -> tuple[Callable[..., Any], Any]:
    def attend(given: Any, q: Any, k: Any, v: Any, sinks: Any) -> Any:
        options = {"causal": work.causal, "window": work.window, "backend": backend}
        return ops.attention(q, k, v, sinks=sinks, **given, **options)

    return attend, {"segment_ids": work.segment_ids(), "q_offset": work.filled and work.filled - 1}


def in_jax(contender: Callable[[Work], Any], work: Work, passes: str) -> Callable[[], Any]:
    """A contender gives `attend(given, q, k, v, sinks)`, and `given`, which is traced."""
    attend, given = contender(work)
    given, (g, *inputs) = jax.tree.map(jnp.asarray, given), arrays(work)

    def forward(given: Any, *inputs: Any) -> Any:
        return jax.vjp(functools.partial(attend, given), *inputs)

    def both(g: Any, *args: Any) -> Any:
        out, pull_back = forward(*args)
        return out, pull_back(g)

    if passes == "backward":
        pull_back = jax.jit(forward)(given, *inputs)[1]
        return functools.partial(jax.jit(lambda pull_back, g: pull_back(g)), pull_back, g)
    if passes == "both":
        return functools.partial(jax.jit(both), g, given, *inputs)
    return functools.partial(jax.jit(attend), given, *inputs)
