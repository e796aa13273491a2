import jax
import numpy as np
import pytest
from scipy import special, stats

import bayesjax as bj
from tests.sun.references import Quadrature

KEY = jax.random.key(0)
XI, OMEGA = np.array([0.5, -1.0]), np.array([[2.0, 0.6], [0.6, 1.0]])
DELTA, GAMMA, CORRELATION = (
    np.array([[0.6, 0.1], [-0.2, 0.5]]),
    np.array([0.3, -0.7]),
    np.array([[1, -0.3], [-0.3, 1]]),
)
SKEWED = bj.sun.unified(XI, OMEGA, DELTA, GAMMA, CORRELATION)


def bivariate_cdf(upper, cov):
    """Plackett's integral over the correlation, for bounds given as columns."""
    h, k = upper / np.sqrt(np.diag(cov))[:, None]
    nodes, weights = np.polynomial.legendre.leggauss(32)
    rho = cov[0, 1] / np.sqrt(cov[0, 0] * cov[1, 1])
    r = rho * (nodes[:, None] + 1) / 2
    density = np.exp(-(h**2 - 2 * r * h * k + k**2) / (2 - 2 * r**2)) / (2 * np.pi * np.sqrt(1 - r**2))
    return np.maximum(special.ndtr(h) * special.ndtr(k) + rho / 2 * weights @ density, 1e-300)


def log_density(points):
    """The published formula."""
    sd = np.sqrt(np.diag(OMEGA))
    slopes = DELTA.T @ np.linalg.inv(OMEGA / np.outer(sd, sd))
    skew = bivariate_cdf(GAMMA[:, None] + slopes @ ((points.T - XI) / sd).T, CORRELATION - slopes @ DELTA)
    return stats.multivariate_normal(XI, OMEGA).logpdf(points.T) + np.log(
        skew / bivariate_cdf(GAMMA[:, None], CORRELATION)
    )


def test_published_parameters_round_trip():
    actual = SKEWED.xi, SKEWED.Omega, SKEWED.Delta, SKEWED.gamma, SKEWED.Gamma
    for value, expected in zip(actual, (XI, OMEGA, DELTA, GAMMA, CORRELATION), strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-12)


def test_density_and_mgf():
    points, t = np.array([[0, 0], [2, -1.5], [-1, 1]]), np.array([0.4, -0.3])
    actual = SKEWED.log_density(KEY, points).log_z
    np.testing.assert_allclose(actual, log_density(points.T), atol=1e-8, equal_nan=False)
    truth = Quadrature(log_density, size=101)
    expected = np.log(np.exp(t @ truth.points) @ truth.weights)
    assert SKEWED.log_mgf(KEY, t).log_z == pytest.approx(expected, abs=1e-7)


def test_affine_maps_and_conditionals_match_published_parameters():
    mapped, sd = SKEWED.affine([[0, 2], [3, 0]], [1, 0]), np.sqrt(np.diag(OMEGA))
    np.testing.assert_allclose(mapped.xi, [1 + 2 * XI[1], 3 * XI[0]])
    np.testing.assert_allclose(mapped.Delta, DELTA[::-1], atol=1e-12)
    conditional = SKEWED.conditional([1], 0.5)
    np.testing.assert_allclose(conditional.xi, XI[0] + OMEGA[0, 1] / OMEGA[1, 1] * (0.5 - XI[1]))
    expected = (GAMMA + DELTA[1] * (0.5 - XI[1]) / sd[1]) / np.sqrt(1 - DELTA[1] ** 2)
    np.testing.assert_allclose(conditional.gamma, expected, atol=1e-12)


def test_one_latent_variable_is_the_skew_normal():
    alpha, x = 3.0, np.array([-1.0, 1.0, 4.0])
    skewed, reference = bj.sun.unified(1, 4, alpha / np.hypot(1, alpha), 0, 1), stats.skewnorm(alpha, 1, 2)
    np.testing.assert_allclose(skewed.log_density(KEY, x).log_z, reference.logpdf(x), atol=1e-10)
    assert skewed.log_cdf(KEY, 0.5).log_z == pytest.approx(reference.logcdf(0.5), abs=1e-8)


def test_wide_gaussian_updates_stay_implicit_and_exact():
    rng = np.random.default_rng(1)
    X, y, sd = rng.normal(size=(6, 9)), rng.normal(size=6), rng.uniform(0.5, 2, 9)
    first = bj.sun.conjugate(prior=bj.sun.normal(1.0, sd), y1=y[:3], X1=X[:3], Sigma1=0.25)
    second = bj.sun.conjugate(prior=first, y1=y[3:], X1=X[3:], Sigma1=0.25)
    assert all(np.shape(leaf) != (9, 9) for leaf in jax.tree.leaves(second))

    cov = np.linalg.inv(np.diag(sd**-2) + 4 * X.T @ X)
    mean = cov @ (sd**-2 + 4 * X.T @ y)
    np.testing.assert_allclose(second.Omega, cov, atol=1e-12)
    np.testing.assert_allclose(second.mean(KEY), mean, atol=1e-12)
    np.testing.assert_allclose(second.variance(KEY), np.diag(cov), atol=1e-12)
    assert second.log_density(KEY, sd).log_z == pytest.approx(stats.multivariate_normal(mean, cov).logpdf(sd))
    marginal = stats.multivariate_normal(X.sum(1), np.eye(6) / 4 + X * sd**2 @ X.T).logpdf(y)
    assert first.evidence(KEY).log_z + second.evidence(KEY).log_z == pytest.approx(marginal)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bj.sun.normal(0, 0), "sd must be positive"),
        (lambda: bj.sun.normal(0, np.eye(2)), "Pass a matrix as cov"),
        (lambda: bj.sun.normal([0, 0], [1, 1, 1]), "sd must be a scalar or have length 2"),
        (lambda: bj.sun.normal(0), "either sd or cov"),
        (lambda: bj.sun.normal(0, cov=[[1, 2], [2, 1]]), "cov must be positive definite"),
        (lambda: bj.sun.unified(XI, OMEGA, 2 * DELTA, GAMMA, CORRELATION), "Delta.*positive definite"),
        (lambda: bj.sun.unified(XI, OMEGA, DELTA, GAMMA, OMEGA), "Gamma must be a correlation"),
        (lambda: bj.sun.unified(XI, OMEGA, DELTA[:1], GAMMA, CORRELATION), "Delta must have shape"),
        (lambda: SKEWED.affine([[1, 2], [2, 4]]), "linearly independent"),
        (lambda: SKEWED.marginal([0, 0]), "distinct"),
        (lambda: SKEWED.conditional([0, 1], 0), "at least one coordinate"),
        (lambda: SKEWED.log_density(KEY, [1, 2, 3]), "x must have shape"),
        (lambda: SKEWED.sample(0, 10), "key"),
        (
            lambda: bj.sun.conjugate(prior=SKEWED, X0=np.eye(2), Sigma0=[1, -1]),
            "Sigma0 must be positive definite",
        ),
        (lambda: bj.sun.conjugate(prior=SKEWED, X1=np.eye(2), y1=[1]), "X1 has 2 rows"),
    ],
)
def test_invalid_input_raises(build, message):
    with pytest.raises(ValueError, match=message):
        build()
