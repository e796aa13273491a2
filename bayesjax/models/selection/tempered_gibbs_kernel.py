"""An informed kernel over subsets: weighted tempered Gibbs (Zanella and Roberts 2019, JRSS B 81).

An included candidate is removed at a rate given by its weight, and an excluded one is added at that rate
times its conditional odds. No step is rejected, and each state is weighted by its expected holding time. Even
a column of probability near 1 is removed regularly, which lets a correlated predictor replace it.

The odds of all candidates come from the diagonal blocks of the swept cross-product matrix (Goodnight 1979),
which one flip updates in O(k p). Nearly dependent columns are also flipped as a set, by Metropolis moves, and
where cross-products cannot resolve them the odds come from QR factorisations.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.engine.chains import run_chain
from bayesjax.models.selection import set_moves
from bayesjax.models.selection.qr_state import Design, QRState, factorize_model
from bayesjax.models.uniform_chain import run_uniform_chain
from bayesjax.numerics import variates
from bayesjax.numerics.control import select_tree
from bayesjax.numerics.weights import resample_systematic

STEPS_PER_ITERATION = 512
DRAWS_PER_ITERATION = 16
SET_MOVES_PER_ITERATION = 16
MAX_INFLATION = 1e8
# Cross-products cannot distinguish a column with a smaller residual sum of squares from a collinear one.
_MIN_PIVOT = 1e-10


class Problem(NamedTuple):
    """The reduced regression on the device.

    Attributes:
        columns: One row for each column of the basis, and a last row of zeros whose index is the padding.
        gram: Their cross-products, unless there are too many.
        members: The column indices of each candidate, padded to shape ``(width, candidate)``.
        correlations: The product of each column with the response.
        unexplained: 1 - R^2 of the model with no candidates.
        sets: Masks of the candidates that are also flipped together, if there are any.
        design: Present if the odds are computed by QR factorisation.
    """

    columns: Array
    gram: Array | None
    members: Array
    widths: Array
    correlations: Array
    unexplained: Array
    log_prior: Array
    g: Array
    degrees_of_freedom: Array
    max_width: Array
    sets: Array | None = None
    design: Design | None = None

    @property
    def padding(self) -> int:
        return len(self.columns) - 1


class Record(NamedTuple):
    """One iteration of each chain. Sums are weighted by holding time, and `active_columns` are draws."""

    size_sums: Array
    coefficient_sums: Array
    active_columns: Array
    ill_conditioned_fraction: Array
    max_width: Array


class _SweptState(NamedTuple):
    """The required blocks of the cross-products, swept on `active_columns`.

    Attributes:
        active_block: Among the active columns: minus the inverse of their cross-products.
        blocks: Within each candidate, of shape ``(width, width, candidate)``.
        response: With the response; for an active column, its coefficient.
    """

    included: Array
    active_columns: Array
    active_block: Array
    blocks: Array
    response: Array
    unexplained: Array


type _ModelState = _SweptState | QRState


class _ChainState(NamedTuple):
    model: _ModelState
    inclusion_sums: Array


class _StepInfo(NamedTuple):
    holding_time: Array
    active_columns: Array
    coefficients: Array
    size: Array
    inflation: Array


@jax.jit(static_argnums=4)
def run_steps(
    key: Array, problem: Problem, included: Array, inclusion: Array, capacity: int
) -> tuple[Array, Array, Array, Record]:
    """Run one iteration. Return each chain's model, inclusion sums and total holding time, and the record."""
    # Candidates whose estimated `inclusion` is near 1/2 are flipped most often.
    log_flip_weights = jnp.log(jnp.maximum(2 * jnp.sqrt(inclusion * (1 - inclusion)), 0.1))

    def compute_rates(model: _ModelState) -> tuple[Array, Array, Array]:
        """Return each candidate's log odds and relative flip rate, and the expected holding time."""
        log_odds = _compute_log_odds(problem, model)
        log_rates = log_flip_weights + jnp.where(model.included, 0, log_odds)
        peak = jnp.maximum(jnp.max(log_rates), -300)
        rates = jnp.exp(log_rates - peak)
        # The bounds keep the time finite if no flip is possible, and positive if a rate is huge.
        return log_odds, rates, jnp.exp(-jnp.minimum(peak, 600)) / jnp.maximum(rates.sum(), 1)

    def take_step(uniform: Array, state: _ChainState) -> tuple[_ChainState, _StepInfo]:
        model = state.model
        log_odds, rates, holding_time = compute_rates(model)
        if isinstance(model, QRState):
            coefficients, inflation = model.coefficients, jnp.zeros(())
        else:
            coefficients = model.response[model.active_columns]
            inflation = -model.active_block.diagonal().min()
        candidate = variates.categorical(uniform, rates)
        flipped = _flip_candidate(problem, model, candidate, rates.sum() > 0)
        info = _StepInfo(holding_time, model.active_columns, coefficients, model.included.sum(), inflation)
        return _ChainState(flipped, state.inclusion_sums + holding_time / (1 + jnp.exp(-log_odds))), info

    def compute_log_target(model: _ModelState) -> Array:
        """Return the jump chain's log stationary probability: the posterior over the holding time."""
        log_fit = problem.degrees_of_freedom * jnp.log1p(problem.g * jnp.maximum(model.unexplained, 0))
        log_penalty = jnp.sum(model.active_columns < problem.padding) * jnp.log1p(problem.g)
        *_, holding_time = compute_rates(model)
        return problem.log_prior[model.included.sum()] - (log_fit + log_penalty) / 2 - jnp.log(holding_time)

    def run_block(key: Array, state: _ChainState) -> tuple[_ChainState, _StepInfo]:
        """Apply one set move and then several steps."""
        assert problem.sets is not None
        set_key, step_key = variates.split(key)
        uniforms = variates.uniform(set_key, 3 + len(inclusion))
        proposed, log_ratio = set_moves.propose_model(problem.sets, state.model.included, uniforms[1:])
        model = _build_model_state(problem, proposed, capacity)
        log_ratio += compute_log_target(model) - compute_log_target(state.model)
        is_accepted = jnp.all(model.included == proposed) & (jnp.log(uniforms[0]) < log_ratio)
        state = state._replace(model=select_tree(is_accepted, model, state.model))
        return run_uniform_chain(step_key, take_step, state, STEPS_PER_ITERATION // SET_MOVES_PER_ITERATION)

    def run_single_chain(key: Array, included: Array) -> tuple[Array, Array, Array, Record]:
        chain_key, resampling_key = variates.split(key)
        # Rebuilding the state in each iteration keeps rounding errors from accumulating.
        state = _ChainState(_build_model_state(problem, included, capacity), jnp.zeros(len(included)))
        if problem.sets is None:
            state, info = run_uniform_chain(chain_key, take_step, state, STEPS_PER_ITERATION)
        else:
            state, info = run_chain(
                chain_key, run_block, state, SET_MOVES_PER_ITERATION, lambda _, info: info
            )
            info = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), info)
        times, columns = info.holding_time, info.active_columns
        record = Record(
            jnp.zeros(capacity + 1).at[info.size].add(times),
            jnp.zeros(problem.padding).at[columns].add(times[:, None] * info.coefficients, mode="drop"),
            columns[
                resample_systematic(variates.uniform(resampling_key), jnp.log(times), DRAWS_PER_ITERATION)
            ],
            jnp.sum(times * (info.inflation > MAX_INFLATION)) / times.sum(),
            jnp.sum(columns < problem.padding, 1).max(),
        )
        # A NaN in the state must propagate to the estimate.
        return state.model.included, state.inclusion_sums + 0 * state.model.unexplained, times.sum(), record

    # Running one chain at a time keeps its rows of `gram` in cache.
    return lax.map(lambda inputs: run_single_chain(*inputs), (variates.split(key, len(included)), included))


