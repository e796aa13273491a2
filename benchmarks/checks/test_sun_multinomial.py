"""Further cases for tests/sun/test_multinomial.py that are too slow for the test suite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesjax as bj
from tests.sun.references import Quadrature
from tests.sun.test_multinomial import (
    ATTRIBUTES,
    KEY,
    LABELS,
    NODES,
    PRIOR,
    RNG,
    UNIT,
    WEIGHTS,
    compute_class_probabilities,
)


def test_gradient_in_the_error_covariance():
    def log_z(sds):
        options = {"prior": PRIOR, "kind": "discrete_choice", "cov": jnp.diag(sds**2)}
        return bj.sun.multinomial_probit(ATTRIBUTES, LABELS, **options).evidence(KEY).log_z

    sds, direction = np.array([1, 0.7, 1.4]), np.array([1, -1, 0.5])
    low, high = (
        integrate_posterior("discrete_choice", sds + step * direction).log_z for step in (-1e-3, 1e-3)
    )
    assert jax.jit(jax.grad(log_z))(sds) @ direction == pytest.approx((high - low) / 2e-3, abs=0.01)


def integrate_posterior(kind, sds):
    def compute_log_joint(b):
        probabilities = compute_class_probabilities(kind, b, sds)[np.arange(10), LABELS]
        return np.log(probabilities + 1e-300).sum(0) + stats.norm.logpdf(b, 0, 1.5).sum(0)

    return Quadrature(compute_log_joint, 5, 41)


@pytest.mark.parametrize(
    ("kind", "sds"),
    [
        ("class_specific", None),
        ("sequential", None),
        ("discrete_choice", None),
        ("discrete_choice", [1, 0.7, 1.4]),
    ],
)
def test_evidence_and_predictions_match_quadrature(kind, sds):
    X = ATTRIBUTES if kind == "discrete_choice" else UNIT
    # An error that every class shares changes no choice.
    cov = None if sds is None else np.diag(np.square(sds)) + 0.3
    posterior = bj.sun.multinomial_probit(X, LABELS, prior=PRIOR, kind=kind, cov=cov)
    truth = integrate_posterior(kind, sds or [1, 1, 1])
    truth.check_evidence(posterior.evidence(KEY))
    expected = compute_class_probabilities(kind, truth.points, sds or [1, 1, 1]) @ truth.weights
    np.testing.assert_allclose(posterior.predict(KEY, X), expected, atol=2e-3)
    if sds:
        approximation = posterior.expectation_propagation()
        assert approximation.evidence.raw_log_z == pytest.approx(truth.log_z, abs=0.01)
        np.testing.assert_allclose(approximation.predict(KEY, X), expected, atol=5e-3)


def test_multivariate_probit():
    labels, loading = RNG.random((10, 2)) < 0.6, np.array([1.0, -0.8])
    posterior = bj.sun.multivariate_probit(
        UNIT, labels, cov=np.eye(2) + np.outer(loading, loading), prior=PRIOR
    )

    def compute_log_joint(b):
        margins = (UNIT[:, :, None] * b)[..., None] + loading[:, None, None] * NODES
        probabilities = special.ndtr((2 * labels - 1)[:, :, None, None] * margins).prod(1) @ WEIGHTS
        return np.log(probabilities + 1e-300).sum(0) + stats.norm.logpdf(b, 0, 1.5).sum(0)

    truth = Quadrature(compute_log_joint, 5, 41)
    truth.check_evidence(posterior.evidence(KEY))
    expected = special.ndtr(UNIT[:, :, None] * truth.points / np.hypot(1, loading)[:, None]) @ truth.weights
    np.testing.assert_allclose(posterior.predict(KEY, UNIT), expected, atol=2e-3)


def test_bias_of_the_block_rule_is_removed_from_the_model():
    # All rows are one equicorrelated orthant, a one-dimensional integral, so the errors of the rule add up.
    y, cov = np.tile([1, 1, 1, 0, 0], (30, 1)), 0.9 + 0.1 * np.eye(5)
    posterior = bj.sun.multivariate_probit(np.zeros((30, 5, 1)), y, cov=cov, prior=PRIOR)
    nodes, weights = np.polynomial.hermite_e.hermegauss(200)
    probability = special.ndtr(3 * nodes) ** 3 * special.ndtr(-3 * nodes) ** 2 @ weights / weights.sum()
    expected, model, point = 30 * np.log(probability), posterior.to_model(), np.zeros(1)
    with jax.enable_x64():
        bias = float(jax.jit(lambda: posterior.likelihood.log_value(point))()) - expected
        residual = float(jax.jit(model.log_likelihood)({"beta": point}, model.data)) - expected
    assert abs(bias) > 0.01 and abs(residual) < abs(bias) / 10
