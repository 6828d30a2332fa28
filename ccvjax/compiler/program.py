"""`compile`, and the `Program` that it returns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import unfreeze
from jax.sharding import Mesh
from jaxtyping import Array

from ccvjax.compiler import drawing, profiling, reports
from ccvjax.compiler.budget import Planner, workspace
from ccvjax.compiler.example import Example
from ccvjax.compiler.executable import Executable, is_tracing
from ccvjax.compiler.network import Network
from ccvjax.compiler.options import OtherWorkspace
from ccvjax.compiler.placement import place
from ccvjax.compiler.runner import Runner
from ccvjax.compiler.saving import Saving
from ccvjax.compiler.staged import Stages, Tape
from ccvjax.compiler.steps import Steps
from ccvjax.compiler.tables import Report
from ccvjax.ops.arrays import describe
from ccvjax.training import loop
from ccvjax.training.batches import DataSet, require_count
from ccvjax.training.history import History
from ccvjax.training.objective import Objective
from ccvjax.training.selectors import Selector, by_path, mismatches
from ccvjax.training.signature import Signature, arrays_in, spec_of
from ccvjax.training.state import State, normalised
from ccvjax.training.updates import Updater


def compile(
    model: Any,
    *example_inputs: Any,
    loss: Callable[..., Any] | None = None,
    metrics: Mapping[str, Callable[..., Any]] | None = None,
    targets: Any = None,
    optimizer: Any = None,
    trainable: Selector | None = None,
    clip_norm: float | None = None,
    dtype: Any = None,
    devices: int | str | Mesh | None = None,
    shard_params: bool = False,
    microbatches: int = 1,
    memory_budget: int | None = None,
    memory_compression: bool = False,
    memory_reduction: bool = False,
    donate: bool = False,
) -> "Program":
    """Turns a layer, a Linen module or a function into pure functions over a `State`.

    Args:
        example_inputs: arrays or `jax.ShapeDtypeStruct`s. Other shapes compile when they come.
        loss: `loss(outputs, targets)` gives values, `(values, weights)`, or a dict of either. Each
            term is its weighted mean over the whole batch, and the terms are added.
        metrics: names, and functions of the same kind.
        targets: an example, for planning before the first step. Built-in losses need none.
        optimizer: an optax transformation, or `{selector: transformation}`: the first match wins.
        trainable: a selector. The parameters that it leaves out are frozen.
        clip_norm: the largest global norm of the gradients. Adds the metric `grad_norm`.
        dtype: the compute type. Parameters, inputs and losses keep theirs.
        devices: a count, "all" or a mesh, over which each batch is divided.
        shard_params: also divide parameters, gradients and optimizer state.
        microbatches: compute each batch's gradient in this many parts.
        memory_budget: the most bytes of workspace for a step on each device. The compiler chooses
            what to recompute, or raises and names the least that it can reach.
        memory_compression: keep the inputs and outputs of 2-D convolutions in ccv's lossy LSSC
            code. Forward results stay exact, and gradients become approximate.
        memory_reduction: keep ReLU masks as bits, and widened arrays in their original type.
        donate: let `step` and `apply_gradients` reuse, and so invalidate, the state passed in.
    """
    require_count("microbatches", microbatches)
    if dtype is not None and not jnp.issubdtype(dtype := jnp.dtype(dtype), jnp.floating):
        raise ValueError(f"dtype must be a floating-point type, got {dtype}.")
    signature = Signature(example_inputs)
    placement = place(devices, shard_params)
    objective = Objective(loss, metrics)
    network = Network(model, signature.specs, dtype, trainable, placement)
    updater = None
    if optimizer is not None:
        updater = Updater(
            optimizer, network.survey.variables["params"], network.trainable, clip_norm
        )
    if memory_budget is not None:
        require_count("memory_budget", memory_budget)
    saving = Saving(memory_compression, memory_reduction)
    steps = Steps(network, objective, updater, placement, microbatches, saving)
    return Program(steps, signature, spec_of(arrays_in(targets)), memory_budget, donate)


class Program:
    """A compiled model. It holds no arrays: its methods take a `State` and return a new one.

    `inputs` is one array or pytree, or a tuple for several. All methods but `fit` and `evaluate`
    work under `jax.jit`.
    """

    def __init__(
        self, steps: Steps, signature: Signature, targets: Any, budget: int | None, donate: bool
    ) -> None:
        self._steps, self._signature = steps, signature
        self._network, self._placement = steps.network, steps.placement
        self._example = Example(steps, targets)
        self._init = Executable(steps.init, self._placement)
        self._step = Planner(Steps.step, steps, budget, donate)
        self._run = Executable(steps.run, self._placement, static_argnums=(4, 5))
        self._predict = Executable(steps.predict, self._placement)
        # The jitted function of the last prediction from JAX arrays, and the form of its inputs.
        self._direct: Any = None
        self._array_type: type | None = None
        self._array_count: int | None = None
        self._one_array: type | None = None
        self._stages = Stages(steps, donate)
        self._runner = Runner(steps, budget)
        if targets is not None:
            jax.eval_shape(steps.test, self._example.state, self._example.batch)
        if budget is not None and self._example.can_train:
            self._step.plan(self._example.state, self._example.batch)

    def __repr__(self) -> str:
        shapes = f"{describe(self.input_spec)} -> {describe(self.output_spec)}"
        return f"<Program of {type(self.model).__name__}: {shapes}>"

    @property
    def model(self) -> Any:
        return self._network.model

    @property
    def input_spec(self) -> tuple[Any, ...]:
        """The shapes and types of the example inputs."""
        return self._signature.specs

    @property
    def output_spec(self) -> Any:
        """The shapes and types of the outputs for the example inputs."""
        return self._network.survey.outputs

    def init(self, key: Array, variables: Mapping[str, Any] | None = None) -> State:
        """A fresh state, made directly on its devices.

        `variables` supplies whole collections, such as `{"params": ...}`; the others start anew.
        """
        if not hasattr(key, "dtype"):
            raise TypeError(f"init needs a key such as jax.random.key(0), got {key!r}.")
        given = arrays_in(unfreeze(dict(variables or {})))
        known = self._network.survey.variables
        needed = {name: known[name] for name in given if name in known}
        if problems := mismatches(by_path(given), by_path(needed)):
            raise ValueError("These variables are not this model's:\n  " + "\n  ".join(problems))
        if is_tracing():
            return self._init(key, given)
        if self._placement.mesh is not None:
            # A key that lies on one device could not be used on the others.
            key = jax.device_get(jax.random.key_data(key))
        return self._init(key, self._placement.put_variables(given))

    def step(
        self, state: State, inputs: Any, targets: Any = None
    ) -> tuple[State, dict[str, Array]]:
        """Forward, loss, backward and update in one executable. It does not wait for the result."""
        return self._step.run(
            *self._placed(state, (self._signature.arguments(inputs), arrays_in(targets)))
        )

    def predict(self, state: State, inputs: Any, mutable: str | Sequence[str] = ()) -> Any:
        """The outputs in test mode. With `mutable` collections it returns `outputs, state`."""
        # The checks would take a third of a small model's call, so inputs of a form that has passed
        # them go straight to JAX. Each Python call here would cost a fortieth.
        try:
            if type(state) is State and not mutable:
                if type(inputs) is self._one_array:
                    return self._direct(state.params, state.collections, state.key, inputs)
                if type(inputs) is tuple and len(inputs) == self._array_count:
                    for x in inputs:
                        if type(x) is not self._array_type:
                            break
                    else:
                        return self._direct(state.params, state.collections, state.key, *inputs)
        except (OtherWorkspace, ValueError):
            # Inside a trace JAX refuses compiler options. Any other error is raised again below.
            pass
        return self._checked_predict(state, inputs, mutable)

    def _checked_predict(self, state: State, inputs: Any, mutable: str | Sequence[str]) -> Any:
        mutable = (mutable,) if isinstance(mutable, str) else tuple(mutable)
        if mutable and (unknown := set(mutable) - set(state.collections)):
            raise ValueError(f"The state has {list(state.collections)}, not {sorted(unknown)}.")
        state, inputs = self._placed(state, self._signature.arguments(inputs))
        if mutable:
            outputs, changed = self._run(
                state.params, state.collections, inputs, state.key, False, mutable
            )
            return outputs, state.replace(collections=state.collections | changed)
        outputs = self._predict(state.params, state.collections, state.key, *inputs)
        is_direct = self._signature.arrays and self._placement.mesh is None and not is_tracing()
        if is_direct and isinstance(inputs[0], jax.Array):
            self._direct = self._predict.outermost.latest
            self._array_type, self._array_count = type(inputs[0]), len(inputs)
            self._one_array = self._array_type if len(inputs) == 1 else None
        return outputs

    def apply(
        self,
        variables: Mapping[str, Any],
        inputs: Any,
        train: bool = False,
        key: Array | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """The model as one differentiable function, which gives `outputs, collections`."""
        collections = unfreeze(dict(variables))
        params = collections.pop("params", {})
        inputs = self._signature.arguments(inputs)
        if not is_tracing():
            params, collections = self._placement.put_variables((params, collections))
            inputs = self._placement.put_batch(inputs)
        mutable = tuple(collections) if train else ()
        outputs, changed = self._run(params, collections, inputs, key, train, mutable)
        return outputs, collections | changed

    def forward(self, state: State, inputs: Any) -> tuple[State, Any, Tape]:
        """Runs in training mode, and gives `state, outputs, tape`."""
        return self._stages.forward(*self._placed(state, self._signature.arguments(inputs)))

    def backward(
        self,
        state: State,
        tape: Tape,
        output_grads: Any = None,
        *,
        params: bool = True,
        inputs: bool | Sequence[int] = True,
        added_losses: float = 1.0,
    ) -> tuple[State, Any]:
        """Adds to `state.grads`, and gives `state, input_grads`. There is no second forward pass.

        `output_grads` is shaped like the outputs; None means ones. `params=False` skips the
        parameters. `inputs` is False, or the positions of the inputs that need a gradient; the
        others, like integer inputs, get None. `added_losses` weighs what `add_loss` reported.
        """
        state, output_grads = self._placed(state, arrays_in(output_grads))
        state, grads = self._stages.backward(
            state, tape, output_grads, added_losses, params, inputs
        )
        return state, None if inputs is False else grads[0] if len(grads) == 1 else grads

    def apply_gradients(self, state: State, grads: Any = None) -> State:
        """Updates with `grads`, or else with the accumulated sum, and clears that sum.

        With neither it returns the state unchanged.
        """
        if grads is None and state.grads is None:
            return state
        if grads is not None:
            state = state.replace(grads=arrays_in(grads))
        return self._stages.apply_gradients(self._placed(state, ())[0])

    def fit(
        self,
        state: State,
        data: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        validation: Any = None,
        callback: Callable[[State, History], Any] | None = None,
        every: int | None = None,
        checkpoint: Any = None,
        progress: bool | None = None,
    ) -> tuple[State, History]:
        """Trains, and gives `state, history`. On Ctrl-C it returns what it has reached.

        Args:
            data: `(inputs, targets)` as arrays, or any iterable of such batches.
            epochs, steps: it stops at whichever comes first. With neither, after one epoch.
            batch_size, shuffle: for arrays. By default 32, in a new order each epoch.
            validation: data to evaluate at each report.
            callback: `callback(state, history)` runs after each report. True stops the run.
            every: report after this many steps, instead of after each epoch.
            checkpoint: a folder, or `Checkpoints`, to save into as it goes. If a run is saved there
                it goes on in place of `state`, and `epochs` and `steps` count from its start.
            progress: whether to show a bar. By default, in a terminal or a notebook.

        Raises:
            TrainingError: a loss or an update is not finite.
        """
        schedule = loop.Schedule(1 if epochs is None and steps is None else epochs, steps, every)
        data = DataSet(data, self._signature, batch_size, shuffle)
        if validation is not None:
            validation = DataSet(validation, self._signature, batch_size, shuffle=False)
        return loop.fit(
            self._runner,
            normalised(state),
            data,
            schedule,
            validation,
            callback,
            progress,
            checkpoint,
        )

    def evaluate(
        self, state: State, data: Any, *, batch_size: int | None = None
    ) -> dict[str, float]:
        """The losses and metrics in test mode, with every example counted once."""
        data = DataSet(data, self._signature, batch_size, shuffle=False)
        return loop.evaluate(self._runner, normalised(state), data)

    def summary(self) -> Report:
        """Each layer with its output and parameters. Nothing runs."""
        return reports.summary(self._network)

    def explain(self) -> Report:
        """For each layer: its lowering and why, fusions, recomputation, FLOPs and saved bytes."""
        example, steps, plan = self._example, self._steps, None
        if not example.knows_targets:
            steps = dataclasses.replace(steps, objective=Objective(None, None))
        elif example.can_train:
            plan = self._step.plan(example.state, example.batch).recomputation
        return reports.explain(steps, example.state, example.batch, plan)

    def dot(self) -> str:
        """The flow of data between layers, in Graphviz's language. Nothing runs."""
        return drawing.dot(self._steps, self._example.state)

    def lower(self) -> jax.stages.Lowered:
        """The step for the example inputs, or `predict` without an optimizer, as JAX sees it."""
        state, batch = self._example.state, self._example.batch
        if self._steps.updater is None:
            return self._predict.lower(state.params, state.collections, state.key, *batch[0])
        self._example.require_targets()
        return self._step.plan(state, batch).executable.lower(state, batch)

    def memory(self) -> int:
        """The bytes of workspace that `lower()` needs on each device, by XLA's own analysis."""
        return workspace(self.lower().compile())

    def profile(self, state: State, inputs: Any, targets: Any = None, repeats: int = 3) -> Report:
        """Runs a few steps on a copy of `state`, and gives the measured time of each layer."""
        require_count("repeats", repeats)
        batch = (self._signature.arguments(inputs), arrays_in(targets))
        state, batch = self._placed(self._runner.copy(normalised(state)), batch)
        compiled = self._step.plan(state, batch).executable.lower(state, batch).compile()

        def run() -> State:
            nonlocal state
            state, _ = compiled(state, batch)
            return state

        return profiling.profile(self._network.survey, compiled.as_text() or "", run, repeats)

    def _placed(self, state: State, batch: Any) -> tuple[State, Any]:
        state = normalised(state)
        if self._placement.mesh is None or is_tracing():
            return state, batch
        return self._placement.put_state(state), self._placement.put_batch(batch)
