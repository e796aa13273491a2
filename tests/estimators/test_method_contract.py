"""What every method and estimator must do, on one model so that they share compiled programs."""

import warnings

import jax
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.estimators.hierarchical import HierarchicalImportanceSampling
from bayesjax.estimators.nested import NestedLaplace
from bayesjax.estimators.searches import ModeSearch
from benchmarks import switchable
from benchmarks.switchable import EIGHT_MODES, FUNNEL, MODEL, PARTLY_NAN, REGULAR, TWO_MODES

KEY = jax.random.key(0)
TOL = 0.03
PROPOSAL = bj.variational.Gaussian(np.append(0, switchable.Y / 2), np.array([0.06, 0.8, 0.8, 0.8]))


def run_plan(*methods):
    return lambda key, model, draws: bj.evidence(key, model, plan=bj.Plan(methods), tol=TOL)


# Each call, and the data on which it is tested. The names are the expected `Evidence.method`.
ESTIMATORS = {
    "importance_sampling": (lambda key, model, draws: bj.evidence(key, model, method="importance"), REGULAR),
    "hierarchical": (run_plan(HierarchicalImportanceSampling()), FUNNEL),
    "nested_laplace": (run_plan(ModeSearch(), NestedLaplace()), FUNNEL),
    "smc_bridge": (lambda key, model, draws: bj.evidence(key, model, method="smc", tol=TOL), REGULAR),
    "smc": (lambda key, model, draws: bj.smc(key, model, tol=TOL), REGULAR),
    "bridge_sampling": (bj.bridge_sampling, REGULAR),
    "reciprocal_importance_sampling": (bj.reciprocal_importance_sampling, REGULAR),
    "prior_monte_carlo": (lambda key, model, draws: bj.prior_monte_carlo(key, model), REGULAR),
}
each_estimator = pytest.mark.parametrize("name", ESTIMATORS)


def estimate(name, key=KEY, **changes):
    call, data = ESTIMATORS[name]
    return call(key, MODEL.with_data(data | changes), switchable.sample_posterior(data))


@each_estimator
def test_estimator_contract(name, assert_right, count_compilations):
    result, data = estimate(name), ESTIMATORS[name][1]
    assert_right(result, switchable.compute_log_z(data), tol=TOL)
    assert result.method == name and result.status is bj.Status.OK and type(result.log_z) is np.float64
    assert result.diagnostics["evaluations"] > 1000

    effects = result.draws["effects"][0]
    assert effects.shape == (2048, 3) and result.draws.ess > 500
    errors = np.abs(effects.mean(0) - switchable.compute_effect_means(data))
    assert np.all(errors < 4 * effects.std(0) * np.sqrt(2 / result.draws.ess))

    # New data compiles nothing, and a constant shifts the estimate by itself.
    shifted = []
    assert count_compilations(lambda: shifted.append(estimate(name, shift=1e3))) == 0
    assert abs(shifted[0].log_z - 1e3 - result.log_z) < (4 * result.stderr if "smc" in name else 1e-4)

    with warnings.catch_warnings(record=True, action="always") as caught:
        invalid = estimate(name, nan_threshold=PARTLY_NAN["nan_threshold"])
    assert np.isnan(invalid.log_z) and not invalid.reliable and ~invalid.reliable == np.True_
    assert invalid.status.name in str(caught[0].message) and invalid.status.advice in repr(invalid)


@pytest.mark.parametrize(
    ("data", "method"),
    [
        (REGULAR, "importance_sampling"),
        (TWO_MODES, "importance_sampling"),
        (FUNNEL, "hierarchical"),
        (EIGHT_MODES, "smc_bridge"),
    ],
    ids=["regular", "two modes", "funnel", "eight modes"],
)
def test_evidence_falls_back_only_as_far_as_needed(data, method, assert_right):
    result = bj.evidence(KEY, MODEL.with_data(data), tol=TOL)
    assert_right(result, switchable.compute_log_z(data), tol=TOL)
    assert result.method == result.attempts[-1].method == method
    assert (len(result.attempts) == 1) == (method == "importance_sampling")


