import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close, normal
from tests.support.programs import KEY, shapes

X = normal(0, 2, 3)


def dense(params, x):
    return x @ np.asarray(params["kernel"]) + np.asarray(params["bias"])


def paths(model, *inputs):
    return set(shapes(jax.eval_shape(model.init, KEY, *inputs)["params"]))


def kernels(model, *inputs):
    return {path.removesuffix("/kernel") for path in paths(model, *inputs) if "kernel" in path}


def test_unnamed_layers_are_counted_among_their_kind():
    plain = cx.Sequential([L.Dense(3), L.Dense(3, name="mid"), L.Dense(3)])
    longer = cx.Sequential([L.ReLU(), L.Dense(3), jnp.tanh, L.Dense(3, name="mid"), L.Dense(3)])
    assert kernels(plain, X) == kernels(longer, X) == {"Dense_0", "mid", "Dense_1"}


def test_equal_names_share_nothing():
    model = cx.Sequential([L.Dense(3, name=name) for name in ["fc", "fc", None, "Dense_0"]])
    assert kernels(model, X) == {"fc", "fc_1", "Dense_1", "Dense_0"}


def test_one_layer_used_twice_shares_its_weights_across_nested_models():
    shared = L.Dense(3)
    x = cx.Input()
    model = cx.Sequential([shared, cx.Sequential([cx.Model(x, shared(x)), L.Dense(3)], name="in")])
    params = jax.jit(model.init)(KEY, X)["params"]
    assert kernels(model, X) == {"Dense_0", "in/Dense_0"}
    expected = dense(params["in"]["Dense_0"], dense(params["Dense_0"], dense(params["Dense_0"], X)))
    assert_close(model.apply({"params": params}, X), expected)


def test_a_copy_has_its_own_weights_and_keeps_inner_sharing():
    shared = L.Dense(3)
    block = cx.Sequential([shared, shared])
    model = cx.Sequential([block, block.copy(trainable=False)])
    assert kernels(model, X) == {"Sequential_0/Dense_0", "Sequential_1/Dense_0"}


def test_a_graph_has_operators_pipes_and_several_inputs_and_outputs():
    a, b = cx.Input(), cx.Input()
    h = L.Dense(3, name="h")(a)
    mixed = (2 * h - b) / 4 + np.ones(3) * -b[:, :1]
    model = cx.Model(
        [a, b], [mixed.pipe(jnp.maximum, b), h @ np.eye(3)[:, :2], h.pipe(nn.Dense(1))]
    )
    y = normal(1, 2, 3)
    params = jax.jit(model.init)(KEY, X, y)["params"]
    h = dense(params["h"], X)
    expected = [np.maximum((2 * h - y) / 4 - y[:, :1], y), h[:, :2], dense(params["Dense_0"], h)]
    assert_close(model.apply({"params": params}, X, y), expected)


def test_several_results_are_passed_on_together():
    def halves(x):
        return x[:, :1], x[:, 1:]

    x = cx.Input()
    parts = x.pipe(halves)
    graph = cx.Model(
        x, [parts.pipe(lambda a, b: a + b), parts[1], parts.pipe(lambda both: both[0])]
    )
    assert_close(graph.apply({}, X), [X[:, :1] + X[:, 1:], X[:, 1:], X[:, :1]])
    assert_close(cx.Sequential([halves, lambda a, b: a * b]).apply({}, X), X[:, :1] * X[:, 1:])


def test_dependencies_join_the_model_and_run_first():
    order = []
    x = cx.Input()
    late = x.pipe(lambda x: order.append("late") or x)
    late.add_dependencies(x.pipe(lambda x: order.append("early") or x))
    cx.Model(x, late).apply({}, X)
    assert order == ["early", "late"]


def test_a_graph_of_a_thousand_layers_needs_no_recursion():
    y = x = cx.Input()
    for _ in range(1000):
        y = y + 1
    assert cx.Model(x, y).apply({}, np.zeros(1)).tolist() == [1000]


def test_graphs_that_cannot_run_are_refused_at_construction():
    a, b = cx.Input(), cx.Input()
    with pytest.raises(ValueError, match="not among the Model's inputs"):
        cx.Model(a, a + b)
    with pytest.raises(ValueError, match="outputs to be a symbol"):
        cx.Model(a, 3)
    first = a + 1
    with pytest.raises(ValueError, match="its own result"):
        cx.Model(a, first.add_dependencies(first + 1))
    with pytest.raises(TypeError, match=r"Write ReLU\(\.\.\.\)"):
        cx.Sequential([L.ReLU])


@pytest.mark.parametrize("form", ["graph", "sequential", "parameter"])
def test_an_output_head_can_be_tied_to_the_embedding(form):
    embedding, ids = L.Embedding(5, 3, name="embed"), cx.Input()
    rows = embedding(ids)
    model = {
        "graph": cx.Model(ids, embedding.attend(rows)),
        "sequential": cx.Sequential([embedding, embedding.attend]),
        "parameter": cx.Model(ids, rows @ embedding.parameter("embedding").pipe(jnp.transpose)),
    }[form]
    variables = jax.jit(model.init)(KEY, np.array([4, 0]))
    table = np.asarray(variables["params"]["embed"]["embedding"])
    assert shapes(variables) == {"params/embed/embedding": (5, 3)}
    assert_close(model.apply(variables, [4, 0]), table[[4, 0]] @ table.T)


