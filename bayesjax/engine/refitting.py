"""The loop that samples from a proposal and refits it, until an estimate passes its checks."""

import abc
from typing import NamedTuple

import numpy as np
from jax import Array

from bayesjax.core.density import Density
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.adaptive_sampling import SamplingSettings, add_tail_mass_error, sample_to_tolerance
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.engine.stopping import StoppingCriteria
from bayesjax.numerics.control import get_array_module, run_if, run_while
from bayesjax.numerics.types import Boolean, Integer, Real


class Stage(NamedTuple):
    """How to sample from one fit.

    Attributes:
        settings: For `sample_to_tolerance`.
        is_pilot: Whether to draw one iteration only, for the next fit. Its estimate is never accepted.
        tolerance_fraction: The fraction of `tol` to reach.
        tail_check_ess: Below this relative ESS, check for tail mass. None leaves the check uncompiled.
        max_tail_mass: The limit of that check.
    """

    settings: SamplingSettings
    is_pilot: Boolean | bool = False
    tolerance_fraction: Real = 1.0
    tail_check_ess: Real | None = None
    max_tail_mass: Real = 0.0


class Refit[P: Proposal](NamedTuple):
    """A proposal, the evaluations that fitting it took, and a status that ends the loop unless it is OK."""

    proposal: P
    evaluations: Real = 0.0
    status: Integer = np.int32(Status.OK)


class RefitSchedule[P: Proposal](abc.ABC):
    """What is particular to one method. `previous` is the result of the stage before `index`."""

    @abc.abstractmethod
    def refit(self, index: Integer, proposal: P, previous: MethodResult) -> Refit[P]:
        """Return the proposal of this stage."""

    @abc.abstractmethod
    def get_stage(self, index: Integer, previous: MethodResult) -> Stage:
        """Return the settings of this stage."""

    @abc.abstractmethod
    def has_stage(self, index: Integer, previous: MethodResult) -> Boolean | bool:
        """Whether to run this stage, given that `previous` was not accepted."""


class RefitState[P: Proposal](NamedTuple):
    """The last proposal and its result, whose `evaluations` cover all stages and fits."""

    stage_index: Integer
    proposal: P
    result: MethodResult
    max_log_weight: Real
    should_continue: Boolean


def sample_and_refit[P: Proposal](
    key: Array,
    density: Density,
    proposal: P,
    schedule: RefitSchedule[P],
    criteria: StoppingCriteria,
    initial: MethodResult,
    first_index: Integer = 0,
) -> RefitState[P]:
    """Run the stages of `schedule`. `initial` stands for the stage before the first, and sets the size."""
    xp = get_array_module()

    def run_stage(state: RefitState[P]) -> RefitState[P]:
        index, previous = state.stage_index, state.result
        fit, stage = schedule.refit(index, state.proposal, previous), schedule.get_stage(index, previous)
        evaluations, is_fitted = previous.evaluations + fit.evaluations, xp.equal(fit.status, int(Status.OK))
        stage_criteria = StoppingCriteria(
            criteria.tol * stage.tolerance_fraction,
            xp.where(is_fitted & xp.logical_not(stage.is_pilot), criteria.max_evaluations - evaluations, 0),
        )
        size = len(initial.points)
        result = sample_to_tolerance(key, density, fit.proposal, stage_criteria, size, stage.settings)
        result = result.fail_if(stage.is_pilot, Status.POOR_OVERLAP)
        if stage.tail_check_ess is not None:
            result = run_if(
                result.is_ok & (result.relative_ess < stage.tail_check_ess),
                lambda old: add_tail_mass_error(key, density, fit.proposal, old, stage.max_tail_mass),
                result,
            )
        result = result._replace(status=get_first_failure((~is_fitted, fit.status), (True, result.status)))
        result = cast_dtypes(result.add_evaluations(evaluations))
        should_continue = is_fitted & ~result.is_ok & schedule.has_stage(index + 1, result)
        max_log_weight = xp.asarray(stage.settings.max_log_weight, result.log_weights.dtype)
        return RefitState(index + 1, fit.proposal, result, max_log_weight, should_continue)

    state = RefitState(xp.asarray(first_index, np.int32), proposal, initial, initial.log_z, np.True_)
    return run_while(lambda state: state.should_continue, run_stage, state)
