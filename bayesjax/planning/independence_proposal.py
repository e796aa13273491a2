"""The fit and validation of a proposal for the independence steps of Metropolis chains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.boundary import unwrap_entry_point
from bayesjax.core.model import Model
from bayesjax.core.prior_scan import check_model
from bayesjax.core.proposal import Proposal, check_proposal
from bayesjax.core.status import Status, check_finite_start, get_first_failure
from bayesjax.engine.adaptive_sampling import SamplingSettings, choose_iteration_size, sample_to_tolerance
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.engine.runner import run_plan, summarize_run
from bayesjax.engine.state import PlanState
from bayesjax.engine.stopping import make_criteria
from bayesjax.estimators.general_methods import select_general_methods
from bayesjax.estimators.staging import get_concrete_state
from bayesjax.numerics.control import get_array_module, is_concrete
from bayesjax.numerics.types import NumericArray
from bayesjax.numerics.weights import normalize, resample_low_discrepancy
from bayesjax.planning.method_selection import get_named_methods
from bayesjax.proposals.gaussian import StudentT
from bayesjax.proposals.moments import choose_component_count, fit_defensive_mixture, fit_gaussian
from bayesjax.variational.fits import fit

_POOL_SIZE = 256
_PILOT_TOL = 0.05
# A hierarchical fit covers every funnel's neck, so its weights need not meet the strict limit.
_MAX_HIERARCHICAL_PARETO_K = 0.7


class IndependenceProposalFit(NamedTuple):
    """A proposal, and a pilot estimate to check a chain against. The pilot's points are posterior draws."""

    proposal: Proposal
    pilot: MethodResult


def fit_independence_proposal(
    key: Array, model: Model, proposal: Proposal | None = None
) -> IndependenceProposalFit:
    """Validate `proposal`, or fit one that suits the method which `evidence` would use.

    A chain cannot detect mass that its proposal seldom reaches, so the proposal must pass the checks of
    importance sampling, and the pilot's status applies to the chain too. In a trace, the pilot of a concrete
    model runs at trace time. With traced data no pilot can determine the proposal's pytree structure, so
    only the fit at the modes is available.
    """
    prior_scan = check_model(key, model)
    constant_model = model if is_concrete(model) else jax.lax.stop_gradient(model)
    state = PlanState.create(key, constant_model, make_criteria(model, _PILOT_TOL, None), prior_scan)
    if proposal is not None:
        proposal = jax.lax.stop_gradient(check_proposal(proposal, model.dim))
        pilot = _run_importance_sampling(state, proposal)
    elif (concrete_state := get_concrete_state(state)) is None:
        state = run_plan(get_named_methods("importance_sampling"), state)
        proposal, pilot = state.proposal, summarize_run(state).best
    else:
        with jax.core.eval_context():
            proposal, pilot = _fit_by_plan(concrete_state)
    check_finite_start(pilot.status)

    indices = resample_low_discrepancy(pilot.log_weights, _POOL_SIZE)[0]
    status = get_first_failure((prior_scan.improper.any(), Status.INVALID_INPUT), (True, pilot.status))
    points = get_array_module().asarray(pilot.points)[indices]
    pilot = MethodResult(pilot.log_z, pilot.stderr, status, points=points, log_weights=np.zeros(_POOL_SIZE))
    assert proposal is not None
    return IndependenceProposalFit(proposal, cast_dtypes(pilot))


def propose_random_walk(pool: Array, point: NumericArray, uniforms: Array) -> Array:
    """Return a symmetric step: the difference of two rows of `pool`, times a log-uniform factor below 1."""
    first, second = pool[(uniforms[:2] * len(pool)).astype(int)]
    return jnp.exp(-4 * uniforms[2]) * (first - second) + point


def _fit_by_plan(initial: PlanState) -> tuple[Proposal | None, MethodResult]:
    state = run_plan(select_general_methods(initial.structure), initial)
    pilot, best_index, attempts, _ = summarize_run(state)
    method = attempts[best_index].method
    if method == "importance_sampling":
        return state.proposal, pilot
    if method == "hierarchical" and pilot.is_ok:
        proposal = unwrap_entry_point(fit)(state.key, state.model, "hierarchical").proposal
    else:
        proposal = _fit_to_points(pilot.points, pilot.log_weights)
    if not pilot.is_ok:
        return proposal, pilot
    trial = _run_importance_sampling(initial, proposal, min_draw_count=2**15)
    has_mild_tail = trial.status == Status.HEAVY_TAILS and trial.pareto_k < _MAX_HIERARCHICAL_PARETO_K
    is_exempt = method == "hierarchical" and has_mild_tail
    return proposal, pilot if is_exempt else pilot._replace(status=trial.status)


def _run_importance_sampling(state: PlanState, proposal: Proposal, min_draw_count: int = 0) -> MethodResult:
    settings = SamplingSettings(min_relative_ess=1e-3, min_draw_count=min_draw_count)
    size = choose_iteration_size(state.model)
    return sample_to_tolerance(state.key, state.model, proposal, state.criteria, size, settings)


@jax.jit
def _fit_to_points(points: Array, log_weights: Array) -> Proposal:
    log_weights = jnp.where(log_weights < jnp.inf, log_weights, -jnp.inf)
    gaussian = fit_gaussian(points, normalize(log_weights))
    count = choose_component_count(*points.shape)
    return fit_defensive_mixture(points, log_weights, StudentT(gaussian.mean, gaussian.scale, 5), count)
