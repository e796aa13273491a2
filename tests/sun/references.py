"""Posteriors by quadrature, which are independent of the library."""

import numpy as np
from scipy import special


class Quadrature:
    """A posterior over two coefficients on a grid, from a log density that takes points as columns."""

    def __init__(self, log_density, half_width=8.0, size=201):
        centre, root = np.zeros(2), half_width * np.eye(2)
        axis = np.linspace(-1, 1, size)
        grid = np.stack(np.meshgrid(axis, axis)).reshape(2, -1)
        for _ in range(3):
            self.points = centre[:, None] + root @ grid
            log_densities = log_density(self.points)
            self.log_z = special.logsumexp(log_densities) + np.log(
                np.linalg.det(root) * (axis[1] - axis[0]) ** 2
            )
            self.weights = special.softmax(log_densities)
            self.mean, self.cov = (
                self.points @ self.weights,
                np.cov(self.points, aweights=self.weights, ddof=0),
            )
            centre, root = self.mean, 11 * np.linalg.cholesky(self.cov + 1e-6 * root @ root.T)
        self.sd = np.sqrt(np.diag(self.cov))

    def check_evidence(self, result, atol=1e-6):
        assert result.reliable and result.stderr <= 0.003
        assert abs(result.log_z - self.log_z) <= 4 * result.stderr + atol

    def check_moments(self, moments):
        assert moments.status == 0
        np.testing.assert_array_less(moments.compute_mean_stderr, 0.02 * self.sd)
        np.testing.assert_array_less(abs(moments.mean - self.mean), 4 * moments.compute_mean_stderr + 1e-6)
        np.testing.assert_allclose(moments.variance, self.sd**2, rtol=0.04)

    def check_draws(self, draws):
        standardized = np.linalg.solve(np.linalg.cholesky(self.cov), (draws.values - self.mean).T)
        error = 4 / np.sqrt(draws.ess)
        assert draws.reliable and draws.ess > len(draws.values) / 3
        np.testing.assert_allclose(standardized.mean(1), 0, atol=error)
        np.testing.assert_allclose(np.cov(standardized), np.eye(2), atol=2 * error)
