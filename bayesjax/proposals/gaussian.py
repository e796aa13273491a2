"""Elliptical proposals: Gaussian (mean-field, full-rank, low-rank) and Student t."""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln

from bayesjax.core.proposal import Proposal
from bayesjax.numerics.normal import standard_normal_log_prob
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import NumericArray


@frozen
class Affine(Proposal):
    """A standard density of z, transformed to ``mean + scale @ z``.

    Attributes:
        mean: The centre, of length d.
        scale: A lower-triangular (d, d) matrix, or the vector of a diagonal one.
    """

    mean: NumericArray
    scale: NumericArray

    @property
    def dim(self) -> int:
        return self.mean.shape[-1]

    @property
    def log_volume(self) -> Array:
        """The log determinant of the scale."""
        return jnp.sum(jnp.log(jnp.abs(self.scale if self.scale.ndim == 1 else jnp.diagonal(self.scale))))

    def unwhiten(self, standard: Array) -> Array:
        """Map a standard vector to a point."""
        return (standard * self.scale if self.scale.ndim == 1 else standard @ self.scale.T) + self.mean

    def whiten(self, point: Array) -> Array:
        """The inverse of `unwhiten`."""
        if self.scale.ndim == 1:
            return (point - self.mean) / self.scale
        # Under vmap the inverse is formed once, and the points cost one matrix product.
        return (point - self.mean) @ solve_triangular(self.scale, jnp.eye(self.dim), lower=True).T


@frozen
class Gaussian(Affine):
    """The normal density ``N(mean, scale scale')``: mean-field if `scale` is a vector, else full-rank.

    Examples:
        >>> proposal = bj.variational.Gaussian(np.zeros(1), np.ones(1))
        >>> round(float(proposal.log_prob(np.zeros(1))), 4)
        -0.9189
    """

    def transform(self, noise: Array) -> tuple[Array, Array]:
        return self.unwhiten(noise), standard_normal_log_prob(noise) - self.log_volume

    def log_prob(self, point: Array) -> Array:
        return standard_normal_log_prob(self.whiten(point)) - self.log_volume


@frozen
class StudentT(Affine):
    """The multivariate t, ``mean + scale @ z / sqrt(chi2(df) / df)``, for an integer `df`.

    Examples:
        >>> cauchy = bj.variational.StudentT(np.zeros(1), np.ones(1), df=1)
        >>> round(float(cauchy.log_prob(np.zeros(1))), 4)
        -1.1447
    """

    df: int = static(default=5)

    @property
    def noise_dim(self) -> int:
        return self.dim + self.df

    def transform(self, noise: Array) -> tuple[Array, Array]:
        standard = noise[: self.dim] / jnp.sqrt(jnp.mean(noise[self.dim :] ** 2))
        return self.unwhiten(standard), self._compute_log_prob(standard)

    def log_prob(self, point: Array) -> Array:
        return self._compute_log_prob(self.whiten(point))

    def _compute_log_prob(self, standard: Array) -> Array:
        power = (self.df + self.dim) / 2
        constant = gammaln(power) - gammaln(self.df / 2) - self.dim / 2 * math.log(self.df * math.pi)
        return constant - power * jnp.log1p(jnp.sum(standard**2) / self.df) - self.log_volume


@frozen
class LowRankGaussian(Proposal):
    """The normal density ``N(mean, diag(scale^2) + factor factor')``, at O(d rank) per draw.

    Reference: Ong, Nott and Smith (2018), Gaussian variational approximation with a factor covariance
    structure, JCGS 27.

    Examples:
        >>> proposal = bj.variational.LowRankGaussian(np.zeros(3), np.ones(3), np.ones((3, 1)))
        >>> round(float(proposal.log_prob(np.zeros(3))), 4)
        -3.45
    """

    mean: Array
    scale: Array
    factor: Array

    @property
    def dim(self) -> int:
        return self.mean.shape[-1]

    @property
    def noise_dim(self) -> int:
        return self.dim + self.factor.shape[-1]

    def transform(self, noise: Array) -> tuple[Array, Array]:
        rank = self.factor.shape[-1]
        point = self.mean + self.factor @ noise[:rank] + self.scale * noise[rank:]
        return point, self.log_prob(point)

    def log_prob(self, point: Array) -> Array:
        loadings = self.factor / self.scale[:, None]
        identity = jnp.eye(loadings.shape[1])
        root = jnp.linalg.cholesky(identity + loadings.T @ loadings)
        standard = (point - self.mean) / self.scale
        explained = standard @ loadings @ solve_triangular(root, identity, lower=True).T
        log_volume = jnp.sum(jnp.log(jnp.abs(self.scale))) + jnp.sum(jnp.log(jnp.diagonal(root)))
        return standard_normal_log_prob(standard) + jnp.sum(explained**2) / 2 - log_volume
