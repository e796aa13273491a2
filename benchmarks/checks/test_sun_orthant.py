"""Further cases for tests/sun/test_orthant.py that are too slow for the test suite."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from bayesjax.sun import orthant


def integrate_one_factor(means, loading):
    t = np.linspace(-12, 12, 2401)
    log_densities = special.log_ndtr(means[..., None] + loading[:, None] * t).sum(1) + stats.norm.logpdf(t)
    return special.logsumexp(log_densities, 1) + np.log(0.01)


@pytest.mark.parametrize("size", [3, 9])
def test_shared_rule(size):
    means = np.random.default_rng(0).normal(0, 3, (200, size))
    with jax.enable_x64(True):
        actual = jax.jit(jax.vmap(orthant.shared_log_cdf))(means)
    np.testing.assert_allclose(
        actual, integrate_one_factor(means, np.ones(size)), atol=1e-5 if size < 9 else 1e-4
    )


@pytest.mark.parametrize(("size", "tolerance"), [(3, 1e-4), (5, 1e-2)])
def test_general_rule(size, tolerance):
    rng = np.random.default_rng(1)
    means, loading = rng.normal(0.5, 2, (200, size)), np.array([1, -0.8, 1.2, 0.5, 1, 0.7])[:size]
    with jax.enable_x64(True):
        actual = jax.jit(jax.vmap(orthant.log_cdf, (0, None)))(
            means, np.eye(size) + np.outer(loading, loading)
        )
    assert np.sqrt(np.mean((np.asarray(actual) - integrate_one_factor(means, loading)) ** 2)) < tolerance
