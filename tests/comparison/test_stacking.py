import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, stats

import bayesjax as bj

KEY = jax.random.key(0)
SDS = {"narrow": 0.7, "wide": 2.5}
OUTCOMES = {name: lambda params, sd=sd: dist.Normal(params["mean"], sd) for name, sd in SDS.items()}


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def build_comparison(generator, y):
    """Return exact results for a flat prior on the mean, with evidences that favour the wide model."""
    results = {}
    for log_z, (name, sd) in enumerate(SDS.items()):
        draws = bj.Draws({"mean": generator.normal(y.mean(), sd / np.sqrt(len(y)), (1, 4000))})
        results[name] = bj.Evidence.of(30.0 * log_z, 0.0, 0, "given", draws=draws)
    return bj.compare(results)


def test_weights_match_exact_leave_one_out_and_average_predictions(generator):
    y = generator.normal(size=200) * np.where(generator.random(200) < 0.6, 0.7, 2.0)
    loo_means = (y.sum() - y) / 199
    narrow, wide = (stats.norm.pdf(y, loo_means, sd * np.sqrt(200 / 199)) for sd in SDS.values())
    expected = optimize.minimize_scalar(
        lambda w: -np.log(w * narrow + (1 - w) * wide).sum(), bounds=(0, 1), method="bounded"
    ).x

    result = bj.stacking(KEY, build_comparison(generator, y), OUTCOMES, y)
    assert result.probability["narrow"] == pytest.approx(expected, abs=0.005)
    assert result.posterior_probability["narrow"] < 1e-9
    assert result.to_frame().loc["wide", "elpd"] == pytest.approx(np.log(wide).sum(), abs=4 / np.sqrt(4000))
    density = np.exp(bj.predictive(KEY, result, OUTCOMES).log_density(y.mean()))
    assert density == pytest.approx(stats.norm.pdf(0) * (expected / 0.7 + (1 - expected) / 2.5), rel=0.02)


def test_stacking_returns_heavy_tails_for_influential_observation(generator):
    y = np.array([0.0, 0.1, -0.2, 30.0])
    with pytest.warns(bj.EvidenceWarning, match="HEAVY_TAILS"):
        result = bj.stacking(KEY, build_comparison(generator, y), OUTCOMES, y)
    assert np.isnan(result.probability["wide"]) and "outliers" in repr(result)
    with pytest.raises(ValueError, match="exactly the models"):
        bj.stacking(KEY, build_comparison(generator, y), {"wide": OUTCOMES["wide"]}, y)


def test_weights_are_optimal_when_a_log_density_underflows(generator):
    # Row 0 has a known offset and no parameter. Its log density is below -745 in every model.
    y = np.append(200.0, generator.normal(size=200) * np.where(generator.random(200) < 0.8, 0.7, 2.0))
    slope = np.append(0.0, np.ones(200))
    outcomes = {
        name: lambda params, sd=sd: dist.Normal(params["mean"] * slope, sd) for name, sd in SDS.items()
    }
    loo_means = (y[1:].sum() - y[1:]) / 199
    narrow, wide = (stats.norm.pdf(y[1:], loo_means, sd * np.sqrt(200 / 199)) for sd in SDS.values())
    # Only the wide model explains row 0, which adds log(1 - w).
    expected = optimize.minimize_scalar(
        lambda w: -np.log(w * narrow + (1 - w) * wide).sum() - np.log1p(-w), bounds=(0, 1), method="bounded"
    ).x

    result = bj.stacking(KEY, build_comparison(generator, y[1:]), outcomes, y)
    assert abs(expected - 0.5) > 0.1 and result.status == bj.Status.OK
    assert result.probability["narrow"] == pytest.approx(expected, abs=0.005)


def test_row_with_constant_log_likelihood_adds_that_constant_to_elpd(generator):
    y, slope = generator.normal(size=101), np.append(0.0, np.ones(100))
    outcomes = {
        name: lambda params, sd=sd: dist.Normal(params["mean"] * slope, sd) for name, sd in SDS.items()
    }
    table = build_comparison(generator, y[1:])
    with_row, without_row = bj.stacking(KEY, table, outcomes, y), bj.stacking(KEY, table, OUTCOMES, y[1:])
    assert with_row.status == without_row.status == bj.Status.OK
    assert with_row.elpd - without_row.elpd == pytest.approx(stats.norm.logpdf(y[0], 0, list(SDS.values())))


def test_series_are_aligned_with_the_observations(generator):
    y, offset = pd.Series(generator.normal(size=200)), pd.Series(generator.normal(size=200))
    outcomes = {
        name: lambda params, x, sd=sd: dist.Normal(params["mean"] + x, sd) for name, sd in SDS.items()
    }
    table = build_comparison(generator, y)
    expected = bj.stacking(KEY, table, outcomes, (y + offset).values, offset.values)
    assert expected.reliable and np.isfinite(expected.elpd).all()
    np.testing.assert_allclose(
        bj.stacking(KEY, table, outcomes, y + offset, offset[::-1]).elpd, expected.elpd
    )
