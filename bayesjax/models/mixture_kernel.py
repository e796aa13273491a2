"""The Markov kernel of a normal mixture whose number of components varies.

A sweep proposes a split or a merge with the allocations summed out, draws the allocations, and then draws k
given their partition (Fruhwirth-Schnatter, Malsiner-Walli and Grun 2021). The last step replaces births and
deaths of empty components, and its conditional probabilities give a Rao-Blackwellised estimate for k.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import betaln
from scipy.special import gammaln, softmax

from bayesjax.engine.chains import run_chain
from bayesjax.numerics import variates
from bayesjax.numerics.control import select_tree
from bayesjax.numerics.normal import log_pdf
from bayesjax.numerics.types import NumericArray

CHAIN_COUNT = 32
SWEEPS_PER_ITERATION = 256
_SWEEPS_PER_DRAW = 16
_COLLAPSED_PRECISION = 1e24


class Problem(NamedTuple):
    """The data and prior, in units where the means' prior is standard normal.

    Attributes:
        rate_shape: With `rate_rate`, the gamma prior of the rate of the precisions' prior.
        log_prior: Of k, from 1.
        k_given_occupied: Row j is the distribution of k when j components have observations.
    """

    y: NumericArray
    concentration: float
    precision_shape: float
    rate_shape: float
    rate_rate: float
    log_prior: NumericArray
    k_given_occupied: NumericArray


class State(NamedTuple):
    """Padded components, in no order, and the rate of the precisions' prior."""

    is_active: Array
    weights: Array
    means: Array
    precisions: Array
    rate: Array


class Record(NamedTuple):
    """The thinned draws and the statistics of one iteration, with the chain as the leading axis."""

    draws: State
    switch_counts: Array
    has_collapsed: Array


class _SweepInfo(NamedTuple):
    occupied_count: Array
    has_switched: Array
    has_collapsed: Array


def compute_k_given_occupied(log_prior: np.ndarray, concentration: float, row_count: int) -> np.ndarray:
    """Return a matrix whose row j is the distribution of k when j components have observations."""
    k, occupied_count = np.arange(1, len(log_prior) + 1), np.arange(len(log_prior) + 1)[:, None]
    log_labelings = gammaln(k + 1) - gammaln(np.maximum(k - occupied_count, 0) + 1)
    log_partition = gammaln(k * concentration) - gammaln(k * concentration + row_count)
    return softmax(np.where(k >= occupied_count, log_prior + log_labelings + log_partition, -np.inf), 1)


def sample_initial_states(generator: np.random.Generator, problem: Problem) -> State:
    """Return states that are overdispersed in k, so that slow mixing shows as between-chain variance."""
    capacity = len(problem.log_prior)
    k = generator.integers(1, min(capacity, 12) + 1, (CHAIN_COUNT, 1))
    is_active = np.arange(capacity) < k
    means = generator.choice(problem.y if len(problem.y) else np.zeros(1), is_active.shape)
    variance = (np.var(problem.y) if len(np.unique(problem.y)) > 1 else 1) / k**2
    means = means + 0.1 * np.sqrt(variance) * generator.standard_normal(is_active.shape)
    precisions, rate = np.ones(is_active.shape) / variance, problem.precision_shape * variance[:, 0]
    return State._make([is_active, is_active / k, means, precisions, rate])


@jax.jit
def run_sweeps(key: Array, problem: Problem, states: State) -> tuple[State, Array, Record]:
    """Run one iteration. Return the states, each chain's histogram of occupied counts, and the record."""
    chain_count, capacity = states.is_active.shape

    def run_sweep(key: Array, states: State) -> tuple[State, _SweepInfo]:
        uniform_key, gamma_key, allocation_key = variates.split(key, 3)
        uniforms = variates.uniform(uniform_key, chain_count, 11 + capacity)
        # Include one index past the last active component, for a split.
        stop = jnp.minimum(jnp.max(states.is_active * np.arange(capacity)) + 2, capacity)
        jumped, log_density = jax.vmap(_split_or_merge, (None, 0, None, 0))(
            problem, states, stop, uniforms[:, :10]
        )
        statistics = jax.vmap(_sample_allocations, (None, 0, 0, None, 0))(
            problem.y,
            jumped,
            log_density,
            stop,
            variates.uniform(allocation_key, chain_count, len(problem.y)),
        )
        counts = statistics[..., 0]
        occupied_count = jnp.sum(counts > 0, 1)
        rate_shape = problem.rate_shape + problem.precision_shape * occupied_count[:, None]
        shapes = [problem.precision_shape + counts / 2, problem.concentration + counts, rate_shape]
        updated = jax.vmap(_sample_parameters, (None, 0, 0, 0, 0))(
            problem, jumped, statistics, variates.gamma(gamma_key, jnp.hstack(shapes)), uniforms[:, 10:]
        )
        has_switched = updated.is_active.sum(1) != states.is_active.sum(1)
        has_collapsed = jnp.any((counts > 1) & ~(updated.precisions < _COLLAPSED_PRECISION), 1)
        return updated, _SweepInfo(occupied_count, has_switched, has_collapsed)

    def run_block(key: Array, states: State) -> tuple[State, _SweepInfo]:
        # Moving the active components first keeps `stop` small.
        order = jnp.argsort(~states.is_active)
        states = jax.tree.map(lambda x: jnp.take_along_axis(x, order, 1) if x.ndim == 2 else x, states)
        return run_chain(key, run_sweep, states, _SWEEPS_PER_DRAW, lambda _, info: info)

    states, (path, info) = run_chain(
        key, run_block, states, SWEEPS_PER_ITERATION // _SWEEPS_PER_DRAW, lambda state, info: (state, info)
    )
    draws = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), path)
    record = Record(draws, info.has_switched.sum((0, 1)), info.has_collapsed.any((0, 1)))
    return states, jax.nn.one_hot(info.occupied_count, capacity + 1).sum((0, 1)), record


