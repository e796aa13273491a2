"""The search for a posterior's modes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.density import Density
from bayesjax.core.model import Model
from bayesjax.core.modes import MAX_DENSE_DIM, MAX_MODE_COUNT, Modes, check_dense
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.status import Status, get_first_failure
from bayesjax.numerics import newton, sobol
from bayesjax.numerics.compilation import quick_jit
from bayesjax.numerics.control import copy_to_host, get_array_module, is_tracing, run_while, select_tree
from bayesjax.numerics.damped_newton import NewtonStep, ascend
from bayesjax.numerics.types import Boolean, Integer, NumericArray, Real
from bayesjax.search import conflict_search
from bayesjax.search.mode_merging import add_evaluations, drop_light_modes, merge_maxima

# Up to here NumPy does the search's algebra in less time than it would take to compile.
_MAX_HOST_DIM = 64
_MAX_CHAIN_DIM = 512
_MAX_BATCH_COUNT = 12
# With several modes, the search ends after this many batches without a new one.
_MAX_STALLED_BATCHES = 3


class SearchOptions(NamedTuple):
    """Static options of `find_modes`.

    Attributes:
        is_thorough: If False there are fewer starts and test points: for batches, and for a density whose
            every evaluation holds an optimisation.
        assume_unimodal: Whether each batch is one start, the first at the prior's centre. A mode then needs
            no second start to confirm it, and a second mode gives MISSED_MASS.
        resolves_conflicts: If False, a posterior that needs the search for conflict modes gets the status
            NOT_APPLICABLE, and that search is not compiled.
    """

    is_thorough: bool = True
    assume_unimodal: bool = False
    resolves_conflicts: bool = True


class SearchSizes(NamedTuple):
    """The cost of one gradient, the sizes of a batch, and the rows of the compiled gradient program."""

    cost: int
    start_count: int
    test_point_count: int
    block_size: int


class _SearchState(NamedTuple):
    modes: Modes
    starts: NumericArray
    batch_index: Integer = 0
    last_discovery_index: Integer = 0
    has_unexplained_point: Boolean = np.False_
    max_unconverged_value: Real = -np.inf
    unconverged_count: Integer = 0


_DEFAULT_OPTIONS = SearchOptions()


def choose_search_sizes(density: Density, options: SearchOptions = _DEFAULT_OPTIONS) -> SearchSizes:
    """Return sizes for which a search takes about as long as sampling."""
    dim = density.dim
    cost = density.cost * (1 if options.is_thorough else 32) + dim**2 // 16
    start_count = (
        1 if options.assume_unimodal else 8 if cost * dim < 2**13 else 4 if cost * dim < 2**20 else 2
    )
    test_point_count = int(np.clip(2 ** int(np.log2(2**19 / cost)) if cost < 2**19 else 0, 32, 1024))
    block_size = max(start_count * (dim + 1), test_point_count // 8)
    return SearchSizes(cost, start_count, test_point_count, block_size)


def can_search_modes(model: Model) -> bool:
    """Whether the search for modes can run."""
    return model.differentiable and model.dim <= MAX_DENSE_DIM


def check_mode_search(model: Model) -> None:
    """Raise ValueError if it cannot."""
    if not model.differentiable:
        raise ValueError(
            "model has no gradient, so its modes cannot be found; bj.evidence and bj.smc do without"
        )
    check_dense(model)


def find_modes_if_possible(key: Array, model: Model, prior_scan: PriorScan) -> Modes | None:
    """Return the modes, against which to check a proposal or draws, or None if the search cannot run."""
    return (
        find_model_modes(key, jax.lax.stop_gradient(model), prior_scan) if can_search_modes(model) else None
    )


def find_modes_if_affordable(key: Array, model: Model, prior_scan: PriorScan) -> Modes | None:
    """Return the modes for a Markov chain, or None where a dense search would take longer than the chain."""
    return find_modes_if_possible(key, model, prior_scan) if model.dim <= _MAX_CHAIN_DIM else None


def find_model_modes(
    key: Array, model: Model, prior_scan: PriorScan, options: SearchOptions = _DEFAULT_OPTIONS
) -> Modes:
    """`find_modes`, from starts spread over the prior."""
    if is_tracing() or model.dim > _MAX_HOST_DIM:
        return copy_to_host(_search_compiled(key, model, prior_scan, options))
    with np.errstate(all="ignore"):
        return _search(key, model, copy_to_host(prior_scan), options)


def find_modes(
    density: Density,
    sample_initial_points: Callable[[Integer, int], NumericArray],
    centre: NumericArray,
    scale: NumericArray,
    is_constrained: NumericArray,
    options: SearchOptions,
) -> Modes:
    """Optimise from a batch of starts, then from the test points that the modes so far explain worst.

    ``sample_initial_points(batch_index, count)`` gives the test points of each batch. The search for conflict
    modes then adds those that random starts rarely reach; `is_constrained` marks possible log scales.

    If the density is log-concave, its directional derivative towards the mode is at least the difference in
    log density. A test point where that fails for every known mode may lie in another basin. A test point
    costs one gradient, so far more of the space is screened than could be optimised from.
    """
    xp, dim = get_array_module(), density.dim
    check_dense(density)
    cost, start_count, test_point_count, block_size = choose_search_sizes(density, options)
    space = conflict_search.SearchSpace(density, centre, scale, is_constrained, block_size, cost * dim)

    def run_batch(state: _SearchState) -> _SearchState:
        test_points = xp.asarray(sample_initial_points(state.batch_index, test_point_count))
        first_starts = centre if options.assume_unimodal else test_points[:start_count]
        starts = xp.where(state.batch_index == 0, first_starts, state.starts)

        def draw_starts(iteration: Integer) -> NumericArray:
            replacements = test_points[(iteration * start_count + np.arange(start_count)) % test_point_count]
            return xp.where(iteration == 0, starts, replacements)

        maxima = newton.maximize(
            functools.partial(_evaluate_without_overflow, density),
            lambda points: space.compute_scores(points)[1:],
            draw_starts,
            centre,
            scale,
            max_iterations=24 if options.assume_unimodal else 60,
        )
        modes, is_proper = merge_maxima(state.modes, maxima)
        has_new_mode = _count_modes(modes) > _count_modes(state.modes)

        values, gradients, evaluations = space.compute_scores(test_points)
        derivatives = gradients @ modes.position.T - xp.sum(gradients * test_points, 1, keepdims=True)
        differences = modes.value - values[:, None]
        ratios = xp.where((modes.hit_count > 0) & (differences > 0), derivatives / differences, -xp.inf)
        best_ratios = xp.where(xp.isfinite(values), xp.max(ratios, 1), xp.inf).reshape(start_count, -1)
        # The worst test point of each group, rather than overall, keeps the starts apart.
        worst = xp.argmin(best_ratios, 1) + np.arange(0, test_point_count, test_point_count // start_count)
        return _SearchState(
            modes=add_evaluations(modes, evaluations),
            starts=test_points[worst],
            batch_index=state.batch_index + 1,
            last_discovery_index=xp.where(has_new_mode, state.batch_index, state.last_discovery_index),
            has_unexplained_point=xp.min(best_ratios) < 0.999,
            max_unconverged_value=xp.maximum(
                state.max_unconverged_value, xp.max(xp.where(is_proper, -xp.inf, maxima.value))
            ),
            unconverged_count=state.unconverged_count + xp.sum(~is_proper),
        )

    def should_continue(state: _SearchState) -> Boolean:
        count, index = _count_modes(state.modes), state.batch_index
        if options.assume_unimodal:
            return (state.has_unexplained_point & (count == 1) & (index <= _MAX_STALLED_BATCHES)) | (
                index == 0
            )
        stalled_count = index - state.last_discovery_index
        is_unconfirmed = state.has_unexplained_point | (state.modes.hit_count[0] == 1)
        may_find_more = xp.where(
            count > 1, stalled_count <= _MAX_STALLED_BATCHES, is_unconfirmed & (stalled_count < 2)
        )
        return (may_find_more & (count < MAX_MODE_COUNT) & (index < _MAX_BATCH_COUNT)) | (index == 0)

    initial = _SearchState(Modes.make_placeholder(dim), xp.zeros((start_count, dim)))
    return _add_conflict_modes(space, run_while(should_continue, run_batch, initial), options)


def _add_conflict_modes(
    space: conflict_search.SearchSpace, state: _SearchState, options: SearchOptions
) -> Modes:
    """Complete the modes from random starts, and compute the status of the whole search."""
    xp = get_array_module()
    may_conflict, evaluations = conflict_search.detect_conflict(space, state.modes)
    result = conflict_search.search_conflict_modes(
        space, add_evaluations(state.modes, evaluations), options.resolves_conflicts and may_conflict
    )
    # Light modes from random starts are a sign of unseen ones, but a conflict explains those that it creates.
    max_deficit = xp.where(result.modes.has_conflict, conflict_search.NEGLIGIBLE_LOG_MASS, xp.inf)
    modes = drop_light_modes(result.modes, result.modes.log_mass[0] - max_deficit)
    count = _count_modes(modes)
    is_full = xp.maximum(count, _count_modes(state.modes)) == MAX_MODE_COUNT
    may_have_more = is_full | (state.batch_index == _MAX_BATCH_COUNT) | xp.any(result.modes.hit_count == 1)
    has_failed = (state.max_unconverged_value > modes.value[0] - 20 - space.density.dim) | (
        2 * state.unconverged_count > state.batch_index * len(state.starts)
    )
    status = get_first_failure(
        (xp.maximum(state.max_unconverged_value, modes.value[0]) == -xp.inf, Status.NO_FINITE_START),
        (may_conflict & (not options.resolves_conflicts), Status.NOT_APPLICABLE),
        (has_failed | result.has_unexplained_mass, Status.NOT_CONVERGED),
        (count > 1 if options.assume_unimodal else may_have_more, Status.MISSED_MASS),
    )
    return modes._replace(status=status).cast_dtypes()


@jax.jit
def refine_modes(density: Density, modes: Modes) -> Modes:
    """Replace the search's difference quotients by exact Hessians."""

    def refine_mode(mode: tuple[Array, ...]) -> tuple[Array, ...]:
        position, scale, value, log_mass = mode

        def compute_local_density(offset: Array) -> Array:
            return density.log_density(position + scale @ offset)

        def compute_covariance(offset: Array) -> Array:
            return jnp.linalg.inv(-jax.hessian(compute_local_density)(offset))

        def compute_step(offset: Array) -> NewtonStep:
            local_value, gradient = jax.value_and_grad(compute_local_density)(offset)
            step = compute_covariance(offset) @ gradient
            return NewtonStep(local_value, step, step @ gradient)

        ascent = ascend(compute_step, jnp.zeros(density.dim), tolerance=1e-20, max_iterations=4)
        offset, improvement = ascent.point, ascent.newton_step.value - value
        root = jnp.linalg.cholesky(compute_covariance(offset))
        change = improvement + jnp.sum(jnp.log(jnp.diagonal(root)))
        refined = (position + scale @ offset, scale @ root, value + improvement, log_mass + change)
        return select_tree(jnp.isfinite(change) & (offset @ offset < 1), refined, mode)

    old = (modes.position, modes.scale, modes.value, modes.log_mass)
    position, scale, value, log_mass = jax.lax.map(refine_mode, old)
    return modes._replace(position=position, scale=scale, value=value, log_mass=log_mass)


