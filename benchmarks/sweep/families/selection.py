"""Gathering, scattering and sorting."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch.nn.functional as F

from benchmarks.sweep.work import LARGE, SMALL, Drawn, Work, distinct, integers, sized
from ccvjax import layers as L
from ccvjax import ops


def _embedding(ids: tuple[int, ...], vocabulary: int, features: int, through) -> Work:
    return Work(
        "Embedding",
        L.Embedding(vocabulary, features),
        lambda ids, embedding: jnp.take(embedding, ids, 0),
        lambda ids, embedding: F.embedding(ids, embedding),
        [integers(vocabulary, *ids)],
        f"of {vocabulary}x{features}",
        through,
    )


def _scatter(rows: int, features: int, bins: int, through) -> Iterator[Work]:
    rest = (
        lambda x, indices: jax.ops.segment_sum(x, indices, bins),
        lambda x, indices: x.new_zeros(bins, features).index_add_(0, indices, x),
        [(rows, features), integers(bins, rows)],
        f"into {bins}",
    )
    yield Work("ScatterAdd", L.ScatterAdd(bins), *rest, through)
    yield Work("scatter_add", functools.partial(ops.scatter_add, bincount=bins), *rest)


def _partition(rows: int, n: int, kth: int, through=None) -> Iterator[Work]:
    rest = lambda x: jax.lax.top_k(x, kth), lambda x: tuple(x.topk(kth)), [distinct(rows, n)]
    yield Work("partition", lambda x: ops.partition(x, kth, descending=True), *rest, f"top {kth}")
    if through:
        yield Work("Partition", L.Partition(kth, descending=True), *rest, f"top {kth}", through)


def _sort(x):
    order = jnp.argsort(x)
    return jnp.take_along_axis(x, order, -1), order


def _runs(x):
    starts = jnp.flatnonzero(jnp.diff(x, prepend=-1), size=len(x) + 1, fill_value=len(x))
    return x.at[starts[:-1]].get(mode="fill", fill_value=-1), jnp.diff(starts)


def _torch_runs(x):
    values, counts = x.unique_consecutive(return_counts=True)
    spare = 0, len(x) - len(values)
    return F.pad(values, spare, value=-1), F.pad(counts, spare)


def _sorted_ids(length: int) -> Drawn:
    return Drawn(
        (length,), lambda r, shape: np.sort(r.integers(length // 9, size=shape, dtype="i"))
    )


def works() -> Iterator[Work]:
    yield _embedding((1, 77), 1000, 200, SMALL)
    yield _embedding((9, 501), 5003, 300, LARGE)
    yield _embedding((31, 1001), 97, 24, None)
    small, large = [(1000, 200), integers(1000, 77)], [(5003, 300), integers(5003, 4501)]
    peers = lambda x, rows: jnp.take(x, rows, 0), lambda x, rows: x.index_select(0, rows)
    yield from sized("IndexSelect", L.IndexSelect(), *peers, small, large)
    yield from sized("index_select", ops.index_select, *peers, small, large, bfloat16=True)
    yield from _scatter(301, 100, 37, SMALL)
    yield from _scatter(70001, 20, 1000, LARGE)
    yield from _partition(1, 30011, 40, SMALL)
    yield from _partition(701, 1000, 5, LARGE)
    yield from _partition(3001, 60, 6)
    yield from _partition(131, 1000, 150)
    yield from _partition(301, 500, 300)
    yield from _partition(5, 50021, 1000)
    sorts = _sort, lambda x: tuple(x.sort(stable=True))
    yield from sized("Sort", L.Sort(), *sorts, [distinct(1, 5003)], [distinct(131, 1000)])
    yield Work("Sort", L.Sort(), *sorts, [distinct(5003, 21)])
    small, large = [_sorted_ids(5003)], [_sorted_ids(500009)]
    yield from sized("UniqueConsecutive", L.UniqueConsecutive(), _runs, _torch_runs, small, large)
