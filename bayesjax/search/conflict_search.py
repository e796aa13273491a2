"""The search for the modes that a conflict between prior and data creates.

Such a posterior has a mode near the maximum likelihood estimate, a mode near the prior with an inflated scale
parameter, and possibly more between them. Random starts rarely reach all of them. Each is the solution of a
relaxed problem, in which the prior is down-weighted or the scale parameters are fixed, so the search solves
those problems and then maximises the posterior density from their solutions.
"""

from typing import NamedTuple

import numpy as np

from bayesjax.core.density import Density
from bayesjax.core.model import Model
from bayesjax.core.modes import Modes
from bayesjax.numerics import linalg, newton
from bayesjax.numerics.control import get_array_module, run_if, run_while, select_tree
from bayesjax.numerics.types import Boolean, Integer, NumericArray, Real
from bayesjax.search.mode_merging import add_evaluations, merge_maxima
from bayesjax.search.weighted_prior import Scores, compute_scores

# A mode this many nats below the heaviest has no effect on any estimate.
NEGLIGIBLE_LOG_MASS = 30.0
# Displacements of a log scale parameter from its value at a mode, one for each start.
_OFFSETS = np.array([-16.0, -7.0, -3.0, 3.0, 7.0, 16.0])
# The first removes even a heavy-tailed prior; the second still bounds what the likelihood leaves flat.
_PRIOR_WEIGHTS = np.array([1e-12, 1e-4])
_FEW_OFFSETS = np.array([-7.0, 7.0])
# Above this dimension, only a model with a scale parameter is searched.
_MAX_DIM_WITHOUT_SCALES = 32
_MAX_ORIGINS = 3
_MAX_ITERATIONS = 30
_MIN_LIKELIHOOD_FRACTION = 0.03
# On the prior's side, a location's conditional sd is at least 0.25 of the scanned scale of a Cauchy prior.
_MAX_RELATIVE_SD = 0.1
_PROFILE_OFFSETS = np.array([1.0, 2.0, 3.0, 4.5, 6.0, 8.0, 11.0])
_MIN_ASYMMETRY = np.log(4)
# A conditional optimum within this many nats of the heaviest mode holds at least about 0.1% of the mass.
_MAX_LOG_MASS_DEFICIT = 7.0


class SearchSpace(NamedTuple):
    """A density, with the location and scale of its prior along each axis."""

    density: Density
    centre: NumericArray
    scale: NumericArray
    is_constrained: NumericArray
    """Whether each coordinate is the transform of a constrained parameter, and so may be a log scale."""
    block_size: int
    hessian_cost: int
    """The time of one Newton step, in the units of `Density.cost`."""

    @property
    def is_expensive(self) -> bool:
        """Whether to solve only the few relaxed problems that are most likely to find a mode."""
        return self.hessian_cost >= 2**20

    @property
    def has_separate_prior(self) -> bool:
        """False for a marginal density, and for a model whose prior only centres the search."""
        return isinstance(self.density, Model) and self.density.structure.has_separate_prior

    def compute_scores(self, points: NumericArray, prior_weights: NumericArray | None = None) -> Scores:
        """`weighted_prior.compute_scores` for this density."""
        return compute_scores(self.density, points, self.block_size, prior_weights)


class ConflictResult(NamedTuple):
    """The modes after the search."""

    modes: Modes
    unexplained_log_mass: Real
    """The largest Laplace mass of a conditional optimum from which no mode was reached."""

    @property
    def has_unexplained_mass(self) -> Boolean:
        """Whether appreciable mass lies where there is no mode, as in a funnel."""
        return self.modes.log_mass[0] - _MAX_LOG_MASS_DEFICIT < self.unexplained_log_mass


class _Detection(NamedTuple):
    may_conflict: Boolean
    evaluations: Real


class _Starts(NamedTuple):
    """One relaxed problem a row."""

    position: NumericArray
    fixed_stage_count: NumericArray
    """For each coordinate, the number of stages during which it stays at `position`."""
    prior_weight: NumericArray


class _SearchState(NamedTuple):
    result: ConflictResult
    pass_index: Integer
    pending: NumericArray
    """The priority of each coordinate that the current pass has yet to vary; 0 for the others."""
    is_scale: NumericArray
    problem_count: Integer


class _StageState(NamedTuple):
    stage: Integer
    maxima: newton.Maxima
    conditional_log_mass: NumericArray


