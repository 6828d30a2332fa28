"""A checkpoint's config, which keeps track of the options that nothing has read."""

import fnmatch
from collections.abc import Collection, Mapping
from typing import Any

REQUIRED: Any = object()

# What changes no number in a network of any family: records of its origin, labels, the types and
# kernels to run with, how its weights were first drawn, and defaults for generating text.
_INERT = """
    _* *_version transformers.js_config unsloth* is_llama_config name_or_path
    id2label label2id label_* problem_type finetuning_task task_specific_params tokenizer_class
    dtype torch_dtype use_bfloat16 torchscript use_cache return_dict* output_attentions
    output_hidden_states output_past attn_implementation use_flash_att* gradient_checkpointing
    chunk_size_feed_forward pretraining_tp initializer_range is_decoder
    *_token_id max_length max_sequence_length min_length do_sample temperature top_k top_p typical_p
    num_beam* num_return_sequences *_penalty *no_repeat_ngram_size early_stopping *suppress_tokens
""".split()  # noqa: SIM905

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Config:
    def __init__(self, values: Any, source: str, ignore: Collection[str] = ()) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{source} must be a table of options, got {values!r}.")
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        self._values = {key: value for key, value in values.items() if key not in self._ignored}
        self._source = source
        self._read: set[str] = set()
        self._parts: list[Config] = []

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        self._read.add(key)
        if key not in self._values and default is REQUIRED:
            raise ValueError(f"The config of {self._source} has no {key}.")
        return self._values.get(key, default)

    def choice[T](self, key: str, meanings: Mapping[Any, T], default: Any = REQUIRED) -> T:
        """What the option's value means. Any other value is refused."""
        value = self.get(key, default)
        if value not in list(meanings):
            raise self.refusal(key, f"It can be {', '.join(map(repr, meanings))}.")
        return meanings[value]

    def require(self, key: str, value: Any) -> None:
        """The option must be absent or have this value."""
        self.choice(key, {value: None}, value)

    def require_architecture(self, *names: str) -> None:
        """A class of another name may use the same tensors in another way."""
        if not set(self.get("architectures", None) or ()) <= set(names):
            raise self.refusal("architectures", f"It can be {', '.join(names)}.")

    def skip(self, *keys: str) -> None:
        """Marks options that have no effect on this network."""
        self._read.update(keys)

    def part(self, key: str) -> "Config":
        """A table within this one. Each of its options must be read, even one that is False."""
        part = Config(self.get(key, None) or {}, f"{self._source} ({key})", self._ignored)
        self._parts.append(part)
        return part

    def refusal(self, key: str, advice: str) -> ValueError:
        value = repr(self._values.get(key))[:200]
        return ValueError(f"{self._source} sets {key}={value}, which is not implemented. {advice}")

    def require_all_read(self) -> None:
        unread = [(self, key) for key in self._unread() if not _is_inert(key, self._values[key])]
        unread += [(part, key) for part in self._parts for key in part._unread()]
        for config, key in unread:
            raise config.refusal(key, f"If it changes nothing, pass ignore=[{key!r}].")

    def _unread(self) -> list[str]:
        return [key for key, x in self._values.items() if key not in self._read and x is not None]


def _is_inert(key: str, value: Any) -> bool:
    """Each family reads all its options that are on by default, so any other may be off."""
    return value is False or value in ({}, []) or any(fnmatch.fnmatchcase(key, x) for x in _INERT)
