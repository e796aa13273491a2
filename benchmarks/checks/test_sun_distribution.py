"""Further cases for tests/sun/test_distribution.py that are too slow for the test suite."""

import numpy as np
import pytest
from scipy import special, stats

import bayesjax as bj
from tests.sun.references import Quadrature
from tests.sun.test_distribution import CORRELATION, DELTA, KEY, SKEWED, bivariate_cdf, log_density


def test_cdf():
    nodes, weights = np.polynomial.legendre.leggauss(60)
    corner = np.array([1.0, -0.5])
    points = corner[:, None] + 5 * (np.stack(np.meshgrid(nodes, nodes)).reshape(2, -1) - 1)
    expected = np.log(25 * np.outer(weights, weights).ravel() @ np.exp(log_density(points)))
    result = SKEWED.log_cdf(KEY, corner)
    assert abs(result.log_z - expected) <= 4 * result.stderr <= 4 * 0.003
    assert SKEWED.log_cdf(KEY, [-np.inf, 0]).log_z == -np.inf
    assert SKEWED.log_cdf(KEY, np.inf).log_z == pytest.approx(0, abs=1e-3)


def test_affine_maps_marginals_and_conditionals():
    matrix, offset, point = np.array([[1.0, 2], [0.5, -1]]), np.array([3.0, 0]), np.array([1.0, -0.5])
    joint = log_density(point[:, None])[0]
    mapped = SKEWED.affine(matrix, offset).log_density(KEY, offset + matrix @ point)
    assert mapped.log_z == pytest.approx(joint - np.log(2), abs=1e-8)

    marginal = SKEWED.marginal([1])
    np.testing.assert_allclose(marginal.Delta, DELTA[1:], atol=1e-12)
    np.testing.assert_allclose(marginal.Gamma, CORRELATION, atol=1e-12)
    parts = marginal.log_density(KEY, point[1]), SKEWED.conditional([1], point[1]).log_density(KEY, point[0])
    assert parts[0].log_z + parts[1].log_z == pytest.approx(joint, abs=1e-8)

    line = np.linspace(-12, 12, 481)
    total = special.logsumexp(log_density(np.stack([1 - 2 * line, line]))) + np.log(0.05)
    assert SKEWED.affine([1, 2]).log_density(KEY, 1.0).log_z == pytest.approx(total, abs=1e-8)


def test_general_update_of_a_skewed_prior():
    rng = np.random.default_rng(0)
    X1, y1, X0, y0 = rng.normal(size=(3, 2)), rng.normal(size=3), rng.normal(size=(2, 2)), rng.normal(size=2)
    cov1, cov0 = np.eye(3) + 0.5, np.array([[1, 0.4], [0.4, 2]])
    posterior = bj.sun.conjugate(
        prior=SKEWED, y1=y1, X1=X1, Sigma1=cov1, y0=y0, X0=X0, Sigma0=cov0, log_constant=1.5
    )

    def compute_log_joint(b):
        density = stats.multivariate_normal(y1, cov1).logpdf((X1 @ b).T)
        return 1.5 + log_density(b) + density + np.log(bivariate_cdf(y0[:, None] + X0 @ b, cov0))

    truth = Quadrature(compute_log_joint, size=101)
    truth.check_evidence(posterior.evidence(KEY))
    assert posterior.expectation_propagation().evidence.raw_log_z == pytest.approx(truth.log_z, abs=0.01)
    point = truth.mean
    assert posterior.to_model(KEY).log_density(point) == pytest.approx(
        compute_log_joint(point[:, None])[0], abs=1e-4
    )


def test_moments_and_draws():
    truth = Quadrature(log_density, size=101)
    truth.check_moments(SKEWED.moments(KEY))
    truth.check_draws(SKEWED.sample(KEY, 4000))
