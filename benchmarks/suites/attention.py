"""Attention: causal, windowed and packed, short sequences, and decoding one token.

The work is float32. Each library gets its arrays in its own layout, and its mask ready made.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness import OURS, Case, lazy
from benchmarks.passes import normal
from ccvjax import ops

Run = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Work:
    batch: int
    length: int
    heads: int
    depth: int
    kv_heads: int | None = None
    causal: bool = True
    window: int | None = None
    documents: int | None = None
    # One query, against a cache of `length` slots of which this many are filled.
    filled: int | None = None
    backward: bool = True

    def name(self) -> str:
        kind = "decode" if self.filled else "causal" if self.causal else "full"
        sizes = f"{self.batch}x{self.length}x{self.heads}x{self.depth}"
        extras = ("kv_heads", "window", "documents", "filled")
        given = [f"{name}={getattr(self, name)}" for name in extras if getattr(self, name)]
        return " ".join([kind, sizes, *given, *([] if self.backward else ["forward"])])

    def arrays(self) -> list[np.ndarray]:
        """q, k, v and the cotangent."""
        q = self.batch, 1 if self.filled else self.length, self.heads, self.depth
        k = self.batch, self.length, self.kv_heads or self.heads, self.depth
        return [normal(seed, *shape) for seed, shape in enumerate((q, k, k, q))]

    def segment_ids(self) -> np.ndarray | None:
        """The same uneven documents in every example."""
        if not self.documents:
            return None
        ends = np.sort(np.random.default_rng(0).integers(self.length, size=self.documents - 1))
        return np.searchsorted(ends, np.arange(self.length), "right").astype(np.int32)


WORK = [
    Work(2, 1024, 8, 64),
    Work(4, 1000, 3, 64),
    Work(1, 2048, 8, 64),
    Work(1, 2048, 4, 128),
    Work(1, 4000, 2, 64),
    Work(1, 1024, 9, 64, kv_heads=3),
    Work(2, 1024, 8, 64, window=128),
    Work(2, 1024, 8, 64, window=256),
    Work(1, 2048, 4, 64, window=256),
    Work(1, 4000, 2, 64, window=200),
    Work(1, 2048, 4, 64, documents=8),
    Work(2, 16, 4, 32),
    Work(32, 32, 4, 32),
    Work(8, 128, 8, 64),
    Work(8, 197, 6, 64, causal=False),
    Work(1, 128, 8, 64, filled=100, backward=False),
    Work(1, 2048, 8, 64, filled=2048, backward=False),
    Work(8, 2048, 16, 64, kv_heads=4, filled=700, backward=False),
]


def cases() -> Iterator[Case]:
    builders = {OURS: ours, "jax.nn": jax_nn, "torch": pytorch}
    for work in WORK:
        yield Case(
            work.name(), {name: lazy(functools.partial(f, work)) for name, f in builders.items()}
        )


def in_jax(work: Work, attend: Callable[..., Any], **traced: Any) -> Run:
    def passes(q: Any, k: Any, v: Any, g: Any, traced: dict[str, Any]) -> Any:
        if not work.backward:
            return attend(q, k, v, **traced)
        out, pull_back = jax.vjp(functools.partial(attend, **traced), q, k, v)
        return out, pull_back(g)

    args = *map(jnp.asarray, work.arrays()), jax.device_put(traced)
    return functools.partial(jax.jit(passes), *args)


def ours(work: Work) -> Run:
    attend = functools.partial(ops.attention, causal=work.causal, window=work.window)
    q_offset = work.filled - 1 if work.filled else None
    return in_jax(work, attend, segment_ids=work.segment_ids(), q_offset=q_offset)


def jax_nn(work: Work) -> Run:
    attend = functools.partial(
        jax.nn.dot_product_attention,
        is_causal=work.causal and not work.filled,
        local_window_size=(work.window - 1, 0) if work.window else None,
    )
    if work.filled:
        lengths = np.full(work.batch, work.filled, np.int32)
        return in_jax(work, attend, key_value_seq_lengths=lengths)
    ids = work.segment_ids()
    return in_jax(work, attend, mask=None if ids is None else ids[:, None] == ids)


def pytorch(work: Work) -> Run:
    """FlexAttention has no backward pass on a CPU, so a window or documents take a mask."""
    q, k, v, g = (torch.tensor(x).transpose(1, 2).contiguous() for x in work.arrays())
    k, v = (x[:, :, : work.filled] for x in (k, v))
    inputs = [x.detach().requires_grad_(work.backward) for x in (q, k, v)]
    options: dict[str, Any] = {"is_causal": work.causal and not work.filled}
    if work.window or work.documents:
        index, ids = np.arange(work.length), work.segment_ids()
        lag = index[:, None] - index
        visible = (lag >= 0) & (lag < work.window if ids is None else ids[:, None] == ids)
        options = {"attn_mask": torch.tensor(np.where(visible, 0, -np.inf), dtype=torch.float32)}

    def run() -> Any:
        out = scaled_dot_product_attention(*inputs, enable_gqa=work.kv_heads is not None, **options)
        gradients = torch.autograd.grad(out, inputs, g) if work.backward else ()
        return [x.transpose(1, 2) for x in (out, *gradients)]

    return run
