"""Reversible jumps between binary regressions on different columns.

A birth adds a candidate's coefficients and shifts the included ones by its projection on their columns. That
shear has Jacobian one and depends only on the smaller model. The new coefficients are drawn from a Newton
approximation at the smaller state, and the candidate is selected by its score there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from bayesjax.comparison.averaging import make_generator
from bayesjax.engine.stopping import StoppingCriteria
from bayesjax.models.chain_convergence import Iteration, run_to_convergence
from bayesjax.models.selection.binary_sets import MAX_NEWTON_STEPS, Laplace, Link
from bayesjax.models.selection.search_result import MAX_CHAIN_DRAW_COUNT, SearchResult
from bayesjax.models.selection.set_moves import propose_model
from bayesjax.models.uniform_chain import run_uniform_chain
from bayesjax.numerics import variates
from bayesjax.numerics.control import select_tree
from bayesjax.numerics.normal import LOG_SQRT_2PI
from bayesjax.numerics.weights import normalize

_STEPS_PER_ITERATION = 256
_STEPS_PER_DRAW = 16
_SET_MOVES_PER_ITERATION = 4
_LOGISTIC_SCALE = 0.6


class Problem(NamedTuple):
    """Columns times +-1 for the response, scaled so that each coefficient has a prior of unit variance.

    Attributes:
        forced: The columns in every model, of shape ``(column, row)``.
        groups: Of shape ``(candidate + 1, width, row)``, padded with zeros. The last index is the padding.
        forced_means: The prior means for `forced`.
        group_means: The prior means for `groups`.
        log_prior: Of one model of each size.
    """

    forced: Array
    groups: Array
    forced_means: Array
    group_means: Array
    log_prior: Array


class _State(NamedTuple):
    """The padded indices of the included candidates, and the forced coefficients followed by theirs."""

    active: Array
    beta: Array


class _Tuning(NamedTuple):
    """Each row's mean curvature, and each candidate's relative probability of being proposed for removal."""

    curvature: Array
    removal_weights: Array


class _AdaptiveState(NamedTuple):
    """The chains, and running averages of each row's curvature and each candidate's inclusion."""

    chains: _State
    curvature: np.ndarray
    inclusion: np.ndarray
    iteration: int


class _Record(NamedTuple):
    size_sums: Array
    coefficient_sums: Array
    draws: _State


def sample_models(
    key: Array,
    problem: Problem,
    sets: np.ndarray | None,
    link: Link,
    max_size: int,
    criteria: StoppingCriteria,
) -> tuple[SearchResult, np.ndarray]:
    """Return the posterior, and each sampled model's coefficients: the forced ones, then `groups` flattened.

    `sets` are masks of candidates that are also added and removed together.
    """
    candidate_count, (width, row_count) = len(problem.groups) - 1, problem.groups.shape[1:]
    forced_count, chain_count = len(problem.forced), 32 if row_count <= 1000 else 16

    def increase_capacity(chains: _State, capacity: int) -> _State:
        extra = capacity - chains.active.shape[1]
        active = np.pad(chains.active, [(0, 0), (0, extra)], constant_values=candidate_count)
        return _State._make([active, np.pad(chains.beta, [(0, 0), (0, extra * width)])])

    def run_iteration(key: Array, state: _AdaptiveState) -> tuple[_AdaptiveState, Iteration[_Record]]:
        chains = state.chains if sets is None else _run_set_moves(key, problem, sets, state.chains, link)
        removal_weights = np.maximum(2 * np.sqrt(state.inclusion * (1 - state.inclusion)), 0.2)
        tuning = _Tuning._make([state.curvature, np.append(removal_weights, 0)])
        chains, sums, curvature, record = jax.device_get(_run_steps(key, problem, tuning, chains, link))
        capacity, step_counts = chains.active.shape[1], np.full(chain_count, _STEPS_PER_ITERATION)
        is_full = capacity < max_size and record.size_sums[:, -1].any()
        # Diminishing adaptation preserves the stationary distribution.
        step_size = 2 / (state.iteration + 2)
        updated = _AdaptiveState(
            increase_capacity(chains, min(2 * capacity, max_size)) if is_full else chains,
            state.curvature + step_size * (curvature - state.curvature),
            np.clip(state.inclusion + step_size * (sums.sum(0) / step_counts.sum() - state.inclusion), 0, 1),
            state.iteration + 1,
        )
        return updated, Iteration(sums, step_counts, record, is_full or state.iteration == 0)

    def estimate_seconds(state: _AdaptiveState) -> float:
        dim = state.chains.beta.shape[1]
        row_nanoseconds = 30 + dim * (1 + width) + candidate_count * width / 20
        step_nanoseconds = 5000 + row_count * row_nanoseconds + 15 * candidate_count + dim**2 * (8 + dim / 50)
        newton_step_count = 0 if sets is None else (_SET_MOVES_PER_ITERATION + 1) * MAX_NEWTON_STEPS
        newton_nanoseconds = newton_step_count * row_count * (30 + dim**2 / 4)
        return chain_count * (_STEPS_PER_ITERATION * step_nanoseconds + newton_nanoseconds) / 1e9

    capacity = min(max_size, max(16, 0 if sets is None else 2 * int(sets.sum(1).max())))
    generator = make_generator(key)
    active = np.stack(
        [generator.choice(candidate_count, capacity, replace=False) for _ in range(chain_count)]
    )
    active[np.arange(capacity) >= generator.integers(capacity // 2 + 1, size=(chain_count, 1))] = (
        candidate_count
    )
    chains = _State._make([active, np.zeros((chain_count, forced_count + capacity * width))])
    initial = _AdaptiveState(chains, np.full(row_count, 0.25), np.zeros(candidate_count), 0)
    estimate = run_to_convergence(key, run_iteration, estimate_seconds, initial, criteria)

    active = np.concatenate(estimate.concatenate_draws(lambda record: record.draws.active))
    beta = np.concatenate(estimate.concatenate_draws(lambda record: record.draws.beta))
    draw_indices = np.linspace(0, len(active) - 1, min(len(active), MAX_CHAIN_DRAW_COUNT)).astype(int)
    active, beta = active[draw_indices], beta[draw_indices]
    by_group = np.zeros((len(active), candidate_count + 1, width))
    by_group[np.arange(len(active))[:, None], active] = beta[:, forced_count:].reshape(*active.shape, width)
    coefficients = np.hstack([beta[:, :forced_count], by_group.reshape(len(active), -1)])
    return SearchResult.from_chains(estimate, active, active.shape[1]), coefficients


@jax.jit(static_argnums=4)
def _run_steps(
    key: Array, problem: Problem, tuning: _Tuning, states: _State, link: Link
) -> tuple[_State, Array, Array, _Record]:
    """Run one iteration. Return the states, each chain's inclusion counts, the curvature and the record."""
    candidate_count, width = len(problem.groups) - 1, problem.groups.shape[1]
    forced_count, (chain_count, capacity), dim = (
        len(problem.forced),
        states.active.shape,
        states.beta.shape[1],
    )
    information = 1 + problem.groups**2 @ tuning.curvature

    def update_chain(state: _State, precision: Array, uniforms: Array) -> tuple[_State, Array]:
        jump_uniforms, noise = uniforms[2 : 6 + width], variates.to_normal(uniforms[6 + width :])
        state, precision = _apply_jump(problem, tuning, information, link, state, precision, jump_uniforms)
        columns, means = _gather_columns(problem, state.active)
        beta = _take_langevin_step(link, columns, means, precision, state.beta, noise, uniforms[:2])
        return state._replace(beta=beta), precision

    def take_step(uniforms: Array, carry: tuple[_State, Array]) -> tuple[tuple[_State, Array], _State]:
        states, precisions = jax.vmap(update_chain)(*carry, uniforms)
        return (states, precisions), states

    columns, _ = jax.vmap(_gather_columns, (None, 0))(problem, states.active)
    precisions = (columns * tuning.curvature) @ columns.mT + jnp.eye(dim)
    curvature = link(jnp.einsum("cd,cdn->cn", states.beta, columns)).curvature.mean(0)
    (states, _), path = run_uniform_chain(
        key, take_step, (states, precisions), _STEPS_PER_ITERATION, chain_count, 6 + width + dim
    )

    active, beta = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), path)
    chain_indices = jnp.arange(chain_count)[:, None, None]
    active_beta = beta[..., forced_count:].reshape(*active.shape, width)
    by_group = jnp.zeros((chain_count, candidate_count + 1, width)).at[chain_indices, active].add(active_beta)
    record = _Record(
        jax.nn.one_hot(jnp.sum(active < candidate_count, -1), capacity + 1).sum(1),
        jnp.hstack([beta[..., :forced_count].sum(1), by_group.reshape(chain_count, -1)]),
        _State(active[:, ::_STEPS_PER_DRAW], beta[:, ::_STEPS_PER_DRAW]),
    )
    counts = jnp.zeros((chain_count, candidate_count + 1)).at[chain_indices, active].add(1)
    return states, counts[:, :candidate_count], curvature, record


