import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import ccvjax as cx
from ccvjax import context
from ccvjax import layers as L
from ccvjax.ops.segmented import choices
from tests.support.checks import assert_close, assert_matches, assert_transforms, normal
from tests.support.kernels import GPU, REFERENCE, XLA, Backend, every_backend

WIDTH, HIDDEN, EXPERTS = 6, 5, 4
# Off the CPU, rows are sorted in memory and go through the two segmented operations.
IN_STAGES = Backend("xla", "cuda")
PARAMS = {
    "router": normal(0, WIDTH, EXPERTS),
    "gate_kernel": normal(1, EXPERTS, WIDTH, HIDDEN) / 2,
    "up_kernel": normal(2, EXPERTS, WIDTH, HIDDEN) / 2,
    "down_kernel": normal(3, EXPERTS, HIDDEN, WIDTH) / 2,
}


def with_balance(layer):
    def apply(params, *inputs):
        y, reported = layer.apply({"params": params}, *inputs, mutable=["losses"])
        (term,) = reported["losses"]["=balance"]
        return y, term.mean()

    return apply


def every_expert_on_every_token(params, x, top_k=2, renormalize=False):
    p = jax.nn.softmax(x @ params["router"])
    chosen = p >= jnp.sort(p)[..., -top_k, None]
    weights = p * chosen / ((p * chosen).sum(-1, keepdims=True) if renormalize else 1)
    gate, up = (jnp.einsum("...w,ewh->...eh", x, params[k]) for k in ("gate_kernel", "up_kernel"))
    y = jnp.einsum("...e,...eh,ehw->...w", weights, jax.nn.silu(gate) * up, params["down_kernel"])
    share, mean = (a.reshape(-1, EXPERTS).mean(0) for a in (chosen / top_k, p))
    return y, EXPERTS * share @ mean


def test_segmented_dense():
    layer = L.SegmentedDense(2, 1)
    params = {"kernel": np.float32([[[10]], [[20]]]), "bias": np.float32([[1], [2]])}
    y = layer.apply({"params": params}, [[1], [2], [3], [4]], [1, -1, 0], [2, 7, 1])
    assert y.ravel().tolist() == [22, 42, 31, 0]


def test_segmented_swiglu_clamps_the_gate_from_above_only():
    layer = L.SegmentedSwiGLU(2, 1, clamp=2.0)
    params = {"gate_kernel": np.float32([[[3]], [[-3]]]), "up_kernel": np.float32([[[1]], [[-5]]])}
    y = layer.apply({"params": params}, [[1]], [0, 1], [1, 1], [0.5, 1.0])
    assert_close(y, np.array([[0.5 * 1 * 2 / (1 + np.exp(-2))], [-2 * -3 / (1 + np.exp(3))]]), 1e-6)


def test_kernels_start_within_the_bound_of_their_inputs():
    layer = L.SegmentedDense(3, 600, use_bias=False)
    params = jax.jit(layer.init)(jax.random.key(0), jnp.ones((2, 24)), None, [1, 1, 0])["params"]
    assert list(params) == ["kernel"]
    assert params["kernel"].shape == (3, 24, 600)
    assert 0.49 < np.abs(params["kernel"]).max() <= 0.5


def test_a_missing_expert_names_the_layer():
    with pytest.raises(ValueError, match=r'SegmentedDense "experts".*expert 5 is out of range'):
        L.SegmentedDense(2, 1, name="experts").init(jax.random.key(0), np.ones((2, 1)), [5], [2])


@pytest.mark.parametrize(
    ("backend", "top_k", "renormalize"),
    [(XLA, 2, False), (IN_STAGES, 4, False), (REFERENCE, 3, True)],
)
def test_mixture_equals_a_dense_sum_over_experts(backend, top_k, renormalize):
    layer = L.MixtureOfExperts(EXPERTS, HIDDEN, top_k, renormalize, balance_weight=1.0)

    def expected(params, x):
        return every_expert_on_every_token(params, x, top_k, renormalize)

    with backend.context():
        assert_matches(with_balance(layer), expected, PARAMS, normal(4, 3, 7, WIDTH))


@every_backend(XLA, GPU)
def test_mixture_in_bfloat16(backend):
    layer = L.MixtureOfExperts(EXPERTS, HIDDEN, dtype=jnp.bfloat16)
    x = normal(4, 9, WIDTH, dtype=jnp.bfloat16).astype(np.float32)
    with backend.context():
        y = jax.jit(layer.apply)({"params": PARAMS}, x)
    assert y.dtype == jnp.bfloat16
    assert_close(y, jax.jit(every_expert_on_every_token)(PARAMS, x)[0], 2**-5)


