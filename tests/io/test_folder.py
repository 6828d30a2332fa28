import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.io.support import assert_same, random, state_of

X = random(8, 4)


def trained(outputs=4, seed=0):
    """A state in which every number differs from that of another seed."""
    model = cx.Sequential([L.Dense(8), L.BatchNorm(), L.Dense(outputs, name='the "head" é')])
    state = state_of(model, X, seed=seed)
    moments = jax.eval_shape(optax.adam(1e-3).init, state.params)
    return state.replace(
        opt_state=jax.tree.map(lambda x: np.full(x.shape, seed + 1, x.dtype), moments),
        step=np.array(5 + seed, np.int32),
        key=np.array([7, seed], np.uint32),
    )


@pytest.fixture
def folder(tmp_path):
    cx.save(tmp_path / "it's run 0.1 é", trained())
    return tmp_path / "it's run 0.1 é"


def test_the_whole_state_comes_back(folder):
    assert_same(cx.load(folder, like=trained(seed=1)), trained())
    assert_same(cx.load(folder, like=jax.eval_shape(trained)), trained())
    assert cx.load(folder, only="step") == {"step": 5}


def test_odd_leaves_come_back(tmp_path):
    def state(seed):
        odd = {"empty": np.zeros((0, 2)), "half": random(3, seed=seed).astype(jnp.bfloat16)}
        return trained().replace(opt_state=odd | {"key": jax.random.key(seed)})

    cx.save(tmp_path, state(3))
    loaded = cx.load(tmp_path, like=state(4))

    assert loaded.opt_state.pop("key") == jax.random.key(3)
    assert_same(loaded.opt_state, {x: state(3).opt_state[x] for x in ("empty", "half")})


def test_accumulated_gradients_are_those_of_the_save(folder):
    grads = trained(seed=2).params | {"Dense_0": {"bias": None, "kernel": None}}
    accumulating = trained().replace(grads=grads)
    assert cx.load(folder, like=accumulating).grads is None

    cx.save(folder, accumulating)

    assert_same(cx.load(folder, like=trained(seed=1)), accumulating)


def test_the_last_save_wins_whatever_its_step_and_the_last_three_stay(folder):
    (folder / "notes.txt").write_text("mine")
    for seed in (3, 2, 1):
        cx.save(folder, trained(seed=seed))

    names = ["0002-step-8", "0003-step-7", "0004-step-6", "ccvjax.json", "notes.txt"]
    assert sorted(entry.name for entry in folder.iterdir()) == names
    assert_same(cx.load(folder, like=trained()), trained(seed=1))
    assert_same(cx.load(folder / "0002-step-8", like=trained()), trained(seed=3))


def test_a_state_moves_from_four_devices_to_one_and_back(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))

    def spread(state):
        def sharding(x):
            return jax.NamedSharding(mesh, jax.P("data") if x.dtype.kind == "f" else jax.P())

        return jax.device_put(state, jax.tree.map(sharding, state))

    cx.save(tmp_path, spread(trained()))
    on_one = cx.load(tmp_path, like=jax.device_put(trained(seed=1), jax.devices()[5]))
    cx.save(tmp_path, on_one)
    like = spread(trained(seed=1))
    on_four = cx.load(tmp_path, like=like)

    assert_same(on_one, trained())
    assert_same(on_four, trained())
    assert all(x.devices() == {jax.devices()[5]} for x in jax.tree.leaves(on_one))
    assert all(jax.tree.leaves(jax.tree.map(lambda x, y: x.sharding == y.sharding, on_four, like)))


def test_skipping_a_layer_skips_its_moments(folder):
    like, head = trained(outputs=6, seed=1), 'the "head" é'
    with pytest.raises(ValueError, match=r"wrong shape: opt_state/0/mu/the .* needs \[6\]"):
        cx.load(folder, like=like)

    state = cx.load(folder, like=like, skip="the*")

    assert_same(state.params, trained().params | {head: like.params[head]})
    assert_same(
        state.opt_state[0].nu, trained().opt_state[0].nu | {head: like.opt_state[0].nu[head]}
    )


def test_only_the_weights_load_into_a_state_with_no_optimizer(folder):
    like = trained(seed=1).replace(opt_state=None)
    with pytest.raises(ValueError, match=r'(?s)extra: opt_state/0/count.*skip=\["opt_state/\*"'):
        cx.load(folder, like=like)

    state = cx.load(folder, like=like, skip=["opt_state/*", "step", "key"])

    assert_same(state, trained().replace(opt_state=None, step=like.step, key=like.key))


def test_a_damaged_save_or_a_newer_format_is_an_error(folder):
    for data in folder.glob("0001-step-5/ocdbt.process_0/d/*"):
        data.write_bytes(data.read_bytes()[:-9])
    shutil.rmtree(folder / "0001-step-5" / "d")
    with pytest.raises(cx.FileFormatError, match="0001-step-5: this save is damaged"):
        cx.load(folder, like=trained())

    (folder / "ccvjax.json").write_text('{"ccvjax_version": 2}')
    with pytest.raises(cx.FileFormatError, match="format version 2"):
        cx.load(folder, like=trained())
