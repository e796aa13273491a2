"""Unified skew-normal distributions from their parameters."""

import jax.numpy as jnp
import numpy as np

from bayesjax.core.boundary import entry_point
from bayesjax.core.labeled_inputs import align_arguments, get_labels, get_shared_labels
from bayesjax.gaussian.box import COV_AXES, UserArray, as_covariance, as_finite, as_vector
from bayesjax.numerics.control import is_concrete
from bayesjax.sun.blocks import Blocks
from bayesjax.sun.distribution import SUN, build_normal
from bayesjax.sun.factors import CdfFactor


@entry_point
def normal(mean: UserArray = 0.0, sd: UserArray = None, *, cov: UserArray = None) -> SUN:
    """The normal prior ``N(mean, diag(sd^2))`` or ``N(mean, cov)``: a SUN with no latent variables.

    Scalars broadcast to however many coefficients the model has. Labelled arguments are aligned with each
    other, and later with the columns of a frame.

    Examples:
        >>> bj.sun.normal(0.0, [1.0, 2.0]).Omega
        array([[1., 0.],
               [0., 4.]])
    """
    if (sd is None) == (cov is None):
        raise ValueError("give either sd or cov")
    arguments = {"cov": cov, "mean": mean, "sd": sd}
    names, (cov, mean, sd) = get_shared_labels(arguments, COV_AXES), align_arguments(arguments, COV_AXES)
    mean = as_finite(mean, "mean")
    if cov is not None:
        scale = jnp.linalg.cholesky(as_covariance(cov, "cov"))
    else:
        sd = as_finite(sd, "sd")
        if sd.ndim > 1 or not sd.size:
            raise ValueError(f"sd must be a scalar or a vector; got shape {sd.shape}. Pass a matrix as cov")
        if is_concrete(sd) and (sd <= 0).any():
            raise ValueError("sd must be positive")
        scale = as_vector(sd, "sd", mean.size if mean.size > 1 else sd.size)
    base = build_normal(as_vector(mean, "mean", len(scale)), scale)
    if names is not None and len(names) != len(scale):
        raise ValueError(f"the prior has {len(scale)} coefficients, but labels for {len(names)}")
    return SUN(base, CdfFactor.empty(len(scale)), names=names)


@entry_point
def unified(xi: UserArray, Omega: UserArray, Delta: UserArray, gamma: UserArray, Gamma: UserArray) -> SUN:
    """``SUN(xi, Omega, Delta, gamma, Gamma)`` in the parameters of Arellano-Valle and Azzalini (2006).

    It is distributed as ``xi + omega U0`` given ``U1 + gamma > 0``, where omega holds the sds of `Omega`;
    ``(U1, U0)`` is normal with correlation matrix ``[[Gamma, Delta'], [Delta, omega^-1 Omega omega^-1]]``.

    Args:
        xi: The location, of length p.
        Omega: A (p, p) covariance matrix.
        Delta: The (p, m) skewness matrix.
        gamma: The m truncation points.
        Gamma: An (m, m) correlation matrix.

    Examples:
        >>> bj.sun.unified([0, 0], np.eye(2), [[0.5], [-0.5]], [1.0], [[1.0]])
        SUN(dim=2, latent_dim=1)
    """
    # A vector Delta is one column, or one row if p = 1.
    is_row = len(get_labels(Delta)) == 1 and np.size(Omega) == 1
    coefficients = (
        {"Omega": Omega, "xi": xi, "Delta": Delta},
        {"Omega": (0, 1), "Delta": () if is_row else (0,)},
    )
    names, (Omega, xi, Delta) = get_shared_labels(*coefficients), align_arguments(*coefficients)
    Gamma, gamma, Delta = align_arguments(
        {"Gamma": Gamma, "gamma": gamma, "Delta": Delta}, {"Gamma": (0, 1), "Delta": (0 if is_row else 1,)}
    )
    Omega, Delta = as_covariance(Omega, "Omega"), as_finite(Delta, "Delta")
    base = build_normal(as_vector(as_finite(xi, "xi"), "xi", len(Omega)), jnp.linalg.cholesky(Omega))
    if Delta.shape == (len(Omega), 0):
        return SUN(base, CdfFactor.empty(len(Omega)), names=names)
    Gamma = as_covariance(Gamma, "Gamma")
    if is_concrete(Gamma) and not np.allclose(np.diagonal(Gamma), 1):
        raise ValueError("Gamma must be a correlation matrix, with ones on its diagonal")
    gamma, shape = as_vector(as_finite(gamma, "gamma"), "gamma", len(Gamma)), (len(Omega), len(Gamma))
    if Delta.shape != shape and not (Delta.ndim < 2 and Delta.size == max(shape) and min(shape) == 1):
        raise ValueError(f"Delta must have shape {shape}; got {Delta.shape}")

    loadings = base.root.whiten(Delta.reshape(shape).T * jnp.sqrt(jnp.diagonal(Omega)))
    noise = Gamma - loadings @ loadings.T
    noise = as_covariance((noise + noise.T) / 2, "[[Gamma, Delta'], [Delta, correlation of Omega]]")
    design = loadings @ base.root.inverse_scale
    is_diagonal = is_concrete(noise) and np.abs(np.triu(noise, 1)).max() <= 1e-9 * np.diagonal(noise).min()
    blocks = jnp.diagonal(noise)[:, None, None] if is_diagonal else noise[None]
    return SUN(base, CdfFactor(gamma - design @ base.mean, design, Blocks((blocks,))), names=names)
