"""Fits to one model with a normal posterior: a regression on two correlated columns."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax import variational as vi
from bayesjax.variational.families import FAMILIES, parametrize

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(600, 2)) @ np.array([[1.0, 0.8], [0.0, 0.6]])
Y = X @ [1.0, -1.0] + RNG.normal(size=len(X))
PRECISION = np.eye(2) + X.T @ X
COVARIANCE = np.linalg.inv(PRECISION)
MEAN = COVARIANCE @ X.T @ Y
LOG_Z = -(Y @ Y - MEAN @ PRECISION @ MEAN + np.linalg.slogdet(PRECISION)[1]) / 2
MODEL = bj.Model(
    {"beta": bj.real(2)},
    lambda params, data: jax.scipy.stats.norm.logpdf(params["beta"]).sum(),
    lambda params, data: -jnp.sum((data["y"] - data["X"] @ params["beta"]) ** 2) / 2,
    {"X": X, "y": Y},
)


def assert_elbo_equals(fit, expected):
    assert fit.elbo_stderr < 0.05 and fit.elbo == pytest.approx(expected, abs=4 * fit.elbo_stderr + 0.005)


def test_mean_field_reaches_conditional_scales_with_any_optimizer():
    fit = vi.fit(KEY, MODEL, "mean_field", optimizer=optax.sgd(0.02), num_steps=200, batch_size=32)
    assert_elbo_equals(fit, LOG_Z + np.log(np.linalg.det(PRECISION) / np.diag(PRECISION).prod()) / 2)
    np.testing.assert_allclose(fit.proposal.scale, np.diag(PRECISION) ** -0.5, rtol=0.05)


def test_mass_covering_objective_approaches_marginal_scales():
    fit = vi.fit(KEY, MODEL, "mean_field", objective="mass_covering", num_steps=200)
    assert (fit.proposal.scale > 0.84 * np.diag(COVARIANCE) ** 0.5).all()


def test_low_rank_mixture_reaches_log_z():
    assert_elbo_equals(vi.fit(KEY, MODEL, "low_rank", rank=1, num_components=2, batch_size=16), LOG_Z)


def test_flow_fitted_to_draws_is_near_posterior():
    points = stats.multivariate_normal(MEAN, COVARIANCE, seed=0).rvs(4000)
    fit = vi.fit_to_draws(KEY, MODEL, points, "flow", num_steps=100)
    assert fit.elbo_stderr < 0.025 and LOG_Z - 0.05 < fit.elbo < LOG_Z + 4 * fit.elbo_stderr


def test_minibatch_fit_matches_posterior_of_all_rows():
    fit = vi.fit(KEY, MODEL, minibatch=50, num_steps=200, batch_size=16)
    # The gap is KL(q, posterior), which is 0.5 for a mean that is one standard deviation off.
    assert fit.elbo_stderr < 0.025 and LOG_Z - 0.1 < fit.elbo < LOG_Z + 4 * fit.elbo_stderr


def test_every_family_starts_near_initial_fit():
    gaussian = vi.Gaussian(np.array([0.3, -0.2]), np.diag([0.5, 2.0]))
    initial_fits = [(family, gaussian) for family in FAMILIES]
    initial_fits.append(
        ("full_rank", vi.Mixture(np.zeros(2), jax.tree.map(lambda x: np.stack([x, x]), gaussian)))
    )

    @jax.jit
    def compute_log_probs(key):
        pairs = [parametrize(key, family, initial_fit, 1) for family, initial_fit in initial_fits]
        return [build_proposal(parameters).log_prob(gaussian.mean) for parameters, build_proposal in pairs]

    # In two dimensions, a Student t has the density of a Gaussian at its mean.
    np.testing.assert_allclose(compute_log_probs(KEY), -np.log(2 * np.pi), atol=1e-3)


def test_fit_to_draws_uses_scores_and_weights():
    points, weights = stats.multivariate_normal(MEAN, COVARIANCE, seed=0).rvs(100), np.arange(100.0)
    assert vi.fit_to_draws(KEY, MODEL, points).elbo == pytest.approx(LOG_Z, abs=1e-6)
    fit = vi.fit_to_draws(KEY, MODEL, points, weights=weights, score_matching=False)
    np.testing.assert_allclose(fit.proposal.mean, np.average(points, 0, weights))
    with pytest.raises(ValueError, match="weights"):
        vi.fit_to_draws(KEY, MODEL, points, weights=-weights)


def test_elbo_is_divided_by_prior_mass():
    model = dataclasses.replace(
        MODEL, log_prior=lambda p, _: -p["beta"] @ p["beta"] / 2, normalize_prior=True
    )
    fit = vi.fit_to_draws(KEY, model, stats.multivariate_normal(MEAN, COVARIANCE, seed=0).rvs(100))
    assert fit.elbo == pytest.approx(LOG_Z, abs=4 * fit.elbo_stderr + 1e-6) and fit.elbo_stderr < 0.005


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="family"):
        vi.fit(KEY, MODEL, "gauss")
    with pytest.raises(ValueError, match="has 600 rows"):
        vi.fit(KEY, MODEL, minibatch=601)
    with pytest.raises(ValueError, match="sums over the leading axis"):
        series = dataclasses.replace(
            MODEL, log_likelihood=lambda p, d: -jnp.sum(jnp.diff(d["y"] * p["beta"][0]) ** 2)
        )
        vi.fit(KEY, series, minibatch=2)
    with pytest.raises(ValueError, match="the model is traced"):
        jax.eval_shape(lambda y: vi.fit(KEY, MODEL.with_data({"X": X, "y": y}), "hierarchical"), Y)
