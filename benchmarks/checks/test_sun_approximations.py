"""Further cases for tests/sun/test_approximations.py that are too slow for the test suite."""

import numpy as np
import pytest
from scipy import stats

import bayesjax as bj
from tests.sun import test_approximations as cases
from tests.sun.test_approximations import KEY, simulate_data


def test_lower_bounds_are_ordered_for_correlated_blocks():
    X, _ = simulate_data(4, 6)
    posterior = bj.sun.multinomial_probit(X, [0, 1, 2, 1], prior=bj.sun.normal(0.2, 1.0))
    fits = posterior.mean_field(), posterior.partially_factorized(), posterior.expectation_propagation()
    mean_field, factorized, propagated = (fit.evidence.raw_log_z for fit in fits)
    log_z = posterior.evidence(KEY).log_z
    assert mean_field < factorized < log_z
    assert propagated == pytest.approx(log_z, abs=0.01)
    np.testing.assert_allclose(fits[2].mean, posterior.mean(KEY), atol=0.01)


def test_ep_gaussian_is_a_proposal():
    posterior = bj.sun.probit(*simulate_data(8, 12), prior=bj.sun.normal(0, 0.3))
    fit, exact = posterior.expectation_propagation(), posterior.evidence(KEY)
    point = np.linspace(-1, 1, 12)
    assert fit.log_prob(point) == pytest.approx(
        stats.multivariate_normal(fit.mean, fit.covariance).logpdf(point), rel=1e-5
    )
    result = bj.importance_sampling(KEY, posterior.to_model(), fit)
    assert result.stderr <= 0.01 and exact.stderr <= 0.003
    assert abs(result.log_z - exact.log_z) <= 4 * np.hypot(result.stderr, exact.stderr)


@pytest.mark.parametrize("method", ["mean_field", "partially_factorized", "expectation_propagation"])
def test_tall_fixed_points_match_the_published_algorithms(method):
    cases.test_fixed_points_match_the_published_algorithms(method, (30, 3))


@pytest.mark.parametrize("shape", [(30, 3), (8, 12)])
@pytest.mark.parametrize("method", ["mean_field", "partially_factorized", "expectation_propagation"])
def test_draws_and_predictions_match_moments(method, shape):
    cases.test_draws_and_predictions_match_moments(method, shape)
