"""Skewed and bimodal posteriors, invalid indices and unnormalised priors, in one model that compiles once."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy, norm
from scipy import special, stats

import bayesjax as bj
from bayesjax.estimators.third_order import ITERATION_SIZE

KEY, ROW_COUNT = jax.random.key(0), 6
RNG = np.random.default_rng(0)
Y = RNG.normal(RNG.normal(0, 5, (2000, 1)), 7, (2000, ROW_COUNT))


def compute_log_prior(params, data):
    """Its mass is `mass`."""
    log_density = norm.logpdf(params["mean"], 0, 10) + cauchy.logpdf(params["sd"], 0, 5)
    return log_density + jnp.log(2 * data["mass"])


def compute_log_likelihood(params, data):
    return norm.logpdf(data["y"][data["rows"]], params["mean"], params["sd"]).sum()


def integrate_log_z(y):
    """Integrate the mean in closed form, and log sd by the trapezoidal rule."""
    log_sd, step = np.linspace(-6, 12, 361, retstep=True)
    variance, mean = np.exp(2 * log_sd), y.mean(1, keepdims=True)
    terms = stats.norm.logpdf(mean, 0, np.sqrt(100 + variance / ROW_COUNT)) - np.log(ROW_COUNT) / 2
    terms -= (ROW_COUNT - 1) / 2 * np.log(2 * np.pi * variance) + ROW_COUNT * y.var(1)[:, None] / 2 / variance
    terms += stats.halfcauchy.logpdf(np.exp(log_sd), scale=5) + log_sd
    return special.logsumexp(terms, 1) + np.log(step)


@pytest.fixture(scope="module")
def model():
    data = {"y": Y[0], "rows": np.arange(ROW_COUNT), "mass": 1.0}
    return bj.Model({"mean": bj.real(), "sd": bj.positive()}, compute_log_prior, compute_log_likelihood, data)


def make_data(y, mass=1.0):
    return {"y": y, "rows": np.tile(np.arange(ROW_COUNT), (len(y), 1)), "mass": np.full(len(y), mass)}


def assert_close_to_quadrature(results, y):
    assert (results.status == bj.Status.OK).all()
    assert (np.abs(results.log_z - integrate_log_z(y)) < 5 * results.stderr).all()


def test_standard_errors_cover_skewed_posteriors(model):
    results = bj.evidence_batch(KEY, model, make_data(Y))
    assert results.reliable.all() and results.stderr.max() <= 0.01
    z_scores = (results.log_z - integrate_log_z(Y)) / results.stderr
    evaluations = results.diagnostics["evaluations"]
    for subset in (z_scores, z_scores[evaluations < evaluations.min() + ITERATION_SIZE]):
        assert len(subset) > 500 and np.mean(np.abs(subset) < 2) > 0.93 and abs(subset.mean()) < 0.2
    assert np.abs(z_scores).max() < 6 and z_scores.std() > 0.5


def test_prior_conflict_in_some_data_sets_matches_quadrature(model):
    y = Y[:12] / 20
    y[::2] += np.array([40, 60, 70, 80, 120, 170])[:, None]
    assert_close_to_quadrature(bj.evidence_batch(KEY, model, make_data(y)), y)


def test_index_out_of_range_or_wrong_mass_invalidates_only_that_data_set(model):
    data = make_data(Y[:10])
    data["rows"][4] += 1
    data["mass"][7] = 0.5
    with pytest.warns(bj.EvidenceWarning, match="INVALID_INPUT in 2 of 10"):
        results = bj.evidence_batch(KEY, model, data)
    assert np.flatnonzero(results.status).tolist() == [4, 7]
    assert_close_to_quadrature(results[results.reliable], Y[:10][results.reliable])


def test_wrong_mass_in_every_data_set_raises(model):
    with pytest.raises(ValueError, match=r"mass is 0\.5"):
        bj.evidence_batch(KEY, model, {"y": Y[:10], "mass": 0.5})


def test_normalize_prior_divides_each_data_set_by_its_mass(model, tmp_path):
    normalized = dataclasses.replace(model, normalize_prior=True)
    data = make_data(Y[:10], np.resize([0.5, 3.0, 1.0], 10))
    first, resumed = (bj.evidence_batch(KEY, normalized, data, tmp_path) for _ in range(2))
    assert_close_to_quadrature(first, Y[:10])
    np.testing.assert_allclose(first.diagnostics["log_prior_mass"], np.log(data["mass"]), atol=0.002)
    np.testing.assert_array_equal(resumed.log_z, first.log_z)
