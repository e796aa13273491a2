"""Tempered SMC, repeated with finer steps until it or its bridge meets the tolerance."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.model import Model
from bayesjax.core.modes import MAX_DENSE_DIM, Modes
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status, get_first_failure
from bayesjax.core.structure import ModelStructure
from bayesjax.engine.method import AttemptKind, Method, MethodOutput
from bayesjax.engine.result import MethodResult
from bayesjax.engine.state import PlanState
from bayesjax.engine.stopping import Progress, run_until_tolerance
from bayesjax.estimators.mode_importance import MAX_SMALL_DIM
from bayesjax.estimators.smc_bridge import run_smc_bridge
from bayesjax.estimators.tempering import temper
from bayesjax.estimators.tempering_start import build_default_start, choose_start
from bayesjax.numerics.control import copy_to_host, get_array_module, run_if, select_tree
from bayesjax.numerics.types import Boolean, Integer, Real
from bayesjax.proposals.mixture import Mixture
from bayesjax.proposals.moments import choose_component_count, fit_defensive_mixture
from bayesjax.proposals.prior import Prior

_INITIAL_LOG_WEIGHT_SD = 0.5
_MAX_RUN_COUNT = 6
# A bridge needs only the particles, and at this error a dozen islands still have appreciable weight.
_MAX_BRIDGED_STDERR = 0.25
# The runs of a restart use other random numbers than the first ones.
_RESTART_RUN_OFFSET = 100
_RESTART_PRIOR_WEIGHT = 0.3


class TemperingResults(NamedTuple):
    """The last SMC run and the last bridge. Each `evaluations` covers the earlier ones too."""

    smc: MethodResult
    bridge: MethodResult


@dataclasses.dataclass(frozen=True)
class TemperedSMC(Method):
    """Tempering from the prior finds the mass. In few dimensions, a bridge then reduces the error."""

    name = "smc"
    runs_until_tolerance = True

    @property
    def attempt_kinds(self) -> tuple[AttemptKind, ...]:
        return AttemptKind("smc"), AttemptKind("smc_bridge", depends_on_previous=True)

    def is_applicable(self, structure: ModelStructure) -> bool:
        return structure.dim <= MAX_DENSE_DIM

    def run(self, state: PlanState) -> MethodOutput:
        return MethodOutput(temper_from_prior(state, uses_bridge=state.model.dim <= MAX_SMALL_DIM))


@dataclasses.dataclass(frozen=True)
class RestartedSMC(TemperedSMC):
    """After a conflict, temper from a mixture of the prior and a fit to the highest estimate's points.

    That start has the mass which the lower estimate missed, with no phase transition on the way to it.
    """

    name = "smc_restart"

    def should_run(self, state: PlanState) -> Boolean:
        reconciliation = state.reconciliation
        return reconciliation.has_conflict & ~reconciliation.has_answer

    def run(self, state: PlanState) -> MethodOutput:
        model, highest = state.model, state.get_result(state.reconciliation.highest_index)
        if not len(highest.points):
            return super().run(state)
        default, evaluations = build_default_start(model, state.get_prior_scan())
        component_count = choose_component_count(*highest.points.shape)
        start = fit_defensive_mixture(highest.points, highest.log_weights, default, component_count)
        start = dataclasses.replace(start, share=_RESTART_PRIOR_WEIGHT)
        results = temper_to_tolerance(
            state, start, uses_bridge=model.dim <= MAX_SMALL_DIM, first_run_index=_RESTART_RUN_OFFSET
        )
        return MethodOutput(results, evaluations=evaluations)


@dataclasses.dataclass(frozen=True)
class AnnealedSMC(Method):
    """Tempering from the fit to a single mode, a much shorter path than from the prior."""

    name = "annealed"
    runs_until_tolerance = True

    def is_applicable(self, structure: ModelStructure) -> bool:
        return structure.is_differentiable and MAX_SMALL_DIM < structure.dim <= MAX_DENSE_DIM

    def should_run(self, state: PlanState) -> Boolean | bool:
        statuses = [attempt.status for attempt in state.attempts if attempt.method == "importance_sampling"]
        if state.proposal is None or not statuses:
            return False
        is_poor_fit = (statuses[-1] == int(Status.POOR_OVERLAP)) | (statuses[-1] == int(Status.HEAVY_TAILS))
        return ~state.reconciliation.has_answer & (state.get_modes().mode_count == 1) & is_poor_fit

    def run(self, state: PlanState) -> MethodResult:
        start = state.proposal.component(0) if isinstance(state.proposal, Mixture) else state.proposal
        assert start is not None
        return temper_to_tolerance(dataclasses.replace(state, modes=None), start, checks_funnel=False).smc


def choose_population_size(model: Model) -> int:
    """Return enough particles to fit a metric, and more where they are cheap."""
    work = model.cost + 16 * model.dim
    cheap_count = 8192 if work < 2**9 else 4096 if work < 2**12 else 1024
    return max(cheap_count, 2 ** int(np.ceil(np.log2(4 * model.dim))))


def temper_from_prior(state: PlanState, *, uses_bridge: bool, size: int | None = None) -> TemperingResults:
    """`temper_to_tolerance` from the prior, or from the modes if it conflicts with the data."""
    default, evaluations = build_default_start(state.model, state.get_prior_scan())
    start = choose_start(default, state.get_prior_scan(), state.modes)
    # Draws from the prior begin inside any funnel.
    results = temper_to_tolerance(
        state, start, uses_bridge=uses_bridge, checks_funnel=not isinstance(default, Prior), size=size
    )
    return results._replace(smc=results.smc.add_evaluations(evaluations))


class _LoopState(NamedTuple):
    results: TemperingResults
    run_count: Integer
    log_weight_sd: Real


def temper_to_tolerance(
    state: PlanState,
    start: Proposal,
    *,
    uses_bridge: bool = False,
    checks_funnel: bool = True,
    size: int | None = None,
    first_run_index: int = 0,
) -> TemperingResults:
    """Repeat SMC with the step size that the last error calls for, and check it against the modes."""
    xp, model, modes, (tol, budget) = get_array_module(), state.model, state.modes, state.criteria
    size = size or max(choose_population_size(model), 0 if uses_bridge else state.min_point_count // 2)

    def iterate(loop_state: _LoopState) -> tuple[_LoopState, Progress]:
        (previous, bridge), run_count, log_weight_sd = loop_state
        remaining = budget - previous.evaluations - bridge.evaluations
        smc = temper(state.key, model, start, first_run_index + run_count, log_weight_sd, remaining, size)
        if modes is not None and checks_funnel:
            smc = copy_to_host(_check_funnel(model, modes, smc))
        is_noisy, target_stderr = smc.status == int(Status.NOT_CONVERGED), tol
        if uses_bridge:
            can_bridge = smc.is_ok | (is_noisy & (smc.stderr < _MAX_BRIDGED_STDERR))
            bridge = run_if(
                can_bridge, lambda old: run_smc_bridge(state, smc).add_evaluations(old.evaluations), bridge
            )
            # With a bridge to follow, a noisy run need only become good enough to fit to.
            target_stderr = xp.where(smc.is_ok, tol, xp.minimum(_MAX_BRIDGED_STDERR, smc.stderr) / 2)
        factor = _choose_step_factor(smc, target_stderr, remaining - smc.evaluations)

        evaluations = previous.evaluations + smc.evaluations
        is_interrupted = (smc.status == int(Status.UNFINISHED)) & (run_count > 0)
        smc = select_tree(is_interrupted, previous, smc)._replace(evaluations=evaluations)
        is_noisy, is_bridge_precise = (
            smc.status == int(Status.NOT_CONVERGED),
            bridge.is_ok & (bridge.stderr <= tol),
        )
        cannot_improve = ~(smc.is_ok | is_noisy) | ~xp.less(factor, 0.7) | (run_count + 1 >= _MAX_RUN_COUNT)
        progress = Progress(
            stderr=xp.where(is_bridge_precise, bridge.stderr, smc.stderr),
            evaluations=evaluations,
            # `factor` already fits the next run into the budget.
            next_evaluations=0,
            needs_more_draws=is_noisy & ~is_bridge_precise,
            has_failed=cannot_improve,
        )
        return _LoopState(TemperingResults(smc, bridge), run_count + 1, log_weight_sd * factor), progress

    bridge_size = max(size, state.min_point_count) if uses_bridge else 1
    placeholders = TemperingResults(
        *(MethodResult.make_placeholder(count, model.dim) for count in (size, bridge_size))
    )
    initial = _LoopState(
        placeholders, np.int32(0), np.asarray(_INITIAL_LOG_WEIGHT_SD, jnp.result_type(float))
    )
    smc, bridge = run_until_tolerance(iterate, initial, state.criteria).results
    if modes is not None:
        may_miss_mode = smc.is_ok & (modes.log_mass[0] > smc.log_z + 1)
        smc = run_if(may_miss_mode, lambda old: _check_heaviest_mode(model, modes, old), smc)
    return TemperingResults(smc, bridge)


def _choose_step_factor(smc: MethodResult, target_stderr: Real, remaining_evaluations: Real) -> Real:
    """Return the next run's step size over this one's, which is also this run's cost over the next one's."""
    xp = get_array_module()
    requested = xp.clip(xp.nan_to_num((0.8 * target_stderr / (smc.stderr + 1e-30)) ** 2), 1 / 64, 1 / 2)
    uses_all = 1.15 * smc.evaluations / xp.maximum(remaining_evaluations, 1)
    # An error too large to trust cannot predict the next, so keep budget for one more run.
    within_budget = xp.where(smc.is_ok, uses_all, xp.minimum(5.2 * uses_all, xp.maximum(0.5, uses_all)))
    return xp.maximum(requested, within_budget)


@jax.jit
def _check_funnel(model: Model, modes: Modes, smc: MethodResult) -> MethodResult:
    """Moves of one step size cannot enter a funnel's neck."""
    has_finished = smc.is_ok | (smc.status == int(Status.NOT_CONVERGED))
    log_densities, evaluations = model.evaluate_and_count(smc.points[::8])
    is_missed = has_finished & modes.is_unbounded_above(log_densities)
    status = get_first_failure((is_missed, Status.MISSED_MASS), (True, smc.status))
    return smc._replace(status=status).add_evaluations(evaluations)


@jax.jit
def _check_heaviest_mode(model: Model, modes: Modes, smc: MethodResult) -> MethodResult:
    log_densities, evaluations = model.evaluate_and_count(smc.points)
    is_missed: Array = modes.is_missed_by(smc.points, log_densities, smc.log_z)
    return smc.fail_if(is_missed, Status.MISSED_MASS).add_evaluations(evaluations)
