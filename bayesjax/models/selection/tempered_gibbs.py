"""Run and adapt the weighted tempered Gibbs sampler of linear variable selection."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from bayesjax.comparison.averaging import make_generator
from bayesjax.engine.stopping import StoppingCriteria
from bayesjax.models.chain_convergence import Iteration, exceeds_time_limit, run_to_convergence
from bayesjax.models.selection import set_moves
from bayesjax.models.selection import tempered_gibbs_kernel as kernel
from bayesjax.models.selection.dependent_sets import find_dependent_sets
from bayesjax.models.selection.g_prior import ReducedRegression
from bayesjax.models.selection.qr_state import Design
from bayesjax.models.selection.search_result import MAX_CHAIN_DRAW_COUNT, SearchResult

_CHAIN_COUNT = 16
_MAX_GRAM_COLUMNS = 12_000
_MAX_RANKED_COLUMNS = 512
_INITIAL_CAPACITY, _INITIAL_QR_CAPACITY = 32, 16
_ADAPTATION_ITERATIONS = (1, 2, 4, 8, 16)
# A dependent set whose odds are below this fraction of `tol` needs no set move.
_NEGLIGIBLE_FRACTION = 0.03


class _State(NamedTuple):
    """The models of all chains, and the kernel's adapted settings.

    Attributes:
        capacity: The most columns that a model can have.
        inclusion: A moving average of the inclusion probabilities.
        set_indices: The dependent sets that have a set move.
    """

    problem: kernel.Problem
    included: np.ndarray
    capacity: int
    inclusion: np.ndarray
    set_indices: tuple[int, ...] = ()
    iteration: int = 0


def sample_models(
    key: Array, reduced: ReducedRegression, log_prior: np.ndarray, max_width: int, criteria: StoppingCriteria
) -> SearchResult:
    """Run chains from dispersed subsets, and double the column capacity whenever a chain reaches it."""
    widths, (row_count, column_count), tol = reduced.widths, reduced.basis.shape, float(criteria.tol)
    candidate_count, max_group_width = len(widths), int(widths.max())
    offsets = np.arange(max_group_width)[:, None]
    members = np.where(offsets < widths, np.cumsum(widths) - widths + offsets, column_count)
    columns = np.vstack([reduced.basis.T, np.zeros(row_count)])
    gram = columns @ columns.T if column_count <= _MAX_GRAM_COLUMNS else None
    fit = columns @ reduced.residual, reduced.residual @ reduced.residual
    fields = columns, gram, members, widths, *fit, log_prior, reduced.g, row_count - 1.0, max_width
    problem = kernel.Problem(*jax.device_put(fields))
    max_capacity = min(max_width, column_count)
    sets = find_dependent_sets(columns[:-1], reduced.tolerances, None if gram is None else gram[:-1, :-1])
    set_masks = np.zeros((0, candidate_count), bool)

    def adapt_kernel(state: _State, models: np.ndarray, needs_qr: bool) -> _State:
        """Add moves for the sets that are probable given `models`, and use QR where cross-products fail."""
        nonlocal set_masks
        selected = set_moves.select_sets(reduced, log_prior, sets, models, tol * _NEGLIGIBLE_FRACTION)
        indices = tuple(dict.fromkeys([*state.set_indices, *selected]))[: set_moves.MAX_SET_COUNT]
        problem, capacity = state.problem, state.capacity
        needs_qr |= any(sets[i].residual @ sets[i].residual < 10 / kernel.MAX_INFLATION for i in selected)
        if needs_qr and problem.design is None:
            problem = problem._replace(design=_build_design(reduced))
        if indices != state.set_indices:
            set_masks = np.stack([set_moves.mask_candidates(reduced, sets[index]) for index in indices])
            padded = np.resize(set_masks, (set_moves.MAX_SET_COUNT, candidate_count))
            problem = problem._replace(sets=jax.device_put(padded))
            capacity = max(capacity, min(2 * int(np.max(set_masks @ widths)), max_capacity))
        return state._replace(problem=problem, capacity=capacity, set_indices=indices)

    def run_iteration(key: Array, state: _State) -> tuple[_State, Iteration[kernel.Record]]:
        capacity, inclusion = state.capacity, state.inclusion
        included, sums, total_times, record = jax.device_get(
            kernel.run_steps(key, state.problem, state.included, inclusion, capacity)
        )
        if capacity < max_capacity and record.max_width.max() + max_group_width > capacity:
            capacity = min(2 * capacity, max_capacity)
        if total_times.sum() > 1e-3:
            inclusion = 0.8 * inclusion + 0.2 * np.clip(sums.sum(0) / total_times.sum(), 0, 1)
        updated = _State(state.problem, included, capacity, inclusion, state.set_indices, state.iteration + 1)
        needs_qr = not record.ill_conditioned_fraction.mean() <= 0.01
        if needs_qr or updated.iteration in _ADAPTATION_ITERATIONS:
            updated = adapt_kernel(updated, included[:4], needs_qr)
        has_kernel_changed = updated.problem is not state.problem or updated.capacity != state.capacity
        return updated, Iteration(sums, total_times, record, has_kernel_changed)

    def estimate_seconds(state: _State) -> float:
        design, capacity = state.problem.design, state.capacity
        if design is None:
            flip_nanoseconds = column_count * (row_count if gram is None else capacity) / 5
        else:
            factor_size = capacity * (len(design.response) + capacity)
            flip_nanoseconds = 20_000 + factor_size * (column_count / 4 + capacity / 2)
        step_nanoseconds = 6000 + flip_nanoseconds + candidate_count * (9 + max_group_width**3) + capacity**2
        set_step_count = kernel.SET_MOVES_PER_ITERATION * capacity / 4 if state.set_indices else 0
        seconds = _CHAIN_COUNT * (kernel.STEPS_PER_ITERATION + set_step_count) * step_nanoseconds / 1e9
        if design is not None and exceeds_time_limit(seconds, criteria):
            raise ValueError(
                "X has nearly collinear columns, which need a method too slow for "
                f"budget={criteria.max_evaluations} at this size; replace them by a better conditioned "
                "basis, such as their differences, or increase budget"
            )
        return seconds

    empty_model = np.zeros((1, candidate_count), bool)
    capacity = max(min(4 * max_group_width, max_capacity), 1)
    initial = adapt_kernel(
        _State(problem, empty_model, capacity, np.zeros(candidate_count)), empty_model, False
    )
    capacity = _INITIAL_CAPACITY if initial.problem.design is None else _INITIAL_QR_CAPACITY
    capacity = max(min(capacity, max_capacity), initial.capacity)
    uniforms = make_generator(key).random((_CHAIN_COUNT, candidate_count))
    included = uniforms < min(0.5, capacity / (4 * column_count))
    # Many effects that matter only jointly form a mode that no sparse start reaches. Half of the chains start
    # there, so that a failure to mix between the modes gives NOT_CONVERGED.
    nested_model = _find_best_nested_model(reduced, log_prior, max_width)
    if nested_model @ widths > capacity / 4:
        included[::2] = nested_model
        while capacity < min(nested_model @ widths + max_group_width, max_capacity):
            capacity = min(2 * capacity, max_capacity)
    initial = initial._replace(included=included, capacity=capacity)
    estimate = run_to_convergence(key, run_iteration, estimate_seconds, initial, criteria)

    # A model that only a set move reaches can have this much probability without any chain visiting it.
    move_count = _CHAIN_COUNT * kernel.SET_MOVES_PER_ITERATION * len(estimate.iterations)
    unvisited_probability = min(2 * len(set_masks) / move_count, tol) * set_masks.any(0)
    estimate = estimate._replace(stderr=np.maximum(estimate.stderr, unvisited_probability))

    # Each draw is weighted by the total holding time of its chain in its iteration.
    active_columns = estimate.concatenate_draws(lambda record: record.active_columns)
    total_times = np.stack([iteration.total_weights for iteration in estimate.iterations], 1)
    weights = np.repeat(total_times, kernel.DRAWS_PER_ITERATION, 1).ravel()
    levels = (np.arange(MAX_CHAIN_DRAW_COUNT) + 0.5) / MAX_CHAIN_DRAW_COUNT
    draw_indices = np.searchsorted(np.cumsum(weights), levels * weights.sum())
    candidates = np.append(reduced.owners, candidate_count)[np.concatenate(active_columns)[draw_indices]]
    return SearchResult.from_chains(estimate, candidates, min(active_columns.shape[-1], max_width))


def _find_best_nested_model(reduced: ReducedRegression, log_prior: np.ndarray, max_width: int) -> np.ndarray:
    """Return the most probable model that consists of the candidates with the largest full-model F ratios."""
    basis, candidate_count = reduced.basis, len(reduced.widths)
    if basis.shape[1] > min(reduced.max_width, _MAX_RANKED_COLUMNS):
        return np.zeros(candidate_count, bool)
    inverse = np.linalg.inv(basis.T @ basis + 1e-10 * np.eye(basis.shape[1]))
    squares = (inverse @ (reduced.residual @ basis)) ** 2 / np.diagonal(inverse)
    order = np.argsort(-np.bincount(reduced.owners, squares) / reduced.widths)
    ranks, widths = np.argsort(order), np.append(0, np.cumsum(reduced.widths[order]))
    ordered = np.column_stack([basis[:, np.argsort(ranks[reduced.owners])], reduced.residual])
    unexplained = np.cumsum(np.linalg.qr(ordered, mode="r")[::-1, -1] ** 2)[::-1]
    scores = reduced.compute_log_bayes_factor(unexplained[widths], widths) + log_prior
    return ranks < np.argmax(scores[widths <= max_width])


def _build_design(reduced: ReducedRegression) -> Design:
    # The triangular factor has the same cross-products, and at most one row more than there are columns.
    vectors = np.linalg.qr(np.column_stack([reduced.basis, reduced.residual]), mode="r").T
    columns = np.vstack([vectors[:-1], 0 * vectors[-1]])
    owners = np.append(reduced.owners, len(reduced.widths))
    return Design(*jax.device_put((columns, vectors[-1], owners, np.append(reduced.tolerances, 0))))
