"""A bridge between SMC particles and a mixture fitted to them, which is far more precise than SMC alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.model import Model
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status, get_first_failure
from bayesjax.core.structure import ModelStructure
from bayesjax.engine.adaptive_sampling import SamplingSettings
from bayesjax.engine.refitting import Refit, RefitSchedule, RefitState, Stage, sample_and_refit
from bayesjax.engine.result import MethodResult, resize_points
from bayesjax.engine.state import PlanState
from bayesjax.estimators.tempering import ISLAND_COUNT
from bayesjax.numerics import sobol
from bayesjax.numerics.control import copy_to_host, get_array_module, make_placeholder
from bayesjax.numerics.types import Boolean, Integer, Real
from bayesjax.numerics.weights import average_replicates
from bayesjax.proposals.mode_mixture import build_mode_mixture
from bayesjax.proposals.moments import choose_component_count, fit_defensive_mixture
from bayesjax.proposals.warped import Warped
from bayesjax.search.symmetry_detection import Folded, fold_labels

_PILOT_STAGE_COUNT = 2
# Weights are cut at this multiple of the estimate.
_LOG_CAP = float(np.log(200))
_MIN_RELATIVE_ESS = 0.01
_MIN_DRAW_COUNT = 2**16
# A draw also evaluates every component of the mixture, so the bridge gets a small part of the budget.
_BUDGET_FRACTION = 1 / 64


def run_smc_bridge(state: PlanState, particles: MethodResult) -> MethodResult:
    """Estimate ``Z = E_q[min(w, c)] / E_p[min(1, c / w)]``, the bridge for cheap proposal draws.

    The numerator's terms are bounded. The denominator, from particles that the fit never saw, makes up for
    whatever mass the mixture covers too thinly. The defensive component holds the modes that optimisation
    found, which tempering may have missed.
    """
    model, modes, prior_scan = state.model, state.modes, state.get_prior_scan()
    defensive_component = (
        Warped(prior_scan.centre, prior_scan.scale) if modes is None else build_mode_mixture(modes)
    )
    is_multimodal = modes is None or (modes.mode_count > 1) | (modes.status != int(Status.OK))
    folded, first_half, held_out = copy_to_host(
        _split_particles(model, state.structure, particles, is_multimodal)
    )
    initial = resize_points(first_half, max(len(particles.points), state.min_point_count), model.dim)
    component_count = choose_component_count(len(particles.points), model.dim)
    schedule = _Schedule(defensive_component, component_count, particles.log_z)
    placeholder = make_placeholder(lambda: schedule.refit(0, defensive_component, initial).proposal)
    criteria = state.criteria._replace(max_evaluations=_BUDGET_FRACTION * state.criteria.max_evaluations)
    final = sample_and_refit(state.key, folded, placeholder, schedule, criteria, initial)
    return copy_to_host(_divide_by_covered_mass(state.key, folded, final, held_out))


@dataclasses.dataclass(frozen=True)
class _Schedule(RefitSchedule[Proposal]):
    defensive_component: Proposal
    component_count: int
    smc_log_z: Real

    def refit(self, index: Integer, proposal: Proposal, previous: MethodResult) -> Refit[Proposal]:
        points, log_weights = previous.points, previous.log_weights
        return Refit(
            fit_defensive_mixture(points, log_weights, self.defensive_component, self.component_count)
        )

    def get_stage(self, index: Integer, previous: MethodResult) -> Stage:
        xp, is_pilot = get_array_module(), index < _PILOT_STAGE_COUNT
        max_log_weight = xp.where(is_pilot, np.inf, xp.fmax(previous.log_z, self.smc_log_z) + _LOG_CAP)
        settings = SamplingSettings(40 + index, _MIN_RELATIVE_ESS, _MIN_DRAW_COUNT, max_log_weight)
        # The rest of the tolerance is for the denominator's error.
        return Stage(settings, is_pilot, tolerance_fraction=0.7)

    def has_stage(self, index: Integer, previous: MethodResult) -> Boolean | bool:
        return index <= _PILOT_STAGE_COUNT


@jax.jit
def _split_particles(
    model: Model, structure: ModelStructure, particles: MethodResult, is_multimodal: Boolean | bool
) -> tuple[Folded, MethodResult, Array]:
    folded, evaluations = fold_labels(model, structure, particles.points, is_multimodal)
    points, half = folded.fold(particles.points), len(particles.points) // 2
    # The islands get equal weights, so that a mode in a light one is kept; the refits correct them.
    log_weights = jnp.where(np.arange(2 * half) < half, 0.0, -jnp.inf).astype(float)
    return (
        folded,
        particles._replace(points=points, log_weights=log_weights, evaluations=evaluations),
        points[half:],
    )


@jax.jit
def _divide_by_covered_mass(
    key: Array, folded: Folded, final: RefitState[Proposal], held_out: Array
) -> MethodResult:
    sample, log_cap = final.result, final.max_log_weight
    log_weights = folded.log_densities(held_out) - jax.vmap(final.proposal.log_prob)(held_out)
    covered = jnp.minimum(1, jnp.exp(log_cap - log_weights)).reshape(ISLAND_COUNT // 2, -1)
    log_covered, covered_error = average_replicates(jnp.log(jnp.mean(covered, 1)))
    log_z = sample.log_z - log_covered

    # Weights too rare for the proposal's draws to have shown are known from the particles.
    relative = jnp.exp(jnp.minimum(log_weights, log_cap) - log_z)
    tail_variance = jnp.mean(jnp.where(relative > sample.draw_count / 1000, relative, 0)) / sample.draw_count
    # Mass that holds a particle or two could have escaped both samples.
    variance = jnp.maximum(sample.stderr**2, tail_variance) + covered_error**2 + (2 / len(held_out)) ** 2
    status = get_first_failure(
        (~sample.is_ok & (sample.status != int(Status.HEAVY_TAILS)), sample.status),
        (~(log_covered > -0.1), Status.POOR_OVERLAP),
    )
    return sample.add_evaluations(len(held_out))._replace(
        log_z=log_z,
        stderr=jnp.sqrt(variance),
        status=status,
        points=folded.unfold(sobol.derive_seed(key, 50), sample.points),
    )