def detect_conflict(space: SearchSpace, modes: Modes) -> _Detection:
    """Decide whether to search for conflict modes. A regular posterior costs ``dim + 1`` gradients."""
    xp = get_array_module()
    if not isinstance(space.density, Model):
        detection = _detect_marginal_conflict(space, modes)
    elif space.has_separate_prior:
        detection = _detect_nonconcave_likelihood(space, modes)
    else:
        detection = _Detection(np.True_, 0.0)
    # If every start ran down a funnel, the mode with an inflated scale may still exist.
    is_funnel = (modes.value[0] > -np.inf) & xp.any(space.is_constrained) & (not space.is_expensive)
    return detection._replace(
        may_conflict=xp.where(modes.hit_count[0] > 0, detection.may_conflict, is_funnel)
    )


def search_conflict_modes(space: SearchSpace, modes: Modes, condition: Boolean | bool) -> ConflictResult:
    """If `condition` holds, add to `modes` those that relaxed problems lead to."""
    initial = ConflictResult(modes, get_array_module().asarray(-np.inf, modes.value.dtype))
    return run_if(condition, lambda result: _run_passes(space, result), initial)


def _detect_nonconcave_likelihood(space: SearchSpace, modes: Modes) -> _Detection:
    """Whether the likelihood fails to be clearly concave where a conflict would make it so.

    At a mode on the prior's side, the likelihood is convex or supplies almost none of the curvature in some
    direction. If the mode is far from the prior, another needs a likelihood that is not concave at the prior.
    """
    xp, dim = get_array_module(), space.density.dim
    mode, basis, spacing = modes.position[0], modes.scale[0], newton.get_difference_spacing()
    is_far = xp.sum(((mode - space.centre) / space.scale) ** 2) > dim + 6
    points = xp.where(is_far, space.centre, mode) + spacing * np.eye(dim + 1, dim, -1) @ basis.T
    scores = space.compute_scores(points, np.zeros(dim + 1))
    gradients = scores.gradients @ basis
    curvature = (gradients[:1] - gradients[1:]) / spacing
    curvature = (curvature + curvature.T) / 2
    unit = xp.where(is_far, xp.max(xp.diagonal(curvature)), 1)
    shifted = curvature - _MIN_LIKELIHOOD_FRACTION * xp.abs(unit) * np.eye(dim)
    is_concave = xp.all(xp.isfinite(linalg.cholesky(shifted[None])))
    return _Detection((modes.mode_count > 1) | ~is_concave, scores.evaluations)


def _detect_marginal_conflict(space: SearchSpace, modes: Modes) -> _Detection:
    """Look for signs of a conflict in the marginal density of a hierarchy, whose prior has only a scan.

    A location shows a conflict by lying far from its prior or, on the prior's side, by a conditional
    precision under twice the prior's. A scale shows one by a density that rises away from the mode.
    """
    xp, dim, mode = get_array_module(), space.density.dim, modes.position[0]
    inverse_root = linalg.solve_lower(modes.scale[:1], xp.eye(dim)[None])[0]
    relative_sd = 1 / xp.linalg.norm(inverse_root, axis=0) / space.scale
    distance = xp.abs(mode - space.centre) / space.scale
    # A mode at the kink of a Laplace prior is narrow without any data.
    is_atypical = (relative_sd > _MAX_RELATIVE_SD) | (distance > 2) | (distance < 1e-3)

    def detect_rising_scale(_: _Detection) -> _Detection:
        offsets = np.append(_PROFILE_OFFSETS, -_PROFILE_OFFSETS)[:, None, None] * np.eye(dim)
        scores = space.compute_scores((mode + offsets * space.is_constrained).reshape(-1, dim))
        is_rising = xp.sum(scores.gradients.reshape(offsets.shape) * offsets, 2) > 0
        return _Detection(xp.any(space.is_constrained & is_rising), scores.evaluations)

    has_sign = (modes.mode_count > 1) | xp.any(is_atypical & ~space.is_constrained)
    return run_if(~has_sign, detect_rising_scale, _Detection(has_sign, 0.0))


def _get_origin(space: SearchSpace, modes: Modes, rank: Integer) -> NumericArray:
    """The mode of this rank, or the prior's centre if no start has converged."""
    return get_array_module().where(modes.hit_count[rank] > 0, modes.position[rank], space.centre)


