"""The ids and layouts that ccv gives a model's tensors. The expected ones are worked by hand."""

import ast
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccvjax as cx
from ccvjax import layers as L
from tests.io.support import assert_same, random, row, state_of, write_store

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.ones((2, 3), np.float32)


def dense(name=None):
    return L.Dense(3, use_bias=False, name=name)


def graph(wire):
    """`wire(x, a, b, c)` gives the outputs. The layers' paths are Dense_0, Dense_1 and Dense_2."""
    x = cx.Input()
    return cx.Model(x, wire(x, dense(), dense(), dense()))


def chain(*layers, name=None):
    return cx.Sequential(list(layers), name=name)


def blank(state):
    return jax.tree.map(np.zeros_like, state)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.sqlite3"


def tied():
    table = L.Embedding(3, 3)
    return chain(lambda x: x.astype(int), table, table.attend, dense())


def dependent(x, a, b, c):
    first, second = a(x), b(x)
    return c(first).add_dependencies(second)


d, n = dense(), L.BatchNorm()
ORDERS = {
    "chain": (chain(dense(), L.ReLU(), dense()), {"Dense_0": "0", "Dense_1": "1"}),
    "repeated names": (
        chain(dense("foo"), dense(), L.ReLU(name="foo"), dense("foo"), dense("foo_1")),
        {"foo": "foo-0", "Dense_0": "0", "foo_3": "foo-2", "foo_1": "foo_1-0"},
    ),
    "unnamed containers": (
        chain(chain(dense()), chain(dense())),
        {"Sequential_0/Dense_0": "0", "Sequential_1/Dense_0": "1"},
    ),
    "named root": (chain(dense(), dense("fc"), name="m"), {"Dense_0": "m-0-0", "fc": "m-0-fc-0"}),
    "named like a path": (chain(dense("Dense_0")), {"Dense_0": "Dense_0-0"}),
    "long name": (chain(dense("x" * 70)), {"x" * 70: "x" * 63 + "-0"}),
    "shared": (chain(d, d, dense()), {"Dense_0": "0", "Dense_1": "2"}),
    "shared across containers": (
        chain(chain(d, name="a"), chain(d, dense(), name="b")),
        {"a/Dense_0": "a-0-0", "b/Dense_0": "b-0-1"},
    ),
    "norm with no tensors": (
        chain(L.LayerNorm(elementwise_affine=False), dense()),
        {"Dense_0": "1"},
    ),
    "tied head": (tied(), {"Dense_0": "1"}),
    "one layer": (dense(), {"": "0"}),
    "two terms": (graph(lambda x, a, b, c: a(x) + b(x)), {"Dense_0": "1", "Dense_1": "0"}),
    "two outputs": (graph(lambda x, a, b, c: [a(x), b(x)]), {"Dense_0": "0", "Dense_1": "1"}),
    "output that feeds another": (
        graph(lambda x, a, b, c: [c(h := a(x)), b(x), h]),
        {"Dense_0": "0", "Dense_1": "1", "Dense_2": "2"},
    ),
    "deeper term": (
        graph(lambda x, a, b, c: L.Sum()(c(a(x)), b(x))),
        {"Dense_0": "0", "Dense_2": "1", "Dense_1": "2"},
    ),
    "one sum": (
        graph(lambda x, a, b, c: L.Sum()(a(x), b(x), c(x))),
        {"Dense_0": "2", "Dense_1": "1", "Dense_2": "0"},
    ),
    "two additions": (
        graph(lambda x, a, b, c: L.Add()(L.Add()(a(x), b(x)), c(x))),
        {"Dense_0": "1", "Dense_1": "0", "Dense_2": "2"},
    ),
    "residual stream": (
        graph(lambda x, a, b, c: (h := x + a(x)) + b(h) + x),
        {"Dense_0": "0", "Dense_1": "1"},
    ),
    "dependency": (graph(dependent), {"Dense_0": "1", "Dense_1": "0", "Dense_2": "2"}),
}


