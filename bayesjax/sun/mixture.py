"""A distribution of the coefficients as a weighted mixture of Gaussians with one covariance.

Given the latent variables the coefficients are Gaussian, so summaries that average over that Gaussian exactly
have less noise than averages over draws, and need no array of draws times coefficients.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bayesjax.core.status import Status, is_reliable
from bayesjax.gaussian.box_ep import invert_cholesky
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.sobol import NUM_REPLICATES
from bayesjax.numerics.types import Integer
from bayesjax.sun.factors import CdfFactor
from bayesjax.sun.implicit_normal import Normal, Root


@frozen
class Moments:
    """The mean and variance of each coefficient, and the error of the mean; NaN after a failure."""

    mean: Array
    variance: Array
    compute_mean_stderr: Array
    status: Integer = int(Status.OK)


@frozen
class Mixture:
    """Components ``N(offset + coordinates[s] @ basis, R R')``; R is `covariance_root`, or zero if None."""

    weights: Array
    coordinates: Array
    basis: Array
    offset: Array
    covariance_root: Root | None
    status: Integer = int(Status.OK)

    @staticmethod
    def from_normal(normal: Normal) -> Mixture:
        """A single Gaussian."""
        return Mixture(jnp.ones(1), jnp.zeros((1, 0)), jnp.zeros((0, normal.dim)), normal.mean, normal.root)

    def _mask_unreliable_weights(self) -> Array:
        return jnp.where(is_reliable(self.status), self.weights, jnp.nan)

    def _compute_coordinate_moments(self) -> tuple[Array, Array]:
        """The mean of the coordinates, and their covariance times the basis."""
        weights = self._mask_unreliable_weights()
        centre = weights @ self.coordinates
        deviations = self.coordinates - centre
        return centre, (deviations.T * weights) @ deviations @ self.basis

    @jax.jit
    def moments(self) -> Moments:
        """The mean and variance."""
        centre, projected_cov = self._compute_coordinate_moments()
        variance = jnp.sum(projected_cov * self.basis, 0) + (
            0 if self.covariance_root is None else self.covariance_root.variance()
        )
        terms = self.weights[:, None] * (self.coordinates - centre)
        # Rows come replicate by replicate, so the sums over consecutive rows are independent.
        errors = (
            terms.reshape(
                min(len(terms), NUM_REPLICATES), max(len(terms) // NUM_REPLICATES, 1), len(centre)
            ).sum(1)
            @ self.basis
        )
        stderr = jnp.sqrt(jnp.sum(errors**2, 0) * NUM_REPLICATES / (NUM_REPLICATES - 3))
        return Moments(self.offset + centre @ self.basis, variance, stderr, self.status)

    @jax.jit
    def covariance(self) -> Array:
        """The whole covariance."""
        return self.basis.T @ self._compute_coordinate_moments()[1] + (
            0 if self.covariance_root is None else self.covariance_root.covariance()
        )

    def compute_expectation(
        self, function: Callable[..., Array], designs: Array, element_count: int = 1, *extras: Array
    ) -> Array:
        """For each ``(k, p)`` design, the weighted average of a function of its predictors' mean and cov.

        `element_count` is the size of the largest array in one call of `function`, and each of `extras`
        has a further argument for each design.
        """
        count, size, dim = designs.shape
        rows = designs.reshape(count * size, dim)
        loadings = (
            jnp.zeros((count * size, 1))
            if self.covariance_root is None
            else self.covariance_root.compute_loadings(rows)
        )
        loadings = loadings.reshape(count, size, loadings.shape[1])
        projections = jnp.inner(rows, self.basis).reshape(count, size, len(self.basis))
        weights = self._mask_unreliable_weights()

        def average_row(row_inputs: tuple[Array, ...]) -> Array:
            offset, projection, *others = row_inputs
            return weights @ jax.vmap(lambda mean: function(mean, *others))(
                offset + self.coordinates @ projection.T
            )

        inputs = (designs @ self.offset, projections, loadings @ loadings.mT, *extras)
        return chunked_map(average_row, inputs, len(weights) * element_count)


@frozen
class LatentConditional:
    """The coefficients given the latent variables: ``N(base.mean + (z - latent_mean) @ B, V)``.

    B is `regression_matrix`.
    """

    base: Normal
    factor: CdfFactor
    latent_mean: Array
    regression_matrix: Array

    @staticmethod
    def from_factor(
        base: Normal, factor: CdfFactor, whitened: CdfFactor, gram: Array | None
    ) -> LatentConditional:
        """`whitened` is ``factor.whitened(base)``, and `gram` its Gram matrix if columns outnumber rows."""
        return LatentConditional(
            base, factor, whitened.offset, _compute_regression_matrix(base.root, whitened, gram)
        )

    @property
    def is_wide(self) -> bool:
        """Whether there are at least as many coefficients as latent variables."""
        return self.base.dim >= self.factor.size

    @jax.jit
    def compute_covariance_root(self) -> Root:
        """A root of V."""
        weight_root = self.factor.noise.cholesky().inverse().transpose()
        return self.base.root.add_precision(self.base.root.compute_loadings(self.factor.design), weight_root)

    def build_mixture(self, weights: Array, latents: Array, status: Integer) -> Mixture:
        """The mixture over weighted draws of the latent variables."""
        return Mixture(
            weights,
            latents - self.latent_mean,
            self.regression_matrix,
            self.base.mean,
            self.compute_covariance_root(),
            status,
        )

    def sample_one(self, key: Array, latent: Array) -> Array:
        """One draw by Matheron's rule: a joint prior draw, corrected by regression on the latents."""
        noise = jax.random.normal(key, (self.base.dim + self.factor.size,))
        point = self.base.transform(noise[: self.base.dim])[0]
        simulated = (
            self.factor.offset
            + self.factor.design @ point
            + self.factor.noise.cholesky() @ noise[self.base.dim :]
        )
        return point + (latent - simulated) @ self.regression_matrix

    @jax.jit
    def sample(self, key: Array, latents: Array) -> Array:
        """One draw for each row of `latents`."""
        keys = jax.random.key_data(jax.random.split(key, len(latents)))
        return chunked_map(lambda pair: self.sample_one(*pair), (keys, latents), min(self.base.dim, 2**10))


@jax.jit
def _compute_regression_matrix(root: Root, whitened: CdfFactor, gram: Array | None) -> Array:
    if gram is not None:
        inverse = invert_cholesky(gram + whitened.noise.to_dense())
        return root.unwhiten(inverse.T @ inverse @ whitened.design)
    weighted = whitened.noise.inverse() @ whitened.design
    inverse = invert_cholesky(jnp.eye(weighted.shape[1]) + whitened.design.T @ weighted)
    return root.unwhiten(weighted @ inverse.T @ inverse)
