"""Convolutional networks: a training step, inference, and the time to the first step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import torch

import ccvjax as cx
from benchmarks import peers
from benchmarks.harness import OURS, Case, lazy
from ccvjax import layers as L

CLASSES = 10


class Unit(NamedTuple):
    """Convolution, batch norm and ReLU."""

    features: int
    size: int = 3
    stride: int = 1
    groups: int = 1
    relu: bool = True


class Pool(NamedTuple):
    size: int = 2
    padding: int = 0


class Residual(NamedTuple):
    body: list[Unit]
    shortcut: list[Unit]


def stages(widths: Sequence[int], depth: int = 1) -> list[Any]:
    return [part for width in widths for part in [*[Unit(width)] * depth, Pool()]]


def mobilenet(stem: int, blocks: Sequence[tuple[int, int]]) -> list[Any]:
    plan = [Unit(stem)]
    for width, stride in blocks:
        inputs = plan[-1].features
        plan += [Unit(inputs, stride=stride, groups=inputs), Unit(width, size=1)]
    return plan


def resnet18() -> list[Any]:
    plan: list[Any] = [Unit(64, 7, 2), Pool(3, 1)]
    for width, first in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        for stride in (first, 1):
            shortcut = [Unit(width, 1, stride, relu=False)] * (stride > 1)
            plan.append(Residual([Unit(width, 3, stride), Unit(width, relu=False)], shortcut))
    return plan


# Name: batch, pixels and plan.
TRAINING = {
    "conv 32-64-128": (64, 32, stages([32, 64, 128])),
    "conv 2×(32-64-128)": (64, 32, stages([32, 64, 128], 2)),
    "conv 2×(64-128-256)": (32, 32, stages([64, 128, 256], 2)),
    "conv 64-128-256": (32, 64, stages([64, 128, 256])),
    "conv 48-96-192": (9, 50, stages([48, 96, 192])),
    "mobilenet 32…256": (32, 32, mobilenet(32, [(64, 1), (128, 2), (128, 1), (256, 2)])),
    "mobilenet 32…128": (32, 64, mobilenet(32, [(64, 2), (64, 1), (128, 2), (128, 1)])),
    "mobilenet 24…96": (13, 44, mobilenet(24, [(48, 1), (96, 2), (96, 1)])),
}


class Network(nn.Module):
    """A plan in the layers of ccvjax or of Flax, with the same parameter paths in both."""

    plan: Sequence[Any]
    ours: bool
    training: bool

    @nn.compact
    def __call__(self, x: Any) -> Any:
        x = self.run(self.plan, x).mean((1, 2))
        return (L.Dense if self.ours else nn.Dense)(CLASSES)(x)

    @nn.nowrap
    def run(self, plan: Sequence[Any], x: Any) -> Any:
        relu = (lambda x: L.ReLU()(x)) if self.ours else nn.relu
        for part in plan:
            if isinstance(part, Residual):
                x = relu(self.run(part.body, x) + self.run(part.shortcut, x))
            elif isinstance(part, Pool) and self.ours:
                x = L.MaxPool(part.size, 2, part.padding)(x)
            elif isinstance(part, Pool):
                x = nn.max_pool(x, (part.size,) * 2, (2, 2), [(part.padding,) * 2] * 2)
            else:
                args = (part.features, (part.size,) * 2, part.stride, part.size // 2)
                if self.ours:
                    x = L.BatchNorm()(L.Conv(*args, groups=part.groups, use_bias=False)(x))
                else:
                    x = nn.Conv(*args, feature_group_count=part.groups, use_bias=False)(x)
                    x = nn.BatchNorm(not self.training, momentum=0.9)(x)
                x = relu(x) if part.relu else x
        return x


class TorchResidual(torch.nn.Module):
    def __init__(self, body: torch.nn.Module, shortcut: torch.nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def torch_network(plan: Sequence[Any], params: Any) -> torch.nn.Module:
    kernels = (params[f"Conv_{i}"]["kernel"] for i in range(len(params)))

    def build(plan: Sequence[Any]) -> torch.nn.Sequential:
        layers: list[torch.nn.Module] = []
        for part in plan:
            if isinstance(part, Residual):
                layers.append(TorchResidual(build(part.body), build(part.shortcut)))
            elif isinstance(part, Pool):
                layers.append(torch.nn.MaxPool2d(part.size, 2, part.padding))
            else:
                weight = torch.tensor(next(kernels)).permute(3, 2, 0, 1)
                args = (weight.shape[1] * part.groups, part.features, part.size, part.stride)
                conv = torch.nn.Conv2d(*args, part.size // 2, groups=part.groups, bias=False)
                conv.weight.data.copy_(weight)
                layers += [conv, torch.nn.BatchNorm2d(part.features)]
                layers += [torch.nn.ReLU(inplace=True)] * part.relu
        return torch.nn.Sequential(*layers)

    head = torch.nn.Linear(*params["Dense_0"]["kernel"].shape)
    head.weight.data.copy_(torch.tensor(params["Dense_0"]["kernel"].T))
    head.bias.data.zero_()
    model = torch.nn.Sequential(
        build(plan), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), head
    )
    return model.to(memory_format=torch.channels_last)


def example(batch: int, pixels: int, plan: Sequence[Any]) -> tuple[Any, np.ndarray, np.ndarray]:
    """Variables, images and labels."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch, pixels, pixels, 3), np.float32)

    def fill(path: Any, spec: Any) -> np.ndarray:
        if path[-1].key != "kernel":
            return np.full(spec.shape, path[-1].key in ("scale", "var"), np.float32)
        return rng.standard_normal(spec.shape, np.float32) * (spec.shape[-1] / spec.size) ** 0.5

    specs = jax.eval_shape(Network(plan, False, True).init, jax.random.key(0), x)
    return jax.tree.map_with_path(fill, specs), x, rng.integers(CLASSES, size=batch)


