"""Compiles a training step within a budget, checked against XLA's own memory analysis."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ccvjax.compiler.executable import Executable, is_tracing
from ccvjax.compiler.recomputation import Recomputation
from ccvjax.compiler.steps import Steps

# The estimate is rough, and a near miss costs a whole compilation.
_MARGIN = 0.93


def workspace(compiled: jax.stages.Compiled) -> int:
    analysis: Any = compiled.memory_analysis()
    return analysis.temp_size_in_bytes


class Plan(NamedTuple):
    executable: Executable
    recomputation: Recomputation | None
    # Measured only under a budget.
    workspace: int = 0


class Planner:
    """Runs `function(steps, *args)`. Under a budget, each new set of shapes gets its own plan."""

    def __init__(
        self, function: Callable[..., Any], steps: Steps, budget: int | None, donate: bool
    ) -> None:
        self._function, self._steps, self.budget, self._donate = function, steps, budget, donate
        self._unplanned = self._plan_with(None)
        self._plans: dict[Any, Plan] = {}
        self.run = self._unplanned.executable if budget is None else self._run_planned

    def plan(self, *args: Any) -> Plan:
        plan = self.closest(*args)
        if self.budget is not None and plan.workspace > self.budget:
            raise ValueError(
                f"memory_budget={self.budget} cannot be met. The least workspace that a plan "
                f"reached is {plan.workspace} bytes ({plan.workspace / 2**20:.1f} MiB). Raise the "
                "budget, or use microbatches."
            )
        return plan

    def closest(self, *args: Any) -> Plan:
        """A plan within the budget, or else the smallest."""
        if self.budget is None:
            return self._unplanned
        leaves, structure = jax.tree.flatten(args)
        key = (structure, *((x.shape, x.dtype) for x in leaves))
        if key not in self._plans:
            self._plans[key] = self._search(args, self.budget)
        return self._plans[key]

    def _run_planned(self, *args: Any) -> Any:
        if not is_tracing():
            return self.plan(*args).executable(*args)
        specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        with jax.core.eval_context():
            plan = self.plan(*specs)
        return plan.executable(*args)

    def _plan_with(self, recomputation: Recomputation | None) -> Plan:
        saving = dataclasses.replace(self._steps.saving, recomputation=recomputation)
        steps = dataclasses.replace(self._steps, saving=saving)

        def step(*args: Any) -> Any:
            return self._function(steps, *args)

        executable = Executable(
            step, steps.placement, trains=True, donate_argnums=(0,) * self._donate
        )
        return Plan(executable, recomputation)

    def _search(self, args: Any, budget: int) -> Plan:
        """Tries at most four plans: none, two that aim at the budget, and the smallest."""
        measured: dict[Any, int] = {}
        points: list[tuple[int, int]] = []
        plans: list[Plan] = []
        scale = 1.0
        for attempt in range(4):
            recomputation = Recomputation(_aim(points, budget) if attempt < 3 else 0, scale)
            plan = self._plan_with(recomputation)
            lowered = plan.executable.lower(*args)
            if (decisions := recomputation.decisions()) not in measured:
                measured[decisions] = workspace(lowered.compile())
            plans.append(plan._replace(workspace=measured[decisions]))
            if measured[decisions] <= budget:
                return plans[-1]
            estimate = recomputation.estimate()
            if attempt == 0 and estimate > measured[decisions]:
                scale, estimate = measured[decisions] / estimate, measured[decisions]
            points.append((estimate, measured[decisions]))
        # Every search tries these two, so a budget of the lesser is sure to be met.
        return min(plans[0], plans[-1], key=lambda plan: plan.workspace)


def _aim(points: list[tuple[int, int]], budget: int) -> float:
    """The estimate that should fit the budget, from the (estimate, workspace) of earlier plans."""
    if not points:
        return math.inf
    estimate, measured = points[-1]
    slope = estimate / measured
    if len(points) > 1 and points[0][1] > measured:
        slope = (points[0][0] - estimate) / (points[0][1] - measured)
    return _MARGIN * (estimate - slope * (measured - budget))