def _compute_log_term(y: NumericArray, weight: Array, mean: Array, precision: Array) -> Array:
    """Return the log of one component's weight times its density, up to a constant."""
    log_peak = jnp.where(weight > 0, jnp.log(weight * jnp.sqrt(precision)), -1e30)
    return log_peak - precision * (y - mean) ** 2 / 2


def _reduce_components[Carry](
    y: NumericArray, state: State, stop: Array, combine: Callable[[Carry, Array], Carry], initial: Carry
) -> Carry:
    """Fold `combine` over the log terms of the components below index `stop`; later ones cost nothing."""
    log_peaks = _compute_log_term(state.means, state.weights, state.means, state.precisions)

    def add_component(index: Array, carry: Carry) -> Carry:
        return combine(carry, log_peaks[index] - state.precisions[index] * (y - state.means[index]) ** 2 / 2)

    return lax.fori_loop(0, stop, add_component, initial)


def _exp_float32(log_ratio: Array) -> Array:
    """A ratio of densities needs only single precision, which is twice as fast."""
    return jnp.exp(log_ratio.astype("float32")).astype(log_ratio.dtype)


def _sample_allocations(
    y: NumericArray, state: State, log_density: Array, stop: Array, uniforms: Array
) -> Array:
    """Draw allocations. Return each component's count, and sums of deviations and their squares."""

    def subtract_probability(carry: tuple[Array, Array], log_term: Array) -> tuple[Array, Array]:
        remainder, labels = carry
        remainder -= _exp_float32(log_term - log_density)
        return remainder, labels + (remainder > 0)

    _, labels = _reduce_components(
        y, state, stop, subtract_probability, (uniforms, jnp.zeros(len(y), "int32"))
    )
    # The probabilities sum to one only up to rounding, so a label can reach `stop`.
    labels = jnp.where(labels < stop, labels, jnp.argmax(state.weights))
    deviation = y - state.means[labels]
    return jax.ops.segment_sum(
        jnp.stack([jnp.ones_like(y), deviation, deviation**2], 1), labels, len(state.means)
    )


def _sample_parameters(
    problem: Problem, state: State, statistics: Array, gammas: Array, uniforms: Array
) -> State:
    """Draw the occupied components, then the rate and k with the empty ones integrated out, then those."""
    counts, deviations, squares = statistics.T
    is_occupied, capacity = counts > 0, len(counts)
    information = 1 + counts * state.precisions
    noise = variates.to_normal(uniforms[1:]) * lax.rsqrt(information)
    shift = (state.precisions * deviations - state.means) / information + noise
    residual = jnp.maximum(squares - 2 * shift * deviations + counts * shift**2, 0)
    precisions = gammas[:capacity] / (state.rate + residual / 2)
    rate = jnp.maximum(gammas[-1] / (problem.rate_rate + jnp.sum(is_occupied * precisions)), 1e-100)
    k = 1 + variates.categorical(uniforms[0], jnp.asarray(problem.k_given_occupied)[is_occupied.sum()])
    is_active = is_occupied | (np.tri(capacity) @ ~is_occupied <= k - is_occupied.sum())
    weights = is_active * gammas[capacity:-1]
    precisions = jnp.where(is_occupied, precisions, gammas[:capacity] / rate)
    return State(is_active, weights / weights.sum(), state.means + shift, precisions, rate)


