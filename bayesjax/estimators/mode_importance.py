"""Importance sampling from the modes, which is all that a regular posterior needs."""

import dataclasses
import enum
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.evidence import MAX_ROUNDING, RequiredCheck, compute_rounding_error
from bayesjax.core.model import Model
from bayesjax.core.modes import MAX_DENSE_DIM, Modes
from bayesjax.core.status import Status, get_first_failure
from bayesjax.core.structure import ModelStructure
from bayesjax.engine.adaptive_sampling import TOLERANCE_FRACTION, SamplingSettings, choose_iteration_size
from bayesjax.engine.method import Method, MethodOutput
from bayesjax.engine.refitting import Refit, RefitSchedule, Stage, sample_and_refit
from bayesjax.engine.result import MethodResult
from bayesjax.engine.state import PlanState
from bayesjax.engine.thresholds import MIN_REGULAR_RELATIVE_ESS
from bayesjax.numerics import sobol
from bayesjax.numerics.control import copy_to_host, get_array_module, is_concrete, is_tracing, run_if
from bayesjax.numerics.types import Boolean, Integer, Real
from bayesjax.proposals.mixture import Mixture
from bayesjax.proposals.mode_mixture import build_mode_mixture
from bayesjax.proposals.warped import HEAVY_TAILS, LIGHT_TAILS, Warped, refine_proposal

type ModeProposal = Warped | Mixture

# Up to this dimension the modes are cheap to find, and SMC with a bridge is precise.
MAX_SMALL_DIM = 32
_CLOSE_FIT_RELATIVE_ESS = 0.9


class Fit(enum.IntEnum):
    """The proposals that are tried in turn."""

    LAPLACE = 0
    REFINED = 1
    HEAVY_TAILED = 2


@dataclasses.dataclass(frozen=True)
class ModeImportanceSampling(Method):
    """Sample from Laplace approximations and, while the relative ESS is low, from refined and wider fits.

    Attributes:
        assume_unimodal: Whether to compile no mixture. Several modes then give NOT_APPLICABLE.
        first_fit: The first proposal to try.
        last_fit: The last.
        iteration_size: Draws in an iteration; by default chosen from the density's cost.
        min_relative_ess: The last fit fails below this; by default chosen from the dimension.
        min_draw_count: The least number of draws from the accepted fit.
    """

    name = "importance_sampling"
    runs_until_tolerance = True

    assume_unimodal: bool = False
    first_fit: Fit = Fit.LAPLACE
    last_fit: Fit = Fit.HEAVY_TAILED
    iteration_size: int | None = None
    min_relative_ess: float | None = None
    min_draw_count: int = 0

    def is_applicable(self, structure: ModelStructure) -> bool:
        return structure.is_differentiable and structure.dim <= MAX_DENSE_DIM

    def specialize(self, pilot: PlanState) -> Self:
        return dataclasses.replace(self, assume_unimodal=bool(pilot.get_modes().mode_count == 1))

    def run(self, state: PlanState) -> MethodOutput:
        xp, model, modes = get_array_module(), state.model, state.get_modes()
        is_small, is_search_ok = model.dim <= MAX_SMALL_DIM, modes.status == int(Status.OK)
        # In many dimensions, an optimiser that stalled at a kink inside the proposal's bulk is accepted.
        has_stalled = (modes.status == int(Status.NOT_CONVERGED)) & (modes.mode_count == 1) & (not is_small)
        is_unsuited = (modes.mode_count > 1) & self.assume_unimodal
        # An estimate that cannot be accepted is only a lower bound, for which one iteration is enough.
        can_succeed = xp.logical_and(is_search_ok | has_stalled, xp.logical_not(is_unsuited))
        criteria = state.criteria._replace(
            max_evaluations=xp.where(can_succeed, state.criteria.max_evaluations, 0)
        )

        schedule = _Schedule(self, state, can_succeed)
        size = max(self.iteration_size or choose_iteration_size(model, 2**15), state.min_point_count)
        first_index = xp.where(is_search_ok, int(self.first_fit), int(self.last_fit))
        initial = MethodResult.make_placeholder(size, model.dim)
        final = sample_and_refit(
            state.key, model, self._build_proposal(modes), schedule, criteria, initial, first_index
        )

        result = final.result
        if not is_small:
            is_search_ok = run_if(
                has_stalled, lambda _: _covers_maxima(modes, final.proposal, result.log_z), is_search_ok
            )
        status = get_first_failure(
            (is_unsuited, Status.NOT_APPLICABLE),
            (compute_rounding_error(modes.value[0]) > MAX_ROUNDING, Status.ROUNDING),
            (xp.logical_not(is_search_ok), modes.status),
            (True, result.status),
        )
        return MethodOutput(
            (require_check_if_irregular(result._replace(status=status)),), proposal=final.proposal
        )

    def _build_proposal(self, modes: Modes) -> ModeProposal:
        is_unimodal = self.assume_unimodal or (is_concrete(modes) and modes.mode_count == 1)
        proposal = (
            Warped(modes.position[0], modes.scale[0])
            if is_unimodal
            else copy_to_host(build_mode_mixture(modes))
        )
        # A traced loop needs one structure. Eagerly, zero skew and tilt are left out and not compiled.
        proposal = _with_skew_and_tilt(proposal) if is_tracing() and self.last_fit > Fit.LAPLACE else proposal
        return _with_tails(proposal, LIGHT_TAILS)


