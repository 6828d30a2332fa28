import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ccvjax import ops
from tests.support.checks import assert_close, assert_matches, assert_transforms, normal
from tests.support.kernels import ON_GPU, REFERENCE, XLA, XLA_FOR_GPU


def labels_for(classes, *shape):
    labels = np.random.default_rng(0).integers(0, classes, shape)
    labels.ravel()[1::5] = -100
    return labels


def by_the_formula(hidden, kernel, bias, labels, smoothing=0.0):
    z = hidden @ kernel + bias
    targets = (1 - smoothing) * jax.nn.one_hot(labels, z.shape[-1]) + smoothing / z.shape[-1]
    return jnp.where(labels == -100, 0, jax.nn.logsumexp(z, -1) - (targets * z).sum(-1))


@settings(max_examples=4)
@example(batch=(2, 141), features=5, classes=70, smoothing=0.2, backend=XLA)
@example(batch=(3, 7), features=5, classes=70, smoothing=0.2, backend=XLA_FOR_GPU)
@given(
    batch=st.sampled_from([(1,), (3, 7), (530,), (2, 141)]),
    features=st.integers(1, 21),
    classes=st.integers(2, 70),
    smoothing=st.sampled_from([0.0, 0.2]),
    backend=st.sampled_from([XLA, XLA_FOR_GPU, REFERENCE]),
)
def test_values_and_gradients(batch, features, classes, smoothing, backend):
    labels = labels_for(classes, *batch)
    assert_matches(
        lambda h, k, b: backend.bind(ops.linear_cross_entropy)(
            h, k, labels, bias=b, label_smoothing=smoothing
        ),
        lambda h, k, b: by_the_formula(h, k, b, labels, smoothing),
        normal(0, *batch, features),
        normal(1, features, classes),
        normal(2, classes),
    )


def test_transformations():
    def labelled(hidden):
        return (hidden[:, 0] > 0).astype(jnp.int32)

    assert_transforms(
        lambda h, k: ops.linear_cross_entropy(h, k, labelled(h), backend="xla"),
        lambda h, k: by_the_formula(h, k, 0, labelled(h)),
        (normal(0, 4, 3), normal(1, 3, 5)),
        (True, False),
    )


@pytest.mark.parametrize("backend", ["xla", "reference"])
def test_an_ignored_row_does_not_leak_and_a_bad_label_shows(backend):
    def loss(hidden, kernel, labels):
        return ops.linear_cross_entropy(hidden, kernel, labels, backend=backend).sum()

    hidden, kernel = np.array([[1], [np.nan]], np.float32), np.zeros((1, 2), np.float32)
    run = jax.jit(jax.value_and_grad(loss, (0, 1)))
    expected = (np.log(2), (np.zeros((2, 1)), np.array([[-0.5, 0.5]])))
    assert_close(run(hidden, kernel, np.array([0, -100])), expected)
    assert np.isnan(run(hidden, kernel, np.array([2, -100]))[0])
    with pytest.raises(ValueError, match="class label 2"):
        loss(hidden, kernel, [2, 0])


def test_the_gradient_needs_under_a_tenth_of_the_logits():
    rows, features, classes = 65536 if ON_GPU else 4096, 256, 40_000
    specs = [jax.ShapeDtypeStruct(s, np.float32) for s in [(rows, features), (features, classes)]]
    gradient = jax.grad(lambda *args: ops.linear_cross_entropy(*args).sum(), (0, 1))
    compiled = jax.jit(gradient).lower(*specs, np.zeros(rows, np.int32)).compile()
    # A GPU's chunks are larger, and it holds a padded kernel and its gradient besides.
    limit = 2**29 + 16 * features * classes if ON_GPU else 4 * rows * classes / 10
    assert compiled.memory_analysis().temp_size_in_bytes < limit


def test_small_weights_do_not_vanish_in_float16():
    hidden, kernel = (normal(i, *s).astype(np.float16) for i, s in enumerate([(8, 4), (4, 4000)]))
    kernel, labels = kernel.astype(np.float32) / 64, np.arange(8)

    def gradient(losses):
        return jax.jit(jax.grad(lambda kernel: 1e-5 * losses(kernel).sum()))(kernel) / 1e-5

    assert_close(
        gradient(lambda kernel: ops.linear_cross_entropy(hidden, kernel, labels, backend="xla")),
        gradient(lambda kernel: by_the_formula(hidden.astype(np.float32), kernel, 0, labels)),
        2e-3,
    )


def test_no_rows_in_chunks_give_a_gradient_of_zero():
    def total(kernel):
        rows, labels = np.ones((0, 4), np.float32), np.zeros(0, np.int32)
        return ops.linear_cross_entropy(rows, kernel, labels, backend="xla").sum()

    assert jax.jit(jax.grad(total))(np.ones((4, 5), np.float32)).tolist() == [[0] * 5] * 4
