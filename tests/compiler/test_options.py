import jax
import jax.numpy as jnp
import numpy as np

from ccvjax.compiler import options


def test_the_workspace_is_cut_only_where_every_array_fits_a_piece(monkeypatch, capfd):
    monkeypatch.setattr(options, "WORKSPACE_PIECE", 2**16)
    traces = []

    def function(x, power):
        traces.append(len(x))
        return jax.jit(lambda x: jnp.sort(x @ x.T) @ x)(x) ** power

    tuned = options.TunedJit(function, static_argnums=1, donate_argnums=0)
    in_pieces, whole = tuned._in_pieces, tuned._whole
    for rows, kind in [(16, in_pieces), (512, whole), (8, in_pieces), (512, whole)]:
        x = jnp.ones((rows, 2))
        np.testing.assert_array_equal(tuned(x, 2), np.full((rows, 2), 4 * rows**2))
        assert x.is_deleted()
        assert tuned.latest is kind
    assert traces == [16, 512, 8]
    assert "per-heap" not in capfd.readouterr().err
