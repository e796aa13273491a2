from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from scipy import stats

import bayesjax as bj

KEY = jax.random.key(0)
Y = np.array([5.0, 9.0, 1.0])


def build_model(prior):
    return bj.Model(
        {"x": bj.real(3)},
        lambda p, y: norm.logpdf(p["x"], prior["mean"], prior["sd"]).sum(),
        lambda p, y: norm.logpdf(y, p["x"]).sum(),
        Y,
    )


class ExactPosterior(NamedTuple):
    """Has the `evidence` method of a `bj.sun` posterior, with the closed form for `build_model`."""

    prior: dict

    def evidence(self, key, tol):
        log_z = norm.logpdf(Y, self.prior["mean"], jnp.sqrt(1 + self.prior["sd"] ** 2)).sum()
        return bj.Evidence.of(log_z, 0.0, bj.Status.OK, "exact")


def test_empirical_bayes_finds_maximum_from_distant_start():
    result = bj.empirical_bayes(KEY, ExactPosterior, {"mean": 40.0, "sd": 300.0})
    assert result.status is bj.Status.OK and "sd" in repr(result)
    assert result.hyperparameters["mean"] == pytest.approx(5, rel=0.02)
    assert abs(result.hyperparameters["sd"]) == pytest.approx(np.sqrt(Y.var() - 1), rel=0.02)
    assert result.evidence.log_z == pytest.approx(stats.norm.logpdf(Y, 5, Y.std()).sum(), abs=0.002)


def test_empirical_bayes_returns_not_converged_at_step_limit():
    start = {"mean": 0.0, "sd": 1.0}
    with pytest.warns(bj.EvidenceWarning, match="NOT_CONVERGED"):
        result = bj.empirical_bayes(KEY, ExactPosterior, start, optimizer=optax.sgd(1e-3), num_steps=20)
    assert (np.diff(result.history) > 0).all()


def test_empirical_bayes_returns_not_converged_for_nan_gradient():
    # The square root has no finite derivative at 0.
    with pytest.warns(bj.EvidenceWarning, match="NOT_CONVERGED"):
        result = bj.empirical_bayes(KEY, lambda v: ExactPosterior({"mean": 0.0, "sd": jnp.sqrt(v)}), 0.0)
    assert result.status == bj.Status.NOT_CONVERGED


def test_prior_sensitivity_of_model_matches_closed_form():
    sd, denominator = np.array([1.0, 100.0]), ExactPosterior({"mean": 5.0, "sd": 3.0})
    result = bj.prior_sensitivity(KEY, build_model, denominator, {"mean": 0 * sd, "sd": sd})
    variance = 1 + sd**2
    expected = stats.norm.logpdf(Y[:, None], 0, variance**0.5).sum(0) - stats.norm.logpdf(Y, 5, 10**0.5).sum()
    assert (
        np.all(np.abs(result.log_bayes_factor - expected) < 4 * result.stderr) and result.stderr.max() < 0.01
    )
    np.testing.assert_allclose(result.gradient["sd"], sd * (Y @ Y / variance - 3) / variance, rtol=0.01)
    assert "very strong against" in repr(result) and len(result.to_frame()) == 2


def test_prior_sensitivity_returns_nan_only_for_failed_setting():
    def build_posterior(variance):
        return ExactPosterior({"mean": 0.0, "sd": jnp.sqrt(variance)})

    with pytest.warns(bj.EvidenceWarning, match="NAN_DENSITY"):
        result = bj.prior_sensitivity(KEY, build_posterior, build_posterior, [4.0, -1.0])
    np.testing.assert_allclose([result.log_bayes_factor, result.gradient], [[0, np.nan]] * 2, atol=1e-12)


def test_invalid_builder_and_settings_are_rejected():
    with pytest.raises(ValueError, match="build must be a function that returns a Model"):
        bj.empirical_bayes(KEY, lambda h: h, 1.0)
    with pytest.raises(ValueError, match="settings must have a leading axis"):
        bj.prior_sensitivity(KEY, build_model, build_model, 1.0)
