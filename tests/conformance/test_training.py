import jax
import numpy as np
import optax
from safetensors import safe_open

import ccvjax as cx
from ccvjax import layers as L
from tests.conformance.cases import data_folder
from tests.support.checks import assert_close


def variables(tensors, params, state):
    def kernel(index):
        return np.moveaxis(tensors[f"{params}.{index}"], 0, -1)

    def vector(index, kind=params):
        return tensors[f"{kind}.{index}"].ravel()

    return {
        "params": {
            "Conv_0": {"kernel": kernel(0)},
            "BatchNorm_0": {"scale": vector(1), "bias": vector(2)},
            "Conv_1": {"kernel": kernel(3), "bias": vector(4)},
            "Dense_0": {"kernel": kernel(5), "bias": vector(6)},
        },
        "batch_stats": {"BatchNorm_0": {"mean": vector(0, state), "var": vector(1, state)}},
    }


def test_five_steps_of_ccvs_own_training_run():
    with safe_open(data_folder("checkpoints") / "training_conv.safetensors", "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    model = cx.Sequential([
        L.Conv(4, (3, 3), padding=1, use_bias=False), L.BatchNorm(0.9, 1e-4), L.ReLU(),
        L.Conv(6, (3, 3), strides=2, padding=1), L.ReLU(), L.Flatten(), L.Dense(5), L.Softmax(),
    ])  # fmt: skip
    # ccv sums the loss over the batch of 4 and scales the gradient by 0.25, which is the mean.
    optimizer = optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.05, momentum=0.9))
    program = cx.compile(
        model, tensors["input.0"], loss=cx.losses.categorical_cross_entropy, optimizer=optimizer
    )
    state = program.init(jax.random.key(0), variables(tensors, "param", "state"))
    for step in range(5):
        x = tensors[f"input.{step}"]
        assert_close(program.forward(state, x)[1], tensors[f"output.{step}"])
        state, _ = program.step(state, x, tensors[f"target.{step}"].ravel())
    assert_close(state.variables, variables(tensors, "new_param", "new_state"))
