"""Importance sampling on randomised Sobol points."""

import jax
import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import check_count
from bayesjax.core.model import Model
from bayesjax.core.modes import Modes
from bayesjax.core.prior_scan import check_model
from bayesjax.core.proposal import Proposal, check_proposal
from bayesjax.core.status import Status
from bayesjax.engine.adaptive_sampling import (
    TOLERANCE_FRACTION,
    SamplingSettings,
    add_tail_mass_error,
    choose_iteration_size,
    sample_to_tolerance,
)
from bayesjax.engine.result import MethodResult, resize_points
from bayesjax.engine.runner import compute_plan_result
from bayesjax.engine.state import PlanState
from bayesjax.engine.stopping import StoppingCriteria, make_criteria
from bayesjax.estimators.evidence_builder import build_evidence
from bayesjax.estimators.mode_importance import ModeImportanceSampling
from bayesjax.estimators.searches import ModeSearch
from bayesjax.numerics.control import call_without_gradient, copy_to_host
from bayesjax.search.mode_search import check_mode_search, find_modes_if_possible

_MIN_RELATIVE_ESS, _MIN_GIVEN_RELATIVE_ESS = 0.01, 0.001
_MODE_CHECK_POINT_COUNT = 256


@entry_point
def importance_sampling(
    key: Array,
    model: Model,
    proposal: Proposal | None = None,
    *,
    tol: float = 0.01,
    num_draws: int | None = None,
    max_evaluations: float | None = None,
) -> Evidence:
    """Estimate the evidence as ``Z = E_q[p(y, theta) / q(theta)]``, on antithetic, scrambled Sobol points.

    The error comes from 32 independent scrambles. The status reports a Pareto tail of the weights with
    infinite variance, too few effective draws, and modes that the proposal misses.

    Args:
        key: A PRNG key.
        model: The model.
        proposal: Any `Proposal`. By default, heavy-tailed fits at the modes.
        tol: The standard error to reach.
        num_draws: Use about this many draws instead of running to `tol`.
        max_evaluations: The budget; see `evidence`.

    References: Owen (1997), Scrambled net variance for integrals of smooth functions, Annals of Statistics
    25; Vehtari, Simpson, Gelman, Yao and Gabry (2024), Pareto smoothed importance sampling, JMLR 25.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> proposal = bj.variational.StudentT(np.zeros(2), np.eye(2))
        >>> round(float(bj.importance_sampling(jax.random.key(0), model, proposal).log_z), 2)
        1.84
    """
    prior_scan = check_model(key, model)
    criteria, size, draw_count = (
        make_criteria(model, tol, max_evaluations),
        choose_iteration_size(model),
        None,
    )
    if num_draws is not None:
        size = min(size, -(-check_count(num_draws, "num_draws", 128) // 64) * 64)
        # The tolerance is then met only once the draws are made.
        criteria, draw_count = StoppingCriteria(np.inf, np.inf), num_draws
    state = PlanState.create(key, model, criteria, prior_scan)
    if proposal is None:
        check_mode_search(model)
        sampler = ModeImportanceSampling(
            iteration_size=size, min_relative_ess=_MIN_RELATIVE_ESS, min_draw_count=draw_count or 0
        )
        result = call_without_gradient(compute_plan_result, state, methods=(ModeSearch(), sampler)).best
    else:
        proposal = check_proposal(proposal, model.dim)
        result = call_without_gradient(_sample, state, proposal, size=size, min_draw_count=draw_count or 0)
    return build_evidence(
        key, model, result, "importance_sampling", prior_scan.improper.any(), tol=criteria.tol
    )


def _sample(state: PlanState, proposal: Proposal, *, size: int, min_draw_count: int) -> MethodResult:
    key, model, tol = state.key, state.model, state.criteria.tol * TOLERANCE_FRACTION
    settings = SamplingSettings(min_relative_ess=_MIN_GIVEN_RELATIVE_ESS, min_draw_count=min_draw_count)
    result = sample_to_tolerance(key, model, proposal, state.criteria._replace(tol=tol), size, settings)
    result = add_tail_mass_error(key, model, proposal, result, 0.0 if min_draw_count else tol)
    modes = find_modes_if_possible(key, model, state.get_prior_scan())
    return copy_to_host(result if modes is None else _check_modes(model, modes, result))


@jax.jit
def _check_modes(model: Model, modes: Modes, result: MethodResult) -> MethodResult:
    points = resize_points(result, min(len(result.points) // 2, _MODE_CHECK_POINT_COUNT), model.dim).points
    is_missed = modes.is_missed_by(points, model.log_densities(points), result.log_z)
    return result.fail_if(is_missed, Status.MISSED_MASS).add_evaluations(modes.evaluations + len(points))
