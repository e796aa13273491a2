"""Further cases for tests/gaussian/test_truncated.py that are too slow for the test suite."""

import jax
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj

KEY, INF, NUM_DRAWS = jax.random.key(0), np.inf, 4000
sample_truncated = bj.gaussian.sample_truncated
COV = np.array([[1, 0.8, -0.4], [0.8, 2, 0.3], [-0.4, 0.3, 1.5]])
MEAN, LOWER, UPPER = np.array([0.5, -1, 2]), np.array([0, -INF, 1]), np.array([INF, -0.5, 2.5])


def test_three_draws_in_three_dimensions_under_jit_in_float32():
    mean = np.array([0.0, 10, 20])
    draws = jax.jit(
        lambda mean: sample_truncated(KEY, mean, np.eye(3), mean - 1, mean + 1, 3, method="exact")
    )(mean)
    assert draws.exact & draws.reliable
    assert draws.values.shape == (3, 3)
    assert (abs(draws.values - mean) < 1).all()


def test_low_acceptance_falls_back_to_chains():
    rng = np.random.default_rng(0)
    design = rng.normal(0, 5, (140, 40))
    design *= np.sign(design[:, :1])
    cov = np.eye(140) + design @ design.T
    draws = sample_truncated(KEY, 0, cov, 0, None, 1000)
    assert draws.reliable and not draws.exact
    assert draws.rhat < 1.05
    # An orthant is a cone, so it leaves the distribution of the squared Mahalanobis radius unchanged.
    radii = np.sum(draws.values.T * np.linalg.solve(cov, draws.values.T), 0)
    assert radii.mean() == pytest.approx(140, abs=4 * np.sqrt(280 / draws.ess))
    assert radii.var() == pytest.approx(280, rel=4 * np.sqrt(2 / draws.ess))

    with pytest.warns(bj.EvidenceWarning, match="POOR_OVERLAP"):
        assert not sample_truncated(KEY, 0, cov, 0, None, 1000, method="exact").reliable


@pytest.mark.parametrize("method", ["auto", "chain"])
def test_draws_match_rejection_sampling(method):
    proposals = np.random.default_rng(0).multivariate_normal(MEAN, COV, 400_000)
    reference = proposals[((proposals > LOWER) & (proposals < UPPER)).all(1)]
    draws = sample_truncated(KEY, MEAN, COV, LOWER, UPPER, NUM_DRAWS, method=method)
    assert draws.reliable and draws.exact == (method == "auto")
    assert draws.ess > NUM_DRAWS / 2
    for direction in [*np.eye(3), [1, -1, 1]]:
        assert stats.ks_2samp(draws.values @ direction, reference @ direction).pvalue > 1e-4


def test_far_tails_and_repeatability():
    lower = np.array([5.5, 10, 40])
    draws = sample_truncated(KEY, 0, np.eye(3), lower, 1e3, NUM_DRAWS)
    error = draws.values.std(0) / np.sqrt(NUM_DRAWS)
    np.testing.assert_array_less(abs(draws.values.mean(0) - [5.671410, 10.098093, 40.024969]), 4 * error)
    np.testing.assert_array_equal(
        draws.values, sample_truncated(KEY, 0, np.eye(3), lower, 1e3, NUM_DRAWS).values
    )
