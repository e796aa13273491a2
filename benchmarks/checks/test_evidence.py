import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import special

import bayesjax as bj
from bayesjax.engine import progress
from benchmarks import problems
from benchmarks.problems import pima, unit_gaussian

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", ["pima m1 sd=10", "linear d=3", "linear d=50", "tobin unknown sigma"])
def test_regular_posteriors(name, assert_right):
    model, truth, _ = problems.regular()[name]()
    assert_right(bj.evidence(KEY, model), truth)


def test_evidence_runs_only_importance_sampling_for_regular_posterior():
    result = bj.evidence(KEY, pima().model)
    assert [attempt.method for attempt in result.attempts] == [result.method] == ["importance_sampling"]
    draws, error = result.draws["beta"][0], 0.13 / np.sqrt(result.draws.ess)
    np.testing.assert_allclose(draws.mean(0), [-0.9805, 0.5803, 1.1484, 0.5898, 0.4762], atol=4 * error)
    np.testing.assert_allclose(draws.std(0), [0.1219, 0.1152, 0.1295, 0.1256, 0.1254], atol=4 * error)


def test_constants_of_a_half_normal_are_kept(assert_right):
    model = bj.Model.from_priors({"theta": dist.HalfNormal()}, lambda p, y: norm.logpdf(y, p["theta"]), 0.0)
    assert_right(bj.importance_sampling(KEY, model), -1.2655121)


def test_eager_calls_are_float64_repeatable_and_change_no_setting(assert_right):
    model, truth, _ = unit_gaussian(2, -1e7)
    result = bj.evidence(KEY, model)
    assert_right(result, truth)
    assert type(result.log_z) is np.float64 and result.status is bj.Status.OK
    assert (
        result.log_z
        == bj.evidence(jax.random.PRNGKey(0), model).log_z
        != bj.evidence(jax.random.key(1), model).log_z
    )
    assert not jax.config.jax_enable_x64


def test_a_constant_shifts_the_estimate_and_not_its_error():
    plain, shifted = (bj.evidence(KEY, unit_gaussian(2, shift).model) for shift in (0.0, 1e5))
    assert shifted.log_z - plain.log_z == pytest.approx(1e5, abs=1e-6)
    assert shifted.stderr == pytest.approx(plain.stderr, rel=1e-3)


def test_evidence_reaches_tol_or_returns_imprecise(assert_right):
    model, truth, _ = pima()
    assert_right(bj.evidence(KEY, model, tol=2e-4), truth, tol=2e-4)
    with pytest.warns(bj.EvidenceWarning, match="IMPRECISE"):
        result = bj.evidence(KEY, model, tol=1e-6, max_evaluations=50_000)
    assert_right(result, truth)
    assert result.diagnostics["evaluations"] <= 50_000


def test_new_data_key_and_tolerance_compile_nothing(caplog):
    bj.evidence(KEY, pima().model)
    model, key = pima(sd=1).model, jax.random.key(5)
    with jax.log_compiles():
        bj.evidence(key, model.with_data(model.data | {"y": model.data["y"][::-1]}), tol=0.0003)
        assert not [record for record in caplog.records if "ompil" in record.message]
        jax.jit(lambda x: x + 1)(1.0)
    assert [record for record in caplog.records if "ompil" in record.message]


def test_error_bars_cover_the_truth():
    runs = [
        (bj.evidence(jax.random.key(seed), model), truth)
        for model, truth, _ in (pima(), unit_gaussian(2), problems.linear_regression(3, 100))
        for seed in range(100)
    ]
    scores = np.array([(result.log_z - truth) / result.stderr for result, truth in runs])
    assert np.mean(np.abs(scores) < 2) > 0.95 - 3 * np.sqrt(0.05 * 0.95 / len(runs))
    assert np.abs(scores).max() < 5
    assert scores.std() > 0.5


def test_evidence_falls_back_under_jit_and_vmap_in_float32():
    """One program serves a regular posterior, eight modes, NaN data and a constant too large for float32."""

    def log_likelihood(params, data):
        return (
            norm.logpdf(data[0], params["x"] ** 2 * data[1] + params["x"] * (1 - data[1]), 0.5).sum()
            + data[2]
        )

    model = bj.Model(
        {"x": bj.real(3)}, lambda p, data: norm.logpdf(p["x"], 0.5, 2).sum(), log_likelihood, np.zeros(3)
    )
    data = np.array([[4.0, 0, 0], [4.0, 1, 0], [np.nan, 0, 0], [4.0, 0, -1e7]])
    results = jax.jit(jax.vmap(lambda row: bj.evidence(KEY, model.with_data(row))))(data)

    grid = np.arange(-9, 9, 0.01)
    truths = [
        3
        * problems.log_integral(
            lambda x, k=k: -2 * (4 - x**k) ** 2 - (x - 0.5) ** 2 / 8 - np.log(2 * np.pi), grid
        )
        for k in (1, 2)
    ]
    assert results.reliable.tolist() == [True, True, False, False]
    assert (np.abs(results.log_z[:2] - np.array(truths)) < 4 * results.stderr[:2]).all()
    assert results.method[:2].tolist() == ["importance_sampling", "smc_bridge"]
    assert results.status[3] == bj.Status.ROUNDING and jnp.isnan(results.log_z[2:]).all()


def test_derivatives_are_posterior_moments():
    def log_z(y):
        model = unit_gaussian(2).model
        return bj.evidence(KEY, model.with_data({"y": y, "shift": 0.0}), method="importance_sampling").log_z

    y = np.array([1.0, -3.0])
    gradient, hessian = jax.jit(
        lambda y: (lambda pair: pair[::-1])(jax.jacfwd(lambda y: (jax.grad(log_z)(y),) * 2, has_aux=True)(y))
    )(y)
    np.testing.assert_allclose(gradient, -y / 2, rtol=0.01)
    np.testing.assert_allclose(hessian, -np.eye(2) / 2, atol=0.005)


def compute_threshold_likelihood(params, data):
    return jnp.where(params["x"] > data["edge"], data["beyond"], data["within"])


def build_threshold_model(edge, beyond, within=0.0):
    data = {"edge": edge, "beyond": beyond, "within": within}
    return bj.Model({"x": bj.real()}, standard_prior, compute_threshold_likelihood, data)


def standard_prior(params, data):
    return norm.logpdf(params["x"])


def test_zero_likelihood_on_most_of_the_prior(assert_right):
    assert_right(bj.evidence(KEY, build_threshold_model(special.ndtri(0.1), -np.inf)), np.log(0.1))


def test_nan_where_the_posterior_has_mass_is_flagged():
    with pytest.warns(bj.EvidenceWarning, match="NAN_DENSITY"):
        result = bj.evidence(KEY, build_threshold_model(1.5, np.inf))
    assert np.isnan(result.log_z) and not result.reliable
    model = bj.Model({"x": bj.real()}, standard_prior, lambda p, data: jnp.log(p["x"] + 1.5))
    with pytest.warns(bj.EvidenceWarning, match="NAN_DENSITY"):
        assert np.isnan(bj.importance_sampling(KEY, model).log_z)


def test_no_finite_start_is_an_error():
    with pytest.raises(ValueError, match="no finite starting point"):
        bj.evidence(KEY, build_threshold_model(0.0, -np.inf, -np.inf))


def test_progress_shows_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    bj.evidence(KEY, pima().model)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bj.evidence(KEY, pima().model, progress=False)
    assert capsys.readouterr().err == ""
    bj.evidence(KEY, pima().model)
    assert "importance_sampling" in capsys.readouterr().err
