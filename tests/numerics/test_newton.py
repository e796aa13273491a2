import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.numerics import newton
from bayesjax.numerics.precision import full_precision


def run_maximize(function, starts, scale):
    values, gradients = jax.jit(jax.vmap(function)), jax.jit(jax.vmap(jax.grad(function)))
    return newton.maximize(
        lambda x: (values(x), len(x)), lambda x: (gradients(x), len(x)), starts, 0 * scale, scale
    )


def test_maximize_finds_mode_and_curvature_across_ten_orders_of_magnitude():
    root = np.diag([1e-5, 1.0, 1e5]) @ np.array([[1, 0, 0], [0.99, 0.1, 0], [0.5, 0.5, 0.1]])
    mode, inverse_root = np.array([3e-5, -2.0, 4e5]), np.linalg.inv(root)
    with full_precision(float64=True):
        maxima = run_maximize(
            lambda x: -0.5 * jnp.sum((inverse_root @ (x - mode)) ** 2),
            lambda _: jnp.ones((1, 3)),
            jnp.ones(3),
        )
        maxima = jax.device_get(maxima)
    assert maxima.converged[0]
    np.testing.assert_allclose(inverse_root @ (maxima.position[0] - mode), 0, atol=0.05)
    np.testing.assert_allclose(maxima.basis[0] @ maxima.basis[0].T, root @ root.T, rtol=1e-3)


def test_maximize_replaces_nan_starts_and_does_not_converge_on_linear_function():
    def function(x):
        return jnp.where(x[0] > 0, -jnp.square(x[0] - 2), jnp.where(x[0] > -5, jnp.nan, -x[0]))

    maxima = run_maximize(function, lambda step: jnp.array([[step - 2.5], [-10.0]]), jnp.ones(1))
    assert maxima.converged.tolist() == [True, False]
    assert abs(maxima.position[0, 0] - 2) < 0.05
