import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax.variational import Gaussian
from benchmarks.problems import pima, unit_gaussian

KEY = jax.random.key(0)


def test_draws_outside_the_support_stay_in_the_divisor(assert_right):
    def half_normal(params, data):
        return jnp.where(params["x"] > 0, np.log(2) + jax.scipy.stats.norm.logpdf(params["x"]), -jnp.inf)

    model = bj.Model(
        {"x": bj.real()}, half_normal, lambda params, data: jnp.where(params["x"] > 0, 0, jnp.nan)
    )
    assert_right(bj.importance_sampling(KEY, model, Gaussian([0.0], [1.0])), 0.0)


def test_bad_proposals_are_flagged_and_a_perfect_one_is_not(assert_right):
    model, truth, _ = unit_gaussian(1)
    assert_right(bj.importance_sampling(KEY, model, Gaussian([0.5], [np.sqrt(0.5)])), truth, tol=1e-12)
    for proposal, cause in [
        (Gaussian([30.0], [1.0]), "POOR_OVERLAP"),
        (Gaussian([0.5], [0.2]), "HEAVY_TAILS|POOR_OVERLAP"),
    ]:
        with pytest.warns(bj.EvidenceWarning, match=cause):
            result = bj.importance_sampling(KEY, model, proposal)
        assert (
            np.isnan(result.log_z) and np.isfinite(result.raw_log_z) and result.status.advice in repr(result)
        )
    with pytest.raises(ValueError, match="proposal has dimension 2"):
        bj.importance_sampling(KEY, model, Gaussian(np.zeros(2), np.ones(2)))


def test_prior_monte_carlo_and_laplace_under_jit_and_vmap():
    model = bj.Model.from_priors({"p": dist.Uniform()}, lambda p, k: dist.Binomial(10, p["p"]).log_prob(k), 0)
    heads = np.array([0, 5, 9])
    run = jax.vmap(
        lambda k: (
            bj.prior_monte_carlo(KEY, model.with_data(k)),
            bj.laplace_approximation(KEY, model.with_data(k)),
        )
    )
    sampled, laplace = jax.jit(run)(heads)
    assert (np.abs(sampled.log_z + np.log(11)) < 4 * sampled.stderr).all() and (sampled.stderr <= 0.01).all()
    mode = (heads + 1) / 12
    expected = stats.binom.logpmf(heads, 10, mode) + np.log(2 * np.pi * mode * (1 - mode) / 12) / 2
    np.testing.assert_allclose(laplace.raw_log_z, expected, atol=1e-4)
    assert (laplace.status == bj.Status.APPROXIMATION).all() and np.isnan(laplace.log_z).all()


def test_prior_monte_carlo_needs_a_sampler():
    with pytest.raises(ValueError, match="sample_prior"):
        bj.prior_monte_carlo(KEY, pima().model)


def test_array_estimators_accept_scipy_log_ratios(assert_right):
    posterior, proposal, rng = stats.gamma(5), stats.gamma(4, scale=1.3), np.random.default_rng(0)

    def log_ratio(source, q):
        x = source.rvs(8000, random_state=rng)
        return posterior.logpdf(x) - 700 - q.logpdf(x)

    assert_right(bj.arrays.importance_sampling(log_ratio(proposal, proposal).tolist()), -700)
    assert_right(
        bj.arrays.bridge_sampling(log_ratio(posterior, proposal), log_ratio(proposal, proposal)), -700
    )
    assert_right(
        bj.arrays.reciprocal_importance_sampling(log_ratio(posterior, stats.gamma(7, scale=0.7))), -700
    )
    with pytest.warns(bj.EvidenceWarning, match="NAN_DENSITY"):
        bj.arrays.importance_sampling(np.append(log_ratio(proposal, proposal)[1:], np.nan))
    with pytest.raises(ValueError, match="log_ratios"):
        bj.arrays.importance_sampling([0.0, 1.0])