def _split_or_merge(problem: Problem, state: State, stop: Array, uniforms: Array) -> tuple[State, Array]:
    """Apply Richardson and Green's move between one component and two adjacent ones with equal moments.

    Return the new state and its log density at each observation.
    """
    k, is_split_drawn = state.is_active.sum(), uniforms[0] < 0.5
    # At k = 1 there is no pair to merge, so a merge is computed as a split that is always rejected.
    is_split = is_split_drawn | (k == 1)
    max_mean = jnp.max(jnp.where(state.is_active, state.means, -jnp.inf))
    first = variates.categorical(uniforms[1], 1.0 * (state.is_active & (is_split | (state.means < max_mean))))
    larger_means = jnp.where(state.is_active & (state.means > state.means[first]), state.means, jnp.inf)
    second = jnp.where(is_split, jnp.argmin(state.is_active), jnp.argmin(larger_means))
    indices = jnp.stack([first, second])
    current = jnp.stack([state.weights, state.means, 1 / state.precisions])[:, indices]

    # The median of three uniforms is Beta(2, 2).
    triples = uniforms[2:8].reshape(2, 3)
    drawn_u = jnp.append(triples.sum(1) - triples.max(1) - triples.min(1), uniforms[8])
    merged, implied_u = _merge_components(current)
    single = jnp.where(is_split, current[:, 0], merged)
    pair = jnp.where(is_split, _split_component(current[:, 0], drawn_u), current)
    u = jnp.where(is_split, drawn_u, implied_u)

    is_other = state.is_active.at[jnp.where(is_split, first, indices)].set(False)
    others = state._replace(weights=is_other * state.weights)
    others_max = _reduce_components(problem.y, others, stop, jnp.maximum, jnp.full_like(problem.y, -1e30))
    others_sum = _reduce_components(
        problem.y, others, stop, lambda total, term: total + _exp_float32(term - others_max), 0 * others_max
    )

    def compute_log_target(components: Array) -> tuple[Array, Array]:
        """Return the log posterior without the terms common to both sides, and the pointwise log density."""
        (weights, means, variances), shape = components, problem.precision_shape
        terms = [_compute_log_term(problem.y, *x) for x in zip(weights, means, 1 / variances, strict=True)]
        peak = functools.reduce(jnp.maximum, terms, others_max)
        total = others_sum * _exp_float32(others_max - peak) + sum(_exp_float32(x - peak) for x in terms)
        log_density = peak + jnp.log(total)
        log_prior = (problem.concentration - 1) * jnp.log(weights) + log_pdf(means) - lax.lgamma(shape)
        log_prior += shape * jnp.log(state.rate / variances) - jnp.log(variances) - state.rate / variances
        return log_density.sum() + log_prior.sum(), log_density

    pair_target, pair_density = compute_log_target(pair)
    single_target, single_density = compute_log_target(single[:, None])
    (weight, _, variance), (_, means, variances) = single, pair
    smaller_k = jnp.where(is_split, k, k - 1)
    jacobian = weight * (means[1] - means[0]) * variances[0] * variances[1] / variance
    jacobian /= u[1] * (1 - u[1] ** 2) * u[2] * (1 - u[2])
    log_ratio = pair_target - single_target + problem.log_prior[smaller_k] - problem.log_prior[smaller_k - 1]
    log_ratio += jnp.log((smaller_k + 1) * jacobian / jnp.prod(6 * u[:2] * (1 - u[:2])))
    log_ratio -= betaln(problem.concentration, smaller_k * problem.concentration)
    is_adjacent = ~jnp.any(is_other & (state.means > means[0]) & (state.means < means[1]))
    is_valid = (is_split == is_split_drawn) & (smaller_k < len(state.is_active)) & is_adjacent
    is_accepted = is_valid & (jnp.log(uniforms[9]) < jnp.where(is_split, log_ratio, -log_ratio))

    weights, means, variances = jnp.where(is_split, pair, jnp.stack([single, single.at[0].set(0)], 1))
    proposed = State(
        state.is_active.at[second].set(is_split),
        state.weights.at[indices].set(weights),
        state.means.at[indices].set(means),
        state.precisions.at[indices].set(1 / variances),
        state.rate,
    )
    log_density = jnp.where(is_accepted == is_split, pair_density, single_density)
    return select_tree(is_accepted, proposed, state), log_density


def _split_component(component: Array, u: Array) -> Array:
    """Map a weight, mean and variance to two of each, along the last axis."""
    weight, mean, variance = component
    fractions = jnp.stack([u[0], 1 - u[0]])
    means = mean + np.array([-1, 1]) * u[1] * jnp.sqrt(variance * fractions[::-1] / fractions)
    variances = jnp.stack([u[2], 1 - u[2]]) * (1 - u[1] ** 2) * variance / fractions
    return jnp.stack([weight * fractions, means, variances])


def _merge_components(pair: Array) -> tuple[Array, Array]:
    """Invert `_split_component`."""
    weights, means, variances = pair
    fractions = weights / weights.sum()
    within, between = fractions @ variances, fractions[0] * fractions[1] * (means[1] - means[0]) ** 2
    u = jnp.stack(
        [fractions[0], jnp.sqrt(between / (within + between)), fractions[0] * variances[0] / within]
    )
    return jnp.stack([weights.sum(), fractions @ means, within + between]), u
