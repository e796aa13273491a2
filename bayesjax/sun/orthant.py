"""``log P(z > 0)`` for one small Gaussian block ``z ~ N(mean, cov)``, by fixed rules.

A likelihood with correlated errors needs one of these for every unit and every draw, as a deterministic
function. The difference between each rule and a finer one is counted in the error of the result. With
strong correlations the rules converge slowly, so only a much finer rule reveals the error.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr
lazy from scipy.stats import qmc

from bayesjax.numerics import truncated_normal
from bayesjax.numerics.normal import compute_tail_moments, log_ndtr
from bayesjax.numerics.weights import log_sum_exp, normalize
from bayesjax.sun.blocks import cholesky, invert

# Nodes on each axis of the product rule, by block size; larger blocks take Sobol points.
_AXIS_NODE_COUNTS = {2: 24, 3: 14, 4: 9}
_SOBOL_POINT_COUNT = 1024
_SHARED_NODE_COUNT = 12


def count_nodes(size: int, has_shared_factor: bool = False) -> int:
    """The number of nodes in the rule for a block of this size."""
    if size == 1 or has_shared_factor:
        return 1 if size == 1 else _SHARED_NODE_COUNT
    return _AXIS_NODE_COUNTS[size] ** (size - 1) if size in _AXIS_NODE_COUNTS else _SOBOL_POINT_COUNT


def _build_hermite_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, np.log(weights / weights.sum())


def _build_rule(size: int, use_fine_rule: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """Uniform numbers for all coordinates but the last, which broadcast together, and log weights."""
    if size not in _AXIS_NODE_COUNTS:
        half = qmc.Sobol(size - 1, seed=int(use_fine_rule)).random(
            _SOBOL_POINT_COUNT * (64 if use_fine_rule else 1) // 2
        )
        return list(np.vstack([half, 1 - half]).T), np.full(2 * len(half), -np.log(2 * len(half)))
    nodes, log_weights = _build_hermite_rule(_AXIS_NODE_COUNTS[size] * (3 if use_fine_rule else 1))
    axes = [(-1,) + (1,) * axis for axis in range(size - 1)]
    return [ndtr(nodes).reshape(axis) for axis in axes], sum(log_weights.reshape(axis) for axis in axes)  # type: ignore[return-value]


def _separate_variables(
    mean: Array, cov: Array, use_fine_rule: bool
) -> tuple[Array, list[Array], Array, Array]:
    """Separation of variables, least likely coordinate first.

    Returns the log weights of the nodes; the innovations there, the last of them replaced by its
    standardised margin; and the Cholesky factor and the permutation matrix that define them.
    """
    size = len(mean)
    margin, index = mean / jnp.sqrt(jnp.diagonal(cov)), np.arange(size)
    rank = jnp.sum((margin < margin[:, None]) | ((margin == margin[:, None]) & (index < index[:, None])), 1)
    permutation = (rank == index[:, None]).astype(mean.dtype)
    order = jnp.sum(jnp.where(rank == index[:, None], index, 0), 1)
    root, means = cholesky(cov[order][:, order]), list(mean[order])

    uniforms, log_weights = _build_rule(size, use_fine_rule)
    innovations = []
    for i, u in enumerate(uniforms):
        margin = means[i] / root[i, i]
        log_weights = log_weights + log_ndtr(margin)
        innovations.append(
            truncated_normal.quantile(jnp.minimum(u, 1 - jnp.finfo(mean.dtype).epsneg), -margin)
        )
        means[i + 1 :] = [means[j] + root[j, i] * innovations[i] for j in range(i + 1, size)]
    margin = means[-1] / root[-1, -1]
    return log_weights + log_ndtr(margin), [*innovations, margin], root, permutation


def log_cdf(mean: Array, cov: Array, use_fine_rule: bool = False) -> Array:
    """The log probability for any covariance."""
    if len(mean) == 1:
        return log_ndtr(mean[0] * jax.lax.rsqrt(cov[0, 0]))
    return log_sum_exp(_separate_variables(mean, cov, use_fine_rule)[0])


def shared_log_cdf(mean: Array, use_fine_rule: bool = False) -> Array:
    """The log probability for ``cov = I + 1 1'``: the integral of ``phi(t) prod Phi(mean + t)``."""
    margins = list(jax.lax.stop_gradient(mean))
    centre = jnp.maximum(-functools.reduce(jnp.minimum, margins) / 2, 0)
    for _ in range(2):
        moments = [compute_tail_moments(margin + centre) for margin in margins]
        curvature = 1 + sum(ratio * excess for ratio, excess, _ in moments)
        centre += (sum(ratio for ratio, _, _ in moments) - centre) / curvature
    # The right tail is that of phi, which is wider than the curvature at the mode suggests.
    sd = jax.lax.rsqrt(0.1 + 0.9 * curvature)
    nodes, log_weights = _build_hermite_rule(_SHARED_NODE_COUNT * (2 if use_fine_rule else 1))
    t = centre + sd * nodes
    return log_sum_exp(log_weights + (nodes**2 - t**2) / 2 + sum(log_ndtr(m + t) for m in mean)) + jnp.log(sd)


def compute_derivatives(mean: Array, cov: Array) -> tuple[Array, Array, Array]:
    """The log probability, its gradient in the mean, and minus its Hessian, from the moments of z > 0."""
    if len(mean) == 1:
        scale = jax.lax.rsqrt(cov[0])
        ratio, excess, _ = compute_tail_moments(mean * scale)
        return log_cdf(mean, cov), ratio * scale, ratio * excess / cov
    log_weights, innovations, root, permutation = _separate_variables(mean, cov, False)
    innovations[-1], _, last_variance = compute_tail_moments(innovations[-1])
    weights = normalize(log_weights.ravel())
    points = jnp.stack([x.ravel() for x in jnp.broadcast_arrays(*innovations)])
    centre = points @ weights
    innovation_cov = ((points - centre[:, None]) * weights) @ (points - centre[:, None]).T
    innovation_cov = innovation_cov.at[-1, -1].add(last_variance.ravel() @ weights)
    whitener = invert(root)[0] @ permutation
    return (
        log_sum_exp(log_weights),
        centre @ whitener,
        whitener.T @ (jnp.eye(len(mean)) - innovation_cov) @ whitener,
    )
