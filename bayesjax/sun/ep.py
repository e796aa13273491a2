"""Expectation propagation for a standard normal vector times a `CdfFactor`.

Reference: Anceschi, Fasano, Durante and Zanella (2023), Bayesian conjugacy in probit, tobit, multinomial
probit and extensions, JASA 118.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from bayesjax.gaussian import box_ep
from bayesjax.gaussian.damping import find_fixed_point
from bayesjax.gaussian.surrogate import attach_derivative
from bayesjax.sun.blocks import Blocks, invert
from bayesjax.sun.factors import CdfFactor


class SiteFit(NamedTuple):
    """The factor's approximation ``exp(-f' precision f / 2 + shift' f)``, with ``f = design b``."""

    precision: Blocks
    shift: Array
    log_z: Array
    has_converged: Array


class _BlockSites(NamedTuple):
    precision: Blocks
    shift: Array


def fit_sites(factor: CdfFactor, gram: Array | None, tolerance: float = 1e-4) -> SiteFit:
    """Run EP; `gram` is given if columns outnumber rows.

    At a fixed point `log_z` is stationary in the sites, so its derivative is that of one sweep at them.
    """
    attainable = jnp.maximum(tolerance, jnp.finfo(factor.offset.dtype).eps ** 0.5 * (10 + factor.size**0.5))
    if not factor.has_rule or (gram is not None and factor.noise.max_block_size == 1):
        return _fit_latent_sites(factor, factor.compute_gram() if gram is None else gram, attainable)
    return _fit_block_sites(factor, gram, attainable)


def _fit_latent_sites(factor: CdfFactor, gram: Array, tolerance: Array) -> SiteFit:
    """One site for the sign of each latent variable, with the noise then integrated out."""
    box = factor.build_box(gram)
    sites, output, has_converged = box_ep.fit_sites(lax.stop_gradient(box), tolerance)
    log_z = attach_derivative(
        lambda box, sites: box_ep.build_sweep(box)(sites)[2].log_probability,
        output.log_probability,
        box,
        sites,
    )
    precision = factor.noise.diagonal_like(sites.precision / box.scale**2)
    shrinkage = precision.map(
        lambda k, noise: invert(jnp.eye(k.shape[-1]) + k @ noise)[0], factor.noise.groups
    )
    shift = shrinkage @ (sites.shift / box.scale)
    return SiteFit(shrinkage.map(jnp.matmul, precision.groups), shift, log_z, has_converged)


def _fit_block_sites(factor: CdfFactor, gram: Array | None, tolerance: Array) -> SiteFit:
    """One matrix site for each block of correlated latent variables."""
    factor = factor.reduce_columns(gram)
    fixed = lax.stop_gradient(factor)
    # With many rows, start from the expansion of log Phi about zero, as Newton's method would.
    scale = lax.rsqrt(fixed.noise.diagonal()) * (gram is None)
    initial = _BlockSites(
        fixed.noise.diagonal_like(0.64 * scale**2), scale * (0.8 - 0.64 * scale * fixed.offset)
    )
    sites, log_z, has_converged = find_fixed_point(lambda sites: _sweep(fixed, sites), initial, tolerance)
    log_z = attach_derivative(lambda factor, sites: _sweep(factor, sites)[2], log_z, factor, sites)
    return SiteFit(sites.precision, sites.shift, log_z, has_converged)


def _sweep(factor: CdfFactor, sites: _BlockSites) -> tuple[_BlockSites, Array, Array]:
    precision, shift = sites
    design, noise = factor.design, factor.noise
    root = box_ep.invert_cholesky(jnp.eye(design.shape[1]) + design.T @ (precision @ design))
    loadings = design @ root.T
    whitened_mean = shift @ loadings
    mean = loadings @ whitened_mean

    marginal = Blocks(tuple(jnp.sum(part[:, None] * part[:, :, None], -1) for part in noise.split(loadings)))
    variance_ratio = marginal.map(lambda s, k: jnp.eye(k.shape[-1]) - s @ k, precision.groups)
    inverse_ratio = variance_ratio.inverse()
    cavity_mean = inverse_ratio @ (mean - marginal @ shift)
    cavity = inverse_ratio.map(jnp.matmul, marginal.groups)

    log_mass, gradient, curvature = factor.compute_derivatives(
        factor.offset + cavity_mean, noise.map(jnp.add, cavity.groups)
    )
    new_precision = curvature.map(lambda h, v: invert(jnp.eye(h.shape[-1]) - h @ v)[0] @ h, cavity.groups)
    new_precision = new_precision.map(lambda k: (k + k.mT) / 2)
    new_shift = gradient + new_precision @ (cavity_mean + cavity @ gradient)

    # The update's change in the mean and the variances, in units of the current sds.
    change = new_precision.map(jnp.subtract, precision.groups)
    residual = jnp.concatenate(
        [(new_shift - shift - change @ mean) @ loadings, jnp.sum(loadings * (change @ loadings), 0)]
    )
    site_gradient = shift - precision @ cavity_mean
    log_sites = (
        (shift + site_gradient) @ cavity_mean
        + site_gradient @ (marginal @ site_gradient)
        + variance_ratio.log_det()
    ) / 2
    log_z = log_mass - log_sites + whitened_mean @ whitened_mean / 2 + jnp.sum(jnp.log(jnp.diagonal(root)))
    return _BlockSites(new_precision, new_shift), residual, log_z
