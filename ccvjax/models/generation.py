"""Continues texts, token by token."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ccvjax.layers.arguments import is_integer
from ccvjax.models.lora import LoRA
from ccvjax.models.tokens import Cache
from ccvjax.ops.arrays import checked_indices, describe, widen
from ccvjax.training.state import State

# Prompts are read in chunks of one of these lengths, and the cache has a power of two of slots, so
# that few executables serve all texts.
SHORT_CHUNK, LONG_CHUNK, LEAST_SLOTS = 32, 256, 128
# The tokens that one call generates. Between calls, Ctrl-C gets through.
STRETCH = 32


class Sampling(NamedTuple):
    key: Array
    temperature: float
    top_k: int | None
    top_p: float | None


class Progress(NamedTuple):
    """The model has read `cache.filled` slots, and `logits` are for the next."""

    held: Any
    cache: Cache
    logits: Float[Array, "batch vocab"]
    stopped: Bool[Array, " batch"]


def generate(
    model: nn.Module,
    variables: Mapping[str, Any] | State,
    prompt_ids: Any,
    max_new_tokens: int = 32,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    key: Array | None = None,
    stop_token: int | Sequence[int] | None = None,
    mask: Any = None,
) -> Any:
    """Each prompt followed by up to `max_new_tokens` more, as NumPy arrays of int32.

    It takes the likeliest token each time, unless one of `temperature`, `top_k` and `top_p` is
    given. Then it draws from `softmax(logits / temperature)`, cut first to the `top_k` likeliest
    tokens and then to the fewest that hold `top_p` of the probability.
    A temperature of 0 is greedy.

    Args:
        model: a `Decoder` or `GPT2`, with or without LoRA.
        prompt_ids: one text, which gives one text. Or an array `[batch, length]`, which gives an
            array in which a row that stops early repeats its stop token. Or a list of texts of any
            lengths, which gives a list.
        key: the randomness to draw with.
        stop_token: one or several ids that end a text, and are its last token. There is no default.
        mask: for a padded array of prompts, which of its tokens are real: a tokenizer's
            `attention_mask`.
    """
    network = model.model if isinstance(model, LoRA) else model
    if not hasattr(network, "vocab_size") or not hasattr(network, "max_length"):
        raise TypeError(f"generate needs a Decoder or GPT2, got {type(network).__name__}.")
    if not is_integer(max_new_tokens) or max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be an integer from 0, got {max_new_tokens!r}.")
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((variables, prompt_ids))):
        raise TypeError("generate compiles its own steps, and cannot run inside jit, grad or vmap.")
    sampling = _sampling(temperature, top_k, top_p, key, network.vocab_size)
    stops = _ids(
        np.ravel([] if stop_token is None else stop_token), network.vocab_size, "stop token"
    )
    is_list = isinstance(prompt_ids, list | tuple) and any(np.ndim(x) for x in prompt_ids)
    prompts = _prompts(prompt_ids, is_list, mask, network.vocab_size)
    longest = max(map(len, prompts))
    if network.max_length is not None and longest + max_new_tokens > network.max_length:
        raise ValueError(
            f"A prompt of {longest} tokens and {max_new_tokens} new ones pass this model's "
            f"{network.max_length} positions. Shorten the prompt or lower max_new_tokens."
        )

    variables = variables.variables if isinstance(variables, State) else variables
    variables = {name: tree for name, tree in variables.items() if name != "cache"}
    new = _continued(model, variables, prompts, max_new_tokens, sampling, stops)
    ended = np.cumsum(np.isin(new, stops), axis=1) > 0
    lengths = np.minimum((~ended).sum(1) + 1, new.shape[1])
    if is_list:
        return [np.append(x, y[:n]) for x, y, n in zip(prompts, new, lengths, strict=True)]
    steps = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    given, new = np.asarray(prompt_ids, np.int32), np.take_along_axis(new, steps, axis=1)
    return np.concatenate([given, new if given.ndim == 2 else new[0]], axis=-1)


def _ids(ids: np.ndarray, vocab_size: int, what: str) -> np.ndarray:
    return (
        np.asarray(checked_indices(ids, vocab_size, what)[0]) if ids.size else ids.astype(np.int32)
    )


def _prompts(prompt_ids: Any, is_list: bool, mask: Any, vocab_size: int) -> list[np.ndarray]:
    if isinstance(prompt_ids, str | Mapping):
        raise TypeError(f"generate needs token ids, got a {type(prompt_ids).__name__}.")
    rows = [np.asarray(row) for row in (prompt_ids if is_list else np.atleast_2d(prompt_ids))]
    if mask is not None:
        mask = np.asarray(mask)
        if is_list or mask.shape != np.shape(prompt_ids) or not np.isin(mask, (0, 1)).all():
            raise ValueError(
                f"mask goes with an array of prompts, and must have its shape and hold 0 or 1, "
                f"got {describe(mask)}."
            )
        rows = [row[real == 1] for row, real in zip(rows, np.atleast_2d(mask), strict=True)]
    is_text = is_list or np.ndim(prompt_ids)
    if not (rows and is_text and all(row.ndim == 1 and row.size for row in rows)):
        raise ValueError(
            "generate needs one or more prompts, each a row of at least one token, "
            f"got {describe(rows[:4]) or 'none'}."
        )
    return [_ids(row, vocab_size, "token id") for row in rows]


def _sampling(temperature: Any, top_k: Any, top_p: Any, key: Any, vocab: int) -> Sampling | None:
    def within(x: Any, most: float) -> bool:
        return isinstance(x, numbers.Real) and 0 <= x <= most and math.isfinite(x)

    if temperature is not None and not within(temperature, math.inf):
        raise ValueError(f"temperature must be a number from 0, got {temperature!r}.")
    if top_k is not None and not (is_integer(top_k) and top_k > 0):
        raise ValueError(f"top_k must be a positive integer, got {top_k!r}.")
    if top_p is not None and not (within(top_p, 1) and top_p > 0):
        raise ValueError(f"top_p must be in (0, 1], got {top_p!r}.")
    if temperature == 0 or temperature is top_k is top_p is None:
        return None
    if not hasattr(key, "dtype"):
        raise TypeError(f"Sampling needs a key such as key=jax.random.key(0), got {key!r}.")
    top_k = None if top_k is None or top_k >= vocab else int(top_k)
    return Sampling(
        key, float(temperature or 1), top_k, None if top_p in (None, 1) else float(top_p)
    )


def _continued(
    model: nn.Module,
    variables: Any,
    prompts: list[np.ndarray],
    count: int,
    sampling: Sampling | None,
    stops: np.ndarray,
) -> Int[np.ndarray, "batch new"]:
    """Up to `count` more tokens. Those after a row's stop token mean nothing."""
    parts = [np.zeros((len(prompts), 0), np.int32)]
    if count == 0:
        return parts[0]
    variables = jax.tree.map(jnp.asarray, variables)
    longest = max(map(len, prompts))
    chunk = SHORT_CHUNK if 2 * longest <= LONG_CHUNK else LONG_CHUNK
    length = -(-longest // chunk) * chunk
    ids = np.stack([np.pad(x, (length - len(x), 0), mode="edge") for x in prompts])
    start = np.array([length - len(x) for x in prompts], np.int32)
    slots = max(LEAST_SLOTS, 1 << (length + count - 1).bit_length())

    cache = Cache(slots, np.int32(0), start)
    held = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype),
        _read.eval_shape(model, variables, {}, cache, ids[:, :chunk])[0],
    )
    for part in np.split(ids, length // chunk, axis=1):
        held, cache, logits = _read(model, variables, held, cache, part)
    progress = Progress(held, cache, logits, np.zeros(len(prompts), bool))
    for left in range(count, 0, -STRETCH):
        progress, tokens, taken = _stretch(model, variables, progress, left, sampling, stops)
        parts.append(np.asarray(tokens)[:, : int(taken)])
        if (parts[-1] < 0).any():
            raise FloatingPointError(
                "The model gave logits that are NaN or infinite. Check its parameters, and "
                "that its compute type does not overflow."
            )
        if np.all(progress.stopped):
            break
    return np.concatenate(parts, axis=1)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _read(
    model: nn.Module, variables: Any, held: Any, cache: Cache, ids: Int[Array, "batch length"]
) -> tuple[Any, Cache, Float[Array, "batch vocab"]]:
    logits, changed = model.apply(variables | {"cache": held}, ids, cache=cache, mutable="cache")
    return changed["cache"], cache.replace(filled=cache.filled + ids.shape[1]), widen(logits[:, -1])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _stretch(
    model: nn.Module,
    variables: Any,
    progress: Progress,
    left: Array,
    sampling: Sampling | None,
    stops: Array,
) -> tuple[Progress, Int[Array, "batch stretch"], Array]:
    """Generates up to `STRETCH` of the `left` tokens, with −1 where the logits are not finite."""

    def goes_on(carry: tuple[Progress, Array, Array]) -> Array:
        progress, _, step = carry
        return (step < jnp.minimum(left, STRETCH)) & ~progress.stopped.all()

    def one_token(carry: tuple[Progress, Array, Array]) -> tuple[Progress, Array, Array]:
        (held, cache, logits, stopped), tokens, step = carry
        token = _picked(logits, sampling, (cache.filled - cache.start).max())
        broken = ~stopped & ~jnp.isfinite(logits).all(-1)
        stopped |= broken | jnp.isin(token, stops)
        progress = Progress(*_read(model, variables, held, cache, token[:, None]), stopped)
        return progress, tokens.at[:, step].set(jnp.where(broken, -1, token)), step + 1

    tokens = jnp.zeros((len(progress.stopped), STRETCH), jnp.int32)
    return lax.while_loop(goes_on, one_token, (progress, tokens, jnp.int32(0)))


def _picked(logits: Float[Array, "batch vocab"], sampling: Sampling | None, step: Array) -> Array:
    if sampling is None:
        return logits.argmax(-1).astype(jnp.int32)
    key, temperature, top_k, top_p = sampling
    logits = (logits - logits.max(-1, keepdims=True)) / temperature
    if top_k is not None:
        logits = _cut(logits, jnp.ones_like(logits), top_k)
    if top_p is not None:
        logits = _cut(logits, jax.nn.softmax(logits), top_p)
    return jax.random.categorical(jax.random.fold_in(key, step), logits).astype(jnp.int32)


def _cut(logits: Float[Array, "batch vocab"], weights: Array, enough: Any) -> Array:
    """Keeps the fewest top logits, and their ties, whose weights reach `enough`. None is above 0.

    It finds the bound one bit at a time: 31 sums cost a CPU far less than sorting a vocabulary.
    """
    # The bits of a float that is not negative rise with its value.
    gaps = lax.bitcast_convert_type(jnp.abs(logits).astype(jnp.float32), jnp.int32)

    def one_bit(index: Array, bound: Array) -> Array:
        higher = bound | (1 << (30 - index))
        reached = jnp.where(gaps < higher, weights, 0).sum(-1, keepdims=True) >= enough
        return jnp.where(reached, bound, higher)

    bound = lax.fori_loop(0, 31, one_bit, jnp.zeros_like(gaps[:, :1]))
    return jnp.where(gaps <= bound, logits, -jnp.inf)
