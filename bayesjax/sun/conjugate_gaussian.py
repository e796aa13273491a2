"""The evidence of a Gaussian regression: a closed form given sigma, and quadrature over sigma."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.special import ndtri

from bayesjax.core.evidence import MAX_ROUNDING
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.result import MethodResult
from bayesjax.numerics import variates
from bayesjax.numerics.control import copy_to_host, get_array_module, is_tracing
from bayesjax.numerics.types import Boolean, NumericArray, Real
from bayesjax.sun.conjugate_quadrature import integrate_peaks
from bayesjax.sun.conjugate_regression import ConjugateRegression
from bayesjax.sun.unknown_scale import ScalePrior

_CUBATURE_PAIR_COUNT = 1024
_KRONECKER_STEPS = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19])
# Relative to the response's sd. The evidence is lost to rounding only far below this.
_MAX_EXACT_RESIDUAL = 1e-10
_evaluate_scale_prior = jax.jit(jax.vmap(ScalePrior.at, (None, 0)))


class _Spectrum(NamedTuple):
    """The SVD of the design times the prior sd, and the prior residual inside and outside its span."""

    singular_values: NumericArray
    right_vectors: NumericArray
    projections: NumericArray
    residual_sum_of_squares: Real
    row_count: int

    def compute_log_marginal(self, sigma: NumericArray) -> NumericArray:
        """Return ``log p(y | sigma)`` for each sigma."""
        xp, variance = get_array_module(), sigma[:, None] ** 2 + self.singular_values**2
        deviance = xp.sum(xp.log(variance) + self.projections**2 / variance, 1)
        if residual_dim := self.row_count - len(self.singular_values):
            deviance += self.residual_sum_of_squares / sigma**2 + 2 * residual_dim * xp.log(sigma)
        return -(deviance + self.row_count * np.log(2 * np.pi)) / 2

    def transform_noise(self, sigma: NumericArray, noise: NumericArray) -> NumericArray:
        """Map each row of standard normal `noise` to the posterior of ``(b - mean) / sd`` given its sigma."""
        variance = sigma[:, None] ** 2 + self.singular_values**2
        mean, shrinkage = self.singular_values * self.projections / variance, sigma[:, None] / variance**0.5
        return noise + (mean + (shrinkage - 1) * (noise @ self.right_vectors.T)) @ self.right_vectors


def solve_gaussian(
    key: Array, regression: ConjugateRegression, draw_count: int
) -> tuple[MethodResult, dict[str, NumericArray]]:
    """Return the estimate, and the parameters of its points: exact draws, then a cubature rule."""
    xp, spectrum, dim = get_array_module(), _decompose(regression), len(regression.prior_mean)
    probabilities, noise = (
        xp.concatenate(parts)
        for parts in zip(_sample_noise(key, draw_count, dim), _build_cubature(dim), strict=True)
    )
    error: Real
    has_converged: Boolean
    if regression.sigma_prior is None:
        sigma, error, has_converged = xp.full(len(noise), regression.sigma), 0.0, np.True_
        log_z, median_sigma = spectrum.compute_log_marginal(sigma[:1])[0], regression.sigma
    else:
        quadrature = integrate_peaks(
            functools.partial(_compute_log_integrand, spectrum, ScalePrior(regression.sigma_prior, "sigma"))
        )
        log_z, error, has_converged = quadrature.log_integral, quadrature.error, quadrature.has_converged
        sigma = quadrature.compute_quantiles(probabilities)
        median_sigma = quadrature.compute_quantiles(xp.asarray(0.5))

    # Residuals are differences of the response, so they carry its rounding error.
    response_error = np.finfo(spectrum.projections.dtype).eps * xp.max(xp.abs(regression.response))
    rounding_error = spectrum.row_count**0.5 * response_error / median_sigma
    status = get_first_failure(
        (rounding_error > MAX_ROUNDING, Status.ROUNDING), (~has_converged, Status.NOT_CONVERGED)
    )
    coefficients = regression.prior_mean + regression.prior_sd * spectrum.transform_noise(sigma, noise)
    result = MethodResult(
        log_z,
        xp.hypot(error, rounding_error),
        status,
        log_weights=np.where(np.arange(len(noise)) < draw_count, -np.inf, 0.0),
        draw_ess=draw_count,
        is_exact=np.True_,
    )
    return result, {"beta": regression.compute_beta(coefficients), "sigma": sigma}


def check_residual(regression: ConjugateRegression) -> None:
    """Raise ValueError if sigma is unknown and the design fits the response exactly."""
    design, response = regression.design * regression.prior_sd, regression.response
    coefficients, _, rank, _ = np.linalg.lstsq(design, response)
    tolerance = _MAX_EXACT_RESIDUAL * response.std() + 8 * np.spacing(np.abs(response).max())
    is_exact_fit = rank < len(response) and np.abs(response - design @ coefficients).max() <= tolerance
    if regression.sigma_prior is not None and is_exact_fit:
        cause = "is constant" if np.ptp(response) == 0 else "is an exact linear function of the predictors"
        raise ValueError(
            f"the response {regression.response_name!r} {cause}: with a perfect fit the evidence diverges "
            "as sigma goes to 0. Remove any predictor derived from the response, or fix "
            "prior={'sigma': value}"
        )


def _decompose(regression: ConjugateRegression) -> _Spectrum:
    xp, design = get_array_module(), regression.design
    residual = regression.response - design @ regression.prior_mean
    left, singular_values, right = xp.linalg.svd(design * regression.prior_sd, full_matrices=False)
    projections = residual @ left
    return _Spectrum(
        singular_values, right, projections, xp.sum((residual - left @ projections) ** 2), len(design)
    )


def _compute_log_integrand(
    spectrum: _Spectrum, prior: ScalePrior, nodes: NumericArray
) -> tuple[NumericArray, NumericArray]:
    sigma, log_prior = copy_to_host(_evaluate_scale_prior(prior, nodes))
    return log_prior + spectrum.compute_log_marginal(sigma), sigma


def _sample_noise(key: Array, count: int, dim: int) -> tuple[NumericArray, NumericArray]:
    """Return independent uniform numbers for sigma, and normal vectors for the coefficients."""
    if is_tracing():
        sigma_key, coefficient_key = variates.split(key)
        return variates.uniform(sigma_key, count), variates.normal(coefficient_key, count, dim)
    generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    return generator.random(count), generator.normal(size=(count, dim))


@functools.lru_cache(maxsize=8)
def _build_cubature(dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Like `_sample_noise`, with fixed points of equal weight that give the gradient of log Z.

    Given sigma, the derivative of the log density is quadratic in the coefficients, so the normal vectors are
    antithetic pairs with an exact covariance. Kronecker sequences keep the higher moments accurate too.
    """
    indices, steps = np.arange(_CUBATURE_PAIR_COUNT), _KRONECKER_STEPS[:dim]
    probabilities = (indices + 0.5) / len(indices)
    sort_keys = np.random.default_rng(0).random((len(indices), dim))
    sort_keys[:, : len(steps)] = np.outer(indices, steps) % 1
    noise = np.empty_like(sort_keys)
    np.put_along_axis(noise, sort_keys.argsort(0), ndtri(probabilities)[:, None], 0)
    if dim <= len(indices):
        noise = np.linalg.qr(noise)[0] * len(indices) ** 0.5
    return np.tile(probabilities, 2), np.vstack([noise, -noise])