def lazy_case(name: str, peer_names: Sequence[str], build: Callable[[str], Any]) -> Case:
    """A case whose contenders are built, by name, when they first run."""
    return Case(name, {who: lazy(functools.partial(build, who)) for who in (OURS, *peer_names)})


def training_step(batch: int, pixels: int, plan: Sequence[Any], who: str) -> Callable[[], Any]:
    variables, x, y = example(batch, pixels, plan)
    if who == OURS:
        program = peers.compile_ours(Network(plan, True, True), x)
        return peers.our_step(program, program.init(jax.random.key(0), variables), x, y)
    if who == "flax":
        return peers.flax_step(Network(plan, False, True), variables, x, y)
    model, images = torch_network(plan, variables["params"]), torch.tensor(x).permute(0, 3, 1, 2)
    return peers.torch_step(model, images, torch.tensor(y), compiled=who == "torch.compile")


def inference(batch: int, pixels: int, plan: Sequence[Any], who: str) -> Callable[[], Any]:
    variables, x, _ = example(batch, pixels, plan)
    if who == OURS:
        program = cx.compile(Network(plan, True, False), x)
        state = program.init(jax.random.key(0), variables)
        return functools.partial(program.predict, state, jax.device_put(x))
    if who == "flax":
        apply = jax.jit(Network(plan, False, False).apply)
        return functools.partial(apply, *jax.device_put((variables, x)))
    model = torch_network(plan, variables["params"]).eval()
    return functools.partial(torch.inference_mode()(model), torch.tensor(x).permute(0, 3, 1, 2))


def first_step(batch: int, pixels: int, plan: Sequence[Any], who: str) -> Callable[[], Any]:
    def run() -> Any:
        jax.clear_caches()
        return training_step(batch, pixels, plan, who)()

    return run


def training_cases(peer_names: Sequence[str]) -> Iterator[Case]:
    for name, setting in TRAINING.items():
        title = f"step, {name}, {setting[0]}×{setting[1]} px"
        yield lazy_case(title, peer_names, functools.partial(training_step, *setting))


def cases() -> Iterator[Case]:
    yield from training_cases(["flax", "torch"])
    for batch in (1, 32):
        build = functools.partial(inference, batch, 224, resnet18())
        yield lazy_case(f"inference, resnet-18, {batch}×224 px", ["flax", "torch"], build)
    for name in ("conv 32-64-128", "mobilenet 32…256"):
        build = functools.partial(first_step, *TRAINING[name])
        yield lazy_case(f"first call, {name}", ["flax"], build)