def _compute_changes(problem: Problem, model: _ModelState) -> tuple[Array, Array]:
    """Return for each candidate the decrease of `unexplained` by its flip, and whether it is collinear."""
    if isinstance(model, QRState):
        return model.change, model.is_collinear
    blocks, response = model.blocks, _group_by_candidate(problem, model.response)
    change, is_collinear = jnp.zeros(len(model.included)), jnp.zeros_like(model.included)
    while len(response):
        pivot = blocks[0, 0]
        is_collinear |= pivot < _MIN_PIVOT
        change += response[0] ** 2 / pivot
        row = blocks[0, 1:] / pivot
        blocks, response = blocks[1:, 1:] - blocks[1:, :1] * row, response[1:] - response[0] * row
    return change, is_collinear


def _compute_log_odds(problem: Problem, model: _ModelState) -> Array:
    """Return each candidate's log posterior odds of inclusion, given the others."""
    change, is_collinear = _compute_changes(problem, model)

    def compute_log_scale(unexplained: Array) -> Array:
        return jnp.log((1 + problem.g * jnp.maximum(unexplained, 0)) / (1 + problem.g))

    log_scale_ratio = compute_log_scale(model.unexplained) - compute_log_scale(model.unexplained - change)
    log_fit_ratio = problem.degrees_of_freedom / 2 * log_scale_ratio
    sizes = jnp.clip(model.included.sum() + np.arange(-1, 2), 0, len(model.included))
    smaller, current, larger = problem.log_prior[sizes]
    log_odds = jnp.where(model.included, current - smaller - log_fit_ratio, larger - current + log_fit_ratio)
    width = jnp.sum(model.active_columns < problem.padding)
    free_capacity = jnp.minimum(problem.max_width, len(model.active_columns)) - width
    is_infeasible = ~model.included & (is_collinear | (problem.widths > free_capacity))
    return jnp.where(is_infeasible, -jnp.inf, log_odds - problem.widths * jnp.log1p(problem.g) / 2)


