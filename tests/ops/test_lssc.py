import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax import ops
from tests.support.checks import normal

F = np.float32


def words_by_loop(plane):
    """ccv's codec for one plane, block by block, rounding to float32 after each operation."""
    words = []
    for top in range(0, plane.shape[0], 4):
        for left in range(0, plane.shape[1], 4):
            real = plane[top : top + 4, left : left + 4].astype(F)
            block = np.full((4, 4), real[0, 0])
            block[: real.shape[0], : real.shape[1]] = real
            low, high = block.min(), block.max()
            steps = (block - (low * F(7) / F(6) - high / F(6))) * (F(3) / max(high - low, F(1e-6)))
            codes = np.clip(steps.astype(int), 0, 3).reshape(2, 8)
            words += [*np.float16([low, high]).view(np.uint16), *codes @ 4 ** np.arange(8)]
    return np.reshape(words, (-(-plane.shape[0] // 4), -1))


@functools.partial(jax.jit, static_argnames=("format", "dtype"))
def round_trip(x, **options):
    words = ops.lssc_compress(x, **options)
    return words, ops.lssc_decompress(words, x.shape, **options)


def test_a_ramp_gives_the_words_worked_by_hand():
    words, decoded = round_trip(np.arange(16.0).reshape(1, 1, 4, 4))

    assert words.tolist() == [[[[0x0000, 0x4B80, 0x5540, 0xFEAA]]]]
    assert decoded.dtype == jnp.float16
    assert decoded.ravel().tolist() == [0] * 3 + [5] * 5 + [10] * 5 + [15] * 3


def test_pixels_halfway_between_levels_round_as_in_ccv():
    # Small whole numbers often fall exactly between two levels.
    rng = np.random.default_rng(0)
    x = (rng.integers(0, 7, (40, 13, 22)) + rng.integers(-99, 99, (40, 1, 1))).astype(np.float16)

    np.testing.assert_array_equal(round_trip(x)[0], [words_by_loop(plane) for plane in x])


def test_channels_last_gives_the_same_words_and_values():
    x = normal(0, 2, 3, 5, 7)

    results = round_trip(x.transpose(0, 2, 3, 1), format="NHWC")

    for last, first in zip(results, round_trip(x), strict=True):
        np.testing.assert_array_equal(np.transpose(last, (0, 3, 1, 2)), first)


def test_bfloat16_keeps_values_that_overflow_float16():
    x = np.array([[0, 1, 2, 3]]) * 2.0**100

    assert round_trip(x, dtype=jnp.bfloat16)[1].tolist() == x.tolist()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows_in_its_block_alone(bad):
    decoded = round_trip(np.array([[1, bad, 2, 3, 4, 7]]))[1]

    assert not np.isfinite(decoded[0, 1])
    assert decoded[0, 4:].tolist() == [4, 7]


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=r"coded as uint16\[2, 4\], got uint16\[1, 4\]"):
        ops.lssc_decompress(np.zeros((1, 4), np.uint16), (5, 4))
    with pytest.raises(ValueError, match="at least 2 axes"):
        ops.lssc_compress(np.zeros(4))
    with pytest.raises(ValueError, match="float16 or bfloat16, got dtype=float32"):
        ops.lssc_compress(np.zeros((4, 4)), dtype=jnp.float32)
    with pytest.raises(ValueError, match="format must be"):
        ops.lssc_compress(np.zeros((4, 4)), format="CHWN")
