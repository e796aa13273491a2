"""The stages of a batch. Each runs a plan on many data sets at once, and passes its failures to the next."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from bayesjax.batch.records import TEST_POINT_COUNT, Action, Record, StageResult
from bayesjax.core.model import Model
from bayesjax.core.prior_scan import scan_prior
from bayesjax.core.status import Status
from bayesjax.engine.adaptive_sampling import choose_iteration_size
from bayesjax.engine.method import Method, Plan
from bayesjax.engine.result import resize_points
from bayesjax.engine.runner import run_plan, summarize_run
from bayesjax.engine.state import PlanState
from bayesjax.engine.stopping import StoppingCriteria
from bayesjax.estimators import third_order
from bayesjax.estimators.evidence_builder import summarize_result
from bayesjax.estimators.general_methods import select_general_methods
from bayesjax.estimators.mode_importance import MAX_SMALL_DIM, Fit, ModeImportanceSampling
from bayesjax.estimators.searches import ModeSearch, StructureDetection
from bayesjax.estimators.tempered_smc import choose_population_size
from bayesjax.numerics.control import get_array_module, is_tracing
from bayesjax.numerics.types import NumericArray, Real
from bayesjax.planning.method_selection import get_omitted_methods, get_plan_methods
from bayesjax.planning.plans import build_plan_from_pilot
from bayesjax.search.mode_search import SearchOptions

_REFINED_ITERATION_SIZE = 2048
_PILOT_TOL = 0.05
_BRIEF_SEARCH = ModeSearch(SearchOptions(is_thorough=False, assume_unimodal=True))
# Each uses a whole CPU for one data set, and takes long to compile under vmap.
_EXPENSIVE_METHODS = ("nested_laplace", "annealed", "smc", "smc_restart")


class Stage(NamedTuple):
    """A plan that runs on blocks of data sets.

    Attributes:
        plan: Its methods, all traceable.
        point_count: The most points at which they evaluate the density at a time.
        ends_early: Whether a result of one iteration is final unless it is IMPRECISE or HEAVY_TAILS.
    """

    plan: Plan
    point_count: int
    ends_early: bool = False


class Schedule(NamedTuple):
    """The stages, and the plan for the data sets that they fail, which run one at a time."""

    stages: tuple[Stage, ...]
    unbatched_plan: Plan | None


def schedule_plan(plan: Plan, pilot: PlanState) -> Schedule:
    """Return the schedule that runs exactly a user's `plan`. `pilot` has its structure, and is not run."""
    plan = Plan(get_plan_methods(plan), plan.structure)
    is_traceable = all(method.is_traceable for method in plan if method.is_applicable(pilot.structure))
    if is_traceable and pilot.model.differentiable:
        return Schedule((_make_stage(plan, pilot.model),), None)
    return Schedule((), plan)


def choose_stages(pilot: PlanState) -> tuple[Stage, ...]:
    """Return the stages for data sets like that of `pilot`, from a run on it."""
    model, criteria = pilot.model, pilot.criteria
    if not model.differentiable:
        return ()
    pilot = dataclasses.replace(pilot, criteria=criteria._replace(tol=max(criteria.tol, _PILOT_TOL)))
    candidates = select_general_methods(pilot.structure)
    if jax.default_backend() == "cpu":
        candidates = tuple(method for method in candidates if method.name not in _EXPENSIVE_METHODS)
    if model.dim <= MAX_SMALL_DIM and (stages := _choose_unimodal_stages(pilot, candidates)):
        return stages
    plan, status = build_plan_from_pilot(pilot, candidates)
    # In many dimensions, the dense search and its sampling use a whole device for one data set.
    is_dense = model.dim > MAX_SMALL_DIM and plan.names[-1] == "importance_sampling"
    if status != Status.OK or (is_dense and "hierarchical" not in plan.names):
        return ()
    return (_make_stage(plan, model),)


def has_only_density_methods(plan: Plan) -> bool:
    """Whether all methods are built-in estimators, which use the data only through the density."""
    return all(type(method).__module__.startswith("bayesjax.estimators.") for method in plan)


def run_data_set(
    plan: Plan,
    key: jax.Array,
    model: Model,
    criteria: StoppingCriteria,
    earlier_evaluations: Real,
    method_names: tuple[str, ...],
) -> StageResult[NumericArray]:
    """Run `plan` on one data set, eagerly or in a trace, after `earlier_evaluations` of its budget."""
    xp, prior_scan = get_array_module(), scan_prior(model)
    state = PlanState.create(key, model, criteria, prior_scan, plan.structure)
    omitted = get_omitted_methods(plan, state.structure)
    state = dataclasses.replace(state, evaluations=earlier_evaluations)
    if is_tracing() or not prior_scan.improper.any():
        state = run_plan(plan.methods, state)
    best, best_index, attempts, is_invalid_input = summarize_run(state, omitted)
    result = summarize_result(best, "", is_invalid_input, criteria.tol)
    method = xp.asarray([method_names.index(attempt.method) for attempt in attempts] or [0])[best_index]
    record = Record(result.raw_log_z, result.stderr, result.status, method, **result.diagnostics)

    is_final = (best.is_ok & state.reconciliation.has_answer) | (best.status == int(Status.ROUNDING))
    # The next stage would repeat a failed search.
    is_search_ok = state.modes is None or state.modes.status == int(Status.OK)
    failure_action = xp.where(is_search_ok, int(Action.RUN_NEXT_STAGE), int(Action.RUN_UNBATCHED))
    points = best.points if len(best.points) else resize_points(best, 1, model.dim).points
    return StageResult(
        xp.stack([xp.asarray(field, float) for field in record]),
        # An odd step avoids antithetic pairs.
        points[np.arange(TEST_POINT_COUNT) * 37 % len(points)],
        xp.where(is_final, int(Action.KEEP), failure_action),
    )


def _choose_unimodal_stages(pilot: PlanState, candidates: tuple[Method, ...]) -> tuple[Stage, ...]:
    """Return the two cheap stages if sampling from one mode needs no check by `candidates`, or else none."""
    state = run_plan([ModeSearch(), ModeImportanceSampling()], pilot)
    structure = StructureDetection().run(state).structure
    assert structure is not None
    best = summarize_run(dataclasses.replace(state, structure=structure), candidates).best
    if not best.is_ok or state.get_modes().mode_count != 1:
        return ()
    structure = dataclasses.replace(structure, conjugacy=None)
    first = third_order.ThirdOrderImportanceSampling()
    # Only heavy tails: accepting a light-tailed fit on a small sample would select the low estimates.
    refined = ModeImportanceSampling(
        assume_unimodal=True, first_fit=Fit.HEAVY_TAILED, iteration_size=_REFINED_ITERATION_SIZE
    )
    return (
        Stage(Plan([_BRIEF_SEARCH, first], structure), third_order.ITERATION_SIZE, ends_early=True),
        Stage(Plan([_BRIEF_SEARCH, refined], structure), _REFINED_ITERATION_SIZE),
    )


def _make_stage(plan: Plan, model: Model) -> Stage:
    if "smc" in plan.names:
        return Stage(plan, 4 * choose_population_size(model))
    return Stage(plan, (3 if "hierarchical" in plan.names else 1) * choose_iteration_size(model))
