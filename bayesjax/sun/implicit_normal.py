"""A multivariate normal whose covariance is implicit while its dimension exceeds the observed row count."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax.linalg import cholesky
from jax.scipy.linalg import solve_triangular

from bayesjax.core.proposal import Proposal
from bayesjax.numerics.normal import standard_normal_log_prob
from bayesjax.numerics.pytree import frozen
from bayesjax.sun.blocks import Blocks


class _Shrinkage(NamedTuple):
    """A root of ``I - (whitener basis)'(whitener basis)``: ``I - basis' core basis`` (Andrews 1968).

    The root's inverse is ``I + basis' inverse_core basis``.
    """

    basis: Array
    whitener: Array
    core: Array
    inverse_core: Array


def _multiply(rows: Array, matrix: Array) -> Array:
    return rows * matrix if matrix.ndim == 1 else rows @ matrix


@frozen
class Root:
    """A square root of a covariance: a diagonal or dense `scale`, times low-rank shrinkages.

    Its methods take a vector, or a matrix of row vectors. `jnp.inner` avoids XLA's copy of a transpose.
    """

    scale: Array
    inverse_scale: Array
    log_det: Array
    rounding: Array
    """The error in `log_det` to be expected from the conditioning of the updates so far."""
    shrinkages: tuple[_Shrinkage, ...] = ()

    @staticmethod
    def from_scale(scale: Array) -> Root:
        """From a vector of sds, or a lower-triangular matrix."""
        diagonal = scale if scale.ndim == 1 else jnp.diagonal(scale)
        inverse = 1 / scale if scale.ndim == 1 else solve_triangular(scale, jnp.eye(len(scale)), lower=True)
        return Root(scale, inverse, jnp.sum(jnp.log(jnp.abs(diagonal))), jnp.zeros(()))

    def unwhiten(self, noise: Array) -> Array:
        """``root @ noise``."""
        for shrinkage in reversed(self.shrinkages):
            noise = noise - jnp.inner(noise, shrinkage.basis) @ shrinkage.core.T @ shrinkage.basis
        return _multiply(noise, self.scale.T)

    def whiten(self, deviation: Array) -> Array:
        """The inverse of `unwhiten`."""
        noise = _multiply(deviation, self.inverse_scale.T)
        for shrinkage in self.shrinkages:
            noise = noise + jnp.inner(noise, shrinkage.basis) @ shrinkage.inverse_core.T @ shrinkage.basis
        return noise

    def compute_loadings(self, design: Array) -> Array:
        """``design @ root``: how linear predictors depend on the noise."""
        design = _multiply(design, self.scale)
        for shrinkage in self.shrinkages:
            design = design - jnp.inner(design, shrinkage.basis) @ shrinkage.core @ shrinkage.basis
        return design

    def variance(self) -> Array:
        """The diagonal of the covariance."""
        variance = self.scale**2 if self.scale.ndim == 1 else jnp.sum(self.scale**2, 1)
        for index, shrinkage in enumerate(self.shrinkages):
            earlier = dataclasses.replace(self, shrinkages=self.shrinkages[:index])
            variance -= jnp.sum(earlier.unwhiten(shrinkage.whitener @ shrinkage.basis) ** 2, 0)
        return variance

    def covariance(self) -> Array:
        """The whole covariance."""
        transpose = self.unwhiten(jnp.eye(len(self.scale)))
        return transpose.T @ transpose

    def add_precision(self, loadings: Array, weight_root: Blocks, gram: Array | None = None) -> Root:
        """The root after adding ``loadings' D D' loadings`` to the noise's precision, D = `weight_root`.

        `gram` is ``loadings @ loadings.T``, if the caller has it.
        """
        rows, dim = loadings.shape
        transposed_root = weight_root.transpose()
        is_implicit = rows + sum(len(shrinkage.basis) for shrinkage in self.shrinkages) < dim
        if is_implicit:
            added_precision = (
                transposed_root
                @ (transposed_root @ (jnp.inner(loadings, loadings) if gram is None else gram)).T
            )
        else:
            added_precision = (transposed_root @ loadings).T @ (transposed_root @ loadings)
        identity = jnp.eye(len(added_precision))
        factor = cholesky(identity + added_precision, symmetrize_input=False)
        inverse = solve_triangular(factor, identity, lower=True)
        pivots = jnp.diagonal(factor)
        log_det = self.log_det - jnp.sum(jnp.log(pivots))
        rounding = self.rounding + jnp.finfo(added_precision.dtype).eps * jnp.linalg.norm(
            (1 + jnp.diagonal(added_precision)) / pivots**2
        )
        if not is_implicit:
            return Root(self.unwhiten(inverse).T, (self.whiten(identity) @ factor).T, log_det, rounding)

        whitener = (weight_root @ inverse.T).T
        middle = solve_triangular(factor + identity, transposed_root.to_dense(), lower=True)
        shrinkage = _Shrinkage(loadings, whitener, whitener.T @ middle, (weight_root @ middle).T)
        return Root(self.scale, self.inverse_scale, log_det, rounding, (*self.shrinkages, shrinkage))


@frozen
class Normal(Proposal):
    """``N(mean, root root')``."""

    mean: Array
    root: Root

    @property
    def dim(self) -> int:
        return self.mean.shape[-1]

    def transform(self, noise: Array) -> tuple[Array, Array]:
        return self.mean + self.root.unwhiten(noise), standard_normal_log_prob(noise) - self.root.log_det

    def log_prob(self, point: Array) -> Array:
        return standard_normal_log_prob(self.root.whiten(point - self.mean)) - self.root.log_det

    def tilt(self, design: Array, root: Root, shift: Array) -> Normal:
        """The density times ``exp(-f' k f / 2 + shift' f)``, ``f = design (b - mean)``; `root` is known."""
        return Normal(self.mean + root.unwhiten(root.compute_loadings(shift @ design)), root)

    def observe(self, design: Array, observed: Array) -> tuple[Normal, Array]:
        """Condition on ``observed ~ N(design b, I)``; also the log marginal density of `observed`."""
        root = self.root.add_precision(self.root.compute_loadings(design), Blocks.identity(len(design)))
        updated = self.tilt(design, root, observed - design @ self.mean)
        log_joint = standard_normal_log_prob(observed - design @ updated.mean) + self.log_prob(updated.mean)
        return updated, log_joint + root.log_det + self.dim * np.log(2 * np.pi) / 2
