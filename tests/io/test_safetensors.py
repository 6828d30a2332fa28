import json
import os
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import ccvjax as cx
from ccvjax import layers as L
from tests.io.support import assert_same, random, state_of

X = np.ones((2, 4), np.float32)


def network(outputs=3, head="head"):
    body = cx.Sequential([L.Dense(5, name="fc"), L.BatchNorm(name="norm")], name="body")
    return cx.Sequential([body, L.Dense(outputs, name=head)])


@pytest.fixture(scope="module")
def saved():
    return state_of(network(), X)


@pytest.fixture(scope="module")
def fresh():
    return state_of(network(), X, seed=1)


@pytest.fixture
def path(tmp_path, saved):
    cx.save(tmp_path / "model.safetensors", saved)
    return tmp_path / "model.safetensors"


def test_parameters_and_statistics_come_back_and_the_rest_stays(path, saved, fresh):
    like = fresh.replace(step=np.array(7), opt_state={"count": np.array(3)})

    assert_same(cx.load(path, like=like), saved.replace(step=like.step, opt_state=like.opt_state))
    assert_same(cx.load(path, like=fresh.variables), saved.variables)
    assert_same(cx.load(path, like=fresh.params, only="params/*"), saved.params)


def test_the_library_reads_our_files_and_we_read_its(tmp_path):
    arrays = {
        "transposed": random(3, 300).T,
        "strided": np.arange(10)[::-3],
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), np.int8),
        "flags": np.array([True, False, True]),
        "half": random(3).astype(jnp.bfloat16),
        'it\'s "é" 名; --': random(2),
    }
    packed = {name: x.copy(order="C") for name, x in arrays.items()}
    ours, theirs = tmp_path / "it's é #1?.safetensors", tmp_path / "theirs.safetensors"

    cx.save(str(ours), arrays | {"big-endian": np.array([1, 2], ">i4")})
    safetensors.numpy.save_file(packed, theirs)

    with safetensors.safe_open(ours, "numpy") as file:
        assert file.metadata() == {"ccvjax_version": "1"}
        assert file.get_tensor("big-endian").tolist() == [1, 2]
        assert_same({name: file.get_tensor(name) for name in arrays}, packed)
    assert_same(cx.load(theirs), packed)


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode_and_links(path, fresh):
    umask = os.umask(0)
    os.umask(umask)
    assert path.stat().st_mode & 0o777 == 0o666 & ~umask
    path.chmod(0o640)
    (link := path.with_name("latest.safetensors")).symlink_to(path)

    cx.save(link, fresh)

    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert_same(cx.load(path, like=fresh), fresh)


def test_every_mismatch_is_listed_in_one_error(path):
    like = state_of(network(outputs=20), X)
    del like.params["body"]["fc"]["bias"]
    like.params["new"] = {"kernel": random(2, 2)}
    like.params["body"]["norm"]["bias"] = np.zeros(5, np.int32)

    with pytest.raises(ValueError, match="does not fit") as error:
        cx.load(path, like=like)

    assert sorted(str(error.value).splitlines()[1:-1]) == [
        "  extra: params/body/fc/bias float32[5]",
        "  missing: params/new/kernel float32[2, 2]",
        "  wrong shape: params/head/bias is float32[3], needs [20]",
        "  wrong shape: params/head/kernel is float32[5, 3], needs [5, 20]",
        "  wrong type: params/body/norm/bias is float32[5], needs int32",
    ]


@pytest.mark.parametrize("selection", [{"skip": "head/*"}, {"only": ["body/fc/*", "*/norm/*"]}])
def test_what_a_selector_leaves_out_keeps_its_value(path, saved, selection):
    like = state_of(network(outputs=20), X, seed=1)

    state = cx.load(path, like=like, **selection)

    assert_same(state.params, {"body": saved.params["body"], "head": like.params["head"]})
    assert_same(state.collections, saved.collections)
    assert len(cx.load(path, **selection)) == 6


