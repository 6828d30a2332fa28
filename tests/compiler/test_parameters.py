import flax.linen as nn
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close
from tests.support.programs import KEY, assert_equal, examples, mlp, shapes, started

X, Y = examples()


def moved(before, after):
    old, new = cx.get_parameters(before.params), cx.get_parameters(after.params)
    return {path for path in old if (old[path] != new[path]).any()}


def test_a_frozen_parameter_has_no_decay_state_or_gradient_work():
    optimizer = optax.adamw(0.1, weight_decay=0.1)
    program, state = started(mlp(), X, trainable="head/*", optimizer=optimizer)
    assert moved(state, program.step(state, X, Y)[0]) == {"head/kernel", "head/bias"}
    assert not any("body" in path for path in shapes(state.opt_state))
    products = [p.lower().as_text().count("dot_general") for p in (program, started(mlp(), X)[0])]
    assert products == [3, 5]


def test_the_nearest_setting_wins_and_a_shared_layer_takes_its_first():
    shared = L.Dense(4, name="shared", use_bias=False)
    inner = [
        nn.Dense(4, name="flax"),
        L.Dense(4, name="lora", trainable=True, use_bias=False),
        shared,
    ]
    program, state = started(
        cx.Sequential([shared, cx.Sequential(inner, name="base", trainable=False)]), X
    )
    assert moved(state, program.step(state, X, Y)[0]) == {"shared/kernel", "base/lora/kernel"}


class WithFlaxNorm(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(use_running_average=not train)(x)


@pytest.mark.parametrize("norm", [L.BatchNorm(), WithFlaxNorm()], ids=["ours", "flax"])
def test_a_frozen_batch_norm_uses_its_stored_statistics(norm):
    program, state = started(mlp(norm), X, trainable=["head/*", "body/*"])
    new, outputs, _ = program.forward(state, X)
    assert_equal(new.collections, state.collections)
    assert_close(outputs, program.predict(state, X))


def test_the_first_matching_optimizer_wins():
    groups = {
        "*/bias": optax.set_to_zero(),
        ("head/*", "body/bias"): optax.sgd(0.1),
        "*": optax.set_to_zero(),
    }
    program, state = started(mlp(), X, optimizer=groups)
    assert moved(state, program.step(state, X, Y)[0]) == {"head/kernel"}


def test_select_gives_the_mask_that_optax_takes_also_beside_frozen_parameters():
    _, state = started(mlp(), X)
    mask = cx.select(state.params, "*/kernel")
    assert mask == {name: {"kernel": True, "bias": False} for name in ("body", "head")}
    decay = optax.add_decayed_weights(-0.5, mask)
    program, _ = started(mlp(), X, loss=lambda out, _: 0 * out, optimizer=decay, trainable="head/*")
    new, _ = program.step(program.init(KEY), X)
    assert_close(new.params["head"]["kernel"], 0.5 * state.params["head"]["kernel"])


def test_selectors_and_groups_that_miss_are_errors():
    with pytest.raises(ValueError, match=r"'haed/\*' matches no path.*head/"):
        started(mlp(), X, trainable=["body/*", "haed/*"])
    with pytest.raises(ValueError, match=r"No optimizer covers.*body/bias"):
        started(mlp(), X, optimizer={"head/*": optax.sgd(0.1)})


def test_the_optimizer_and_what_is_frozen_can_change_mid_run():
    first, state = started(mlp(), X, trainable="head/*", optimizer=optax.adam(0.1))
    state, _ = first.step(state, X, Y)
    second, _ = started(mlp(), X, optimizer=optax.adam(0.1))
    with pytest.raises(ValueError, match=r"another optimizer.*variables=state.variables"):
        second.step(state, X, Y)
    resumed = second.init(KEY, state.variables)
    assert_equal(resumed.params, state.params)
    assert len(moved(resumed, second.step(resumed, X, Y)[0])) == 4


def test_a_state_from_another_model_lists_every_mismatch():
    program, _ = started(mlp(), X)
    _, other = started(cx.Sequential([L.Dense(5, name="body"), L.Dense(3, name="top")]), X)
    pattern = r"(?s)missing: head/kernel.*wrong shape: body/kernel is float32\[4, 5\].*extra: top"
    with pytest.raises(ValueError, match=pattern):
        program.predict(other, X)
    with pytest.raises(ValueError, match=pattern.replace(": ", ": params/")):
        program.init(KEY, other.variables)


def test_parameters_are_read_and_written_by_path():
    _, state = started(mlp(), X)
    params = cx.set_parameters(state.params, {"head/bias": [1, 2, 3]})
    assert_equal(cx.get_parameters(params, "head/b*"), {"head/bias": np.array([1, 2, 3])})
    assert params["head"]["bias"].dtype == np.float32
    with pytest.raises(ValueError, match=r"(?s)wrong shape: head/bias.*extra: tail"):
        cx.set_parameters(params, {"head/bias": [1.0], "tail": 0})
