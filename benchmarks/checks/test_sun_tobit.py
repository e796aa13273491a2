"""Further cases for tests/sun/test_tobit.py that are too slow for the test suite."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesjax as bj
from tests.sun import test_tobit as cases
from tests.sun.references import Quadrature
from tests.sun.test_tobit import (
    HIGH,
    INVERSE_GAMMA,
    KEY,
    LATENT,
    LOW,
    PRIOR,
    X,
    build_log_joint,
    integrate_unknown_sigma,
)


def test_gradient_in_sigma_with_a_traced_response():
    y = np.clip(LATENT, LOW, HIGH)

    def log_z(sigma, y):
        return bj.sun.tobit(X, y, sigma, prior=PRIOR, lower=LOW, upper=HIGH).evidence(KEY).log_z

    value, gradient = jax.jit(jax.value_and_grad(log_z))(0.8, y)
    low, high = (Quadrature(build_log_joint(y, sigma, LOW, HIGH), size=81).log_z for sigma in (0.799, 0.801))
    assert value == pytest.approx((low + high) / 2, abs=2e-3)
    assert gradient == pytest.approx((high - low) / 0.002, abs=0.01)


@pytest.mark.parametrize("lower", [4.0, None], ids=["all censored", "none censored"])
def test_extreme_censoring_matches_quadrature(lower):
    cases.test_censored_posterior_matches_quadrature(lower, None)


@pytest.mark.parametrize(
    ("options", "log_prior"),
    [INVERSE_GAMMA, ({"sigma": dist.Uniform(0.5, 1.0)}, stats.uniform(0.5, 0.5).logpdf)],
)
def test_unknown_sigma_moments_draws_and_predictions(options, log_prior):
    cases.test_unknown_sigma_evidence_and_model(options, log_prior)
    posterior, _, sigmas, node_weights, mean = integrate_unknown_sigma(options, log_prior)
    moments = posterior.moments(KEY)
    draws = posterior.sample(KEY, 2000)
    for name in mean:
        np.testing.assert_allclose(moments.mean[name], mean[name], atol=2e-3)
        np.testing.assert_array_less(
            abs(draws[name].mean(0) - mean[name]), 4 * np.sqrt(moments.variance[name] / draws.ess)
        )
    assert len(np.unique(draws["sigma"])) > 1900
    expected = node_weights @ [posterior.given(sigma).predict(KEY, X[:3]) for sigma in sigmas]
    np.testing.assert_allclose(posterior.predict(KEY, X[:3]), expected, atol=2e-3)


def test_unknown_sigma_summaries_under_jit_match_plain_call():
    y = np.clip(LATENT, LOW, HIGH)
    posterior = bj.sun.tobit(X, y, dist.HalfNormal(1.0), prior=PRIOR, lower=LOW, upper=HIGH)

    def summarize(key):
        return posterior.moments(key).mean, posterior.predict(key, X[:3]), posterior.sample(key, 50).values

    for actual, expected in zip(
        *map(jax.tree.leaves, (jax.jit(summarize)(KEY), summarize(KEY))), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3, equal_nan=False)


def test_unknown_sigma_in_a_trace_matches_plain_call_and_has_nan_gradient():
    def compute_log_z(sd):
        options = {"prior": bj.sun.normal(0.0, sd), "lower": LOW, "upper": HIGH}
        y, variance = np.clip(LATENT, LOW, HIGH), dist.InverseGamma(2.0, 1.0)
        return bj.sun.tobit(X, y, variance=variance, **options).evidence(KEY).log_z

    value, gradient = jax.jit(jax.value_and_grad(compute_log_z))(2.0)
    assert value == pytest.approx(compute_log_z(2.0), abs=1e-4)
    assert np.isnan(gradient)
