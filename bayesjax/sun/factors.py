"""The two kinds of factor that a unified skew-normal absorbs: Gaussian cdfs and Gaussian densities."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.observations import Observations
from bayesjax.core.response import Response
from bayesjax.gaussian.box import Box, UserArray
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.normal import standard_normal_log_prob
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import Real
from bayesjax.sun import orthant
from bayesjax.sun.blocks import MAX_SMALL_BLOCK_SIZE, Blocks, join
from bayesjax.sun.implicit_normal import Normal


def _concatenate(first: Array, second: Array) -> Array:
    return (np if is_concrete(first, second) else jnp).concatenate([first, second])


@frozen
class CdfFactor:
    """``Phi(offset + design b; noise)``: ``P(z > 0)`` for ``z ~ N(offset + design b, noise)``.

    `has_shared_factor` marks the groups of `noise` whose blocks are ``I + 1 1'``, which have a faster rule.
    """

    offset: Array
    design: Array
    noise: Blocks
    has_shared_factor: tuple[bool, ...] = static(default=(False,))

    @staticmethod
    def from_independent_rows(offset: UserArray, design: UserArray) -> CdfFactor:
        """A product of standard normal cdfs."""
        return CdfFactor(offset, design, Blocks.identity(len(offset)))

    @staticmethod
    def empty(dim: int) -> CdfFactor:
        """The constant 1."""
        return CdfFactor.from_independent_rows(np.zeros(0), np.zeros((0, dim)))

    @property
    def size(self) -> int:
        """The number of latent variables."""
        return self.offset.shape[0]

    @property
    def has_rule(self) -> bool:
        """Whether every block is small enough for `log_value` and `compute_derivatives`."""
        return self.noise.max_block_size <= MAX_SMALL_BLOCK_SIZE

    @property
    def is_correlated(self) -> bool:
        """Whether some block needs the general rule."""
        return any(
            g.shape[-1] > 1 and not s for g, s in zip(self.noise.groups, self.has_shared_factor, strict=True)
        )

    @property
    def cdf_count(self) -> int:
        """The approximate number of normal cdfs in one call of `log_value`."""
        shapes = (group.shape for group in self.noise.groups)
        return sum(
            n * k * orthant.count_nodes(k, s)
            for (n, k, _), s in zip(shapes, self.has_shared_factor, strict=True)
        )

    def multiply(self, other: CdfFactor) -> CdfFactor:
        """The product of two factors."""
        if not self.size or not other.size:
            return self if self.size else other
        first, second = self.noise.groups, other.noise.groups
        groups, has_shared_factor = first + second, self.has_shared_factor + other.has_shared_factor
        if (first[-1].shape[-1], self.has_shared_factor[-1]) == (
            second[0].shape[-1],
            other.has_shared_factor[0],
        ):
            groups, has_shared_factor = (
                (*first[:-1], _concatenate(first[-1], second[0]), *second[1:]),
                self.has_shared_factor + other.has_shared_factor[1:],
            )
        return CdfFactor(
            _concatenate(self.offset, other.offset),
            _concatenate(self.design, other.design),
            Blocks(groups),
            has_shared_factor,
        )

    @jax.jit
    def whitened(self, base: Normal) -> "CdfFactor":  # noqa: UP037
        """The same factor as a function of the standard normal noise of `base`."""
        offset = self.offset + self.design @ base.mean
        return dataclasses.replace(self, offset=offset, design=base.root.compute_loadings(self.design))

    def log_value(self, point: Array, use_fine_rule: bool = False) -> Array:
        """The log of the factor at one point."""
        total = jnp.zeros(())
        parts = self.noise.split(self.offset + self.design @ point)
        for means, covs, has_shared_factor in zip(
            parts, self.noise.groups, self.has_shared_factor, strict=True
        ):
            if has_shared_factor:
                terms = jax.vmap(orthant.shared_log_cdf, (0, None))(means, use_fine_rule)
            elif use_fine_rule:
                # The fine rule has too many nodes to hold for every block at once.
                terms = jax.lax.map(lambda block: orthant.log_cdf(block[0], block[1], True), (means, covs))
            else:
                terms = jax.vmap(orthant.log_cdf)(means, covs)
            # Fused into a plain sum, the terms would not be vectorised.
            total += jax.lax.optimization_barrier(terms) @ jnp.ones(len(terms))
        return total

    def compute_rule_error(self, point: Array) -> Array:
        """The difference between the default and the fine rule at one point."""
        if self.noise.max_block_size == 1:
            return jnp.zeros(())
        return self.log_value(point) - self.log_value(point, use_fine_rule=True)

    def compute_derivatives(self, means: Array, covs: Blocks) -> tuple[Array, Array, Blocks]:
        """``log Phi(means; covs)``, its gradient in `means`, and minus its Hessian."""
        results = (
            jax.vmap(orthant.compute_derivatives)(*parts)
            for parts in zip(covs.split(means), covs.groups, strict=True)
        )
        values, gradients, curvatures = zip(*results, strict=True)
        return jnp.sum(jnp.concatenate(values)), join(gradients), Blocks(curvatures)

    def compute_latent_sd(self) -> Array:
        """The marginal sd of each latent variable when b is standard normal."""
        return jnp.sqrt(jnp.sum(self.design**2, 1) + self.noise.diagonal())

    @jax.jit
    def compute_gram(self) -> Array:
        """``design @ design.T``."""
        return jnp.inner(self.design, self.design)

    @jax.jit
    def build_box(self, gram: Array) -> Box:
        """The event z > 0 when b is standard normal."""
        return Box.from_moments(self.offset, gram + self.noise.to_dense(), jnp.zeros(self.size), None)

    def reduce_columns(self, gram: Array | None) -> CdfFactor:
        """For standard normal b, a factor with equally distributed predictors and a square design."""
        if gram is None:
            return self
        eps = jnp.finfo(gram.dtype).eps
        jitter = 4 * eps * np.sqrt(self.size) * jnp.diagonal(gram) + eps * self.noise.diagonal()
        return dataclasses.replace(self, design=jnp.linalg.cholesky(gram + jnp.diag(jitter)))


@frozen
class Likelihood:
    """``exp(log_constant) phi(observed - design b; I)`` times a `CdfFactor`."""

    observed: Array
    design: Array
    log_constant: Real
    factor: CdfFactor
    response: Response | None = None

    @staticmethod
    def from_cdf(factor: CdfFactor, response: Response | None = None) -> Likelihood:
        """A likelihood with no density factor."""
        empty = CdfFactor.empty(factor.design.shape[1])
        return Likelihood(empty.offset, empty.design, np.zeros(()), factor, response)

    @property
    def observations(self) -> Observations | None:
        """The summary of the response, if it is known and not traced."""
        return None if self.response is None else self.response.summarize()

    def log_value(self, point: Array) -> Array:
        """The log likelihood at one point."""
        residual = self.observed - self.design @ point
        return self.log_constant + standard_normal_log_prob(residual) + self.factor.log_value(point)