def _score_scale_coordinates(space: SearchSpace, modes: Modes) -> tuple[NumericArray, Real]:
    """Return a positive score for each possible log scale and 0 for other coordinates, and the evaluations.

    The log density falls exponentially on one side of a log scale's mode, and linearly on the other.
    """
    xp, dim = get_array_module(), space.density.dim
    offsets = 3 * np.vstack([np.zeros(dim), np.eye(dim), -np.eye(dim)])
    values, _, evaluations = space.compute_scores(_get_origin(space, modes, 0) + offsets)
    above, below = xp.clip(xp.nan_to_num(values[0] - values[1:], nan=1e30), 0, 1e30).reshape(2, dim) + 0.5
    asymmetry = xp.minimum(xp.abs(xp.log(above / below)), 10)
    return xp.where(asymmetry > _MIN_ASYMMETRY, asymmetry, 0) + 10 * space.is_constrained, evaluations


def _run_passes(space: SearchSpace, initial: ConflictResult) -> ConflictResult:
    """Vary one coordinate at a time, from the heaviest mode so far.

    The first pass varies the scale parameters. If it finds a conflict, each later pass starts from one of the
    heaviest modes and also varies the coordinates in which the modes differ, which finds their combinations.
    """
    xp, dim = get_array_module(), space.density.dim
    scale_scores, evaluations = _score_scale_coordinates(space, initial.modes)
    initial = initial._replace(modes=add_evaluations(initial.modes, evaluations))
    max_problem_count = 2 if space.is_expensive else 4 if space.hessian_cost >= 2**17 else 12
    needs_no_scale = space.has_separate_prior and dim <= _MAX_DIM_WITHOUT_SCALES

    def solve_next(state: _SearchState) -> _SearchState:
        coordinate = xp.argmax(state.pending)
        starts = _make_starts(space, state, coordinate)
        result = _update_result(state.result, *_maximize_in_stages(space, starts))
        pending = xp.where(np.arange(dim) == coordinate, 0, state.pending)
        is_pass_done = ~xp.any(pending > 0) | (state.problem_count + 1 >= max_problem_count)
        following = _SearchState(
            result,
            state.pass_index + 1,
            _score_differences(result.modes, scale_scores),
            state.is_scale,
            0 * state.problem_count,
        )
        same = state._replace(result=result, pending=pending, problem_count=state.problem_count + 1)
        return select_tree(is_pass_done, following, same)

    def should_continue(state: _SearchState) -> Boolean:
        log_mass = state.result.modes.log_mass
        origin_count = xp.minimum(xp.sum(log_mass > log_mass[0] - _MAX_LOG_MASS_DEFICIT), _MAX_ORIGINS)
        first = (state.pass_index == 0) & (needs_no_scale | xp.any(state.is_scale))
        return first | (state.result.modes.has_conflict & (state.pass_index <= origin_count))

    zero = xp.asarray(0, "int32")
    state = _SearchState(initial, zero, scale_scores, scale_scores > 0, zero)
    return run_while(should_continue, solve_next, state).result


def _get_range(modes: Modes) -> tuple[NumericArray, NumericArray]:
    """The least and greatest value of each coordinate over the modes."""
    xp = get_array_module()
    positions = xp.where((modes.hit_count > 0)[:, None], modes.position, modes.position[0])
    return positions.min(0), positions.max(0)


def _score_differences(modes: Modes, scale_scores: NumericArray) -> NumericArray:
    """Priorities of the coordinates in which the modes lie more than 3 standard deviations apart."""
    xp, (lower, upper) = get_array_module(), _get_range(modes)
    deviations = xp.where((modes.hit_count > 0)[:, None], xp.linalg.norm(modes.scale, axis=2), 0).max(0)
    separation = (upper - lower) / deviations
    return xp.where(separation > 3, xp.minimum(xp.log(separation), 10) + scale_scores, 0)


