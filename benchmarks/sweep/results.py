"""The sweep's CSV file, and what it says about the targets."""

import csv
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).parents[1] / "results" / "sweep.csv"

HOT = {
    *("attention", "Attention", "roi_align", "ROIAlign", "nms", "NMS"),
    *("segmented_matmul", "SegmentedDense", "segmented_swiglu", "SegmentedSwiGLU"),
    *("conv", "Conv", "max_pool", "MaxPool", "avg_pool", "AvgPool", "linear_cross_entropy"),
    *("gated_delta", "GatedDelta", "lstm", "LSTM", "MixtureOfExperts"),
    *("walsh_hadamard_transform", "WalshHadamardTransform"),
}
NETWORKS = {"Sequential", "Model", "Repeat"}


class Row(NamedTuple):
    name: str
    interface: str
    size: str
    ours_ms: float
    jax_ms: float
    torch_ms: float

    @property
    def key(self) -> tuple[str, str, str]:
        return self.name, self.size, self.interface

    @property
    def ratio(self) -> float:
        """How many times as fast as the best peer."""
        return min(self.jax_ms, self.torch_ms) / self.ours_ms

    def __str__(self) -> str:
        ours = self.ours_ms
        peers = f"JAX {self.jax_ms / ours:.2f}x | PyTorch {self.torch_ms / ours:.2f}x"
        return f"{self.ratio:6.2f}x {' '.join(self[:3])} | {ours:.3g} ms | {peers}"


def read(path: Path = PATH) -> list[Row]:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return [Row(*line[:3], *map(float, line[3:])) for line in list(csv.reader(file))[1:]]


def update(rows: Iterable[Row], listed: set[tuple[str, str]], path: Path = PATH) -> None:
    """Adds or replaces `rows`, and drops those whose name and size are no longer `listed`."""
    merged = {row.key: row for row in (*read(path), *rows) if row.key[:2] in listed}
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Row._fields)
        for _, row in sorted(merged.items()):
            writer.writerow([*row[:3], *(f"{time:.4g}" for time in row[3:])])


def report(rows: list[Row]) -> str:
    """The rows from best to worst, then a line for each target."""
    lines = [str(row) for row in sorted(rows, key=lambda row: -row.ratio)]
    behind_jax = sum(row.ours_ms > 1.1 * row.jax_ms for row in rows)
    behind_torch = sum(row.ours_ms > 1.5 * row.torch_ms for row in rows)
    lines += [
        f"{behind_jax} of {len(rows)} rows take over 1.1 times as long as plain JAX",
        f"{behind_torch} of {len(rows)} rows take over 1.5 times as long as PyTorch",
    ]
    times = {row.key: row.ours_ms for row in rows}
    for (name, size, interface), time in times.items():
        twin = times.get((name, f"{size} bfloat16", interface), 0)
        if twin > 1.1 * time:
            lines.append(
                f"bfloat16 takes {twin / time:.2f} times as long: {name} {interface} {size}"
            )
    groups = {
        "all rows": rows,
        "hot operations and whole networks": [row for row in rows if row.name in HOT | NETWORKS],
    }
    for what, group in groups.items():
        if group:
            mean = statistics.geometric_mean(row.ratio for row in group)
            lines.append(f"geometric mean against the best peer, {what}: {mean:.2f}x")
    return "\n".join(lines)