def test_draws_are_used_only_if_they_follow_the_density(assert_right):
    draws, expected = switchable.sample_posterior(REGULAR), switchable.compute_log_z(REGULAR)
    result = bj.evidence(KEY, MODEL, draws=draws)
    assert_right(result, expected)
    assert [attempt.method for attempt in result.attempts] == ["bridge_sampling"]
    wrong = draws | {"effects": draws["effects"] + 0.4}
    with pytest.warns(bj.EvidenceWarning, match="did not use the draws .DRAWS_MISMATCH"):
        assert_right(bj.evidence(KEY, MODEL, draws=wrong), expected)
    with pytest.warns(bj.EvidenceWarning, match="DRAWS_MISMATCH"):
        assert np.isnan(bj.reciprocal_importance_sampling(KEY, MODEL, wrong).log_z)


def test_importance_sampling_reports_a_poor_proposal(assert_right):
    assert_right(bj.importance_sampling(KEY, MODEL, PROPOSAL), switchable.compute_log_z(REGULAR))
    one_mode = bj.variational.Gaussian(np.array([0.02, 2.9, 0, 0]), np.array([0.06, 0.25, 0.5, 0.5]))
    for data, proposal, status in [
        (REGULAR, bj.variational.Gaussian(PROPOSAL.mean + 30, PROPOSAL.scale), "POOR_OVERLAP"),
        (REGULAR, bj.variational.Gaussian(PROPOSAL.mean, PROPOSAL.scale / 3), "HEAVY_TAILS|POOR_OVERLAP"),
        (TWO_MODES, one_mode, "MISSED_MASS"),
    ]:
        with pytest.warns(bj.EvidenceWarning, match=status):
            result = bj.importance_sampling(KEY, MODEL.with_data(data), proposal)
        assert np.isnan(result.log_z) and np.isfinite(result.raw_log_z)
    with pytest.raises(ValueError, match="proposal has dimension 2"):
        bj.importance_sampling(KEY, MODEL, bj.variational.Gaussian(np.zeros(2), np.ones(2)))


def test_small_budget_gives_imprecise_or_unfinished(assert_right):
    with pytest.warns(bj.EvidenceWarning, match="IMPRECISE"):
        result = bj.evidence(KEY, MODEL, tol=1e-7, max_evaluations=100_000)
    assert_right(result, switchable.compute_log_z(REGULAR))
    assert 50_000 < result.diagnostics["evaluations"] <= 100_000
    with pytest.warns(bj.EvidenceWarning, match="UNFINISHED"):
        assert np.isnan(bj.smc(KEY, MODEL, max_evaluations=10_000).log_z)


def test_error_bars_cover_the_true_value():
    results = [bj.evidence(jax.random.key(seed), MODEL) for seed in range(40)]
    scores = np.array([(r.log_z - switchable.compute_log_z(REGULAR)) / r.stderr for r in results])
    assert np.mean(np.abs(scores) < 2) > 0.95 - 3 * np.sqrt(0.05 * 0.95 / len(scores))
    assert np.abs(scores).max() < 5 and scores.std() > 0.5
    assert results[0].log_z == bj.evidence(jax.random.PRNGKey(0), MODEL).log_z != results[1].log_z
    assert not jax.config.jax_enable_x64


def test_laplace_approximation_is_close_but_never_reliable():
    result = bj.laplace_approximation(KEY, MODEL)
    assert abs(result.raw_log_z - switchable.compute_log_z(REGULAR)) < 0.01
    assert result.status is bj.Status.APPROXIMATION and np.isnan(result.log_z)


def test_array_estimators_serve_a_density_outside_jax(assert_right):
    x, z = np.random.default_rng(0).normal(size=(2, 8000))
    assert_right(bj.arrays.importance_sampling((np.log(1.5) - 0.625 * z**2 - 700).tolist()), -700)
    assert_right(bj.arrays.bridge_sampling(0.125 - 0.5 * x, 0.125 - 0.5 * (z + 0.5)), 0)
    with pytest.warns(bj.EvidenceWarning, match="NAN_DENSITY"):
        assert np.isnan(bj.arrays.importance_sampling(np.append(z[1:], np.nan)).log_z)
    with pytest.raises(ValueError, match="log_ratios"):
        bj.arrays.importance_sampling([0.0, 1.0])