def _make_starts(space: SearchSpace, state: _SearchState, coordinate: Integer) -> _Starts:
    """Starts with `coordinate` fixed at several values, then starts with the prior down-weighted."""
    xp, modes = get_array_module(), state.result.modes
    origin = _get_origin(space, modes, xp.maximum(state.pass_index - 1, 0))
    is_varied = np.arange(space.density.dim) == coordinate
    lower, upper = _get_range(modes)
    offsets = _FEW_OFFSETS if space.is_expensive else _OFFSETS
    grid = lower + np.linspace(0, 1, len(offsets))[:, None] * (upper - lower)
    position = xp.where(is_varied, xp.where(state.pass_index == 0, origin + offsets[:, None], grid), origin)
    # With every scale fixed the rest is nearly Gaussian. If a location is varied, the scales stay free.
    fixed_stage_count = xp.where(is_varied, 2, state.is_scale & state.is_scale[coordinate])
    weights = _PRIOR_WEIGHTS[: (1 if space.is_expensive else 2) * space.has_separate_prior]
    return _Starts(
        xp.vstack([position, xp.tile(origin, (len(weights), 1))]),
        xp.vstack(
            [xp.tile(fixed_stage_count, (len(offsets), 1)), xp.tile(state.is_scale, (len(weights), 1))]
        ),
        np.append(np.ones(len(offsets)), weights),
    )


def _maximize_in_stages(space: SearchSpace, starts: _Starts) -> tuple[newton.Maxima, NumericArray]:
    """Maximise three times, freeing the fixed coordinates in turn, and last with the prior's full weight.

    Also returns the largest Laplace mass of each start's solutions, per unit of their fixed coordinates.
    """
    xp, (count, dim) = get_array_module(), starts.position.shape

    def run_stage(state: _StageState) -> _StageState:
        anchor = state.maxima.position
        is_fixed = (state.stage < starts.fixed_stage_count)[:, None]
        weights = xp.where(state.stage < 2, starts.prior_weight, 1)

        def evaluate(points: NumericArray) -> Scores:
            points = points.reshape(count, -1, dim)
            # A fixed coordinate is replaced by an independent standard normal one.
            displacement = xp.where(is_fixed, points - anchor[:, None], 0)
            values, gradients, evaluations = space.compute_scores(
                xp.where(is_fixed, anchor[:, None], points).reshape(-1, dim),
                xp.repeat(weights, points.shape[1]),
            )
            gradients = xp.where(is_fixed, -displacement, gradients.reshape(points.shape)).reshape(-1, dim)
            return Scores(values - xp.sum(displacement**2, 2).ravel() / 2, gradients, evaluations)

        def compute_values(points: NumericArray) -> tuple[NumericArray, Real]:
            scores = evaluate(points)
            return scores.values, scores.evaluations

        maxima = newton.maximize(
            compute_values,
            lambda points: evaluate(points)[1:],
            lambda _: anchor,
            space.centre,
            space.scale,
            max_iterations=_MAX_ITERATIONS,
            independent=True,
        )
        log_mass = maxima.value + xp.linalg.slogdet(maxima.basis)[1] + dim / 2 * np.log(2 * np.pi)
        log_mass = xp.where(maxima.converged & (starts.prior_weight == 1), log_mass, -xp.inf)
        maxima = maxima._replace(evaluations=maxima.evaluations + state.maxima.evaluations)
        return _StageState(state.stage + 1, maxima, xp.fmax(log_mass, state.conditional_log_mass))

    placeholder = newton.Maxima.make_placeholder(count, dim)
    initial = _StageState(xp.asarray(0), placeholder._replace(position=starts.position), placeholder.value)
    final = run_while(lambda state: state.stage < 3, run_stage, initial)
    return final.maxima, final.conditional_log_mass


def _update_result(
    old: ConflictResult, maxima: newton.Maxima, conditional_log_mass: NumericArray
) -> ConflictResult:
    xp = get_array_module()
    # Unlike a random start, a deterministic one needs no second hit to confirm its mode.
    converged_maxima = maxima._replace(value=xp.where(maxima.converged, maxima.value, -xp.inf))
    modes, is_proper = merge_maxima(old.modes, converged_maxima, hits_per_maximum=2)
    offsets = linalg.solve_lower(old.modes.scale[:1], (maxima.position - old.modes.position[0]).T[None])[0]
    has_other_mode = (old.modes.hit_count[0] > 0) & xp.any(is_proper & (xp.sum(offsets**2, 0) > 1))
    return ConflictResult(
        modes._replace(has_conflict=modes.has_conflict | has_other_mode),
        xp.maximum(old.unexplained_log_mass, xp.max(xp.where(is_proper, -xp.inf, conditional_log_mass))),
    )
