"""The Markov kernel over the positions of the changes in the rate of a Poisson process on (0, 1).

The rates are integrated out, so a jump only adds or removes positions and has no Jacobian. Positions are also
born in pairs, because a short burst raises the likelihood only once both of its ends are present. A chain's
positions are unordered and padded with 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaln

from bayesjax.models.uniform_chain import run_uniform_chain
from bayesjax.numerics import variates
from bayesjax.numerics.types import NumericArray

CHAIN_COUNT = 64
SWEEPS_PER_ITERATION = 512
_SWEEPS_PER_DRAW = 16
_CELL_COUNT = 32


class Problem(NamedTuple):
    """The prior, the proposal and the data.

    Attributes:
        shape: With `rate`, the gamma prior of each segment's rate.
        log_count_terms: The terms of a segment's log evidence that depend only on its event count.
        log_size_terms: The log prior of k, with the normalising constant of the positions' prior.
        knots: The edges of cells in which new positions are proposed with equal probability.
        log_min_step: The log of the shortest shift, and of the shortest burst, that is proposed.
        times: The sorted times and a final 2, either shared or with a row for each chain.
    """

    shape: float
    rate: float
    log_count_terms: Array
    log_size_terms: Array
    knots: Array
    log_min_step: float
    times: NumericArray


def build_problem(times: np.ndarray, shape: float, rate: float, log_prior: np.ndarray) -> Problem:
    """Return the problem for sorted `times`, with a proposal that is fitted to them."""
    log_count_terms = shape * np.log(rate) - gammaln(shape) + gammaln(shape + np.arange(len(times) + 1))
    log_size_terms = log_prior + gammaln(2 * np.arange(len(log_prior)) + 2)
    # The proposal is an equal mixture of the uniform distribution and that of the events.
    grid = np.unique(np.r_[0, times, 1])
    knots = np.interp(np.linspace(0, 1, _CELL_COUNT + 1), (grid + np.linspace(0, 1, len(grid))) / 2, grid)
    log_min_step = np.log(np.clip(np.diff(grid).min(), 1e-9, 1e-3))
    fields = shape, rate, log_count_terms, log_size_terms, knots, log_min_step, append_sentinel(times)
    return Problem._make(fields)


def append_sentinel(times: np.ndarray) -> np.ndarray:
    """Append a time after the window's end, so that the searched array is never empty."""
    return np.insert(times, times.shape[-1], 2, axis=-1)


@jax.jit
def run_sweeps(key: Array, problem: Problem, positions: Array) -> tuple[Array, Array, Array, Array]:
    """Run one iteration. Return each chain's positions, histogram of k, thinned draws and switch count."""

    def update_chain(times: NumericArray, positions: Array, uniforms: Array) -> Array:
        chain_problem = problem._replace(times=times)
        positions = _add_or_remove_positions(chain_problem, positions, uniforms[:4])
        positions = _shift_position(chain_problem, positions, uniforms[4:8])
        return _add_or_remove_positions(chain_problem, positions, uniforms[8:])

    def run_sweep(uniforms: Array, positions: Array) -> tuple[Array, Array]:
        update_chains = jax.vmap(update_chain, (0 if problem.times.ndim == 2 else None, 0, 0))
        positions = update_chains(problem.times, positions, uniforms)
        return positions, positions

    positions, path = run_uniform_chain(key, run_sweep, positions, SWEEPS_PER_ITERATION, len(positions), 13)
    k = jnp.sum(path < 1, -1)
    histogram = jax.nn.one_hot(k, len(problem.log_size_terms)).sum(0)
    return positions, histogram, path[::_SWEEPS_PER_DRAW].swapaxes(0, 1), jnp.sum(k[1:] != k[:-1], 0)


def _compute_log_posterior_ratio(problem: Problem, others: Array, added: Array) -> Array:
    """Return the log posterior ratio, without the terms of k, of adding sorted positions to a segment."""
    left = jnp.max(jnp.where(others < added[0], others, 0))
    right = jnp.min(jnp.where(others > added[0], others, 1))
    edges = jnp.concatenate([left[None], added, right[None]])
    ranks = jnp.searchsorted(problem.times, edges, method="scan_unrolled")
    ranks = jnp.where(edges < 1, ranks, len(problem.times) - 1)
    # The last entry is the undivided segment.
    lengths, counts = (jnp.append(jnp.diff(values), values[-1] - values[0]) for values in (edges, ranks))
    log_terms = jnp.log(lengths) + problem.log_count_terms[counts]
    log_terms -= (problem.shape + counts) * jnp.log(problem.rate + lengths)
    return jnp.where(jnp.all(lengths > 0), log_terms[:-1].sum() - log_terms[-1], -jnp.inf)


def _shift_position(problem: Problem, positions: Array, uniforms: Array) -> Array:
    index = variates.categorical(uniforms[0], 1.0 * (positions < 1))
    current, others = positions[index], positions.at[index].set(1)
    proposed = current + (2 * uniforms[1] - 1) * jnp.exp(uniforms[2] ** 2 * problem.log_min_step)
    log_ratios = jax.vmap(_compute_log_posterior_ratio, (None, None, 0))(
        problem, others, jnp.stack([current, proposed])[:, None]
    )
    is_accepted = (current < 1) & (jnp.log(uniforms[3]) < log_ratios[1] - log_ratios[0])
    return positions.at[index].set(jnp.where(is_accepted, proposed, current))


def _add_or_remove_positions(problem: Problem, positions: Array, uniforms: Array) -> Array:
    """Apply a birth or death of one position or, given five `uniforms`, of two adjacent ones."""
    count, is_birth, is_used = len(uniforms) - 3, uniforms[0] < 0.5, positions < 1
    cell, fraction = jnp.divmod(uniforms[1] * _CELL_COUNT, 1)
    cell = cell.astype(int)
    indices = jnp.where(is_birth, jnp.argmin(is_used), variates.categorical(uniforms[2], 1.0 * is_used))[None]
    proposed = (problem.knots[cell] + fraction * (problem.knots[cell + 1] - problem.knots[cell]))[None]
    if count == 2:
        later_positions = jnp.where(positions > positions[indices], positions, 2)
        sort_keys = jnp.where(is_birth, 1.0 * is_used.at[indices].set(True), later_positions)
        indices = jnp.append(indices, jnp.argmin(sort_keys))
        proposed = jnp.append(proposed, proposed + jnp.exp(uniforms[4] * problem.log_min_step))
    changed, others = jnp.where(is_birth, proposed, positions[indices]), positions.at[indices].set(1)

    smaller_k = is_used.sum() - jnp.where(is_birth, 0, count)
    cell = jnp.sum(problem.knots[1:-1] <= changed[0])
    proposal_ratio = _CELL_COUNT * (problem.knots[cell + 1] - problem.knots[cell]) / (smaller_k + count)
    is_valid = (smaller_k >= 0) & (smaller_k + count <= len(positions)) & (changed[-1] < 1)
    if count == 2:
        proposal_ratio *= (changed[1] - changed[0]) * -problem.log_min_step
        is_valid &= changed[1] - changed[0] > jnp.exp(problem.log_min_step)
    log_ratio = _compute_log_posterior_ratio(problem, others, changed) + jnp.log(proposal_ratio)
    log_ratio += problem.log_size_terms[smaller_k + count] - problem.log_size_terms[smaller_k]
    is_accepted = is_valid & (jnp.log(uniforms[3]) < jnp.where(is_birth, log_ratio, -log_ratio))
    return jnp.where(is_accepted, positions.at[indices].set(jnp.where(is_birth, proposed, 1)), positions)
