"""Minimax tilting: exact, independent draws inside a box.

Reference: Botev (2017), The normal law under linear restrictions, JRSS B 79.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax.linalg import cholesky
from jax.scipy.linalg import cho_solve

from bayesjax.gaussian.box import Box
from bayesjax.gaussian.box_ep import Sites
from bayesjax.gaussian.ordering import order_by_probability
from bayesjax.gaussian.results import MAX_BIAS
from bayesjax.gaussian.sequential import SequentialSampler
from bayesjax.numerics import truncated_normal
from bayesjax.numerics.types import Real

_MAX_EVALUATIONS = 200
BATCH_SIZE = 512


class Tilting(NamedTuple):
    """A sampler whose log weights are at most `log_bound`, which is NaN if no bound was found."""

    sampler: SequentialSampler
    log_bound: Array


class _Point(NamedTuple):
    x: Array
    tilt: Array
    mean: Array
    variance: Array
    x_gradient: Array
    tilt_gradient: Array
    residual: Array
    value: Array


class _Search(NamedTuple):
    point: _Point
    step_size: Array
    evaluation_count: Array


def _find_saddle_point(box: Box, root: Array) -> _Point:
    """Newton's method on the log weight, which is concave in the draw x and convex in the tilt."""
    pivot = jnp.diagonal(root)
    unit_root = root / pivot[:, None]
    coupling = jnp.tril(unit_root, -1)
    eps = jnp.finfo(root.dtype).eps

    def evaluate(x: Array, tilt: Array) -> _Point:
        bounds = box.standardize_bounds(pivot * (coupling @ x + tilt), pivot)
        mean, variance = truncated_normal.moments(*bounds)
        gradients = mean @ coupling - tilt, tilt - x + mean
        value = jnp.sum(tilt * (tilt / 2 - x) + truncated_normal.log_mass(*bounds))
        residual = jnp.linalg.norm(jnp.concatenate(gradients))
        return _Point(x, tilt, mean, jnp.maximum(variance, eps**0.5), *gradients, residual, value)

    def take_newton_step(state: _Search) -> _Search:
        point = state.point
        site_precision = 1 / point.variance - 1
        root = cholesky(jnp.eye(box.dim) + (unit_root.T * site_precision) @ unit_root, symmetrize_input=False)
        right_hand_side = (
            point.x_gradient
            + point.tilt_gradient / point.variance
            + (site_precision * point.tilt_gradient) @ coupling
        )
        dx = cho_solve((root, True), right_hand_side)
        dtilt = (dx - point.tilt_gradient) / point.variance + site_precision * (coupling @ dx)

        def try_step(search: _Search) -> _Search:
            trial = evaluate(point.x + search.step_size * dx, point.tilt + search.step_size * dtilt)
            return _Search(trial, search.step_size / 2, search.evaluation_count + 1)

        def should_backtrack(search: _Search) -> Array:
            return ~(search.point.residual < point.residual) & (search.evaluation_count < _MAX_EVALUATIONS)

        return lax.while_loop(should_backtrack, try_step, state._replace(step_size=one))

    def has_converged(point: _Point) -> Array:
        return point.residual <= eps**0.6 * (box.dim + jnp.linalg.norm(point.x) + jnp.linalg.norm(point.tilt))

    def should_continue(state: _Search) -> Array:
        return ~has_converged(state.point) & (state.evaluation_count < _MAX_EVALUATIONS)

    zeros, one = jnp.zeros_like(pivot), jnp.ones((), root.dtype)
    initial = _Search(evaluate(zeros, zeros), one, jnp.zeros((), int))
    point = lax.while_loop(should_continue, take_newton_step, initial).point
    return point._replace(value=jnp.where(has_converged(point), point.value, jnp.nan))


@jax.jit
def fit_minimax_tilting(box: Box) -> Tilting:
    """The tilted sampler whose largest possible weight is smallest."""
    order = order_by_probability(box)
    ordered = box.permute(order)
    root = cholesky(ordered.correlation, symmetrize_input=False)
    point = _find_saddle_point(ordered, root)
    zeros = jnp.zeros_like(box.lower)
    sites = Sites(zeros, zeros.at[order].set(point.mean / jnp.diagonal(root)))
    sampler = SequentialSampler.from_sites(box, sites, order)
    return Tilting(sampler, jnp.where(sampler.rounding < MAX_BIAS, point.value, jnp.nan))


def build_tilted_sampler(box: Box) -> SequentialSampler:
    """Return the sampler of `fit_minimax_tilting`."""
    return fit_minimax_tilting(box).sampler


class _RejectionState(NamedTuple):
    draws: Array
    accepted_count: Array
    expected_count: Array
    """The sum of the acceptance probabilities; NaN if a weight exceeded the bound."""
    batch_count: Array


@jax.jit(static_argnums=2)
def sample_by_rejection(
    key: Array, tilting: Tilting, num_draws: int, min_acceptance: Real
) -> tuple[Array, Array]:
    """Return exact draws, and whether there are `num_draws`. It stops early below `min_acceptance`."""
    sampler, dtype = tilting.sampler, tilting.log_bound.dtype
    tolerance = jnp.finfo(dtype).eps ** 0.5 * (10 + jnp.abs(tilting.log_bound))

    def propose_batch(state: _RejectionState) -> _RejectionState:
        uniforms = truncated_normal.sample_open_uniform(
            jax.random.fold_in(key, state.batch_count), (sampler.dim + 1, BATCH_SIZE), dtype
        )
        values, log_weights = sampler.draw(uniforms[1:].T)
        log_acceptance = log_weights - tilting.log_bound
        is_accepted = jnp.log(uniforms[0]) < log_acceptance
        indices = jnp.where(is_accepted, state.accepted_count + jnp.cumsum(is_accepted) - 1, num_draws)
        is_bounded = jnp.all(log_acceptance < tolerance)
        return _RejectionState(
            state.draws.at[indices].set(values, mode="drop"),
            state.accepted_count + jnp.sum(is_accepted),
            state.expected_count + jnp.where(is_bounded, jnp.sum(jnp.exp(log_acceptance)), jnp.nan),
            state.batch_count + 1,
        )

    def should_continue(state: _RejectionState) -> Array:
        min_count = min_acceptance * BATCH_SIZE * state.batch_count
        # The threshold is halved after the first batch, so that a run that passed it rarely stops later.
        has_min_acceptance = state.expected_count >= jnp.where(
            state.batch_count > 1, min_count / 2, min_count
        )
        return (state.accepted_count < num_draws) & has_min_acceptance & (min_count < 4 * num_draws + 100)

    zero, draws = jnp.zeros((), int), jnp.full((num_draws, len(sampler.rank)), jnp.nan, dtype)
    state = lax.while_loop(
        should_continue, propose_batch, _RejectionState(draws, zero, 0 * tilting.log_bound, zero)
    )
    return state.draws, (state.accepted_count >= num_draws) & jnp.isfinite(state.expected_count)
