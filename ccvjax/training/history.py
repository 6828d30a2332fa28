"""The record of a training run."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

VALIDATION = "val_"


class History(Mapping[str, list[float]]):
    """Maps each loss and metric to its value at every report: by default, one for each epoch.

    Validation results have the prefix `val_`.
    """

    def __init__(self) -> None:
        self._reports: dict[str, list[float]] = {}
        self._steps: dict[str, list[np.ndarray]] = {}
        self.report_steps: list[int] = []
        """`state.step` at each report."""
        self.first_step = 0
        """`state.step` when the run began."""
        self.interrupted = False
        """Whether Ctrl-C ended the run."""

    def __getitem__(self, name: str) -> list[float]:
        return self._reports[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    def __repr__(self) -> str:
        last = "".join(f", {name}={values[-1]:.4g}" for name, values in self.items())
        return f"History({len(self.report_steps)} reports{last})"

    @property
    def steps(self) -> dict[str, np.ndarray]:
        """Each training loss and metric at every step."""
        return {name: np.concatenate(parts) for name, parts in self._steps.items()}

    def add_steps(self, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            self._steps.setdefault(name, []).append(value)

    def add_report(self, step: int, values: Mapping[str, float]) -> None:
        self.report_steps.append(step)
        for name, value in values.items():
            self._reports.setdefault(name, []).append(value)
        self._steps = {name: [joined] for name, joined in self.steps.items()}

    def plot(self, *names: str) -> Any:
        """A Matplotlib figure with a panel for each of `names`, or for all. Needs `matplotlib`."""
        from matplotlib import pyplot

        steps = self.steps
        if not steps or set(names) - set(steps):
            raise ValueError(f"Cannot plot {list(names) or 'anything'}: there are {list(steps)}.")
        names = names or tuple(steps)
        size = (4.5 * len(names), 3.2)
        figure, panels = pyplot.subplots(ncols=len(names), figsize=size, squeeze=False)
        for panel, name in zip(panels[0], names, strict=True):
            at = self.first_step + 1 + np.arange(len(steps[name]))
            panel.plot(at, steps[name], "C0", alpha=0.25, linewidth=1)
            for key, style, label in [
                (name, "C0.-", "training"),
                (VALIDATION + name, "C1.-", "validation"),
            ]:
                if key in self:
                    panel.plot(self.report_steps, self[key], style, label=label)
                    panel.legend()
            panel.set_title(name, parse_math=False)
            panel.set_xlabel("step")
        figure.tight_layout()
        if "inline" in pyplot.get_backend():
            # A notebook shows a cell's last value, and then once more if that figure is still open.
            figure._repr_mimebundle_ = lambda **_: pyplot.close(figure)  # type: ignore[attr-defined]
        return figure
