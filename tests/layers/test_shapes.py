import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccvjax import layers as L
from tests.support.layers import gradient, run

SQUARE = np.arange(16.0).reshape(4, 4)


def test_concat_skips_empty_inputs_whatever_their_rank():
    empty = np.zeros(0)

    assert run(L.Concat(1), empty, [np.ones((1, 2)), np.zeros((1, 1))]).tolist() == [[1, 1, 0]]
    assert run(L.Concat(0), empty, np.zeros((0, 3))).size == 0
    assert run(L.Concat(), np.zeros((0, 2)), np.zeros((0, 3))).shape == (0, 5)


def test_a_chunk_of_a_chunk_keeps_its_offset():
    _, second = run(L.Chunk(2), np.arange(8))

    assert [piece.tolist() for piece in run(L.Chunk(2), second)] == [[4, 5], [6, 7]]


def test_reshape_takes_a_flat_run_only_when_asked():
    assert run(L.Reshape((2, 2), offset=(0, 0)), SQUARE).tolist() == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match=r"needs 4 elements, got 16.*offset="):
        run(L.Reshape((2, 2)), SQUARE)


def test_a_view_past_the_end_is_refused():
    with pytest.raises(ValueError, match="needs 17 elements, got 16"):
        run(L.Reshape((2, 2), (2, 3), (4, 1)), SQUARE)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(0, 2), st.sampled_from([0, 1, 2, 5, 7, 24])),
        min_size=1,
        max_size=3,
    ),
    st.integers(0, 3),
)
def test_a_strided_view_follows_the_formula(axes, spare):
    shape, offset, strides = zip(*axes, strict=True)
    sources = [np.dot(np.add(offset, index), strides) for index in np.ndindex(shape)]
    x = np.arange(max(sources) + 1.0 + spare)
    layer = L.Reshape(shape, offset, strides)

    assert run(layer, x).tolist() == np.reshape(sources, shape).tolist()
    assert gradient(layer, x) == [np.bincount(sources, minlength=x.size).tolist()]


def test_a_view_that_does_not_overlap_needs_no_gather():
    keys_of_fused_projection = L.Reshape((2, 5, 2, 4), (0, 0, 0, 8), (120, 24, 4, 1))

    program = jax.make_jaxpr(keys_of_fused_projection.apply)({}, np.zeros((10, 24)))

    assert "gather" not in str(program)


def test_pad_leaves_later_axes_alone():
    x = np.array([[1, 2], [3, 4]])

    assert run(L.Pad([1], [0], "reflect"), x).tolist() == [[3, 4], [1, 2], [3, 4]]


def test_axes_may_be_negative():
    x = SQUARE.reshape(2, 1, 8)

    assert run(L.Permute((-1, 0, -2)), x).tolist() == np.einsum("abc->cab", x).tolist()
    assert run(L.Transpose(), x).tolist() == np.einsum("abc->acb", x).tolist()


@pytest.mark.parametrize("mode", ["reflect", "edge", "constant"])
def test_long_rows_are_padded_whole_and_their_gradients_come_back(mode):
    layer = L.Pad([0, 2, 1], [0, 0, 9], mode)
    x = np.arange(2 * 7 * 6 * 100, dtype=np.float32).reshape(2, 7, 6, 100)

    def both(x):
        y, pull_back = jax.vjp(lambda x: layer.apply({}, x), x)
        return y, pull_back(y)[0]

    y, to_x = jax.jit(both)(x)

    expected = np.pad(x, [(0, 0), (2, 0), (1, 9), (0, 0)], mode)
    np.testing.assert_array_equal(y, expected)
    copies = np.bincount(expected.astype(int).ravel()).reshape(x.shape)
    np.testing.assert_array_equal(to_x, copies * x)
