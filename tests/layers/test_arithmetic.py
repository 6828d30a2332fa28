import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import layers as L
from tests.support.checks import assert_close, normal, value_and_gradients
from tests.support.layers import gradient, run


def test_narrow_integers_do_not_wrap_around():
    a, b = np.uint8([200, 1]), np.uint8([100, 2])

    assert run(L.Sum(), a, b).tolist() == [300, 3]
    assert run(L.Add(1, -1), a, b).tolist() == [100, -1]
    assert run(L.Mul(), a, b).tolist() == [20000, 2]
    assert run(L.Clamp(2, 300), a).tolist() == [200, 2]


def test_a_bfloat16_sum_is_accumulated_in_float32():
    # In bfloat16, 256 + 1 is 256.
    terms = jnp.bfloat16([256, 1, 1, 1, 1])

    assert L.Sum().apply({}, *terms) == 260


def test_a_numpy_constant_or_a_python_operand_does_not_widen_bfloat16():
    x = jnp.bfloat16([2])

    assert run(L.ScalarMul(np.float32(0.5)), x).dtype == jnp.bfloat16
    assert L.Add().apply({}, x, 1.0).dtype == jnp.bfloat16


@pytest.mark.parametrize("layer", [L.Min(), L.Max()])
def test_a_tie_shares_the_gradient(layer):
    assert gradient(layer, np.ones(1), np.ones(1)) == [[0.5], [0.5]]


def test_clamp_has_no_gradient_on_a_bound_and_keeps_nan():
    x = np.array([-2, -1, 0, 1, 2.0])

    assert gradient(L.Clamp(-1, 1), x) == [[0, 0, 1, 0, 0]]
    assert run(L.Clamp(np.nan, 1), x).tolist() == [-2, -1, 0, 1, 1]
    assert np.isnan(run(L.Clamp(-1, 1), np.array(np.nan)))


def test_a_whole_power_is_defined_for_negative_numbers_and_zero():
    x = np.array([-2, 0.0])

    assert run(L.Pow(3.0), x).tolist() == [-8, 0]
    assert gradient(L.Pow(0.0), x) == [[0, 0]]


def test_masked_fill_hides_nan_and_rounds_eq_for_an_integer_mask():
    x = np.array([np.nan, 2, 3])

    assert run(L.MaskedFill(0.6, -np.inf), x, np.array([1, 0, 2])).tolist() == [-np.inf, 2, 3]
    assert run(L.MaskedFill(-1, 9), x, np.array([-1, 0, -1])).tolist() == [9, 2, 9]
    assert run(L.MaskedFill(False, 9), x, np.array([False, True, True])).tolist() == [9, 2, 3]


def test_matmul_takes_a_vector_as_a_row():
    row, matrix = np.array([1, 2]), np.array([[1, 10], [100, 1000]])

    assert run(L.Matmul(), row, matrix).tolist() == [201, 2010]
    assert run(L.Matmul(transpose_b=True), matrix, row).tolist() == [[21], [2100]]
    assert run(L.Matmul(transpose_b=True), row, row).tolist() == [5]
    assert run(L.Matmul(transpose_a=True), row, row).tolist() == [[1, 2], [2, 4]]
    with pytest.raises(ValueError, match=r"\[2, 2\] and \[1, 2\]: the second needs 2 rows"):
        run(L.Matmul(), matrix, row)


def test_cmul_keeps_the_precision_of_a_float32_table():
    # 1 + 2⁻⁹ is 1 in bfloat16, which would make the real part 0.
    y = run(L.Cmul(), jnp.bfloat16([1, 1]), np.float32([1 + 2**-9, 1]))

    assert y.dtype == jnp.bfloat16
    assert y.tolist() == [2**-9, 2]


@pytest.mark.parametrize("conjugate", [False, True])
def test_cmul_and_its_gradients_are_complex_products_when_both_sides_broadcast(conjugate):
    a, b = normal(0, 3, 1, 6), normal(1, 4, 6)
    results = value_and_gradients(lambda a, b: L.Cmul(conjugate).apply({}, a, b), a, b)

    a, b, g = (x.view(np.complex64) for x in (a, b, normal(7, 3, 4, 6)))
    as_used = np.conj if conjugate else np.asarray
    to_a, to_b = (g * as_used(b).conj()).sum(1, keepdims=True), as_used((g * a.conj()).sum(0))
    y, to_a, to_b = (x.view(np.float32) for x in (a * as_used(b), to_a, to_b))
    assert_close(results, (y, (to_a, to_b)))


def test_large_halves_change_places():
    x = normal(0, 7, 100, 96)
    y, (to_x,) = value_and_gradients(lambda x: L.RotateHalf().apply({}, x), x)

    np.testing.assert_array_equal(y, np.roll(x, 48, -1))
    np.testing.assert_array_equal(to_x, np.roll(normal(7, *x.shape), 48, -1))
