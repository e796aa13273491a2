"""The evidence of a probit, tobit or multinomial probit regression, from its skew-normal posterior."""

from typing import cast

import jax
import numpy as np
from jax import Array

from bayesjax.core.boundary import unwrap_entry_point
from bayesjax.core.status import Status
from bayesjax.engine.result import MethodResult
from bayesjax.gaussian.weighted import sample_weighted
from bayesjax.numerics.control import copy_to_host, get_array_module
from bayesjax.numerics.types import NumericArray, Real
from bayesjax.numerics.weights import compute_ess
from bayesjax.sun.conjugate_regression import ConjugateRegression
from bayesjax.sun.implicit_normal import Normal
from bayesjax.sun.importance import CoefficientSampler
from bayesjax.sun.posterior import Posterior
from bayesjax.sun.priors import normal
from bayesjax.sun.regressions import multinomial_probit, probit, tobit

_WEIGHTED_POINT_COUNT = 4096
_MIN_RELATIVE_ESS = 1 / 16
# Importance weights have a high relative ESS in few dimensions, and in more if there are many rows for each.
_MAX_WEIGHTED_DIM, _MAX_TALL_WEIGHTED_DIM, _MIN_ROWS_PER_COEFFICIENT = 16, 128, 8
# With more latent variables, a tall posterior has no exact draws.
_MAX_EXACT_LATENT_DIM = 150


def build_posterior(family: str, regression: ConjugateRegression) -> Posterior:
    """Return the posterior of ``b / scale``, flattened. The scaling keeps its matrices well conditioned."""
    xp, scale = get_array_module(), _get_scale(regression)
    design, response = regression.design * scale, regression.response
    mean, sd = (regression.prior_mean / scale).ravel(), (regression.prior_sd / scale).ravel()
    if family == "probit":
        return probit(design, response, prior=normal(mean, sd))
    if family == "tobit":
        limits = {"lower": regression.lower, "upper": regression.upper}
        return tobit(design, response, regression.sigma, prior=normal(mean, sd), **limits)
    class_count = len(regression.prior_mean) + 1
    correlation = np.eye(len(sd)) + xp.kron(
        1 - np.eye(class_count - 1), xp.diag(regression.class_correlation)
    )
    prior = normal(mean, cov=correlation * xp.outer(sd, sd))
    # The base class is the last one in `multinomial_probit`.
    return multinomial_probit(design, (response - 1) % class_count, prior=prior, num_classes=class_count)


def solve_latent(
    key: Array, regression: ConjugateRegression, posterior: Posterior, tol: Real, draw_count: int
) -> tuple[MethodResult, dict[str, NumericArray]]:
    """Return the estimate, and the parameters of its points: any draws, then any weighted Sobol points.

    The weighted points give a more accurate gradient than draws, and replace the draws of a failed sampler.
    """
    xp = get_array_module()
    evidence = copy_to_host(unwrap_entry_point(Posterior.evidence)(posterior, key, tol=cast(float, tol)))
    result = MethodResult(evidence.raw_log_z, evidence.stderr, evidence.status)
    is_tall = posterior.latent_dim > _MIN_ROWS_PER_COEFFICIENT * posterior.dim
    max_weighted_dim = _MAX_TALL_WEIGHTED_DIM if is_tall else _MAX_WEIGHTED_DIM
    has_weights = posterior.factor.has_rule and posterior.dim <= max_weighted_dim
    points, log_weights = [], []

    if not (has_weights and is_tall and posterior.latent_dim > _MAX_EXACT_LATENT_DIM):
        draws = copy_to_host(unwrap_entry_point(Posterior.sample)(posterior, key, draw_count))
        result = result._replace(draw_ess=xp.where(draws.reliable, draws.ess, np.nan), is_exact=draws.exact)
        points.append(draws.values)
        log_weights.append(np.full(draw_count, -np.inf if has_weights else 0.0))
        if not has_weights:
            result = result.fail_if(~draws.reliable, draws.status)
    if has_weights:
        point_count = max(_WEIGHTED_POINT_COUNT, 2 << (draw_count - 1).bit_length())
        sampler = CoefficientSampler.of(posterior.factor.whitened(posterior.base))
        values, log_ratios, ess = copy_to_host(_sample_weighted(key, sampler, posterior.base, point_count))
        result = result.fail_if(~(ess >= _MIN_RELATIVE_ESS * point_count), Status.POOR_OVERLAP)
        points.append(values)
        log_weights.append(log_ratios)

    coefficients = xp.concatenate(points).reshape(-1, *regression.prior_mean.shape) * _get_scale(regression)
    result = result._replace(log_weights=xp.concatenate(log_weights))
    return result, {"beta": regression.compute_beta(coefficients)}


def _get_scale(regression: ConjugateRegression) -> NumericArray:
    return get_array_module().atleast_2d(regression.prior_sd)[0]


@jax.jit(static_argnums=3)
def _sample_weighted(
    key: Array, sampler: CoefficientSampler, base: Normal, point_count: int
) -> tuple[Array, Array, Array]:
    """Return coefficients, their log weights, and the effective sample size."""
    noise, log_weights = sample_weighted(key, sampler, point_count)
    return base.mean + base.root.unwhiten(noise), log_weights, compute_ess(log_weights)
