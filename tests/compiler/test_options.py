import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ccvjax.compiler import options


@pytest.mark.parametrize(("rows", "in_pieces"), [(16, True), (512, False)])
def test_the_workspace_is_cut_only_if_every_array_fits_a_piece(rows, in_pieces, monkeypatch, capfd):
    monkeypatch.setattr(options, "WORKSPACE_PIECE", 2**16)
    traces = []

    def function(x, power):
        traces.append(power)
        return jax.jit(lambda x: jnp.sort(x @ x.T) @ x)(x) ** power

    tuned = options.TunedJit(function, static_argnums=1, donate_argnums=0)
    x = jnp.ones((rows, 2))
    np.testing.assert_array_equal(tuned(x, 2), np.full((rows, 2), 4 * rows**2))
    assert x.is_deleted()
    assert traces == [2]
    assert (tuned._jit is not tuned._whole) == in_pieces
    assert "per-heap" not in capfd.readouterr().err