@jax.jit(static_argnums=4)
def _run_set_moves(key: Array, problem: Problem, sets: Array, states: _State, link: Link) -> _State:
    """Add or remove whole sets, with new coefficients from the proposed model's Laplace approximation."""
    candidate_count, (chain_count, capacity) = len(problem.groups) - 1, states.active.shape
    dim = states.beta.shape[1]

    def compute_log_weight(state: _State, fit: Laplace) -> Array:
        log_prior = problem.log_prior[jnp.sum(state.active < candidate_count)]
        return fit.compute_log_weight(link, state.beta) + log_prior

    def flip_set(uniforms: Array, current: tuple[_State, Array]) -> tuple[tuple[_State, Array], None]:
        state, log_weight = current
        included = jnp.zeros(candidate_count, bool).at[state.active].set(True, mode="drop")
        model, log_ratio = propose_model(sets, included, uniforms[1 + dim :])
        active = jnp.flatnonzero(model, size=capacity, fill_value=candidate_count)
        fit = Laplace.fit_mode(link, *_gather_columns(problem, active))
        proposed = _State(active, fit.transform_noise(variates.to_normal(uniforms[1 : 1 + dim])))
        proposed_log_weight = compute_log_weight(proposed, fit)
        log_ratio += proposed_log_weight - log_weight
        is_accepted = (model.sum() <= capacity) & (jnp.log(uniforms[0]) < log_ratio)
        return select_tree(is_accepted, (proposed, proposed_log_weight), current), None

    def run_single_chain(key: Array, state: _State) -> _State:
        log_weight = compute_log_weight(
            state, Laplace.fit_mode(link, *_gather_columns(problem, state.active))
        )
        (state, _), _ = run_uniform_chain(
            key, flip_set, (state, log_weight), _SET_MOVES_PER_ITERATION, 3 + dim + candidate_count
        )
        return state

    keys = variates.split(variates.fold_in(key, 1), chain_count)
    return lax.map(lambda inputs: run_single_chain(*inputs), (keys, states))


