import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bayesjax.gaussian.integration import integrate_best
from bayesjax.gaussian.results import IntegrationMethod
from bayesjax.gaussian.selection import Candidate
from bayesjax.gaussian.weighted import WeightedSampler
from bayesjax.numerics.pytree import frozen

KEY, TOL = jax.random.key(0), 2e-4


@frozen
class NormalSampler(WeightedSampler):
    """Draws from N(centre, 1) for the integral of ``exp(slope x) phi(x)``, whose log is ``slope^2 / 2``."""

    slope: jax.Array
    centre: jax.Array
    dim = 1
    cost = 100.0

    def draw(self, uniforms, seed=None):
        noise = jnp.sqrt(2) * jax.lax.erf_inv(2 * uniforms - 1)
        x = noise + self.centre
        return x, jnp.sum(self.slope * x + (noise**2 - x**2) / 2, 1)


CANDIDATES = (
    Candidate(IntegrationMethod.TWISTED, lambda slope: NormalSampler(slope, 0 * slope)),
    Candidate(IntegrationMethod.TILTING, lambda slope: NormalSampler(slope, slope)),
)
# The first sampler meets TOL; is reliable but less efficient than the second; fails.
SLOPES = np.array([0.2, 1.0, 8.0], np.float32)


def estimate(slope):
    evidence = integrate_best(KEY, slope, CANDIDATES, TOL, None).to_evidence()
    return evidence.log_z, evidence


def assert_gradients_are_correct_or_nan(gradients):
    # The error of the gradient is at most that of 8,192 independent draws.
    stderrs = np.sqrt(np.exp(SLOPES[:2] ** 2) * (1 + SLOPES[:2] ** 2) / 8192)
    np.testing.assert_array_less(abs(gradients[:2] - SLOPES[:2]), 4 * stderrs)
    assert np.isnan(gradients[2])


@pytest.fixture(scope="module")
def plain_results():
    return [estimate(slope)[1] for slope in SLOPES]


def test_second_sampler_is_selected_only_if_first_pilot_misses_tol(plain_results, assert_right):
    assert [result.method for result in plain_results] == ["twisted", "tilting", "tilting"]
    for result, slope in zip(plain_results, SLOPES, strict=True):
        assert_right(result, slope**2 / 2, TOL)


def test_compiled_call_selects_the_sampler_of_the_plain_call(plain_results, count_compilations):
    function = jax.jit(jax.vmap(jax.grad(estimate, has_aux=True)))
    gradients, results = jax.device_get(function(SLOPES))
    assert list(results.method) == [result.method for result in plain_results]
    expected = [result.log_z for result in plain_results]
    np.testing.assert_allclose(results.log_z, expected, atol=1e-5, equal_nan=False)
    assert_gradients_are_correct_or_nan(gradients)
    assert count_compilations(lambda: jax.block_until_ready(function(SLOPES[::-1]))) == 0
