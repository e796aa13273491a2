"""Importance sampling from one mode's third derivatives, in iterations small enough for a large batch."""

import dataclasses

import jax.numpy as jnp

from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.adaptive_sampling import SamplingSettings, sample_to_tolerance
from bayesjax.engine.method import Method
from bayesjax.engine.result import MethodResult
from bayesjax.engine.state import PlanState
from bayesjax.engine.thresholds import MIN_REGULAR_RELATIVE_ESS
from bayesjax.proposals.third_order import fit_third_order

ITERATION_SIZE = 512


@dataclasses.dataclass(frozen=True)
class ThirdOrderImportanceSampling(Method):
    """For a unimodal posterior that is close to normal."""

    name = "importance_sampling"
    runs_until_tolerance = True

    def run(self, state: PlanState) -> MethodResult:
        model, modes = state.model, state.get_modes()
        has_failed = modes.status != int(Status.OK)
        proposal = fit_third_order(model, modes.position[0], modes.scale[0])
        criteria = state.criteria._replace(
            max_evaluations=jnp.where(has_failed, 0, state.criteria.max_evaluations)
        )
        settings = SamplingSettings(19, MIN_REGULAR_RELATIVE_ESS, inflate=True)
        result = sample_to_tolerance(state.key, model, proposal, criteria, ITERATION_SIZE, settings)
        status = get_first_failure((has_failed, modes.status), (True, result.status))
        return result._replace(status=status).add_evaluations(2 * model.dim * model.gradient_call_count)
