"""Importance sampling with a dense Gaussian, fitted for each draw of the scale parameters."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.modes import Modes
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.status import Status, get_first_failure
from bayesjax.core.structure import ModelStructure
from bayesjax.engine.adaptive_sampling import SamplingSettings
from bayesjax.engine.method import Method
from bayesjax.engine.refitting import Refit, RefitSchedule, Stage, sample_and_refit
from bayesjax.engine.result import MethodResult
from bayesjax.engine.state import PlanState
from bayesjax.numerics.control import copy_to_host, get_array_module, run_if
from bayesjax.numerics.types import Boolean, Integer, NumericArray
from bayesjax.numerics.weights import normalize
from bayesjax.proposals.mixture import Defensive, Mixture
from bayesjax.proposals.moments import fit_defensive_mixture
from bayesjax.proposals.nested import Nested
from bayesjax.proposals.warped import HEAVY_TAILS, Warped

_MAX_DIM = 256
_MAX_SCALE_COUNT = 10
_ITERATION_SIZE = 1024
_COMPONENT_COUNT = 3
# The mixture needs this many pilot stages to reach into the tails.
_PILOT_STAGE_COUNT, _MAX_STAGE_COUNT = 3, 10
_MIN_RELATIVE_ESS = 0.03


@dataclasses.dataclass(frozen=True)
class NestedLaplace(Method):
    """Adapt a mixture on the scales from the prior's range inwards, then sample until the tolerance.

    The scales are the prior's or, if it has none and the mode search did not converge, the posterior's.
    """

    name = "nested_laplace"
    runs_until_tolerance = True
    requires_complete_structure = True

    def is_applicable(self, structure: ModelStructure) -> bool:
        has_scales = 0 < len(_get_scale_indices(structure)) <= min(_MAX_SCALE_COUNT, structure.dim - 1)
        is_small = 1 < structure.dim <= _MAX_DIM
        return structure.is_differentiable and is_small and (has_scales or not structure.is_complete)

    def should_run(self, state: PlanState) -> Boolean:
        prior_scales = state.structure.prior_scales
        has_prior_scales = prior_scales is None or len(prior_scales) > 0
        is_unbounded = state.modes is not None and state.modes.status == int(Status.NOT_CONVERGED)
        return ~state.reconciliation.is_final & (is_unbounded | has_prior_scales)

    def run(self, state: PlanState) -> MethodResult:
        model, index, prior_scan = state.model, _get_scale_indices(state.structure), state.get_prior_scan()
        scale_proposal, centre = copy_to_host(_build_initial_proposal(prior_scan, state.get_modes(), index))
        other_count = model.dim - len(index)
        placeholder = Warped(np.zeros(other_count), np.eye(other_count), tails=np.ones(()))
        proposal = Nested(model, index, scale_proposal, placeholder)
        initial = MethodResult.make_placeholder(max(_ITERATION_SIZE, state.min_point_count), model.dim)
        schedule = _Schedule(state, centre)
        return sample_and_refit(state.key, model, proposal, schedule, state.criteria, initial).result


def _get_scale_indices(structure: ModelStructure) -> NumericArray:
    for indices in (structure.prior_scales, structure.posterior_scales):
        if indices is not None and len(indices):
            return indices
    return np.zeros(0, int)


@dataclasses.dataclass(frozen=True)
class _Schedule(RefitSchedule[Nested]):
    state: PlanState
    initial_centre: NumericArray

    def refit(self, index: Integer, proposal: Nested, previous: MethodResult) -> Refit[Nested]:
        def fit_mixture(old: tuple[Defensive, NumericArray]) -> tuple[Defensive, NumericArray]:
            return _fit_to_scales(previous, proposal.index, old[0])

        assert isinstance(proposal.scale_proposal, Defensive)
        scale_proposal, centre = run_if(
            index > 0, fit_mixture, (proposal.scale_proposal, self.initial_centre)
        )
        proposal = dataclasses.replace(proposal, scale_proposal=scale_proposal)
        start, is_unimodal, evaluations = copy_to_host(
            proposal.find_start(self.state.key, self.state.get_prior_scan(), centre)
        )
        status = get_first_failure((~is_unimodal, Status.MISSED_MASS))
        return Refit(dataclasses.replace(proposal, start=start), evaluations, status)

    def get_stage(self, index: Integer, previous: MethodResult) -> Stage:
        has_min_ess = get_array_module().greater(previous.relative_ess, _MIN_RELATIVE_ESS)
        settings = SamplingSettings(90 + index, _MIN_RELATIVE_ESS, min_draw_count=4 * _ITERATION_SIZE)
        return Stage(settings, is_pilot=~has_min_ess | (index < _PILOT_STAGE_COUNT))

    def has_stage(self, index: Integer, previous: MethodResult) -> Boolean:
        is_within_budget = (previous.evaluations <= self.state.criteria.max_evaluations) | (
            index <= _PILOT_STAGE_COUNT
        )
        return get_array_module().isfinite(previous.log_z) & is_within_budget & (index < _MAX_STAGE_COUNT)


@jax.jit
def _build_initial_proposal(
    prior_scan: PriorScan, modes: Modes, index: NumericArray
) -> tuple[Defensive, Array]:
    """Return a proposal over the prior's range of the scales, and typical scales."""
    tails, prior_centre = jnp.asarray(HEAVY_TAILS, float), prior_scan.centre[index]
    widths = jnp.clip(prior_scan.scale[index], 1, 3)
    at_prior, widened = (Warped(prior_centre, jnp.diag(factor * widths), tails=tails) for factor in (1, 1.5))
    # A conflict between prior and data puts a mode where draws from the prior's range do not reach.
    mode, rows = modes.position[0, index], modes.scale[0, index]
    has_conflict = (modes.hit_count[0] > 0) & jnp.any(jnp.abs(mode - prior_centre) > 2 * widths)
    at_mode = Warped(mode, 2 * jnp.linalg.cholesky(rows @ rows.T), tails=tails)
    first = jax.tree.map(lambda *pair: jnp.where(has_conflict, *pair), at_mode, at_prior)
    defensive_component = dataclasses.replace(
        Mixture.of([widened, first]), log_weights=jnp.log(jnp.array([1.0, 1.0 * has_conflict]))
    )
    mixture = Mixture.of([first, *[at_prior] * (_COMPONENT_COUNT - 1)])
    return Defensive(mixture, defensive_component, jnp.full((), 0.3, float)), first.mean


@jax.jit
def _fit_to_scales(sample: MethodResult, index: NumericArray, old: Defensive) -> tuple[Defensive, Array]:
    points, count = sample.points[:, index], len(sample.points)
    log_weights = jnp.where(sample.log_weights < jnp.inf, sample.log_weights, -jnp.inf)
    # While a few draws hold all the weight, fit to the best tenth with equal weights.
    cap = jnp.where(sample.relative_ess * _ITERATION_SIZE > 50, jnp.inf, jnp.sort(log_weights)[-count // 10])
    log_weights = jnp.minimum(log_weights, cap)
    return fit_defensive_mixture(points, log_weights, old.guard, _COMPONENT_COUNT), normalize(
        log_weights
    ) @ points
