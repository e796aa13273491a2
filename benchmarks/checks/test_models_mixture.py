"""Longer runs and further cases of the mixture tests."""

import numpy as np
from scipy import stats

import bayesjax as bj
from tests.models import test_mixture as base
from tests.models.test_mixture import K_PRIOR, KEY, assert_probabilities_match


def test_posterior_matches_sum_over_allocations():
    base.test_posterior_matches_sum_over_allocations(tol=0.001)


def test_split_merge_move_preserves_joint_distribution():
    base.test_split_merge_move_preserves_joint_distribution(size=20_000)


def test_posterior_without_data_equals_prior():
    result = bj.mixture.gaussian(KEY, [], max_components=4, k_prior=K_PRIOR, centre=5, spread=3)
    assert_probabilities_match(result, K_PRIOR)
    assert stats.chisquare(np.bincount(result.index.ravel()), K_PRIOR * result.index.size).pvalue > 1e-4
    assert stats.kstest(result.draws[1]["means"].ravel(), stats.norm(5, 3).cdf).pvalue > 1e-4
