import dataclasses

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

import bayesjax as bj
from bayesjax.core.evidence import LogRatios
from benchmarks.problems import unit_gaussian

KEY = jax.random.key(0)
MODEL, LOG_Z, _ = unit_gaussian(5)
DRAWS = {"theta": np.random.default_rng(0).normal(0.5, np.sqrt(0.5), (4, 1000, 5))}


@pytest.fixture
def ax():
    figure, ax = pyplot.subplots()
    yield ax
    figure.canvas.draw()
    pyplot.close("all")


@pytest.fixture(scope="module")
def reciprocal_result():
    result = bj.reciprocal_importance_sampling(KEY, MODEL, DRAWS)
    assert result.reliable
    return result


@pytest.fixture(scope="module")
def bridge_result():
    """Log ratios of the unnormalised posterior N(0, 1) to the proposal N(0, 1.1^2), at their quantiles."""
    quantiles = np.random.default_rng(0).permutation(stats.norm.ppf((np.arange(4000) + 0.5) / 4000))
    ratios = [
        LOG_Z + stats.norm.logpdf(x) - stats.norm.logpdf(x, 0, 1.1) for x in (1.1 * quantiles, quantiles)
    ]
    return dataclasses.replace(
        bj.Evidence.of(LOG_Z, 0.002, 0, "bridge_sampling"), log_ratios=LogRatios(*ratios)
    )


@pytest.mark.parametrize("name", ["bridge_result", "reciprocal_result"])
def test_running_estimate_ends_at_log_z(name, request, ax):
    assert bj.plot.running_estimate(request.getfixturevalue(name), ax) is ax
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(LOG_Z, abs=0.01)


def test_overlap_requires_bridge_result(bridge_result, reciprocal_result, ax):
    fractions = [patch.get_data().values.sum() for patch in bj.plot.overlap(bridge_result, ax).patches]
    assert len(fractions) == 2 and min(fractions) >= 0.99
    with pytest.raises(ValueError, match=r"must come from bj\.bridge_sampling"):
        bj.plot.overlap(reciprocal_result)


def test_weights_histogram_counts_every_draw(reciprocal_result, ax):
    assert sum(bar.get_height() for bar in bj.plot.weights(reciprocal_result, ax).patches) == 4000
    with pytest.raises(ValueError, match="with weights"):
        bj.plot.weights(bj.Evidence.of(0.0, 0.1, 0, "given"))


def test_proposal_shows_both_samples_of_named_entries(ax):
    fit = bj.variational.Gaussian(np.arange(5.0), np.full(5, 0.1))
    bj.plot.proposal(KEY, MODEL, fit, DRAWS, "theta[4]", "theta[2]", ax=ax)
    means = [np.mean(points.get_offsets(), 0) for points in ax.collections]
    np.testing.assert_allclose(means, [[4, 2], [0.5, 0.5]], atol=4 * np.sqrt(0.5 / 1000))
    with pytest.raises(ValueError, match="entries must be"):
        bj.plot.proposal(KEY, MODEL, fit, DRAWS, "beta")


def test_labels_are_not_parsed_as_mathtext(ax):
    bj.plot.probabilities({r"$\oops{$": 0.25, ("a", "b"): 0.75}, ax)
    assert [bar.get_width() for bar in ax.patches] == [0.75, 0.25]
    assert ax.get_yticklabels()[0].get_text() == "a, b"
