"""An unnormalised density on a flat vector: all that a fit or an estimator needs of a model."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bayesjax.core.proposal import Proposal
from bayesjax.numerics.chunking import chunked_map, count_chunked_calls
from bayesjax.numerics.types import NumericArray, Real


class WeightedPoints(NamedTuple):
    """Draws from a proposal, their log importance weights, and the calls of the user's likelihood."""

    points: Array
    log_weights: Array
    evaluations: Array


class Density(abc.ABC):
    """A subclass is a pytree and writes the one-point case; batching is done here."""

    @property
    @abc.abstractmethod
    def dim(self) -> int:
        """The length of a point."""

    @property
    @abc.abstractmethod
    def footprint(self) -> int:
        """Elements in the largest array that one evaluation makes: a measure of its memory."""

    @property
    def cost(self) -> int:
        """The time of one evaluation, in the same units."""
        return self.footprint

    @property
    def gradient_call_count(self) -> int:
        """Calls of the user's likelihood for one value with its gradient. Finite differences take several."""
        return 1

    @abc.abstractmethod
    def log_density(self, point: Array) -> Array:
        """The log density at one point."""

    def log_densities(self, points: NumericArray) -> Array:
        """`log_density` over the leading axes of `points`, in chunks."""
        flat = points.reshape(-1, self.dim)
        return chunked_map(self.log_density, flat, self.footprint).reshape(points.shape[:-1])

    def scores(self, points: NumericArray) -> tuple[Array, Array]:
        """`log_density` and its gradient at each row of `points`, in chunks."""
        return chunked_map(jax.value_and_grad(self.log_density), points, self.footprint)

    def evaluate_and_count(self, points: NumericArray) -> tuple[Array, Real]:
        """Return `log_densities` of the rows of `points`, and the calls of the user's likelihood."""
        return self.log_densities(points), len(points)

    def differentiate_and_count(self, points: NumericArray) -> tuple[Array, Array, Real]:
        """Return `scores`, and the calls of the user's likelihood."""
        return *self.scores(points), len(points) * self.gradient_call_count

    def weigh(self, proposal: Proposal, noise: Array) -> WeightedPoints:
        """Map noise of shape ``(..., noise_dim)`` to a proposal's points, and compute their weights."""

        def weigh_point(noise: Array) -> tuple[Array, Array, Real]:
            point, log_prob, call_count = proposal.transform_and_count(noise)
            log_density = self.log_density(point)
            return point, jnp.where(log_density == -jnp.inf, -jnp.inf, log_density - log_prob), call_count + 1

        element_count = max(self.footprint, proposal.footprint)
        points, log_weights, counts = chunked_map(
            weigh_point, noise.reshape(-1, noise.shape[-1]), element_count
        )
        return WeightedPoints(
            points.reshape(*noise.shape[:-1], -1),
            log_weights.reshape(noise.shape[:-1]),
            count_chunked_calls(counts, element_count),
        )
