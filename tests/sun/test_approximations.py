import jax
import numpy as np
import pytest
from scipy import special

import bayesjax as bj

KEY = jax.random.key(0)
SD = 2.0


def simulate_data(n, p):
    rng = np.random.default_rng([n, p])
    X = rng.normal(size=(n, p))
    return X, X[:, 0] + rng.normal(size=n) > 0


def inverse_mills_ratio(t):
    return np.sqrt(2 / np.pi) / special.erfcx(-t / np.sqrt(2))


class CoordinateAscent:
    """The published coordinate-wise algorithms, with dense matrices."""

    def __init__(self, X, y):
        self.B = (2 * y - 1)[:, None] * X
        self.V = np.linalg.inv(np.eye(X.shape[1]) / SD**2 + X.T @ X)
        self.Q = np.eye(len(y)) - self.B @ self.V @ self.B.T
        self.regression_matrix, self.log_det = self.V @ self.B.T, np.linalg.slogdet(self.Q)[1]

    def mean_field(self):
        eta = np.zeros(len(self.B))
        for _ in range(20_000):
            latent = eta + inverse_mills_ratio(eta)
            eta = self.B @ self.regression_matrix @ latent
        mean = self.regression_matrix @ latent
        return (
            mean,
            np.diag(self.V),
            special.log_ndtr(eta).sum() - mean @ mean / (2 * SD**2) + self.log_det / 2,
        )

    def partially_factorized(self):
        s, latent, t = np.diag(self.Q) ** -0.5, np.zeros(len(self.B)), np.zeros(len(self.B))
        for i in np.tile(np.arange(len(t)), 150):
            t[i] = latent[i] / s[i] - s[i] * self.Q[i] @ latent
            latent[i] = s[i] * (t[i] + inverse_mills_ratio(t[i]))
        variance = np.diag(self.V) + self.regression_matrix**2 @ (
            s**2 * (1 - inverse_mills_ratio(t) * (inverse_mills_ratio(t) + t))
        )
        entropy = np.sum(np.log(s) + special.log_ndtr(t) + inverse_mills_ratio(t) ** 2 / 2)
        return (
            self.regression_matrix @ latent,
            variance,
            entropy + (self.log_det - latent @ self.Q @ latent) / 2,
        )

    def expectation_propagation(self):
        k, r = np.zeros((2, len(self.B)))
        terms = np.zeros(len(k))
        for i in np.tile(np.arange(len(k)), 20):
            cov = np.linalg.inv(np.eye(len(self.V)) / SD**2 + self.B.T * k @ self.B)
            mean = cov @ (r @ self.B)
            s2, f = self.B[i] @ cov @ self.B[i], self.B[i] @ mean
            v, c = s2 / (1 - k[i] * s2), (f - s2 * r[i]) / (1 - k[i] * s2)
            t = c / np.sqrt(1 + v)
            w = inverse_mills_ratio(t) * (inverse_mills_ratio(t) + t)
            k[i] = w / (1 + v - w * v)
            r[i] = k[i] * c + (1 + k[i] * v) * inverse_mills_ratio(t) / np.sqrt(1 + v)
            terms[i] = special.log_ndtr(t) + (c**2 / v - f**2 / s2 + np.log(v / s2)) / 2
        return mean, np.diag(cov), terms.sum() + (mean @ (r @ self.B) + np.linalg.slogdet(cov / SD**2)[1]) / 2


@pytest.mark.parametrize("method", ["mean_field", "partially_factorized", "expectation_propagation"])
def test_fixed_points_match_the_published_algorithms(method, shape=(8, 12)):
    X, y = simulate_data(*shape)
    fit = getattr(bj.sun.probit(X, y, prior=bj.sun.normal(0, SD)), method)()
    mean, variance, log_z = getattr(CoordinateAscent(X, y), method)()
    np.testing.assert_allclose(fit.mean, mean, atol=1e-3)
    np.testing.assert_allclose(fit.variance, variance, rtol=1e-3)
    assert fit.evidence.raw_log_z == pytest.approx(log_z, abs=1e-6)
    assert fit.evidence.status == bj.Status.APPROXIMATION
    assert np.isnan(fit.evidence.log_z)


def test_draws_and_predictions_match_moments(method="expectation_propagation", shape=(8, 12)):
    X, y = simulate_data(*shape)
    fit = getattr(bj.sun.probit(X, y, prior=bj.sun.normal(0, SD)), method)()
    mean, variance = fit.mean, fit.variance
    draws = fit.sample(KEY, 4000)
    np.testing.assert_array_less(abs(draws.mean(0) - mean), 4 * np.sqrt(variance / 4000))
    np.testing.assert_allclose(draws.var(0), variance, rtol=4 * np.sqrt(3 / 4000))
    probabilities = special.ndtr(draws @ X[:4].T)
    np.testing.assert_array_less(
        abs(fit.predict(KEY, X[:4]) - probabilities.mean(0)), 4 * probabilities.std(0) / np.sqrt(2000)
    )


def test_gradient_of_ep_evidence():
    X, y = simulate_data(8, 12)

    def compute_log_z(sd):
        return bj.sun.probit(X, y, prior=bj.sun.normal(0, sd)).expectation_propagation().evidence.raw_log_z

    assert jax.jit(jax.grad(compute_log_z))(0.5) == pytest.approx(
        (compute_log_z(0.501) - compute_log_z(0.499)) / 0.002, abs=2e-3
    )