def require_check_if_irregular(result: MethodResult) -> MethodResult:
    """Ask for a method that uses the model's structure if the relative ESS is low."""
    is_irregular = result.relative_ess < MIN_REGULAR_RELATIVE_ESS
    check = get_array_module().where(
        is_irregular, np.int32(RequiredCheck.STRUCTURED_METHOD), result.required_check
    )
    return result._replace(required_check=check)


@dataclasses.dataclass(frozen=True)
class _Schedule(RefitSchedule[ModeProposal]):
    method: ModeImportanceSampling
    state: PlanState
    can_succeed: Boolean

    def refit(self, index: Integer, proposal: ModeProposal, previous: MethodResult) -> Refit[ModeProposal]:
        tails = get_array_module().where(index == int(Fit.HEAVY_TAILED), HEAVY_TAILS, LIGHT_TAILS)
        fit = Refit(_with_tails(proposal, tails))
        is_needed = self.method.last_fit > Fit.LAPLACE and self.can_succeed & (index > int(Fit.LAPLACE))
        return run_if(is_needed, lambda old: _refine(self.state.key, self.state.model, old.proposal), fit)

    def get_stage(self, index: Integer, previous: MethodResult) -> Stage:
        xp, method, tol = get_array_module(), self.method, self.state.criteria.tol
        lowest_ess = method.min_relative_ess or (0.1 if self.state.model.dim <= MAX_SMALL_DIM else 0.02)
        is_heavy = xp.equal(index, int(Fit.HEAVY_TAILED))
        min_relative_ess = xp.where(is_heavy, lowest_ess, _CLOSE_FIT_RELATIVE_ESS)
        # A loose fit leaves part of the tolerance for its tail mass.
        return Stage(
            SamplingSettings(20 + index, min_relative_ess, method.min_draw_count, inflate=~is_heavy),
            tolerance_fraction=xp.where(is_heavy, TOLERANCE_FRACTION, 1),
            tail_check_ess=xp.where(is_heavy & self.can_succeed, np.inf, 0)
            if method.last_fit == Fit.HEAVY_TAILED
            else None,
            max_tail_mass=xp.where(xp.isfinite(tol), TOLERANCE_FRACTION * tol, 0),
        )

    def has_stage(self, index: Integer, previous: MethodResult) -> Boolean:
        return get_array_module().less_equal(index, int(self.method.last_fit))


@jax.jit
def _covers_maxima(modes: Modes, proposal: ModeProposal, log_z: Real) -> Array:
    # The peak of a Laplace density is 0.57 a coordinate above its Gaussian fit; a funnel's has no bound.
    is_relevant = modes.value > modes.value[0] - 20 - proposal.dim
    log_weights = modes.value - jax.vmap(proposal.log_prob)(jnp.asarray(modes.position))
    return jnp.all(~is_relevant | (log_weights < log_z + 3 + 0.6 * proposal.dim))


def _with_tails(proposal: ModeProposal, tails: Real) -> ModeProposal:
    if isinstance(proposal, Mixture):
        return dataclasses.replace(proposal, components=_with_tails(proposal.components, tails))
    mean = proposal.mean
    return dataclasses.replace(proposal, tails=get_array_module().full(mean.shape[:-1], tails, mean.dtype))


def _with_skew_and_tilt(proposal: ModeProposal) -> ModeProposal:
    if isinstance(proposal, Mixture):
        return dataclasses.replace(proposal, components=proposal.components.with_skew_and_tilt())
    return proposal.with_skew_and_tilt()


@jax.jit
def _refine(key: Array, model: Model, proposal: ModeProposal) -> Refit[ModeProposal]:
    seed, mixture = sobol.derive_seed(key, 30), _with_skew_and_tilt(proposal)
    if not isinstance(mixture, Mixture):
        return Refit(*refine_proposal(seed, model, mixture))

    def refine_component(index: Array, fit: Refit[Warped]) -> Refit[Warped]:
        refined, evaluations = refine_proposal(seed, model, mixture.component(index))
        components = jax.tree.map(lambda stacked, new: stacked.at[index].set(new), fit.proposal, refined)
        return Refit(components, fit.evaluations + evaluations)

    fit = jax.lax.fori_loop(0, mixture.count, refine_component, Refit(mixture.components))
    return Refit(dataclasses.replace(mixture, components=fit.proposal), fit.evaluations)
