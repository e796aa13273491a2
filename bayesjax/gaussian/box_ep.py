"""Expectation propagation for a Gaussian truncated to a box (Cunningham, Hennig and Lacoste-Julien 2011)."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax.linalg import cholesky
from jax.scipy.linalg import solve_triangular

from bayesjax.gaussian.box import Box
from bayesjax.gaussian.damping import FixedPoint, find_fixed_point
from bayesjax.numerics import truncated_normal
from bayesjax.numerics.types import Real


class Sites(NamedTuple):
    """The factors ``exp(-precision z^2 / 2 + shift z)`` that approximate the indicators of the box."""

    precision: Array
    shift: Array


class Approximation(NamedTuple):
    """The precision matrix and variances of the EP Gaussian, and EP's estimate of the log probability."""

    precision: Array
    variance: Array
    log_probability: Array


def invert_cholesky(matrix: Array) -> Array:
    """The inverse of the lower Cholesky factor."""
    root = cholesky(matrix, symmetrize_input=False)
    return solve_triangular(root, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)


def fit_sites(box: Box, tolerance: Real) -> FixedPoint[Sites, Approximation]:
    """`Sites` that match the mean and variance of every coordinate, and their `Approximation`."""
    zeros = jnp.zeros_like(box.lower)
    return find_fixed_point(build_sweep(box), Sites(zeros, zeros), tolerance)


def build_sweep(box: Box) -> Callable[[Sites], tuple[Sites, Array, Approximation]]:
    """One update of all the sites, in the form that `find_fixed_point` takes."""
    whitener = invert_cholesky(box.correlation)
    prior_precision = whitener.T @ whitener
    # If a site shrinks a variance by more than this factor, cancellation makes its cavity inaccurate.
    min_shrinkage = jnp.finfo(whitener.dtype).eps ** 0.4

    def sweep(sites: Sites) -> tuple[Sites, Array, Approximation]:
        joint_precision = prior_precision + jnp.diag(sites.precision)
        root = invert_cholesky(joint_precision)
        variance = jnp.sum(root**2, 0)
        mean = (root @ sites.shift) @ root
        variance_ratio = jnp.maximum(1 - sites.precision * variance, min_shrinkage / 4)
        cavity_sd = jnp.sqrt(variance / variance_ratio)
        cavity_mean = (mean - variance * sites.shift) / variance_ratio

        bounds = box.standardize_bounds(cavity_mean, cavity_sd)
        offset, shrinkage = truncated_normal.moments(*bounds)
        shrinkage = jnp.clip(shrinkage, min_shrinkage, 1)
        precision = (1 / shrinkage - 1) / cavity_sd**2
        shift = precision * cavity_mean + offset / (shrinkage * cavity_sd)
        mean_shift = (mean - cavity_mean) / cavity_sd
        residual = jnp.concatenate(
            [(offset - mean_shift) / jnp.sqrt(variance_ratio), jnp.log(shrinkage / variance_ratio)]
        )

        terms = truncated_normal.log_mass(*bounds) + (mean_shift**2 - jnp.log(variance_ratio)) / 2
        log_volume = jnp.sum(jnp.log(jnp.diagonal(root) * jnp.diagonal(whitener)))
        log_probability = jnp.sum(terms) + log_volume - jnp.sum((whitener @ mean) ** 2) / 2
        return Sites(precision, shift), residual, Approximation(joint_precision, variance, log_probability)

    return sweep
