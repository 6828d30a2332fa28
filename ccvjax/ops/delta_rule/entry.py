"""The checked entry of the gated delta rule."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from ccvjax import context
from ccvjax.ops.arrays import as_float, describe, widen
from ccvjax.ops.delta_rule import chunked, parallel
from ccvjax.ops.delta_rule.reference import by_token
from ccvjax.ops.derivatives import with_gradient
from ccvjax.ops.dispatch import Lowering, dispatch, unless_gpu
from ccvjax.pallas.requirements import gpu_obstacle

__all__ = ["gated_delta"]

# With fewer updates of a number of the state, a CPU spends one chunk on starting its products.
_LEAST_CPU_WORK = 2**16
# With fewer tokens, or fewer numbers in a head's state, chunks cost more than they save.
_LEAST_TOKENS = 8
_LEAST_STATE = 256


def gated_delta(
    q: Float[Array, "batch time key_heads key"],
    k: Float[Array, "batch time key_heads key"],
    v: Float[Array, "batch time heads value"],
    decay: Float[Array, "batch time heads *key"],
    beta: Float[Array, "batch time heads"],
    state: Float[Array, "batch heads value key"] | None = None,
    *,
    log_decay: bool = True,
    state_checkpoint_count: int = 0,
    backend: str | None = None,
) -> tuple[Float[Array, "batch time heads value"], Float[Array, "batch state_heads value key"]]:
    """The gated delta rule: returns the outputs and the final state.

    For each token and head, with `a = exp(decay)` if `log_decay` and `a = decay` otherwise:

        S ← a·S;  δ = beta·(v − S @ k);  S ← S + δ kᵀ;  y = S @ q

    `decay` holds one factor for each head, or one for each column of `S`. Head `h` of `v` uses
    head `h // (heads / key_heads)` of `q` and `k`. `state` starts at zero if it is left out.
    Nothing is normalised or scaled inside.

    With `state_checkpoint_count=K` the states after the last `K + 1` tokens are returned, latest
    first and joined along the heads, as in ccv.

    The arithmetic is in at least float32, with one exception: if q, k and v are in bfloat16, the
    lowerings for GPUs round the operands of their products to that type. The outputs have the type
    of `v`, and the states that of `state`, or float32 without one. ccv has no gradient for this
    operation.

    All but the shortest sequences run in chunks, of 32 tokens or on a GPU up to 128, so a NaN also
    reaches the earlier outputs of its chunk. To pad a sequence, use finite tokens with `beta = 0`
    and `a = 1`.
    """
    q, k, v, decay, beta = (as_float(x) for x in (q, k, v, decay, beta))
    if q.ndim != 4 or v.ndim != 4:
        raise ValueError(
            f"gated_delta needs q and v as [batch, time, heads, size], got {describe((q, v))}."
        )
    shape = (v.shape[0], *v.shape[2:], q.shape[3])
    state = widen(jnp.zeros(shape, v.dtype)) if state is None else as_float(state)
    _check(q, k, v, decay, beta, state, state_checkpoint_count)

    args = (q, k, v, decay, beta, state)
    lowerings = _lowerings(args, log_decay, state_checkpoint_count)
    return dispatch("gated_delta", lowerings, args, backend=backend, batched=(True,) * 6)


def _lowerings(args: tuple[Array, ...], log_decay: bool, checkpoints: int) -> list[Lowering]:
    def lowered(rule: Callable[..., Any], *settings: Any) -> Callable[..., Any]:
        return functools.partial(_run, functools.partial(rule, *settings), log_decay, checkpoints)

    q, _, v, decay, *_ = args
    in_bfloat16 = all(x.dtype == jnp.bfloat16 for x in args[:3]) and all(
        x.dtype.itemsize <= 4 for x in args
    )
    walk: chunked.Walk
    if unless_gpu():
        name, walk, chunk = "chunks", chunked.in_turn, chunked.CHUNK
    else:
        walk = functools.partial(parallel.side_by_side, in_bfloat16)
        name, chunk = "chunks side by side", parallel.CHUNK
    in_chunks = lowered(chunked.by_chunk, walk, chunk)

    if not in_bfloat16:
        no_kernel: str | None = "it needs q, k and v in bfloat16, and nothing in float64"
    elif not v.size or {q.shape[3], v.shape[3]} - {64, 128}:
        no_kernel = "it needs tokens, and heads of size 64 or 128"
    elif decay.ndim == 4 or not log_decay or checkpoints:
        no_kernel = "it takes one logarithmic decay for each head, and gives no checkpoints"
    else:
        no_kernel = gpu_obstacle()

    tokens = q.shape[1] - checkpoints
    small = tokens < _LEAST_TOKENS or q.shape[3] * v.shape[3] < _LEAST_STATE
    if context.platform() == "cpu" and isinstance(v.size, int):
        small = small or (tokens < chunked.CHUNK and v.size * q.shape[3] < _LEAST_CPU_WORK)
    slower = "the sequence or the state is small" if small else None
    empty = None if tokens else "there are no tokens"
    kernels = functools.partial(_run_kernels, in_chunks, context.current().interpret)
    return [
        Lowering(
            "pallas", "Hopper kernels", kernels, platform="cuda", cannot=no_kernel, slower=slower
        ),
        Lowering("xla", name, in_chunks, cannot=empty, slower=slower),
        Lowering("reference", "one token at a time", lowered(by_token)),
    ]


def _check(
    q: Array, k: Array, v: Array, decay: Array, beta: Array, state: Array, checkpoints: int
) -> None:
    batch, time, key_heads, key = q.shape
    heads, value = v.shape[2:]
    needed: list[tuple[str, Array, list[tuple[int, ...]]]] = [
        ("k", k, [q.shape]),
        ("v", v, [(batch, time, heads, value)]),
        ("decay", decay, [(batch, time, heads), (batch, time, heads, key)]),
        ("beta", beta, [(batch, time, heads)]),
        ("state", state, [(batch, heads, value, key)]),
    ]
    for name, array, shapes in needed:
        if array.shape not in shapes:
            raise ValueError(
                f"gated_delta with q {describe(q)} and v {describe(v)} needs {name} of shape "
                f"{' or '.join(str(list(shape)) for shape in shapes)}, got {describe(array)}."
            )
    if key_heads == 0 or heads % key_heads:
        raise ValueError(
            f"gated_delta needs the {heads} heads of v to be a multiple of the {key_heads} of q."
        )
    if checkpoints not in range(max(time, 1)):
        raise ValueError(
            f"gated_delta on {time} tokens needs a state_checkpoint_count in [0, {time}), "
            f"got {checkpoints!r}."
        )


def _run_kernels(reference: Callable[..., Any], interpret: bool, *args: Array) -> Any:
    from ccvjax.pallas.delta_rule import passes

    forward = functools.partial(passes.forward, interpret=interpret)
    return with_gradient(
        reference,
        functools.partial(forward, training=True),
        functools.partial(passes.backward, interpret=interpret),
        lambda *args: forward(*args, training=False)[0],
    )(*args)


def _run(
    rule: Callable[..., Any], log_decay: bool, checkpoints: int, *args: Array
) -> tuple[Array, Array]:
    """Brings the arguments into the one form that `rule` takes, and adds the checkpoints."""
    wide = jnp.result_type(jnp.float32, *args)
    q, k, v, decay, beta, state = (x.astype(wide) for x in args)
    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    tokens = (q, k, v, decay if decay.ndim == 4 else decay[..., None], beta)

    split = q.shape[1] - checkpoints
    y, state = rule(*(x[:, :split] for x in tokens), state, log_decay=log_decay)
    if checkpoints:
        q, k, v, decay, beta = (x[:, split:] for x in tokens)
        rest, later = by_token(q, k, v, decay, beta, state, log_decay=log_decay, every_state=True)
        y = jnp.concatenate([y, rest], axis=1)
        state = jnp.concatenate([later[:, ::-1], state[:, None]], axis=1)
        state = state.reshape(len(state), (checkpoints + 1) * v.shape[2], *state.shape[3:])
    return y.astype(args[2].dtype), state.astype(args[5].dtype)