def _count_modes(modes: Modes) -> Integer:
    return (modes.hit_count > 0).sum()


def _search(key: Array, model: Model, prior_scan: PriorScan, options: SearchOptions) -> Modes:
    sample = functools.partial(_sample_initial_points, key, model, prior_scan)
    return find_modes(model, sample, prior_scan.centre, prior_scan.scale, model.is_constrained, options)


_search_compiled = quick_jit(_search, static_argnums=3)


@quick_jit
def _evaluate_without_overflow(density: Density, points: Array) -> tuple[Array, Array]:
    """Minus infinity where a bijection overflows, since its value is clipped while its Jacobian grows."""
    values, evaluations = density.evaluate_and_count(points)
    if isinstance(density, Model) and (count := density.is_constrained.sum()):
        log_jacobians = jax.vmap(density.constrain_with_jacobian)(points)[1]
        values = jnp.where(
            log_jacobians > float(count * np.log(jnp.finfo(values.dtype).max)), -jnp.inf, values
        )
    return values, jnp.asarray(evaluations, float)


@functools.partial(quick_jit, static_argnums=4)
def _sample_initial_points(
    key: Array, model: Model, prior_scan: PriorScan, index: Integer, count: int
) -> Array:
    return prior_scan.sample_initial_points(sobol.derive_seed(key, index), model, count)
