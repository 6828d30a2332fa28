import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import ccvjax as cx
from ccvjax import layers as L
from tests.support.checks import assert_close, normal
from tests.support.programs import KEY, examples, mlp, scalar_weight, started

X, Y = examples(16)
LABELS = np.where(np.arange(16) % 3, Y, -100)


def penalised(x):
    cx.add_loss("penalty", x**2)
    return x


def coupled(**options):
    """Everything that couples rows or could differ between devices."""
    model = mlp(L.BatchNorm(), L.Dropout(0.3), penalised)
    optimizer, metrics = optax.sgd(0.1, 0.9), {"accuracy": cx.metrics.accuracy}
    return started(model, X, optimizer=optimizer, metrics=metrics, clip_norm=0.5, **options)


def everything(program, state):
    results = [state, program.step(state, X, LABELS), program.step(state, X[:3], LABELS[:3])]
    trained, history = program.fit(state, (X[:13], LABELS[:13]), batch_size=8)
    results += [trained, history.steps, program.evaluate(trained, (X[:10], Y[:10]), batch_size=10)]
    results += [
        program.predict(trained, X[:10]),
        program.apply(state.variables, X, True, state.key),
    ]
    state, outputs, tape = program.forward(state, X[:10])
    state, input_grads = program.backward(state, tape, outputs)
    return jax.device_get([*results, input_grads, program.apply_gradients(state)])


@pytest.fixture(scope="module")
def on_one_device():
    return everything(*coupled())


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices()[:4])


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 2},
        {"devices": "all", "shard_params": True},
        {"devices": mesh_of(AxisType.Explicit)},
    ],
    ids=["2", "8 sharded", "own mesh of 4"],
)
def test_every_method_gives_one_devices_numbers(options, on_one_device):
    assert_close(everything(*coupled(**options)), on_one_device, 1e-5)


def test_microbatches_on_several_devices_gather_nothing_and_change_nothing():
    one, state = coupled(microbatches=2, devices=1)
    four, _ = coupled(microbatches=2, devices=mesh_of(AxisType.Auto))
    assert_close(*(jax.device_get(p.step(state, X, LABELS)) for p in (four, one)), 1e-5)
    assert "all-gather" not in four.lower().compile().as_text()


def test_a_program_works_under_jit_and_under_an_explicit_mesh(on_one_device):
    program, state = coupled(devices=4)
    assert_close(jax.jit(program.step)(state, X, LABELS), on_one_device[1], 1e-5)
    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, P("a"))
        assert_close(program.step(program.init(KEY), x, LABELS), on_one_device[1], 1e-5)


def test_a_short_last_batch_counts_each_row_once():
    program, state = scalar_weight(devices=4)
    x = np.arange(10.0)[:, None]
    assert program.evaluate(state, (x, None), batch_size=4) == {"loss": 4.5}
    assert program.predict(state, x).tolist() == x.tolist()


def test_each_device_draws_its_own_part_of_one_mask():
    ones = np.ones((2, 64), np.float32)
    one, two = (
        p.forward(s, ones)[1]
        for p, s in (started(L.Dropout(0.5), ones, devices=n) for n in (None, 2))
    )
    assert two.tolist() == one.tolist()
    assert two[0].tolist() != two[1].tolist()


def test_sharded_state_is_made_in_parts_and_stays_so():
    model = cx.Sequential([L.Dense(64), L.Repeat(L.Dense(64), 3), L.Dense(3)])
    program, state = started(model, X, optimizer=optax.adam(0.1), devices=8, shard_params=True)

    def share(tree):
        leaves = jax.tree.leaves(tree)
        return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(
            x.nbytes for x in leaves
        )

    accumulating, _, tape = program.forward(state, X)
    grads = program.backward(accumulating, tape)[0].grads
    assert max(share(state), share(program.step(state, X, Y)[0]), share(grads)) < 0.15
    assert "f32[3,64,64]" not in jax.jit(program.init).lower(KEY).compile().as_text()


@pytest.mark.parametrize("transform", ["pmap", "shard_map"])
def test_a_model_works_inside_a_users_own_parallel_map(transform):
    def gradients(axis_name):
        model = mlp(L.BatchNorm(axis_name=axis_name))

        def loss(params, x):
            y, _ = model.apply({**variables, "params": params}, x, train=True, mutable=True)
            return jnp.sin(y).sum()

        return loss

    variables = jax.jit(mlp(L.BatchNorm()).init)(KEY, X)
    params, loss = variables["params"], gradients("data")
    if transform == "pmap":
        step = jax.pmap(lambda x: jax.lax.psum(jax.grad(loss)(params, x), "data"), "data")
        grads = jax.tree.map(lambda g: np.asarray(g)[0], step(X.reshape(2, 8, 4)))
    else:
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
        step = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
        grads = jax.jit(step)(params, X)
    assert_close(grads, jax.jit(jax.grad(gradients(None)))(params, X))


def test_more_devices_than_there_are_names_both_counts():
    with pytest.raises(ValueError, match="9 devices were asked for, but JAX has 8"):
        cx.compile(mlp(), normal(0, 1, 4), devices=9)