def _gather_columns(problem: Problem, active: Array) -> tuple[Array, Array]:
    """Return a model's columns and prior means. Padding has zero columns and standard normal coefficients."""
    columns = problem.groups[active].reshape(-1, problem.forced.shape[1])
    return jnp.vstack([problem.forced, columns]), jnp.append(
        problem.forced_means, problem.group_means[active]
    )


class _Shear(NamedTuple):
    """The change in all coefficients, and in the linear predictor, per unit of a candidate's coefficients."""

    beta: Array
    predictor: Array


def _apply_jump(
    problem: Problem,
    tuning: _Tuning,
    information: Array,
    link: Link,
    state: _State,
    precision: Array,
    uniforms: Array,
) -> tuple[_State, Array]:
    """Apply a birth, death or swap, and update `precision`, which is the model's at `tuning.curvature`."""
    padding, width, weights = len(problem.groups) - 1, problem.groups.shape[1], tuning.removal_weights
    (type_uniform, removal_uniform, addition_uniform, acceptance_uniform), noise = uniforms[:4], uniforms[4:]
    is_removal, is_addition = type_uniform > 1 / 3, type_uniform < 2 / 3

    # Each end of the jump is the state `base_beta`, or that state with a candidate at `index`.
    free_index = jnp.argmax(state.active == padding)
    index = jnp.where(is_removal, variates.categorical(removal_uniform, weights[state.active]), free_index)
    removed, others = state.active[index], state.active.at[index].set(padding)
    selector = jax.nn.one_hot(len(problem.forced) + index * width + np.arange(width), len(precision))
    base_mask = 1 - selector.sum(0)
    columns, means = _gather_columns(problem, others)
    base_precision = precision * jnp.outer(base_mask, base_mask) + jnp.diag(1 - base_mask)
    root = lax.linalg.cholesky(base_precision)

    def compute_shear(candidate: Array, cross_products: Array) -> _Shear:
        projection = cho_solve((root, True), cross_products.T).T
        return _Shear(selector - projection, problem.groups[candidate] - projection @ columns)

    removed_beta, removed_shear = (
        selector @ state.beta,
        compute_shear(removed, selector @ precision * base_mask),
    )
    base_beta = state.beta - removed_beta @ removed_shear.beta
    predictor = base_beta @ columns
    terms = link(predictor)
    base_log_density = terms.log_likelihood.sum() - jnp.sum(base_mask * (base_beta - means) ** 2) / 2

    score = problem.groups @ terms.derivative + problem.group_means
    is_excluded = jnp.ones(padding + 1, bool).at[others].set(False)
    log_bayes_factors = jnp.sum(score**2 / information - jnp.log(information), 1) / 2
    informed_probabilities = normalize(jnp.where(is_excluded, log_bayes_factors, -jnp.inf))
    addition_probabilities = 0.5 * informed_probabilities + 0.5 * is_excluded / is_excluded.sum()
    added = jnp.where(is_addition, variates.categorical(addition_uniform, addition_probabilities), padding)
    base_size = jnp.sum(others < padding)

    def evaluate_birth(candidate: Array, shear: _Shear, coefficients: Array | None) -> tuple[Array, Array]:
        """Return the log acceptance ratio of adding `candidate` to the base state, and the resulting beta."""
        offset = base_beta - means - problem.group_means[candidate] @ selector
        gradient = shear.predictor @ terms.derivative - shear.beta @ offset
        hessian = (shear.predictor * terms.curvature) @ shear.predictor.T + shear.beta @ shear.beta.T
        coefficients, log_proposal = _propose_coefficients(gradient, hessian, noise, coefficients)
        log_likelihood = link(predictor + coefficients @ shear.predictor).log_likelihood.sum()
        log_density = log_likelihood - jnp.sum((offset + coefficients @ shear.beta) ** 2) / 2
        log_prior = problem.log_prior[base_size + 1] - problem.log_prior[base_size] - width * LOG_SQRT_2PI
        removal_probability = weights[candidate] / (weights[others].sum() + weights[candidate])
        log_selection_ratio = jnp.log(removal_probability / addition_probabilities[candidate])
        log_ratio = log_density - base_log_density + log_prior + log_selection_ratio - log_proposal
        return jnp.where(candidate < padding, log_ratio, 0), base_beta + coefficients @ shear.beta

    added_columns = problem.groups[added]
    cross_products = (added_columns * tuning.curvature) @ columns.T
    added_log_ratio, extended_beta = evaluate_birth(added, compute_shear(added, cross_products), None)
    removed_log_ratio, _ = evaluate_birth(removed, removed_shear, removed_beta)
    is_valid = (removed < padding) == is_removal
    is_accepted = is_valid & (jnp.log(acceptance_uniform) < added_log_ratio - removed_log_ratio)
    beta = jnp.where(is_addition, extended_beta, base_beta + variates.to_normal(noise) @ selector)
    border = selector.T @ (
        cross_products + (added_columns * tuning.curvature) @ added_columns.T @ selector / 2
    )
    proposed = _State(others.at[index].set(added), beta), base_precision + border + border.T
    return select_tree(is_accepted, proposed, (state, precision))


