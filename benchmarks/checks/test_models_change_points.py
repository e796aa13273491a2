"""Longer runs and further cases of the change-point tests."""

import numpy as np
import pytest

import bayesjax as bj
from tests.models import test_change_points as base
from tests.models.test_change_points import K_PRIOR, KEY, assert_probabilities_match, compute_exact_posterior


@pytest.mark.parametrize("burst_length", [0.3, 0.001])
def test_posterior_matches_quadrature(burst_length):
    generator = np.random.default_rng(0)
    times = np.r_[generator.random(30), 0.6 + burst_length * generator.random(10)]
    breaks = np.r_[np.linspace(0, 1, 800), np.linspace(0.59, 0.61, 400)]
    result = bj.change_points.poisson(
        KEY, 5 + 10 * times, (5, 15), rate_prior=(0.5, 0.04), max_changes=4, k_prior=K_PRIOR
    )
    assert_probabilities_match(result, compute_exact_posterior(times, 0.5, 0.004, breaks))


def test_posterior_equals_prior_for_constant_likelihood():
    # If all rates are near zero, the likelihood of no events is constant.
    result = bj.change_points.poisson(KEY, [], (0, 2), rate_prior=(1, 1e12), max_changes=4, k_prior=K_PRIOR)
    assert_probabilities_match(result, K_PRIOR)
    np.testing.assert_allclose(result.draws[2]["positions"].mean((0, 1)), [2 / 3, 4 / 3], atol=0.04)


def test_rounded_times_match_likelihood_of_interval_counts():
    base.test_rounded_times_match_likelihood_of_interval_counts(tol=0.002)


def test_tie_from_fine_rounding_leaves_posterior_unchanged():
    times = np.random.default_rng(0).uniform(0, 10, 40)
    times[1] = times[0]
    result = bj.change_points.poisson(KEY, times.round(3), (0, 10), max_changes=4, k_prior=K_PRIOR)
    assert_probabilities_match(result, compute_exact_posterior(times / 10, 1, 1 / 40, np.linspace(0, 1, 800)))
