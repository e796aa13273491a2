"""From a method's result to the `Evidence` that users get: final status, draws and gradient."""

import dataclasses

import jax
import numpy as np
from jax import Array

from bayesjax.core.containers import get_draw_labels
from bayesjax.core.draws import Draws
from bayesjax.core.evidence import Evidence
from bayesjax.core.model import Model
from bayesjax.core.status import Status, check_finite_start, get_first_failure
from bayesjax.engine.result import MethodResult, cast_dtypes, resize_points
from bayesjax.engine.state import DEFAULT_DRAW_COUNT
from bayesjax.estimators.gradient_rule import compute_gradient_term
from bayesjax.estimators.prior_normalization import divide_by_prior_mass
from bayesjax.numerics.control import call_without_gradient, copy_to_host, get_array_module, is_tracing
from bayesjax.numerics.types import Boolean, NumericArray, Real
from bayesjax.numerics.weights import resample_low_discrepancy


def summarize_result(result: MethodResult, method: str, is_invalid_input: Boolean, tol: Real) -> Evidence:
    """Return the estimate with its final status and diagnostics."""
    status = get_first_failure(
        (is_invalid_input, Status.INVALID_INPUT),
        (~result.is_ok, result.status),
        (result.stderr > tol, Status.IMPRECISE),
    )
    diagnostics = {
        "efficiency": result.relative_ess,
        "pareto_k": result.pareto_k,
        "evaluations": result.evaluations,
    }
    return Evidence.of(result.log_z, result.stderr, status, method, diagnostics=diagnostics)


def build_evidence(
    key: Array,
    model: Model,
    result: MethodResult,
    method: str,
    is_invalid_input: Boolean,
    *,
    tol: Real = np.inf,
    given_draws: object = None,
    draw_count: int = DEFAULT_DRAW_COUNT,
) -> Evidence:
    """`summarize_result`, with posterior draws and the gradient rule. `given_draws` lend their labels."""
    result = copy_to_host(cast_dtypes(result))
    check_finite_start(result.status)
    evidence = call_without_gradient(
        _add_draws, model, result, is_invalid_input, tol, method=method, draw_count=draw_count
    )
    if evidence.draws is not None:
        values = {name: evidence.draws[name] for name in model.params}
        draws = dataclasses.replace(evidence.draws, values=values, labels=get_draw_labels(model, given_draws))
        evidence = dataclasses.replace(
            evidence, draws=draws, log_ratios=None if is_tracing() else result.log_ratios
        )
    else:
        result = resize_points(result, 1, model.dim)
    return attach_model(evidence, model, result.points, result.log_weights, key=key, tol=tol)


def _add_draws(
    model: Model, result: MethodResult, is_invalid_input: Boolean, tol: Real, *, method: str, draw_count: int
) -> Evidence:
    xp, result = get_array_module(), copy_to_host(result)
    evidence = summarize_result(result, method, is_invalid_input, tol)
    if not len(result.points):
        return evidence
    indices, ess = resample_low_discrepancy(result.log_weights, draw_count)
    is_weighted = xp.isnan(result.draw_ess)
    indices = xp.where(is_weighted, indices, np.arange(draw_count) % len(result.points))
    values = constrain_chains(model, result.points[indices][None])
    ess = xp.minimum(xp.where(is_weighted, ess, result.draw_ess), draw_count)
    return dataclasses.replace(
        evidence, draws=Draws(values, ess, exact=result.is_exact, status=evidence.status)
    )


def attach_model(
    result: Evidence,
    model: Model,
    points: NumericArray,
    log_weights: NumericArray,
    *,
    key: Array | None = None,
    tol: Real = np.inf,
) -> Evidence:
    """Record the improper priors, and make ``d log Z`` the posterior mean of ``d log p(y, theta)``.

    Reweighting fixed posterior points gives every higher derivative too. The value is untouched, and where
    nothing is differentiated the compiler removes the extra evaluations. With `model.normalize_prior` the
    result is then divided by the prior's mass, which `key` and `tol` are for.
    """
    result = dataclasses.replace(
        result, improper=model.improper, improper_sizes=model.improper_sizes, observations=model.observations
    )
    if is_tracing():
        result, points, log_weights = jax.lax.stop_gradient((result, points, log_weights))
        gradient_term = compute_gradient_term(model, points, log_weights)
        result = dataclasses.replace(result, raw_log_z=result.raw_log_z + gradient_term)
    return divide_by_prior_mass(result, key, model, tol)


@jax.jit
def constrain_chains(model: Model, points: Array) -> dict[str, Array]:
    """The parameters for unconstrained points of shape ``(chain, draw, dim)``."""
    return jax.vmap(jax.vmap(model.constrain))(points)
