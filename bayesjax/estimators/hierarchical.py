"""Importance sampling with independent effects, fitted for each draw of the hyperparameters."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.core.modes import Modes
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status, get_first_failure
from bayesjax.core.structure import ModelStructure
from bayesjax.engine.adaptive_sampling import TOLERANCE_FRACTION, SamplingSettings, choose_iteration_size
from bayesjax.engine.method import Method
from bayesjax.engine.refitting import Refit, RefitSchedule, Stage, sample_and_refit
from bayesjax.engine.result import MethodResult
from bayesjax.engine.state import PlanState
from bayesjax.numerics.control import copy_to_host, get_array_module, run_if
from bayesjax.numerics.types import Boolean, Integer
from bayesjax.proposals.hierarchical import Hierarchical
from bayesjax.proposals.mixture import Defensive, Mixture
from bayesjax.proposals.mode_mixture import build_mode_mixture
from bayesjax.proposals.moments import fit_defensive_mixture
from bayesjax.proposals.warped import HEAVY_TAILS, Warped
from bayesjax.search.marginal_search import fit_marginal

_COMPONENT_COUNT = 4
_MAX_STAGE_COUNT = 4
_MIN_RELATIVE_ESS, _TAIL_CHECK_ESS = 0.02, 0.6
# Tempering does worse on a hierarchy, so tail mass up to this adds to the error and the estimate stands.
_MAX_TAIL_MASS = 0.05


@dataclasses.dataclass(frozen=True)
class HierarchicalImportanceSampling(Method):
    """After a pilot, fit a mixture to the hyperparameters: a scale near zero has a long, skewed tail."""

    name = "hierarchical"
    runs_until_tolerance = True
    requires_complete_structure = True

    def is_applicable(self, structure: ModelStructure) -> bool:
        may_be_separable = not structure.is_complete or structure.has_independent_effects
        return structure.is_differentiable and structure.dim > 2 and may_be_separable

    def should_run(self, state: PlanState) -> Boolean:
        return ~state.reconciliation.is_final

    def run(self, state: PlanState) -> MethodResult:
        model, index = state.model, state.structure.hyperparameters
        # If all coordinates are independent, any one can take the part of a hyperparameter.
        index = index if index is not None and len(index) else np.zeros(1, int)
        marginal, modes = fit_marginal(state.key, model, state.get_prior_scan(), index)
        # A marginal with no finite point is no reason to reject the model.
        has_no_start = modes.status == int(Status.NO_FINITE_START)
        status = get_first_failure((has_no_start, Status.NOT_CONVERGED), (True, modes.status))
        size = max(choose_iteration_size(model), state.min_point_count)
        initial = MethodResult.make_placeholder(size, model.dim, status).add_evaluations(modes.evaluations)

        def sample(initial: MethodResult) -> MethodResult:
            proposal = Hierarchical(marginal, _build_pilot_proposal(modes))
            return sample_and_refit(state.key, model, proposal, _Schedule(), state.criteria, initial).result

        return run_if(status == int(Status.OK), sample, copy_to_host(initial))


class _Schedule(RefitSchedule[Hierarchical]):
    def refit(self, index: Integer, proposal: Hierarchical, previous: MethodResult) -> Refit[Hierarchical]:
        def fit_mixture(old: Proposal) -> Proposal:
            assert isinstance(old, Defensive)
            points = previous.points[:, proposal.marginal.index]
            return fit_defensive_mixture(points, previous.log_weights, old.guard, _COMPONENT_COUNT)

        return Refit(
            Hierarchical(proposal.marginal, run_if(index > 0, fit_mixture, proposal.hyperparameter_proposal))
        )

    def get_stage(self, index: Integer, previous: MethodResult) -> Stage:
        xp = get_array_module()
        # A poor first fit is cheaper to refit than to draw from.
        settings = SamplingSettings(10 + index, xp.where(index == 1, 0.25, _MIN_RELATIVE_ESS))
        tolerance_fraction = xp.where(previous.relative_ess < _TAIL_CHECK_ESS, TOLERANCE_FRACTION, 1)
        return Stage(settings, index == 0, tolerance_fraction, _TAIL_CHECK_ESS, _MAX_TAIL_MASS)

    def has_stage(self, index: Integer, previous: MethodResult) -> Boolean | bool:
        return (index < 2) | ((previous.relative_ess > _MIN_RELATIVE_ESS / 4) & (index < _MAX_STAGE_COUNT))


@jax.jit
def _build_pilot_proposal(modes: Modes) -> Defensive:
    """Return Laplace approximations at several widths, with the pytree structure that a refit has."""
    max_width, indices = (
        1 + 2.5 / np.sqrt(modes.position.shape[1]),
        np.arange(_COMPONENT_COUNT) % modes.mode_count,
    )
    widths = max_width ** np.linspace(0, 0.75, _COMPONENT_COUNT)[:, None, None]
    tails = jnp.full(_COMPONENT_COUNT, HEAVY_TAILS, float)
    components = Warped(modes.position[indices], widths * modes.scale[indices], tails=tails)
    defensive_component = build_mode_mixture(modes._replace(scale=max_width * modes.scale))
    return Defensive(
        Mixture(jnp.zeros(_COMPONENT_COUNT), components), defensive_component, jnp.full((), 0.2, float)
    )
