"""Whole training steps with AdamW in bfloat16: GPT-2 small and ResNet-50.

All contenders start from the same weights, and must agree on the loss after an update.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import ccvjax as cx
from benchmarks import peers
from benchmarks.gpu import peer_networks
from benchmarks.harness import OURS, Case, lazy
from ccvjax import models
from ccvjax.compiler.budget import workspace

TOKENS = [(8, 1024), (12, 512)]
IMAGES = [(64, 224)]
RESNET_50 = models.ResNet(1000, (3, 4, 6, 3), (256, 512, 1024, 2048), (64, 128, 256, 512))


@dataclasses.dataclass
class Contest:
    """`flax` and `torch` give a peer's network for our variables."""

    model: Any
    x: np.ndarray
    y: np.ndarray
    flax: Callable[[Any, Any], tuple[Any, Any]]
    torch: Callable[[Any, Any], Any]

    @functools.cached_property
    def program(self) -> cx.Program:
        return peers.compile_ours(self.model, self.x, dtype=jnp.bfloat16)

    @functools.cached_property
    def variables(self) -> Any:
        def drawn(path: Any, spec: Any) -> np.ndarray:
            if spec.ndim == 1:
                return np.full(spec.shape, path[-1].key in ("scale", "var"), np.float32)
            return 0.02 * random.standard_normal(spec.shape, np.float32)

        random = np.random.default_rng(0)
        shapes = jax.eval_shape(self.program.init, jax.random.key(0)).variables
        return jax.tree.map_with_path(drawn, shapes)

    def ours(self) -> Callable[[], Any]:
        state = self.program.init(jax.random.key(0), self.variables)
        return peers.our_step(self.program, state, self.x, self.y)

    @functools.cached_property
    def flax_step(self) -> tuple[Any, Any]:
        update, carry = peers.flax_update(*self.flax(self.model, self.variables))
        return update.lower(carry, self.x, self.y).compile(), carry

    def in_flax(self) -> Callable[[], Any]:
        return peers.repeated(*self.flax_step, self.x, self.y)

    def in_torch(self) -> Callable[[], Any]:
        torch.backends.cudnn.benchmark = True
        x = torch.tensor(self.x)
        x = x.permute(0, 3, 1, 2) if x.is_floating_point() else x.long()
        network = self.torch(self.model, self.variables)
        step = peers.torch_step(network, x, torch.tensor(self.y).long(), True, torch.bfloat16)
        return peers.as_cuda_graph(step)

    def workspaces(self) -> str:
        ours, flax = self.program.memory(), workspace(self.flax_step[0])
        return f"workspace {ours >> 20} MiB, {ours / flax:.2f} of Flax's {flax >> 20} MiB"

    def case(self, name: str) -> Case:
        def after_an_update(build: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
            step = build()
            step()
            return step

        builds = {OURS: self.ours, "flax": self.in_flax, "torch.compile": self.in_torch}
        steps = {who: lazy(functools.partial(after_an_update, f)) for who, f in builds.items()}
        return Case(name, steps, tolerance=2e-2, note=self.workspaces)


def gpt2(batch: int, length: int, model: Any) -> Contest:
    x, y = np.random.default_rng(0).integers(0, model.vocab_size, (2, batch, length), np.int32)
    return Contest(model, x, y, peer_networks.flax_gpt2, peer_networks.torch_gpt2)


def resnet(batch: int, side: int, model: Any) -> Contest:
    random = np.random.default_rng(0)
    x = random.standard_normal((batch, side, side, 3), np.float32)
    y = random.integers(0, model.classes, batch, np.int32)
    return Contest(model, x, y, peer_networks.flax_resnet, peer_networks.torch_resnet)


def cases() -> Iterator[Case]:
    for batch, length in TOKENS:
        yield gpt2(batch, length, models.GPT2()).case(f"GPT-2 small, {batch} x {length} tokens")
    for batch, side in IMAGES:
        yield resnet(batch, side, RESNET_50).case(f"ResNet-50, {batch} images of side {side}")
