"""Adaptive importance sampling, for dependent coordinates without a structure that quadrature can use."""

import math

import numpy as np

from bayesjax.numerics.integration.integrand import Integrand, LogIntegral

MAX_DIM = 64
_DEGREES_OF_FREEDOM = 6
_SCALE_MULTIPLIERS = np.array([1.0, 2.0, 6.0, 0.4])
_MIXTURE_WEIGHTS = np.array([12, 2, 1, 1]) / 16
_MAX_ADAPTATION_STEPS = 24
_MAX_BATCH_COUNT = 64
_MIN_RELATIVE_ESS = 0.02
# Missed mass biases the estimate low, by more than its standard error shows.
_MISSED_LOG_MASS = 0.03


def integrate_by_sampling(
    integrand: Integrand, rng: np.random.Generator, base: np.ndarray, scale: np.ndarray, tolerance: float
) -> LogIntegral:
    """Sample from a scale mixture of Student t densities that is fitted to tempered weights."""
    if integrand.dim > MAX_DIM:
        return LogIntegral()
    count = 1024 * math.ceil(integrand.dim / 8)
    mean, root = base, np.diag(scale)
    for _ in range(_MAX_ADAPTATION_STEPS):
        points, log_weights = _draw_weighted(integrand, rng, mean, root, count)
        if not np.isfinite(log_weights).any():
            root = root / 4
            continue
        weights = _temper_weights(np.where(log_weights < np.inf, log_weights, -np.inf))
        whitened = np.linalg.solve(root, (points - mean).T).T
        shift = weights @ whitened
        centered = whitened - shift
        # The update of a Student t fit, which exists for a density without a variance.
        robust_weights = (
            weights * (_DEGREES_OF_FREEDOM + integrand.dim) / (_DEGREES_OF_FREEDOM + np.sum(centered**2, 1))
        )
        scale_matrix = centered.T * (robust_weights / robust_weights.sum()) @ centered
        update = np.linalg.cholesky(0.9 * scale_matrix + 0.1 * np.eye(integrand.dim))
        mean, root = mean + root @ shift, root @ update
        if np.abs(update - np.eye(integrand.dim)).max() < 0.06 and np.abs(shift).max() < 0.15:
            break

    log_weights = np.zeros((0, 2 * count))
    for _ in range(_MAX_BATCH_COUNT):
        log_weights = np.vstack([log_weights, _draw_weighted(integrand, rng, mean, root, 2 * count)[1]])
        estimate = _summarize_weights(log_weights)
        is_within_budget = 4 * count * integrand.cost < integrand.budget.remaining
        if not (tolerance < estimate.stderr and is_within_budget):
            break
        if estimate.stderr == np.inf and len(log_weights) >= 8:
            break
    return estimate


def _draw_weighted(
    integrand: Integrand, rng: np.random.Generator, mean: np.ndarray, root: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    dim, df = integrand.dim, _DEGREES_OF_FREEDOM
    multipliers = np.repeat(_SCALE_MULTIPLIERS, (count * _MIXTURE_WEIGHTS).astype(int))
    whitened = rng.normal(size=(count, dim)) * (multipliers / np.sqrt(rng.chisquare(df, count) / df))[:, None]
    kernels = (1 + np.sum(whitened**2, 1)[:, None] / _SCALE_MULTIPLIERS**2 / df) ** (-(df + dim) / 2)
    log_constant = math.lgamma((df + dim) / 2) - math.lgamma(df / 2) - dim / 2 * np.log(df * np.pi)
    log_proposal = np.log(kernels @ (_MIXTURE_WEIGHTS / _SCALE_MULTIPLIERS**dim)) + log_constant
    points = mean + whitened @ root.T
    return points, integrand(points) - log_proposal + np.log(np.diag(root)).sum()


def _temper_weights(log_weights: np.ndarray) -> np.ndarray:
    """Return normalised weights, raised to a power at which a tenth of the finite ones are effective."""
    log_weights, min_ess = log_weights - log_weights.max(), 0.1 * np.isfinite(log_weights).sum()
    for power in 0.7 ** np.arange(64):
        weights = np.exp(power * log_weights)
        if weights.sum() ** 2 >= min_ess * (weights @ weights):
            break
    return weights / weights.sum()


def _summarize_weights(log_weights: np.ndarray) -> LogIntegral:
    is_defined = log_weights < np.inf
    log_weights = np.where(is_defined, log_weights, -np.inf)
    if (largest := log_weights.max()) == -np.inf:
        return LogIntegral()
    weights = np.exp(log_weights - largest)
    value, stderr = largest + np.log(weights.mean()), weights.std() / weights.mean() / np.sqrt(weights.size)
    relative_ess = weights.mean() ** 2 / np.mean(weights**2)
    if relative_ess < _MIN_RELATIVE_ESS or weights.sum() < 50:
        # By Markov's inequality, an unbiased estimate exceeds e^10 times its mean with probability e^-10.
        return LogIntegral(value, lower=value - 10)
    # The first draws of a batch come from the fitted scale. Where those are NaN, mass goes uncounted.
    if is_defined[:, : is_defined.shape[1] // 2].mean() < 0.997:
        return LogIntegral(value, lower=value - 5 * stderr)
    return LogIntegral(value, stderr, value - 5 * stderr, value + 5 * stderr + _MISSED_LOG_MASS)