def _propose_coefficients(
    gradient: Array, hessian: Array, uniforms: Array, coefficients: Array | None
) -> tuple[Array, Array]:
    """Draw around a Newton step from zero, unless `coefficients` are given; also return the log density.

    The tails are logistic, heavier than the posterior's, which bounds the acceptance ratio of a death below.
    """
    if len(gradient) == 1:
        root, inverse = jnp.sqrt(hessian), lax.rsqrt(hessian)
    else:
        root = lax.linalg.cholesky(hessian)
        inverse = solve_triangular(root, jnp.eye(len(root)), lower=True)
    if coefficients is None:
        coefficients = (inverse @ gradient + _LOGISTIC_SCALE * jnp.log(uniforms / (1 - uniforms))) @ inverse
    distance = jnp.abs(coefficients @ root - inverse @ gradient) / _LOGISTIC_SCALE
    terms = jnp.log(jnp.diagonal(root) / _LOGISTIC_SCALE) - distance - 2 * jnp.log1p(jnp.exp(-distance))
    return coefficients, terms.sum()


def _take_langevin_step(
    link: Link, columns: Array, means: Array, precision: Array, beta: Array, noise: Array, uniforms: Array
) -> Array:
    """Take a Crank-Nicolson Langevin step of random size. At size 1 it is a Newton step plus noise."""
    root = lax.linalg.cholesky(precision)

    def evaluate_density(point: Array) -> tuple[Array, Array]:
        terms = link(point @ columns)
        gradient = solve_triangular(root, columns @ terms.derivative - point + means, lower=True)
        return terms.log_likelihood.sum() - jnp.sum((point - means) ** 2) / 2, gradient

    step_size = jnp.minimum(2 * uniforms[0] ** 3, 1)
    noise_sd = jnp.sqrt(step_size * (2 - step_size))
    log_density, gradient = evaluate_density(beta)
    step = step_size * gradient + noise_sd * noise
    proposed = beta + solve_triangular(root, step, lower=True, trans=1)
    proposed_log_density, proposed_gradient = evaluate_density(proposed)
    reverse_noise = (step + step_size * proposed_gradient) / noise_sd
    log_ratio = proposed_log_density - log_density + (noise @ noise - reverse_noise @ reverse_noise) / 2
    return jnp.where(jnp.log(uniforms[1]) < log_ratio, proposed, beta)