@pytest.mark.parametrize("case", ORDERS)
def test_ids_follow_ccvs_naming_and_build_order(case, path):
    model, scopes = ORDERS[case]
    state = state_of(model, X)

    cx.save(path, state, model=model)

    rows = cx.load(path)
    for layer, scope in scopes.items():
        kernel = cx.training.selectors.by_path(state.params)[f"{layer}/kernel".lstrip("/")]
        assert_same(rows[f"t-{scope}-0"], kernel.T)
    assert_same(cx.load(path, like=blank(state), model=model), state)


def test_a_chain_of_additions_is_refused_with_the_ids_of_both_readings(path):
    model = graph(lambda x, a, b, c: a(x) + b(x) + c(x))
    like, rows = state_of(model, X), {f"t-{i}-0": random(3, 3, seed=i) for i in range(3)}
    write_store(path, rows)

    with pytest.raises(ValueError, match="either sum") as error:
        cx.load(path, like=like, model=model)
    with pytest.raises(ValueError, match="either sum"):
        cx.save(path, like, model=model)

    offers = map(ast.literal_eval, re.findall("ids=({.*})", str(error.value)))
    for ids, numbers in zip(offers, [(2, 1, 0), (1, 0, 2)], strict=True):
        state = cx.load(path, like=like, model=model, ids=ids)
        assert_same(jax.tree.leaves(state.params), [rows[f"t-{i}-0"].T for i in numbers])


@pytest.mark.parametrize("unknown", [lambda s: s.pipe(jnp.tanh), lambda s: s[:, ::-1]])
def test_a_function_whose_depth_would_swap_equal_layers_gives_a_warning(path, unknown):
    model = graph(lambda x, a, b, c: unknown(a(x)) * L.Tanh()(b(x)))
    state = state_of(model, X)

    with pytest.warns(UserWarning, match="taken as one layer"):
        cx.save(path, state, model=model)

    ids = {"Dense_0": "t-1", "t-0-0": "Dense_1/kernel"}
    assert_same(cx.load(path, like=blank(state), model=model, ids=ids), state)


def test_a_shared_batch_norm_asks_which_statistics_to_take(path):
    model = chain(n, n)
    like = state_of(model, X)
    keys = ["t-0-0", "t-0-1", "r-0-0(0)", "r-0-1(0)", "r-1-0(0)", "r-1-1(0)", "r-1-0(1)"]
    rows = {key: random(3, seed=seed) for seed, key in enumerate(keys)}
    write_store(path, rows)

    with pytest.raises(
        ValueError, match=r"Which should it take\? .* or ids={'BatchNorm_0': 'r-1'}"
    ):
        cx.load(path, like=like, model=model)
    state = cx.load(path, like=like, model=model, ids={"BatchNorm_0": "r-1"})

    assert_same(jax.tree.leaves(state.collections), [rows["r-1-0(0)"], rows["r-1-1(0)"]])
    cx.save(path, state, model=model)
    assert set(cx.load(path)) == set(keys[:-1])
    assert_same(cx.load(path, like=like, model=model), state)


def test_a_foreign_module_makes_the_ids_after_it_unknown_until_they_are_given(path):
    model = chain(dense(), nn.Dense(3, use_bias=False), dense())
    like, rows = state_of(model, X), {f"t-{i}-0": random(3, 3, seed=i) for i in range(3)}
    write_store(path, rows)

    with pytest.raises(ValueError, match=r"derived for \['Dense_2/kernel', 'Dense_1/kernel'\]"):
        cx.load(path, like=like, model=model)
    with pytest.raises(ValueError, match="both have the id t-0-0"):
        cx.load(path, like=like, model=model, ids={"Dense_1/kernel": "t-0-0", "Dense_2": "t-2"})
    state = cx.load(path, like=like, model=model, ids={"Dense_1/kernel": "t-1-0", "Dense_2": "t-2"})

    assert_same(jax.tree.leaves(state.params), [x.T for x in rows.values()])


