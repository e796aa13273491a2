"""Longer runs and further cases of the variable selection tests."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import bayesjax as bj
from bayesjax.models.selection import tempered_gibbs
from tests.models.selection import test_collinear, test_frames_and_decisions, test_gaussian
from tests.models.selection.test_binary import PRIOR, X, Y, integrate_models

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", test_collinear.DESIGNS)
def test_sampler_agrees_with_enumeration_for_collinear_columns(name):
    test_collinear.test_sampler_agrees_with_enumeration(name)


def test_sampler_without_gram_matrix_matches_least_squares_fits(monkeypatch):
    monkeypatch.setattr(tempered_gibbs, "_MAX_GRAM_COLUMNS", 0)
    test_gaussian.test_sampler_matches_least_squares_fits()


@pytest.mark.filterwarnings("ignore::bayesjax.EvidenceWarning")
@pytest.mark.parametrize("g", [80, 1e4])
def test_sampler_finds_dense_mode_or_returns_not_converged(g):
    design, y = test_gaussian.simulate_dense_regression()
    result = bj.selection.linear(KEY, design, y, g, "uniform", tol=0.02, budget=1)
    assert result.status is bj.Status.NOT_CONVERGED or result.inclusion_probability[:33].min() > 0.9


def test_hamming_loss_selects_median_model():
    result = test_gaussian.select_us_crime()
    assert (
        bj.decide(result, lambda choice, model: len(set(choice) ^ set(model))).choice == result.median_model
    )


def test_decide_counts_models_that_are_not_sampled():
    test_frames_and_decisions.test_decide_counts_models_that_are_not_listed("tempered_gibbs")


def test_sampler_increases_capacity_for_large_model():
    design = np.random.default_rng(1).normal(size=(200, 61))
    result = bj.selection.linear(KEY, design[:, :60], design[:, :40].sum(1) + design[:, 60], tol=0.01)
    assert result.method == "tempered_gibbs" and result.max_size == 60
    assert result.inclusion_probability[:40].min() > 0.99 and result.inclusion_probability[40:].mean() < 0.4


@pytest.mark.parametrize(
    ("select", "log_cdf", "groups"),
    [
        (bj.selection.probit, special.log_ndtr, [[0], [1], [2]]),
        (bj.selection.logit, special.log_expit, [[0, 2], [1]]),
    ],
)
def test_binary_posterior_matches_quadrature(select, log_cdf, groups):
    result = select(KEY, X, Y, "uniform", groups=dict(enumerate(groups)), standardize=False, **PRIOR)
    inclusion, mean, probability = integrate_models(X, log_cdf, groups)
    assert result.status is bj.Status.OK
    assert np.all(np.abs(result.inclusion_probability - inclusion) < 4 * result.stderr)
    np.testing.assert_allclose(result.coefficient_mean, mean, atol=0.015)
    np.testing.assert_allclose(result.predict(KEY, X[:1]).mean, probability, atol=0.01)


def test_standardized_results_are_in_units_of_x():
    original, rescaled = (bj.selection.probit(KEY, design, Y) for design in (X, 100 * X - 7))
    assert original.reliable and rescaled.reliable
    assert rescaled.coefficient_mean == pytest.approx(original.coefficient_mean / 100, rel=0.05, abs=1e-4)
    expected = original.predict(KEY, X[:1]).mean
    assert rescaled.predict(KEY, 100 * X[:1] - 7).mean == pytest.approx(expected, abs=0.01)


def test_logit_posterior_equals_prior_for_constant_likelihood():
    design, settings = np.random.default_rng(1).normal(size=(10, 19)), {"prior_sd": 1e-9, "forced": [0]}
    result = bj.selection.logit(KEY, design, Y[:10], 0.2, tol=0.01, **settings)
    assert result.status is bj.Status.OK and result.inclusion_probability[0] == 1
    assert np.all(np.abs(result.inclusion_probability[1:] - 0.2) < 4.5 * result.stderr[1:])
    # This prior has mass above the initial capacity of 16 candidates.
    result = bj.selection.logit(KEY, design, Y[:10], bj.selection.beta_binomial(4, 2), tol=0.015, **settings)
    np.testing.assert_allclose(result.size_probability, stats.betabinom.pmf(range(19), 18, 4, 2), atol=0.015)
