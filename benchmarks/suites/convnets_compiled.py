"""The training steps of `convnets` against `torch.compile`, which takes minutes to compile them."""

from collections.abc import Iterator

from benchmarks.harness import Case
from benchmarks.suites.convnets import training_cases


def cases() -> Iterator[Case]:
    return training_cases(["torch.compile"])