def _make_empty_state(problem: Problem, capacity: int) -> _ModelState:
    width, candidate_count = problem.members.shape
    included = jnp.zeros(candidate_count, bool)
    if problem.design is not None:
        return factorize_model(problem.design, problem.members, included, capacity)
    identity = jnp.broadcast_to(jnp.eye(width)[..., None], (width, width, candidate_count))
    # A candidate in the span of the forced columns has a zero column.
    blocks = identity.at[0, 0].set(jnp.sum(problem.columns[problem.members[0]] ** 2, 1))
    active_columns, active_block = jnp.full(capacity, problem.padding), jnp.zeros((capacity, capacity))
    return _SweptState(
        included, active_columns, active_block, blocks, problem.correlations, problem.unexplained
    )


def _build_model_state(problem: Problem, requested: Array, capacity: int) -> _ModelState:
    """Return the state with each `requested` candidate that is feasible given the earlier ones."""

    def add_candidate(carry: tuple[_ModelState, Array]) -> tuple[_ModelState, Array]:
        model, is_pending = carry
        candidate = jnp.argmax(is_pending)
        is_feasible = _compute_log_odds(problem, model)[candidate] > -jnp.inf
        return _flip_candidate(problem, model, candidate, is_feasible), is_pending.at[candidate].set(False)

    def has_pending(carry: tuple[_ModelState, Array]) -> Array:
        _, is_pending = carry
        return is_pending.any()

    model, _ = lax.while_loop(has_pending, add_candidate, (_make_empty_state(problem, capacity), requested))
    return model


def _flip_candidate(
    problem: Problem, model: _ModelState, candidate: Array, is_feasible: Array
) -> _ModelState:
    is_added = ~model.included[candidate]
    included = model.included.at[candidate].set(is_added == is_feasible)
    if problem.design is not None:
        return factorize_model(problem.design, problem.members, included, len(model.active_columns))
    sign, padding, gram = jnp.where(is_added, 1.0, -1.0), problem.padding, problem.gram

    def sweep_column(member: Array, state: _SweptState) -> _SweptState:
        column, active, active_block = (
            problem.members[member, candidate],
            state.active_columns,
            state.active_block,
        )
        index = jnp.argmax(active == jnp.where(is_added, padding, column))
        # `row` is the pivot's row of the swept matrix, and `active_row` its entries in the active columns.
        if gram is None:
            vectors = problem.columns[active]
            products = vectors @ problem.columns[column]
            active_row = jnp.where(is_added, -active_block @ products, active_block[index])
            row = problem.columns @ (is_added * problem.columns[column] - active_row @ vectors)
        else:
            active_row = jnp.where(is_added, -active_block @ gram[active, column], active_block[index])
            stop = jnp.max(jnp.where(active < padding, jnp.arange(len(active)) + 1, 0))

            def subtract_four_rows(block: Array, row: Array) -> Array:
                for i in 4 * block + np.arange(4):
                    row -= jnp.where(i < stop, active_row[i], 0) * gram[active[i]]
                return row

            row = lax.fori_loop(0, (stop + 3) // 4, subtract_four_rows, is_added * gram[column])
        row = row.at[active].set(active_row)
        pivot, pivot_response = row[column], state.response[column]

        # With the pivot's entry shifted by one, the rank-one update also rescales the pivot's row.
        row = row.at[column].add(-sign)
        grouped_row = _group_by_candidate(problem, row)
        blocks = state.blocks - grouped_row * grouped_row[:, None] / pivot
        new_active = active.at[index].set(jnp.where(is_added, column, padding))
        new_active_row = jnp.where(is_added, active_row.at[index].set(-1), active_row)
        active_block -= jnp.outer(new_active_row, new_active_row) / pivot
        return _SweptState(
            state.included,
            new_active,
            active_block * jnp.outer(new_active < padding, new_active < padding),
            blocks.at[member, member, candidate].set(-1 / pivot),
            state.response - row * pivot_response / pivot,
            state.unexplained - pivot_response**2 / pivot,
        )

    model = lax.fori_loop(0, is_feasible * problem.widths[candidate], sweep_column, model)
    return model._replace(included=included)


def _group_by_candidate(problem: Problem, by_column: Array) -> Array:
    return by_column[None, :-1] if len(problem.members) == 1 else by_column[problem.members]
