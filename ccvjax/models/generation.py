"""Continues texts, token by token."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from ccvjax.layers.arguments import is_integer
from ccvjax.models.lora import LoRA, has_adapters
from ccvjax.models.sampling import Sampler
from ccvjax.models.tokens import Cache
from ccvjax.ops.arrays import checked_indices, describe
from ccvjax.training.state import State, variables_of

# Prompts are read in chunks of one of these lengths, and the cache has a power of two of slots, so
# that few executables serve all texts.
SHORT_CHUNK, LONG_CHUNK, LEAST_SLOTS = 32, 256, 128
# The tokens that one call generates. Between calls, Ctrl-C gets through.
STRETCH = 32


class Progress(NamedTuple):
    """The collection "cache" and its layout, and the token that comes next."""

    held: Any
    cache: Cache
    # −1 where the logits were not finite.
    token: Int[Array, " batch"]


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
    sampler = Sampler.checked(temperature, top_k, top_p, key)
    stops = np.ravel([] if stop_token is None else stop_token)
    is_stop = np.zeros(network.vocab_size, bool)
    is_stop[_ids(stops, network.vocab_size, "stop token")] = True
    is_list = isinstance(prompt_ids, list | tuple) and any(np.ndim(x) for x in prompt_ids)
    prompts = _prompts(prompt_ids, is_list, mask, network.vocab_size)
    longest = max(map(len, prompts))
    if network.max_length is not None and longest + max_new_tokens > network.max_length:
        raise ValueError(
            f"A prompt of {longest} tokens and {max_new_tokens} new ones pass this model's "
            f"{network.max_length} positions. Shorten the prompt or lower max_new_tokens."
        )

    variables = variables_of(variables)
    if has_adapters(variables) and not isinstance(model, LoRA):
        raise ValueError(
            "These variables have LoRA adapters, which the base model would ignore. Pass the model "
            "that add_lora gave, or merge them with merge_lora."
        )
    variables = jax.device_put({name: x for name, x in variables.items() if name != "cache"})
    new = _continued(model, variables, prompts, max_new_tokens, sampler, is_stop)
    if is_list:
        lengths = (~is_stop[new]).sum(1) + 1
        return [np.append(x, y[:n]) for x, y, n in zip(prompts, new, lengths, strict=True)]
    given = np.asarray(prompt_ids, np.int32)
    return np.concatenate([given, new if given.ndim == 2 else new[0]], axis=-1)


def _ids(ids: np.ndarray, vocab_size: int, what: str) -> np.ndarray:
    if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocab_size):
        checked_indices(ids, vocab_size, what)
    return ids.astype(np.int32)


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
            f"got {describe(rows[:4] if is_list or mask is not None else np.asarray(prompt_ids))}."
        )
    return [_ids(row, vocab_size, "token id") for row in rows]


def _continued(
    model: nn.Module,
    variables: Any,
    prompts: list[np.ndarray],
    count: int,
    sampler: Sampler,
    is_stop: Bool[np.ndarray, " vocab"],
) -> Int[np.ndarray, "batch new"]:
    """Up to `count` more tokens. A row that has stopped repeats its stop token."""
    if count == 0:
        return np.zeros((len(prompts), 0), np.int32)
    longest = max(map(len, prompts))
    chunk = SHORT_CHUNK if 2 * longest <= LONG_CHUNK else LONG_CHUNK
    length = -(-longest // chunk) * chunk
    ids = np.stack([np.pad(x, (length - len(x), 0), mode="edge") for x in prompts])
    start = jnp.array([length - len(x) for x in prompts], jnp.int32)
    cache = Cache(max(LEAST_SLOTS, 1 << (length + count - 2).bit_length()), jnp.int32(0), start)

    shapes = _read.eval_shape(model, variables, {}, cache, ids[:, :chunk], sampler).held
    held = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    for part in np.split(ids, length // chunk, axis=1):
        held, cache, token = _read(model, variables, held, cache, part, sampler)
    new = np.asarray(token)[:, None]
    while new.shape[1] < count and new.min() >= 0 and not is_stop[new[:, -1]].all():
        (held, cache, token), tokens, taken = _stretch(
            model, variables, Progress(held, cache, token), count - new.shape[1], sampler, is_stop
        )
        new = np.concatenate([new, np.asarray(tokens)[:, : int(taken)]], axis=1)
    if new.min() < 0:
        raise FloatingPointError(
            "The model gave logits that are NaN or infinite. Check its parameters, and that its "
            "compute type does not overflow."
        )
    return new


def _next(
    model: nn.Module, variables: Any, held: Any, cache: Cache, ids: Array, sampler: Sampler
) -> Progress:
    logits, changed = model.apply(variables | {"cache": held}, ids, cache=cache, mutable="cache")
    logits, cache = logits[:, -1], cache.replace(filled=cache.filled + ids.shape[1])
    token = sampler.pick(logits, step=(cache.filled - cache.start).max())
    return Progress(changed["cache"], cache, jnp.where(jnp.isfinite(logits).all(-1), token, -1))


_read = jax.jit(_next, static_argnums=0, donate_argnums=2)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _stretch(
    model: nn.Module,
    variables: Any,
    progress: Progress,
    left: Array,
    sampler: Sampler,
    is_stop: Bool[Array, " vocab"],
) -> tuple[Progress, Int[Array, "batch stretch"], Array]:
    """Generates up to `STRETCH` of the `left` tokens, and says how many."""

    def has_ended(token: Array) -> Array:
        return (token < 0) | is_stop[token]

    def goes_on(carry: tuple[Progress, Array, Array]) -> Array:
        progress, _, step = carry
        return (step < jnp.minimum(left, STRETCH)) & ~has_ended(progress.token).all()

    def one_token(carry: tuple[Progress, Array, Array]) -> tuple[Progress, Array, Array]:
        (held, cache, last), tokens, step = carry
        held, cache, token = _next(model, variables, held, cache, last[:, None], sampler)
        token = jnp.where(has_ended(last), last, token)
        return Progress(held, cache, token), tokens.at[:, step].set(token), step + 1

    tokens = jnp.zeros((len(progress.token), STRETCH), jnp.int32)
    return lax.while_loop(goes_on, one_token, (progress, tokens, jnp.int32(0)))
