import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from ccvjax import models
from tests.models import tiny

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def base():
    layers = [
        L.Dense(4, name="ours"),
        L.LayerNorm(),
        nn.Dense(4, name="flax"),
        L.Dense(2, name="head"),
    ]
    model = cx.Sequential(layers)
    return model, jax.jit(model.init)(KEY, X)


def trained(model, variables, **options):
    program = cx.compile(model, X, loss=cx.losses.mse, optimizer=optax.adamw(0.1), **options)
    state = program.step(program.init(KEY, variables), X, np.ones((6, 2)))[0]
    before, after = cx.get_parameters(variables["params"]), cx.get_parameters(state.params)
    return state, {path for path in before if (before[path] != after[path]).any()}


def test_the_adapter_adds_its_scaled_product():
    variables = {"params": {"Dense_0": {"kernel": np.eye(2, dtype="f4"), "bias": np.zeros(2)}}}
    x = np.array([[1.0, 2.0]])
    model, variables = models.add_lora(
        cx.Sequential([L.Dense(2)]), variables, "*", x, rank=1, alpha=3, key=KEY
    )
    assert model.apply(variables, x).tolist() == [[1, 2]]

    variables["params"]["Dense_0"]["lora"] = {"down": np.ones((2, 1)), "up": np.array([[1.0, -1]])}

    assert model.apply(variables, x).tolist() == [[1 + 9, 2 - 9]]
    merged = models.merge_lora(model, variables)[1]
    assert merged["params"]["Dense_0"]["kernel"].tolist() == [[4, -3], [3, -2]]


def test_a_tied_kernel_takes_its_adapter_along():
    source, dense = cx.Input(), L.Dense(2, use_bias=False, name="dense")
    tied, x = cx.Model(source, dense(source) @ dense.parameter("kernel")), np.array([[1.0, 2.0]])
    variables = {"params": {"dense": {"kernel": np.eye(2, dtype="f4")}}}
    model, variables = models.add_lora(tied, variables, "*", x, rank=1, key=KEY)
    variables["params"]["dense"]["lora"] = {"down": np.ones((2, 1)), "up": np.array([[1.0, 0]])}

    # The kernel is now [[2, 0], [1, 1]].
    assert model.apply(variables, x).tolist() == [[10, 2]]
    assert tied.apply(models.merge_lora(model, variables)[1], x).tolist() == [[10, 2]]


def test_a_layer_that_would_train_unsaved_is_refused():
    model = cx.Sequential([L.Dense(2, name="body"), L.Dense(2, name="head", trainable=True)])
    with pytest.raises(ValueError, match="head has trainable=True"):
        models.add_lora(model, {"params": {}}, "body", X, key=KEY)


def test_only_the_adapter_trains_and_it_is_saved_alone_with_its_strength(base, tmp_path):
    path, selector = tmp_path / "adapter.safetensors", ["ours", "flax/*"]
    model, variables = models.add_lora(*base, selector, X, rank=2, alpha=8, key=KEY)

    state, moved = trained(model, variables)
    cx.save(path, state, only="*/lora/*")

    assert moved == {f"{x}/lora/{y}" for x in ("ours", "flax") for y in ("down", "up")}
    assert len(cx.load(path)) == 6
    other, blank = models.add_lora(*base, selector, X, rank=2, key=jax.random.key(1))
    served, merged = models.merge_lora(other, cx.load(path, like=blank, only="*/lora/*"))
    assert jax.tree.structure(merged) == jax.tree.structure(base[1])
    expected = jax.jit(model.apply)(state.variables, X)
    np.testing.assert_allclose(jax.jit(served.apply)(merged, X), expected, atol=1e-5)


def test_a_head_can_train_beside_the_adapter(base):
    model, variables = models.add_lora(*base, "ours/*", X, key=KEY, trainable=True)

    _, moved = trained(model, variables, trainable=["*/lora/*", "head/*"])

    assert moved == {"ours/lora/down", "ours/lora/up", "head/kernel", "head/bias"}


def test_the_mode_and_compute_type_reach_the_base():
    model = cx.Sequential([L.Dense(2), lambda x: x * 0 + cx.is_training()])
    program = cx.compile(models.LoRA(model, "*"), X, dtype="bfloat16")

    y, _ = program.apply(program.init(KEY).variables, X, train=True, key=KEY)

    assert (y.dtype, y.min()) == ("bfloat16", 1)


def test_stacked_blocks_get_an_adapter_each_and_generate(tmp_path):
    base = models.from_pretrained(tiny.checkpoint(tmp_path, "GPT2"), repeat=True, checkpoint=True)
    model, variables = models.add_lora(*base, "*/attention/*", tiny.IDS, rank=2, key=KEY)
    ups = cx.get_parameters(variables["params"], "*/lora/up")
    ups = {path: np.random.default_rng(0).normal(size=(2, 2, 16)) for path in ups}
    variables["params"] = cx.set_parameters(variables["params"], ups)

    served, merged = models.merge_lora(model, variables)

    expected = jax.jit(served.apply)(merged, tiny.IDS)
    np.testing.assert_allclose(jax.jit(model.apply)(variables, tiny.IDS), expected, atol=1e-4)
    assert abs(tiny.sample(expected) - tiny.recorded("GPT2")["logits"]).max() > 0.1
    first = models.generate(model, variables, tiny.IDS, 1)[:, -1]
    assert first.tolist() == expected[:, -1].argmax(-1).tolist()


def test_mistakes_are_named(base):
    with pytest.raises(ValueError, match=r"Dense layers only.*'LayerNorm_0/\*' matches no path"):
        models.add_lora(*base, ["head", "LayerNorm_0/*"], X, key=KEY)
    with pytest.raises(TypeError, match="example input"):
        models.add_lora(*base, "head", key=KEY)
    with pytest.raises(ValueError, match="no adapters"):
        models.merge_lora(models.LoRA(base[0], "head"), base[1])


def test_a_state_serves_as_variables_and_a_list_as_the_example(base):
    state = cx.State(base[1]["params"], {}, None, None, 0, KEY)
    model, variables = models.add_lora(base[0], state, "head", X.tolist(), key=KEY)
    state = state.replace(params=variables.pop("params"), collections=variables)

    merged = models.merge_lora(model, state)[1]

    jax.tree.map(np.testing.assert_array_equal, merged, base[1])
    with pytest.raises(TypeError, match=r'as {"params": ...}, got .*head'):
        models.add_lora(base[0], base[1]["params"], "head", X, key=KEY)
    with pytest.raises(ValueError, match='scales, in "constants", are missing'):
        models.merge_lora(model, {"params": state.params})


def test_generate_refuses_adapters_that_the_base_would_ignore():
    model = models.GPT2(vocab_size=4, width=2, depth=1, heads=1)
    shapes = jax.eval_shape(models.LoRA(model, "*/query/*").init, KEY, np.zeros((1, 2), int))

    with pytest.raises(ValueError, match="the base model would ignore"):
        models.generate(model, shapes, [1])
