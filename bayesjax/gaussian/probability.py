"""The log probability that a Gaussian vector lies in a box."""

import jax
import jax.numpy as jnp
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import check_count, check_key, check_positive
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.result import MethodResult
from bayesjax.gaussian import bivariate
from bayesjax.gaussian.box import Box, UserArray, build_box
from bayesjax.gaussian.integration import integrate_best
from bayesjax.gaussian.results import (
    IntegrationMethod,
    SelectedResult,
    add_rounding_error,
    build_deterministic_result,
)
from bayesjax.gaussian.selection import Candidate
from bayesjax.gaussian.sequential import build_twisted_sampler
from bayesjax.gaussian.tilting import build_tilted_sampler
from bayesjax.gaussian.union import prefer_complement
from bayesjax.numerics import truncated_normal
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.types import Real

DEFAULT_TOL = 0.003
# Tilting is better where a few strong factors make EP's sites too narrow.
_CANDIDATES = (
    Candidate(IntegrationMethod.TWISTED, build_twisted_sampler),
    Candidate(IntegrationMethod.TILTING, build_tilted_sampler),
)


@entry_point
def log_probability(
    key: Array,
    mean: UserArray,
    cov: UserArray,
    lower: UserArray = None,
    upper: UserArray = None,
    *,
    tol: float = DEFAULT_TOL,
    max_draws: int | None = None,
) -> Evidence:
    """``log P(lower < x < upper)`` for ``x ~ N(mean, cov)``, with its standard error.

    One and two dimensions are deterministic. In more, the coordinates are drawn one at a time from scrambled
    Sobol points, guided by expectation propagation. Where P is near 1, the complement is sampled instead, so
    that ``-expm1(log_z)`` has a small relative error. It runs under jit and vmap, and `log_z` is
    differentiable in `mean`, `cov` and both bounds. Series, frames and dicts are aligned by label.

    Args:
        key: A JAX key.
        mean: A scalar, or a vector of length d.
        cov: A positive definite (d, d) matrix, with d at most 5,000.
        lower: A scalar or vector; None or ``-inf`` means no bound.
        upper: Likewise.
        tol: The standard error to reach, which is the relative error of the probability.
        max_draws: The limit on draws past the first few thousand; by default, about 20 s of work.

    Reference: Genz (1992), Numerical computation of multivariate normal probabilities, JCGS 1.

    Examples:
        >>> cov = [[1.0, 0.5], [0.5, 1.0]]
        >>> result = bj.gaussian.log_probability(jax.random.key(0), 0.0, cov, lower=0.0)
        >>> round(float(np.exp(result.log_z)), 9)
        0.333333333
    """
    tol, max_draws = check_stopping_arguments(key, tol, max_draws)
    box, lower, upper = build_box(mean, cov, lower, upper)
    result, method = integrate_box(key, box, tol, max_draws)

    xp = get_array_module()
    is_empty = xp.any(lower == upper)
    result = result._replace(
        log_z=xp.where(is_empty, -xp.inf, result.log_z),
        stderr=xp.where(is_empty, 0, result.stderr),
        status=get_first_failure(
            (~xp.all(lower <= upper), Status.INVALID_INPUT), (is_empty, Status.OK), (True, result.status)
        ),
    )
    return SelectedResult(result, method).to_evidence()


def check_stopping_arguments(key: Array, tol: Real, max_draws: int | None) -> tuple[float, int | None]:
    """Check the arguments that every integral takes."""
    check_key(key)
    return check_positive(tol, "tol"), None if max_draws is None else check_count(max_draws, "max_draws")


def integrate_box(key: Array, box: Box, tol: Real, max_draws: int | None) -> SelectedResult:
    """`log_probability` for a checked box."""
    if box.dim <= 2:
        method = IntegrationMethod.CLOSED_FORM if box.dim == 1 else IntegrationMethod.QUADRATURE
        return SelectedResult(_integrate_deterministically(box), method)
    return prefer_complement(
        key, box, tol, max_draws, lambda: integrate_best(key, box, _CANDIDATES, tol, max_draws)
    )


@jax.jit
def _integrate_deterministically(box: Box) -> MethodResult:
    if box.dim == 1:
        log_z = truncated_normal.log_mass(box.lower, box.upper, box.width)[0]
        return add_rounding_error(build_deterministic_result(log_z), jnp.where(jnp.isnan(log_z), log_z, 0))
    log_z, error = bivariate.log_probability(box)
    eps, rho = jnp.finfo(log_z.dtype).eps, box.correlation[0, 1]
    # Near 1 the error is relative to 1 - P.
    magnitude = jnp.abs(log_z)
    rounding = eps * jnp.minimum(1 + magnitude, 100 * magnitude) / jnp.sqrt(1 - rho**2)
    return add_rounding_error(build_deterministic_result(log_z), jnp.hypot(error, rounding))