@pytest.mark.parametrize("backend", [XLA, IN_STAGES])
def test_masked_tokens_reach_nothing(backend):
    layer = L.MixtureOfExperts(EXPERTS, HIDDEN, renormalize=True, balance_weight=1.0)
    mask = np.array([True, False, True, True, False])

    def expected(params, x):
        y, balance = every_expert_on_every_token(params, x[mask], renormalize=True)
        return jnp.zeros(x.shape).at[mask].set(y), balance

    x = np.where(mask[:, None], normal(4, 5, WIDTH), np.nan)
    with backend.context():
        assert_matches(lambda *args: with_balance(layer)(*args, mask), expected, PARAMS, x)


@pytest.mark.parametrize("backend", [XLA, IN_STAGES])
def test_a_nan_token_spoils_only_its_own_output(backend):
    x = normal(4, 5, WIDTH)
    x[2, 0] = np.nan
    with backend.context():
        y = jax.jit(L.MixtureOfExperts(EXPERTS, HIDDEN).apply)({"params": PARAMS}, x)
    assert np.isnan(y[2]).all()
    assert_close(y, jax.jit(every_expert_on_every_token)(PARAMS, x)[0])


@pytest.mark.parametrize("experts", [7, 40])
def test_a_gpu_chooses_and_sorts_as_a_stable_sort_does(experts):
    # Few distinct values, so that most choices are ties, in more rows than one block.
    probabilities = np.random.default_rng(0).integers(3, size=(200, experts)).astype(np.float32)

    @jax.jit
    def route(probabilities):
        with IN_STAGES.context():
            chosen = choices.likeliest(probabilities, 3)[1].ravel()
            return chosen, *choices.sort_choices(chosen, experts - 1)

    chosen = np.argsort(-probabilities, kind="stable")[:, :3].ravel()
    order = np.argsort(chosen, kind="stable")
    expected = chosen, order, np.argsort(order), np.bincount(chosen, minlength=experts)[:-1]
    assert [x.tolist() for x in route(probabilities)] == [x.tolist() for x in expected]


@pytest.mark.parametrize(
    ("backend", "axis_type"), [(XLA, AxisType.Auto), (IN_STAGES, AxisType.Explicit)]
)
def test_devices_route_their_own_tokens_and_share_one_balance_loss(backend, axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices()[:4])
    x = normal(4, 4, 3, WIDTH)

    def gradients(f):
        def loss(params, x):
            y, balance = f(params, x)
            return jnp.sin(y).sum() + 10 * balance, balance

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))

    expected = gradients(every_expert_on_every_token)(PARAMS, x)
    layer = L.MixtureOfExperts(EXPERTS, HIDDEN, balance_weight=1.0)
    divided = jax.device_put(x, jax.NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh), context.updated(mesh=mesh), backend.context():
        step = gradients(with_balance(layer)).lower(PARAMS, divided).compile()
    assert "all-gather" not in step.as_text()
    assert_close(step(PARAMS, divided), expected)


def test_mixture_under_transformations():
    def on_tokens(f):
        return lambda x, down_kernel: f(PARAMS | {"down_kernel": down_kernel}, x)[0]

    mixture = on_tokens(with_balance(L.MixtureOfExperts(EXPERTS, HIDDEN, top_k=1)))
    dense = on_tokens(functools.partial(every_expert_on_every_token, top_k=1))
    assert_transforms(mixture, dense, (normal(4, 4, WIDTH), PARAMS["down_kernel"]), (True, False))


def test_the_reference_mixture_has_forward_mode():
    def derivative(f):
        return jax.jit(lambda x: jax.jvp(lambda x: f(PARAMS, x), (x,), (x,)))(normal(4, 5, WIDTH))

    with cx.backend("reference"):
        actual = derivative(with_balance(L.MixtureOfExperts(EXPERTS, HIDDEN, balance_weight=1.0)))
    assert_close(actual, derivative(every_expert_on_every_token))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "top_k to be at most the 4 experts, got 5"),
        ({"balance_weight": -1.0}, "balance_weight to be 0 or more"),
        ({"clamp": float("nan")}, "clamp must be a number"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        L.MixtureOfExperts(EXPERTS, HIDDEN, **options)


def test_a_mask_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"mask must be bool\[2, 3\]"):
        layer = L.MixtureOfExperts(EXPERTS, HIDDEN)
        layer.apply({"params": PARAMS}, np.ones((2, 3, WIDTH)), np.ones(3, bool))
