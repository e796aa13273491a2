"""The normalising constant of the prior, for a model with `normalize_prior`."""

import dataclasses

import jax
import numpy as np
from jax import Array

from bayesjax.core.evidence import Evidence
from bayesjax.core.model import Model
from bayesjax.core.prior_mass import needs_normalization
from bayesjax.core.prior_program import remove_likelihood
from bayesjax.core.prior_scan import check_model, compute_prior_mass
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.state import PlanState
from bayesjax.engine.stopping import DEFAULT_TOL, make_criteria
from bayesjax.estimators.gradient_rule import compute_gradient_term
from bayesjax.numerics.control import get_array_module, is_concrete, is_tracing
from bayesjax.numerics.types import Real
lazy from bayesjax.estimators.general_methods import select_general_methods
lazy from bayesjax.estimators.staging import run_methods

# The error of the mass may take this fraction of tol, which adds 2% to the total error.
_TOLERANCE_FRACTION = 0.2
_STREAM_INDEX = 7919
# These average the likelihood alone, so the mass is missing only from their gradient.
_PRIOR_AVERAGES = ("prior_monte_carlo", "harmonic_mean")


def estimate_log_prior_mass(key: Array, model: Model, tol: Real) -> Evidence:
    """Estimate the log mass of the prior to the standard error `tol`, with its gradient in a trace.

    The cached quadrature serves where it is precise enough. Otherwise the mass is the evidence of the model
    with likelihood 1.
    """
    log_mass = compute_prior_mass(model).log_mass
    is_precise = log_mass.upper - log_mass.lower <= 8 * (tol if is_concrete(tol) else DEFAULT_TOL / 5)
    if is_precise or (model.improper and log_mass.stderr < np.inf):
        return Evidence.of(log_mass.value, log_mass.stderr, int(Status.OK), "quadrature")
    if model.improper:
        if is_tracing():
            return Evidence.of(np.nan, np.nan, int(Status.INVALID_INPUT), "quadrature")
        raise ValueError(
            f"normalize_prior=True needs a finite mass to divide by, but improper={model.improper} leaves "
            "none: it must name real or positive parameters with a flat or power prior, and not all of them"
        )
    sampled = _integrate_prior(jax.random.fold_in(key, _STREAM_INDEX), model, tol)
    if (
        not is_tracing()
        and log_mass.stderr < np.inf
        and not (sampled.reliable and sampled.stderr < log_mass.stderr)
    ):
        return Evidence.of(log_mass.value, log_mass.stderr, int(Status.OK), "quadrature")
    return sampled


def _integrate_prior(key: Array, model: Model, tol: Real) -> Evidence:
    model = remove_likelihood(model)
    vars(model).update(normalize_prior=False, prior_is_normalized=True)
    state = PlanState.create(key, model, make_criteria(model, tol, None), check_model(key, model))
    result = run_methods(state, select_general_methods(state.structure)).best
    log_mass = result.log_z + (
        compute_gradient_term(model, result.points, result.log_weights) if is_tracing() else 0
    )
    return Evidence.of(
        log_mass, result.stderr, result.fail_if(result.stderr > tol, Status.IMPRECISE).status, "auto"
    )


def divide_by_prior_mass(result: Evidence, key: Array | None, model: Model, tol: Real) -> Evidence:
    """Subtract the prior's log mass from `result` and add its error, if `model.normalize_prior` is set.

    Args:
        result: The evidence under the unnormalised prior.
        key: A PRNG key. None selects a fixed one.
        model: The model.
        tol: The standard error that the total should not exceed; infinite if there is no target.
    """
    is_divided = result.methods[0] in _PRIOR_AVERAGES
    if not needs_normalization(model) or (is_divided and not is_tracing()):
        return result
    xp, target = get_array_module(), tol if not is_concrete(tol) or tol < np.inf else DEFAULT_TOL
    mass = estimate_log_prior_mass(
        jax.random.key(0) if key is None else key, model, _TOLERANCE_FRACTION * target
    )
    log_mass = mass.raw_log_z - jax.lax.stop_gradient(mass.raw_log_z) if is_divided else mass.raw_log_z
    stderr = result.stderr if is_divided else xp.hypot(result.stderr, mass.stderr)
    status = get_first_failure(
        (result.status == int(Status.INVALID_INPUT), result.status),
        (~mass.reliable, mass.status),
        (result.status != int(Status.OK), result.status),
        (stderr > tol, Status.IMPRECISE),
    )
    diagnostics = result.diagnostics | {"log_prior_mass": log_mass}
    return dataclasses.replace(
        result, raw_log_z=result.raw_log_z - log_mass, stderr=stderr, status=status, diagnostics=diagnostics
    )
