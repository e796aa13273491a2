import dataclasses

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bayesjax as bj

KEY = jax.random.key(0)
NOISE = stats.norm.ppf((np.random.default_rng(0).permutation(4000) + 0.5) / 4000).reshape(4, -1)
RESULTS = {
    "low": bj.Evidence.of(np.log(3), 0.0, bj.Status.OK, "exact", draws=bj.Draws({"mean": NOISE})),
    "high": bj.Evidence.of(0.0, 0.0, bj.Status.OK, "exact", draws=bj.Draws({"level": 5 + NOISE})),
}
FUNCTIONS = {"low": lambda p: p["mean"], "high": lambda p: p["level"]}
OUTCOMES = {
    "low": lambda p, sd: dist.Normal(p["mean"], sd),
    "high": lambda p, sd: dist.Normal(p["level"], sd),
}


def test_predictive_of_comparison_matches_mixture():
    sds, points = np.array([1.0, 2.0]), np.array([[0.0, 1.0], [4.0, 6.0]])
    forecast, total_sd = bj.predictive(KEY, bj.compare(RESULTS), OUTCOMES, sds), np.hypot(1, sds)
    density = 0.75 * stats.norm.pdf(points, 0, total_sd) + 0.25 * stats.norm.pdf(points, 5, total_sd)
    np.testing.assert_allclose(forecast.log_density(points), np.log(density), atol=1e-3)
    np.testing.assert_allclose(forecast.mean, 1.25, atol=1e-9)
    bounds = np.array(forecast.interval(0.8))
    cdf = 0.75 * stats.norm.cdf(bounds, 0, total_sd) + 0.25 * stats.norm.cdf(bounds, 5, total_sd)
    np.testing.assert_allclose(cdf, [[0.1] * 2, [0.9] * 2], atol=4 * np.sqrt(0.09 / 4000))

    covariance = 1 + np.diag(sds**2)
    joint = sum(
        probability * stats.multivariate_normal.pdf(points[0], [mean] * 2, covariance)
        for probability, mean in [(0.75, 0), (0.25, 5)]
    )
    assert forecast.log_density(points[0], joint=True) == pytest.approx(np.log(joint), abs=1e-3)


def test_expectation_stderr_includes_error_of_probabilities():
    exact = bj.expectation(KEY, bj.compare(RESULTS), FUNCTIONS)
    assert exact.value == pytest.approx(1.25) and exact.sd == pytest.approx(
        np.sqrt(1 + 25 * 3 / 16), abs=1e-3
    )
    assert exact.by_model == pytest.approx({"low": 0, "high": 5}, abs=1e-9)
    noisy = bj.expectation(
        KEY, bj.compare(RESULTS | {"low": dataclasses.replace(RESULTS["low"], stderr=0.2)}), FUNCTIONS
    )
    assert exact.stderr < 0.03 and noisy.stderr == pytest.approx(5 * 0.2 * 3 / 16, rel=0.1)


def test_predictive_and_expectation_reject_invalid_input():
    table = bj.compare(RESULTS)
    with pytest.raises(ValueError, match="lacks the model 'high'"):
        bj.predictive(KEY, table, {"low": OUTCOMES["low"]}, 1.0)
    with pytest.raises(ValueError, match="must return a distribution"):
        bj.predictive(KEY, RESULTS["low"], lambda params: params["mean"])
    with pytest.raises(ValueError, match="same shape"):
        bj.expectation(KEY, table, {"low": lambda p: p["mean"], "high": lambda p: p["level"][None]})
    with pytest.raises(ValueError, match="not reliable"):
        bj.expectation(KEY, bj.Draws({"mean": NOISE}, status=bj.Status.NOT_CONVERGED), lambda p: p["mean"])


def test_predictive_aligns_labeled_arguments_and_observations():
    x, shift = pd.Series([1.0, 2.0, 3.0], list("abc")), pd.Series([30.0, 10.0, 20.0], list("cab"))
    posterior = bj.Draws({"slope": np.full((1, 100), 2.0)})
    forecast = bj.predictive(
        KEY, posterior, lambda params, x, shift: dist.Normal(params["slope"] * x + shift), x, shift
    )
    assert forecast.to_frame()["mean"].to_dict() == pytest.approx({"a": 12, "b": 24, "c": 36})
    y = pd.Series({"b": 24.0, "c": 38.0, "a": 13.0})
    np.testing.assert_allclose(forecast.log_density(y), stats.norm.logpdf([1, 0, 2]))
    with pytest.raises(ValueError, match="y and the new rows have different labels"):
        forecast.log_density(y.reset_index(drop=True))


def test_joint_density_matches_closed_form_or_raises_for_low_ess():
    means = np.random.default_rng(0).normal(size=(1, 4000))
    forecast = bj.predictive(
        KEY, bj.Draws({"m": means}), lambda params: dist.Normal(params["m"]).expand([30])
    )
    expected = stats.multivariate_normal(np.zeros(30), np.eye(30) + 1).logpdf(np.zeros(30))
    # The weights have a relative ESS of sqrt(61) / 31.
    assert abs(forecast.log_density(np.zeros(30), joint=True) - expected) < 4 * np.sqrt(3 / 4000)
    with pytest.raises(ValueError, match="effective posterior draws"):
        forecast.log_density(np.full(30, 6.0), joint=True)


class NormalPosterior:
    """Has the `sample` method of a `bj.sun` posterior."""

    def sample(self, key, num_draws):
        return bj.Draws({"mean": 1 + NOISE})


def test_expectation_samples_from_posteriors_of_results_without_draws():
    table = bj.compare(RESULTS | {"low": dataclasses.replace(RESULTS["low"], draws=None)})
    with pytest.raises(ValueError, match="model 'low' has no draws"):
        bj.expectation(KEY, table, FUNCTIONS)
    assert bj.expectation(
        KEY, table, FUNCTIONS, posteriors={"low": NormalPosterior()}
    ).value == pytest.approx(2)
    assert bj.expectation(KEY, NormalPosterior(), FUNCTIONS["low"]).value == pytest.approx(1)