@pytest.mark.parametrize(
    "rename",
    [
        {"head": "output"},
        {"head/kernel": "output/kernel", "params/head/bias": "params/output/bias"},
        {"h*d.": "output."},
        {"head/*": "output/*"},
        lambda name: name.replace("head", "output"),
    ],
)
def test_renaming(path, saved, rename):
    state = cx.load(path, like=state_of(network(head="output"), X, seed=1), rename=rename)

    assert_same(state.params["output"], saved.params["head"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "haed/*"}, "matches no path"),
        ({"rename": {"hea": "head"}}, r"\['hea'\] of rename= match no name"),
        ({"rename": {"head/bias": "body/fc/bias"}}, "twice: params/head/bias"),
        ({"layout": "keras"}, "layout must be"),
        ({"flattened": {}}, 'is for layout="torch"'),
        ({"name": "net"}, "no model under the name 'net'"),
        ({"ids": {"head": "t-0"}}, "has none"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(path, fresh, options, message):
    with pytest.raises(ValueError, match=message):
        cx.load(path, like=fresh, **options)


def test_flax_names_with_dots_and_without_collections_load(tmp_path, saved, fresh):
    flat = {
        jax.tree_util.keystr(keys[1:], simple=True, separator="."): x
        for keys, x in jax.tree.leaves_with_path(saved.variables)
    }
    safetensors.numpy.save_file(flat, tmp_path / "flax.safetensors")

    assert_same(cx.load(tmp_path, like=fresh), saved)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_files_load_into_float32(path, saved, fresh, dtype):
    cx.save(path, saved, dtype=dtype)

    state = cx.load(path, like=fresh)

    assert cx.load(path)["params/head/bias"].dtype == dtype
    assert_same(state.params, jax.tree.map(lambda x: x.astype(dtype).astype("f"), saved.params))
    assert_same(state.collections, saved.collections)


@pytest.mark.parametrize(("value", "dtype"), [(1e5, np.float16), (2**32 + 1, np.int32)])
def test_a_value_that_the_narrower_type_cannot_hold_is_refused(path, value, dtype):
    cx.save(path, {"x": np.array([1, value])})

    with pytest.raises(ValueError, match=f'"x" holds {value}, which does not fit'):
        cx.load(path, like={"x": np.zeros(2, dtype)})


def test_arrays_go_where_those_of_like_are(path):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], ("data",)), jax.P("data"))
    values = {name: random(8, 2, seed=seed) for seed, name in enumerate("abc")}
    cx.save(path, jax.device_put(values, rows))
    zeros = np.zeros((8, 2), np.float32)
    like = {"a": jax.device_put(zeros, rows), "b": jax.device_put(zeros)}

    loaded = cx.load(path, like=like | {"c": jax.ShapeDtypeStruct((8, 2), "f", sharding=rows)})

    assert_same(loaded, values)
    assert loaded["a"].sharding == loaded["c"].sharding == rows and not loaded["b"].committed


@pytest.fixture
def index(tmp_path, path):
    tensors = cx.load(path)
    homes = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for home in set(homes.values()):
        part = {name: x for name, x in tensors.items() if homes[name] == home}
        safetensors.numpy.save_file(part, tmp_path / home)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return tmp_path / "model.safetensors.index.json"


def test_a_sharded_set_loads_by_its_index_or_its_folder(index, saved, fresh):
    assert_same(cx.load(index, like=fresh), saved)
    assert_same(cx.load(index.parent, like=fresh), saved)


@pytest.mark.parametrize(
    ("home", "message"),
    [
        ("part-9.safetensors", "part-9.safetensors is missing"),
        ("../part-0.safetensors", "must lie beside the index"),
        ("pytorch_model.bin", "No pickle"),
        ("part-0.safetensors", "it is not in part-0"),
    ],
)
def test_a_wrong_index_names_the_tensor(index, home, message):
    homes = json.loads(index.read_text())["weight_map"] | {"lost": home}
    index.write_text(json.dumps({"weight_map": homes}))

    with pytest.raises(cx.FileFormatError, match=f'index.json, tensor "lost": .*{message}'):
        cx.load(index)


@pytest.mark.parametrize(
    ("name", "value", "options", "message"),
    [
        ("a.pt", {"x": X}, {}, "format that cannot be written"),
        ("a.safetensors", X, {}, "Expected a State or a dict"),
        ("a.safetensors", {"x": "text"}, {}, 'got str at "x"'),
        ("a.safetensors", {"a/b": X, "a": {"b": X}}, {}, "same name"),
        ("a.safetensors", {"x": jax.ShapeDtypeStruct((2,), "f")}, {}, "no plain numbers"),
        ("a.safetensors", {"x": X}, {"name": "net"}, "name= is for ccv's store"),
        ("a.safetensors", {"x": X * 1e6}, {"dtype": np.float16}, "does not fit float16"),
        ("a.sqlite3", {"x": X > 0}, {}, 'no type for "x", which is bool'),
        ("a.sqlite3", {"x": X[:0]}, {}, r"cannot hold the shape \[0, 4\]"),
        ("run", {"x": X}, {"only": "x"}, "only= is for a file of weights"),
    ],
)
def test_what_cannot_be_saved_leaves_nothing_behind(tmp_path, name, value, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cx.save(tmp_path / name, value, **options)

    assert not list(tmp_path.iterdir())


def test_a_url_is_refused_and_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    with pytest.raises(ValueError, match="is a URL"):
        cx.save("gs://bucket/run", {"x": X})
    cx.save("~/a.safetensors", {"x": X})

    assert [*tmp_path.glob("*/*")] == [tmp_path / "home" / "a.safetensors"]


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_load_holds_the_weights_and_one_tensor_and_convert_only_the_one(path):
    # Large enough to come from NumPy, whose memory tracemalloc sees.
    size = 2**23
    weights = {str(index): np.ones(size // 4, np.float32) for index in range(3)}
    cx.save(path, weights, dtype=np.float16)
    store = path.with_suffix(".sqlite3")

    assert 3 * size < peak_bytes(lambda: cx.load(path, like=weights)) < 4 * size
    assert peak_bytes(lambda: cx.convert(path, store)) < size
    assert peak_bytes(lambda: cx.convert(store, path)) < size


def test_progress_is_shown_on_request(path, capsys):
    cx.load(path)
    assert not capsys.readouterr().err

    cx.load(path, progress=True)
    assert "Loading: 100%" in capsys.readouterr().err
