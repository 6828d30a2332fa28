import numpy as np
import pytest

from ccvjax import layers as L
from tests.support.checks import assert_close
from tests.support.layers import run

# Its root mean square is 5.
X = np.array([1, 7.0])
OPTIONS = {"epsilon": 0, "elementwise_affine": False, "scale": 10}


def test_the_gate_applies_after_the_scaled_norm():
    assert_close(run(L.RMSNormGated(**OPTIONS), X, np.array([50, 0.0])), np.array([100, 0]))


def test_the_rotation_applies_after_the_scaled_norm():
    assert_close(run(L.RMSNormCmul(**OPTIONS), X, np.array([0, 1.0])), np.array([-14, 2]))


def test_a_rotated_norm_takes_only_the_last_axis():
    with pytest.raises(ValueError, match="axis needs to be the last one, 1, got 0"):
        run(L.RMSNormCmul(axis=0), np.ones((2, 2)), np.ones(2))
