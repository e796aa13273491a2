"""`evidence_batch` with the built-in methods, on models that each compile their own stages."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy import stats

import bayesjax as bj
from benchmarks import batch, hard_problems, problems
from tests.batch.lowering import assert_lowers_for_gpu_and_tpu
from tests.batch.multi_host_run import assert_hosts_match_one_device
from tests.batch.problems import assert_matches_closed_form, build_model

KEY = jax.random.key(0)
Y = np.random.default_rng(0).integers(-3, 4, (50, 12)) * 1.0


def assert_matches(results, expected):
    assert (results.status == bj.Status.OK).all() and results.stderr.max() <= 0.01
    assert (np.abs(results.log_z - expected) < 4 * results.stderr).all()


def test_logistic_errors_cover_quadrature():
    data = batch.simulate_data(60)
    data["y"][7] = False
    results = bj.evidence_batch(KEY, batch.build_model(), data)
    assert results.reliable.all() and results.stderr.max() <= 0.01
    z_scores = np.delete((results.log_z - batch.compute_expected_log_z(data)) / results.stderr, 7)
    assert np.mean(np.abs(z_scores) < 2) > 0.95 - 3 * np.sqrt(0.05 * 0.95 / len(z_scores))
    assert np.abs(z_scores).max() < 5 and z_scores.std() > 0.5
    # Only the data set of one class needs much more than the first stage's points.
    assert results.diagnostics["evaluations"][7] > 4 * np.median(results.diagnostics["evaluations"])


def test_built_plan_matches_evidence():
    model = build_model()
    plan = bj.build_plan(KEY, model)
    results = bj.evidence_batch(KEY, model, {"y": Y[:6]}, plan=plan)
    assert_matches_closed_form(results, Y[:6])
    expected = bj.evidence(jax.random.fold_in(KEY, 5), model.with_data(model.data | {"y": Y[5]}), plan=plan)
    assert results.log_z[5] == pytest.approx(expected.log_z, abs=1e-6)


def test_conjugate_method_matches_evidence_and_survives_checkpoint(tmp_path):
    model = bj.regression("y ~ x", pd.DataFrame({"x": Y[-1], "y": Y[0]}))
    plan = bj.build_plan(KEY, model)
    expected = [bj.evidence(KEY, model.with_data(model.data | {"y": y})).log_z for y in Y[:3]]
    for _ in range(2):
        results = bj.evidence_batch(KEY, model, {"y": Y[:3]}, tmp_path, plan=plan)
        assert (results.method == "conjugate").all()
        np.testing.assert_allclose(results.log_z, expected, rtol=1e-9, equal_nan=False)


def test_exact_fit_fails_only_its_data_set():
    model = bj.regression("y ~ x", pd.DataFrame({"x": Y[-1], "y": Y[0]}))
    with pytest.warns(bj.EvidenceWarning, match="in 1 of 2"):
        results = bj.evidence_batch(KEY, model, {"y": np.stack([Y[1], 1 + 2 * Y[-1]])})
    assert results.reliable.tolist() == [True, False]


def test_hierarchy_runs_in_a_stage():
    model, expected, _ = hard_problems.eight_schools(True)
    results = bj.evidence_batch(KEY, model, jax.tree.map(lambda array: np.stack([array] * 3), model.data))
    assert_matches(results, expected)
    assert (results.method == "hierarchical").all()


def test_invalid_data_sets_fail_in_every_method():
    y, sd = Y[:12].copy(), np.geomspace(0.1, 100, 12)
    y[0, 3], y[5, 0], sd[9] = np.nan, np.inf, 0
    with pytest.warns(bj.EvidenceWarning, match=r"in \d of 12"):
        results = bj.evidence_batch(KEY, build_model(), {"y": y, "sd": sd})
    assert np.flatnonzero(np.isnan(results.log_z)).tolist() == [0, 5, 9]
    assert_matches_closed_form(results[results.reliable], y[results.reliable], sd[results.reliable])


def test_padded_data_sets_match_closed_form():
    samples = [Y.ravel()[:length] + 5 for length in (12, 3, 7, 5, 12, 4)]
    assert_matches_closed_form(bj.evidence_batch(KEY, build_model(), {"y": samples}), samples)


def test_time_series_of_different_lengths_match_closed_form():
    def compute_log_likelihood(params, y):
        return norm.logpdf(jnp.diff(y), params["drift"]).sum()

    model = bj.Model(
        {"drift": bj.real()}, lambda p, y: norm.logpdf(p["drift"]), compute_log_likelihood, Y[0, :6]
    )
    samples = [Y[1, :6], Y[2, :4]]
    expected = [stats.multivariate_normal.logpdf(np.diff(y), cov=np.eye(len(y) - 1) + 1) for y in samples]
    assert_matches(bj.evidence_batch(KEY, model, samples), expected)


@pytest.mark.parametrize("pilot_data", [0.0, 1.0], ids=["unimodal pilot", "bimodal pilot"])
def test_second_mode_in_one_data_set_is_found(pilot_data):
    def compute_log_likelihood(params, is_squared):
        return norm.logpdf(4.0, params["x"] ** 2 * is_squared + params["x"] * (1 - is_squared), 0.5)

    def integrate_log_z(power):
        grid = np.arange(-9, 9, 0.01)
        return problems.log_integral(lambda x: stats.norm.logpdf(4, x**power, 0.5) + prior.logpdf(x), grid)

    prior = stats.norm(0.5, 2)
    model = bj.Model(
        {"x": bj.real()}, lambda p, _: norm.logpdf(p["x"], 0.5, 2), compute_log_likelihood, pilot_data
    )
    assert_matches(bj.evidence_batch(KEY, model, [0.0, 1.0, 0.0]), [integrate_log_z(k) for k in (1, 2, 1)])


def test_two_hosts_of_two_devices_match_one_device(tmp_path):
    # One collective is for the batch, and the others are for the single model.
    assert assert_hosts_match_one_device("auto", tmp_path) > 1


def test_entry_points_lower_for_gpu_and_tpu():
    model = problems.unit_gaussian(3).model
    plan = bj.build_plan(KEY, model)

    def run_entry_points(key, y, draws):
        posterior = bj.sun.probit(draws[:3], np.array([0, 1, 1]), prior=bj.sun.normal(0.0, 2.0))
        return (
            jax.grad(lambda y: bj.evidence_batch(key, model, {"y": y}, plan=plan).log_z.sum())(y),
            bj.bridge_sampling(key, model.with_data({"y": y[0], "shift": 0.0}), draws).log_z,
            posterior.evidence(key).log_z,
        )

    arguments = KEY, np.ones((2, 3), "float32"), np.ones((64, 3), "float32")
    assert_lowers_for_gpu_and_tpu(run_entry_points, *arguments, min_product_count=100)