def test_a_dynamic_model_needs_its_program_and_a_repeat_counts_as_its_copies(path):
    built = cx.Dynamic(lambda x: chain(L.Dense(x.shape[1], False), name="built"))
    model = chain(L.Repeat(chain(dense(), name="block"), 2), built, dense())
    state, program = state_of(model, X), cx.compile(model, X)

    with pytest.raises(ValueError, match="pass the program"):
        cx.save(path, state, model=model)
    cx.save(path, state, model=program)

    rows = cx.load(path)
    assert list(rows) == ["t-block-0-0-0", "t-block-1-0-0", "t-built-0-0-0", "t-0-0"]
    assert_same(rows["t-block-1-0-0"], state.params["Repeat_0"]["block"]["Dense_0"]["kernel"][1].T)
    assert_same(cx.load(path, like=blank(state), model=program), state)
    with pytest.raises(ValueError, match="only some copies of params/Repeat_0"):
        cx.load(path, like=state, model=program, skip="t-block-0-*")


IMAGE, ROUTED = (random(1, 5, 5, 2),), (random(2, 3), np.arange(2), np.ones(2, int))
PLANES = (random(1, 2, 5, 5),)
# A layer, its inputs, and for each of ccv's tensors in order: the variable, and how ccv holds it.
LAYOUTS = {
    "conv": (L.Conv(4, (2, 3), use_bias=False), IMAGE, {"kernel": "hwcf->fhwc"}),
    "conv NCHW": (L.Conv(4, 2, use_bias=False, format="NCHW"), PLANES, {"kernel": "hwcf->fchw"}),
    "transposed": (L.ConvTranspose(2, 2), IMAGE, {"kernel": "hwcf->chwf", "bias": (2,)}),
    "transposed NCHW": (
        L.ConvTranspose(2, 2, use_bias=False, format="NCHW"),
        PLANES,
        {"kernel": "hwcf->cfhw"},
    ),
    "segmented": (L.SegmentedDense(3, 3), ROUTED, {"kernel": "eio->eoi", "bias": (3, 3)}),
    "SwiGLU": (
        L.SegmentedSwiGLU(3, 3),
        ROUTED,
        {"gate_kernel": "eio->eoi", "up_kernel": "eio->eoi"},
    ),
    "layer norm": (L.LayerNorm(axis=(1, 3)), IMAGE, {"scale": (1, 5, 1, 2), "bias": (1, 5, 1, 2)}),
    "gated norm": (L.RMSNormGated(), IMAGE * 2, {"scale": (1, 1, 1, 2)}),
    "group norm": (
        L.GroupNorm(2, format="NCHW"),
        PLANES,
        {"scale": (1, 2, 1, 1), "bias": (1, 2, 1, 1)},
    ),
    "command": (
        L.CmdExec(lambda x, z, kernel: x, {"z": np.ones(()), "kernel": np.ones((2, 2))}),
        IMAGE,
        {"z": (1,), "kernel": (2, 2)},
    ),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_layouts_in_both_directions(case, path):
    layer, inputs, layouts = LAYOUTS[case]
    state = state_of(layer, *inputs)
    expected = {
        f"t-0-{index}": np.einsum(how, x) if isinstance(how, str) else x.reshape(how)
        for index, (name, how) in enumerate(layouts.items())
        for x in [state.params[name]]
    }

    cx.save(path, state, model=cx.compile(layer, *inputs))

    assert_same(cx.load(path), expected)
    assert_same(cx.load(path, like=blank(state), model=layer), state)


def test_the_tag_tells_the_layout_of_a_kernel_whose_shape_does_not(path):
    layer, weight = L.Conv(4, 2, use_bias=False), random(4, 2, 2, 2)
    like, converted = state_of(layer, *IMAGE), path.with_suffix(".safetensors")
    write_store(path, [row("t-0-0", weight, tag=1)])
    cx.convert(path, converted)

    for file in (path, converted):
        kernel = cx.load(file, like=like, model=layer).params["kernel"]
        assert_same(kernel, np.einsum("fchw->hwcf", weight))


def test_an_lstm_buffer_has_all_matrices_and_then_all_biases(path):
    layer = L.LSTM(2, num_layers=2, bidirectional=True)
    like = state_of(layer, random(1, 4, 3))
    buffer = np.arange(240, dtype=np.float32)
    write_store(path, {"t-0-0": buffer.reshape(120, 2)})

    state = cx.load(path, like=like, model=layer)

    # Layer 0 has matrices of 24 and 16 numbers in each direction, and layer 1 of 32 and 16.
    assert_same(state.params["ih_l0"]["kernel"], buffer[:24].reshape(8, 3).T)
    assert_same(state.params["hh_l0_reverse"]["kernel"], buffer[64:80].reshape(8, 2).T)
    assert_same(state.params["ih_l1_reverse"]["kernel"], buffer[128:160].reshape(8, 4).T)
    assert_same(state.params["ih_l0"]["bias"], buffer[176:184])
    assert_same(state.params["hh_l1"]["bias"], buffer[216:224])
    cx.save(path, state, model=layer)
    assert_same(cx.load(path), {"t-0-0": buffer.reshape(120, 2)})
    projecting = L.LSTM(3, proj_size=2)
    with pytest.warns(UserWarning, match="not been confirmed"):
        cx.save(path, state_of(projecting, random(1, 4, 3)), model=projecting)


def test_mismatches_are_listed_together_and_can_be_skipped(path):
    model = chain(dense("body"), L.Dense(4, name="head"))
    like = state_of(model, X)
    rows = {"t-body-0-0": random(3, 3), "t-head-0-0": random(3, 4), "t-5-0": X, "loose": X}
    write_store(path, rows)

    with pytest.raises(ValueError, match="does not fit") as error:
        cx.load(path, like=like, model=model)
    state = cx.load(path, like=like, model=model, skip=["head/*", "t-5-*"])

    assert str(error.value).splitlines()[1:-1] == [
        "  wrong shape: t-head-0-0 is float32[3, 4], and head/kernel needs [4, 3]",
        "  missing: t-head-0-1 [4], for head/bias",
        "  extra: t-5-0 float32[2, 3]",
    ]
    assert_same(
        state.params, {"body": {"kernel": rows["t-body-0-0"].T}, "head": like.params["head"]}
    )
    with pytest.raises(ValueError, match="Pass model="):
        cx.load(path, like=like)
    with pytest.raises(ValueError, match="Pass model="):
        cx.save(path, like)


def test_writing_replaces_its_own_model_whole_and_keeps_the_others(path):
    long, short = chain(dense(), dense()), chain(dense())
    encoder, decoder = chain(dense(), name="encoder"), chain(dense(), name="decoder")
    write_store(path, {"loose": X})
    states = {}
    saves = [(long, "a%"), (long, "a'b"), (short, "a%"), (encoder, None), (decoder, None)]
    for seed, (model, name) in enumerate(saves):
        states[name, model.name] = model, state_of(model, X, seed=seed)
        cx.save(path, states[name, model.name][1], model=model, name=name)

    assert set(cx.load(path)) == {
        *("loose", "__a%__[t-0-0]", "__a'b__[t-0-0]", "__a'b__[t-1-0]"),
        *("t-encoder-0-0-0", "t-decoder-0-0-0"),
    }
    for (name, _), (model, state) in states.items():
        assert_same(cx.load(path, like=blank(state), model=model, name=name), state)
    with pytest.raises(ValueError, match=r"""Pass one of \['a%', "a'b"\] as name="""):
        cx.load(path, like=state, model=model, name="net")
