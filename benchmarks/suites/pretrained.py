"""Published networks, with their weights: decoding, and classifying images. It downloads them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import timm
import torch
import transformers

import ccvjax as cx
from benchmarks.harness import OURS, Case, lazy
from ccvjax import models

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
RESNET, VIT = "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"
# The checkpoint, the prompts, their length and the new tokens.
TEXTS = [(SMOL, 1, 20, 64), (SMOL, 1, 500, 64), (SMOL, 8, 20, 32), (GPT2, 1, 20, 64)]

Run = Callable[[], Any]
ours = functools.lru_cache(1)(models.from_pretrained)


def our_text(name: str, ids: np.ndarray, count: int) -> Run:
    return functools.partial(models.generate, *ours(name), ids, count)


@functools.lru_cache(1)
def language_model(name: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model.generation_config.eos_token_id = None
    return model.eval()


def their_text(name: str, ids: np.ndarray, count: int) -> Run:
    tensor = torch.tensor(ids)
    options = {"attention_mask": torch.ones_like(tensor), "max_new_tokens": count}
    generate = functools.partial(language_model(name).generate, tensor, do_sample=False, **options)
    return torch.inference_mode()(generate)


def our_logits(name: str, images: np.ndarray) -> Run:
    model, variables = ours(name)
    program = cx.compile(model, images)
    state = program.init(jax.random.key(0), variables)
    return functools.partial(program.predict, state, jax.device_put(images))


def their_logits(name: str, images: np.ndarray) -> Run:
    # The permuted view is channels last, which is the faster form.
    x = torch.tensor(images).permute(0, 3, 1, 2)
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True)
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
    model = model.eval().to(memory_format=torch.channels_last)
    return torch.inference_mode()(lambda: getattr(y := model(x), "logits", y))


def cases() -> Iterator[Case]:
    def contenders(mine: Any, peer: str, theirs: Any, *args: Any) -> dict[str, Run]:
        return {OURS: lazy(lambda: mine(*args)), peer: lazy(lambda: theirs(*args))}

    rng = np.random.default_rng(0)
    for name, batch, length, count in TEXTS:
        ids = rng.integers(100, 10_000, (batch, length))
        yield Case(
            f"{name.split('/')[1]}, {batch} x {length} tokens and {count} new",
            contenders(our_text, "transformers", their_text, name, ids, count),
            tolerance=0,
        )
    for name in (RESNET, VIT):
        for batch in (1, 32):
            images = rng.standard_normal((batch, 224, 224, 3), np.float32)
            yield Case(
                f"{name.split('/')[1]}, batch {batch}",
                contenders(our_logits, "torch", their_logits, name, images),
            )
