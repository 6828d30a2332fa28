"""Each way to call a piece of work, as one function for each contender."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch

import ccvjax as cx
from benchmarks.harness import OURS
from benchmarks.sweep.operands import Operands, to_torch
from benchmarks.sweep.work import APPLY, JIT, Function, Work
from ccvjax import layers as L
from ccvjax.ops.arrays import is_float

Contenders = dict[str, Callable[[], Any]]

RATE = 1e-3
FIT_STEPS = 64


class Interfaces:
    def __init__(self, work: Work) -> None:
        self.work, self.operands = work, Operands(work)
        self.inputs, self.variables = jax.device_put(
            (self.operands.inputs, self.operands.variables)
        )
        self.key = jax.random.key(0)
        self._plain_jit = jax.jit(self._plain)
        self.outputs = jax.tree.leaves(jax.eval_shape(self._ours, self.variables, *self.inputs))

    def names(self) -> list[str]:
        """The interfaces that apply."""
        names = set(self.work.through or (APPLY if self.work.is_layer else JIT))
        learns = self.operands.moving or self.variables.get("params")
        if not (learns and is_float(self.outputs[0])):
            names -= {"jit+grad", "apply+grad", "step", "fit"}
        if self.work.train:
            names -= {"predict"}
        if len({x.shape[:1] for x in self.inputs}) != 1:
            names -= {"fit"}
        return sorted(names)

    def contenders(self, name: str) -> Contenders:
        if name.endswith("+grad"):
            return self._both_passes()
        return self._training(name) if name in ("step", "fit") else self._forward(name)

    def _ours(self, variables: Any, *inputs: Any) -> Any:
        if not self.work.is_layer:
            return self.work.ours(*inputs)
        if not self.work.train:
            return self.work.ours.apply(variables, *inputs)
        options = {"train": True, "rngs": {"dropout": self.key}, "mutable": ["batch_stats"]}
        return self.work.ours.apply(variables, *inputs, **options)[0]

    def _plain(self, variables: Any, *inputs: Any) -> Any:
        named = _by_name(variables, lambda x: x.astype(self.work.dtype))
        return self.work.jax(*inputs, **named)

    def _torch(self, variables: Any, *inputs: Any) -> Any:
        cast = None if self.work.dtype == "float32" else torch.Tensor.bfloat16
        return self.work.torch(*inputs, **_by_name(variables, cast))

    def _forward(self, name: str) -> Contenders:
        ours = functools.partial(jax.jit(self._ours), self.variables, *self.inputs)
        if name == "predict":
            program = cx.compile(self.work.ours, *self.inputs)
            state = _started(program, self.variables)
            ours = functools.partial(program.predict, state, _as_batch(self.inputs))
        variables = self.operands.torch_variables(self.operands.variables)
        inputs = self.operands.torch_inputs()
        return {
            OURS: ours,
            "jax": functools.partial(self._plain_jit, self.variables, *self.inputs),
            "torch": _with_own_results(lambda: self._torch(variables, *inputs), inputs),
        }

    def _both_passes(self) -> Contenders:
        """The floating-point results, then the gradients of the parameters and of the inputs."""
        moving = self.operands.moving
        floats = [i for i, y in enumerate(self.outputs) if is_float(y)]
        cotangents = [self.operands.cotangent(self.outputs[i]) for i in floats]

        def in_jax(function: Function) -> Callable[[], Any]:
            def passes(variables: Any, inputs: Any, cotangents: Any) -> Any:
                def forward(params: Any, moved: dict[int, Any]) -> Any:
                    merged = (moved.get(i, x) for i, x in enumerate(inputs))
                    outputs = jax.tree.leaves(function({**variables, "params": params}, *merged))
                    return [outputs[i] for i in floats]

                moved = {i: inputs[i] for i in moving}
                outputs, pull_back = jax.vjp(forward, variables.get("params", {}), moved)
                typed = [g.astype(y.dtype) for g, y in zip(cotangents, outputs, strict=True)]
                return jax.tree.leaves((outputs, pull_back(typed)))

            return functools.partial(jax.jit(passes), self.variables, self.inputs, on_device)

        on_device = jax.device_put(cotangents)
        variables = self.operands.torch_variables(self.operands.variables)
        inputs = self.operands.torch_inputs()
        leaves = [*jax.tree.leaves(variables.get("params")), *(inputs[i] for i in moving)]
        leaves = [x.requires_grad_() for x in leaves]
        first = jax.tree.leaves(self._torch(variables, *inputs))
        seeds = [
            torch.empty_like(first[i]).copy_(to_torch(g))
            for i, g in zip(floats, cotangents, strict=True)
        ]

        def in_torch() -> Any:
            results = jax.tree.leaves(self._torch(variables, *inputs))
            outputs = [results[i] for i in floats]
            return *outputs, *torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)

        return {
            OURS: in_jax(self._ours),
            "jax": in_jax(self._plain),
            "torch": _with_own_results(in_torch, [*inputs, *seeds]),
        }

    def _training(self, name: str) -> Contenders:
        """One SGD update, or `FIT_STEPS` of them on NumPy data. Each gives the last loss."""
        model, variables, plain, pytorch = self._trainable()
        loss, batch = self.work.loss, (self.operands.inputs, self.operands.targets)
        optimizer = optax.sgd(RATE)
        program = cx.compile(model, *self.inputs, loss=loss.ours, optimizer=optimizer, donate=True)
        state = _started(program, jax.tree.map(np.array, variables))
        rest = jax.device_put(jax.tree.map(np.array, variables))
        params = rest.pop("params")

        @functools.partial(jax.jit, donate_argnums=0)
        def update(params: Any, rest: Any, inputs: Any, targets: Any) -> Any:
            value, gradients = jax.value_and_grad(
                lambda params: loss.jax(plain({**rest, "params": params}, *inputs), targets)
            )(params)
            return jax.tree.map(lambda x, g: x - RATE * g, params, gradients), value

        def our_step(inputs: Any, targets: Any) -> Any:
            nonlocal state
            state, metrics = program.step(state, _as_batch(inputs), targets)
            return metrics["loss"]

        def plain_step(inputs: Any, targets: Any) -> Any:
            nonlocal params
            params, value = update(params, rest, inputs, targets)
            return value

        tensors = self.operands.torch_variables(variables)
        sgd = torch.optim.SGD(
            [x.requires_grad_() for x in jax.tree.leaves(tensors["params"])], RATE, fused=True
        )

        def torch_step(inputs: Any, targets: Any) -> Any:
            sgd.zero_grad()
            value = loss.torch(pytorch(tensors, *inputs), targets)
            value.backward()
            sgd.step()
            return value

        if name == "step":
            on_device = jax.device_put(batch)
            in_torch = self.operands.torch_inputs(), jax.tree.map(to_torch, batch[1])
            return {
                OURS: functools.partial(our_step, *on_device),
                "jax": functools.partial(plain_step, *on_device),
                "torch": functools.partial(torch_step, *in_torch),
            }

        data = jax.tree.map(lambda x: np.concatenate([x] * FIT_STEPS), batch)
        size = len(self.inputs[0])

        def fit() -> Any:
            options = {"batch_size": size, "shuffle": False, "progress": False}
            history = program.fit(state, (_as_batch(data[0]), data[1]), **options)[1]
            return history.steps["loss"][-1]

        def loop(step: Function, inputs: Any, targets: Any) -> Any:
            for start in range(0, FIT_STEPS * size, size):
                rows = slice(start, start + size)
                value = step([x[rows] for x in inputs], None if targets is None else targets[rows])
            return value

        return {
            OURS: fit,
            "jax": functools.partial(loop, plain_step, *data),
            "torch": functools.partial(loop, torch_step, *jax.tree.map(to_torch, data)),
        }

    def _trainable(self) -> tuple[Any, Any, Function, Function]:
        """A layer with no parameters learns an offset to its first input."""
        if self.variables.get("params"):
            return self.work.ours, self.operands.variables, self._plain, self._torch
        shape, symbols = self.inputs[0].shape, [cx.Input() for _ in self.inputs]
        offset = L.Parameter(shape, name="offset")()
        model = cx.Model(symbols, self.work.ours(symbols[0] + offset, *symbols[1:]))

        def shifted(peer: Function) -> Function:
            return lambda variables, x, *rest: peer(
                x + variables["params"]["offset"]["value"], *rest
            )

        variables = {"params": {"offset": {"value": np.zeros(shape, np.float32)}}}
        return model, variables, shifted(self.work.jax), shifted(self.work.torch)


def _started(program: cx.Program, variables: Any) -> cx.State:
    """`program.init` for plain SGD, without the compilation that takes a tenth of the sweep."""
    like = jax.eval_shape(program.init, jax.random.key(0))
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
    collections = dict(variables)
    return jax.device_put(
        state.replace(params=collections.pop("params", {}), collections=collections)
    )


def _by_name(variables: Any, cast: Function | None) -> dict[str, Any]:
    """The parameters in the compute type, merged with the other collections."""
    named = variables.get("params", {})
    named = jax.tree.map(cast, named) if cast else named
    for collection, tree in variables.items():
        named = named if collection == "params" else _merged(named, tree)
    return named


def _merged(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    return a | {key: _merged(a[key], x) if key in a else x for key, x in b.items()}


def _as_batch(inputs: Any) -> Any:
    return inputs[0] if len(inputs) == 1 else tuple(inputs)


def _with_own_results(run: Callable[[], Any], given: list[torch.Tensor]) -> Callable[[], Any]:
    """PyTorch may answer with a view, where JAX has to write an array. Such results are copied."""
    seen = {x.untyped_storage().data_ptr() for x in given}
    views = []
    for y in jax.tree.leaves(run()):
        views.append(y.untyped_storage().data_ptr() in seen or (y.numel() > 1 and 0 in y.stride()))
        seen.add(y.untyped_storage().data_ptr())
    if not any(views):
        return run
    return lambda: [
        y.clone(memory_format=torch.contiguous_format) if is_view else y
        for y, is_view in zip(jax.tree.leaves(run()), views, strict=True)
    ]
