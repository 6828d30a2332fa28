"""Checks that every hot operation must pass."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=1e-4):
    """Same structure and shapes, and values within `tolerance`, absolute and relative."""

    def check(a, e):
        assert np.shape(a) == np.shape(e)
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance)

    jax.tree.map(check, actual, expected)


def value_and_gradients(fn, *args):
    """The output of `fn` and the gradients of all its arguments under a seeded cotangent."""

    def run(*args):
        output, pull_back = jax.vjp(fn, *args)
        cotangent = jax.tree.map(lambda y: normal(7, *y.shape).astype(y.dtype), output)
        return output, pull_back(cotangent)

    return jax.jit(run)(*args)


def assert_matches(fn, reference, *args, tolerance=1e-4):
    assert_close(value_and_gradients(fn, *args), value_and_gradients(reference, *args), tolerance)


def assert_transforms(fn, reference, args, batched, tolerance=1e-4):
    """`fn` equals `reference` under each of JAX's transformations, and divides its work.

    `args` are floating-point arrays. `batched` marks those whose leading axis, a multiple of 2,
    holds independent examples, as the output's does.
    """
    args = tuple(jnp.asarray(arg) for arg in args)
    every = tuple(range(len(args)))

    def gradients(f):
        return jax.grad(lambda *a: jnp.sin(f(*a)).sum(), every)

    def second_derivatives(f):
        return jax.grad(lambda *a: sum(jnp.sin(g).sum() for g in gradients(f)(*a)), every)

    def check(f, *inputs):
        step = jax.jit(gradients(f)).lower(*inputs).compile()
        assert_close(step(*inputs), expected, tolerance)
        assert "all-gather" not in step.as_text()

    expected = jax.jit(gradients(reference))(*args)
    assert_close(
        jax.jit(second_derivatives(fn))(*args),
        jax.jit(second_derivatives(reference))(*args),
        10 * tolerance,
    )
    check(jax.checkpoint(fn), *args)

    axes = tuple(0 if marked else None for marked in batched)
    halves = [
        x.reshape(2, -1, *x.shape[1:]) if b else x for x, b in zip(args, batched, strict=True)
    ]
    mapped = jax.jit(gradients(jax.vmap(fn, axes)))(*halves)
    assert_close(
        [g.reshape(x.shape) for g, x in zip(mapped, args, strict=True)], list(expected), tolerance
    )

    devices = jax.devices()[:2]
    if len(devices) < 2:
        return
    output = jax.jit(reference)(*args)
    assert_close(
        np.asarray(jax.pmap(fn, in_axes=axes)(*halves)).reshape(output.shape), output, tolerance
    )
    specs = tuple(P("data") if marked else P() for marked in batched)
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=devices)
        sharded = jax.device_put(args, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
        with jax.set_mesh(mesh):
            check(fn, *sharded)
    with jax.set_mesh(mesh):
        check(jax.shard_map(fn, in_specs=specs, out_specs=P("data")), *sharded)