def test_dynamic_builds_from_shapes_and_keeps_inner_sharing():
    def build(spec):
        shared = L.Dense(spec.shape[-1])
        return cx.Sequential([shared, shared, L.Dense(2 * spec.shape[-1])])

    model = cx.Sequential([L.Dense(5), cx.Dynamic(build)])
    found = shapes(jax.eval_shape(model.init, KEY, X)["params"]["Dynamic_0"]["Sequential_0"])
    assert sorted(found.values()) == [(5,), (5, 5), (5, 10), (10,)]


def test_dynamic_refuses_a_captured_layer():
    outside = L.Dense(3)
    with pytest.raises(ValueError, match="made outside"):
        cx.Dynamic(lambda _: cx.Sequential([outside])).init(KEY, X)


@pytest.mark.parametrize("checkpoint", [None, True])
def test_repeat_runs_independent_copies_with_a_shared_second_input(checkpoint):
    x, shift = cx.Input(), cx.Input()
    model = L.Repeat(
        cx.Model([x, shift], L.Dense(3)(x) + shift, name="b"), 4, checkpoint=checkpoint
    )
    variables = jax.jit(model.init)(KEY, X, X)
    stacked = np.asarray(variables["params"]["b"]["Dense_0"]["kernel"])
    assert len(np.unique(stacked[:, 0, 0])) == 4
    expected = X
    for kernel in stacked:
        expected = expected @ kernel + X
    assert_close(model.apply(variables, X, X), expected)


def test_repeat_draws_new_noise_for_each_copy_and_stacks_statistics():
    model = L.Repeat(cx.Sequential([L.Dropout(0.5)]), 3)
    y = model.apply({}, np.ones(4000, np.float32), train=True, rngs={"dropout": KEY})
    assert abs(np.mean(y > 0) - 1 / 8) < 0.02
    stats = jax.eval_shape(L.Repeat(L.BatchNorm(), 4).init, KEY, X)["batch_stats"]
    assert shapes(stats) == {"BatchNorm_0/mean": (4, 3), "BatchNorm_0/var": (4, 3)}


def test_repeat_lets_the_type_change_but_not_the_shape():
    def output(model, dtype):
        return jax.eval_shape(model.init_with_output, KEY, X.astype(dtype))[0]

    assert output(L.Repeat(L.Dense(3), 2, dtype=jnp.bfloat16), np.float32).dtype == jnp.bfloat16
    assert output(L.Repeat(nn.Dense(3), 2), jnp.bfloat16).dtype == np.float32
    with pytest.raises(ValueError, match=r"keep its input's shape, but gave float32\[2, 5\]"):
        output(L.Repeat(L.Dense(5), 2), np.float32)


class Wrapper(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        inner = cx.Sequential([L.Dense(3), lambda x: x + cx.is_training()])(x)
        return inner, jnp.asarray(train)


class WithSetup(nn.Module):
    def setup(self):
        self.stack = cx.Sequential([L.Dense(3), L.Dense(3)])

    def __call__(self, x):
        return self.stack(x)


def test_mode_and_type_reach_through_a_users_module():
    model = cx.Sequential([Wrapper()], dtype=jnp.bfloat16)
    variables = jax.jit(model.init)(KEY, X)
    (test, told_test), (train, told_train) = (
        model.apply(variables, 0 * X, train=t) for t in (None, True)
    )
    assert test.dtype == jnp.bfloat16
    assert (test.max(), told_test, train.min(), told_train) == (0, False, 1, True)
    assert {x.dtype.name for x in jax.tree.leaves(variables)} == {"float32"}


def test_a_container_made_in_setup_names_its_layers_as_usual():
    assert kernels(WithSetup(), X) == {"stack/Dense_0", "stack/Dense_1"}


def test_flax_layers_are_told_the_mode_unless_they_fix_it():
    def dropped(layer, train):
        y = cx.Sequential([layer]).apply({}, np.ones(64), train=train, rngs={"dropout": KEY})
        return bool((y == 0).any())

    assert dropped(nn.Dropout(0.5), True)
    assert not dropped(nn.Dropout(0.5), False)
    assert not dropped(nn.Dropout(0.5, deterministic=True), True)


def test_the_nearest_trainable_wins_under_plain_grad():
    inner = [L.Dense(3, name="frozen"), L.Dense(3, name="free", trainable=True)]
    model = cx.Sequential(inner, trainable=False)
    grads = jax.jit(lambda: jax.grad(lambda v: model.apply(v, X).sum())(model.init(KEY, X)))()
    assert not grads["params"]["frozen"]["kernel"].any()
    assert grads["params"]["free"]["bias"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("layer", [L.Dense(3, name="b"), nn.Dense(3, name="b")])
def test_an_error_names_the_path_and_the_input(layer):
    model = cx.Sequential([cx.Sequential([layer], name="a")])
    with pytest.raises(Exception, match=r'(?s)Dense "a/b", given float32\[2, 5\].*5, 3'):
        model.apply(jax.jit(model.init)(KEY, X), np.ones((2, 5), np.float32))


def test_notify_reaches_each_application_in_order():
    heard = []

    def hook(layer, tag, payload):
        heard.append((layer.name, tag, payload))

    shared = L.Dense(3, name="shared", on_notify=hook)
    cx.Sequential([shared, L.ReLU(), shared], name="root", on_notify=hook).notify(7, "x")
    assert heard == [("root", 7, "x"), ("shared", 7, "x"), ("shared", 7, "x")]
