"""Separation of variables (Genz 1992), twisted by Gaussian sites.

Coordinates are drawn one at a time. Each comes from its conditional under the Gaussian times the sites of the
later coordinates, truncated to its own interval. The mean weight is the probability of the box for any
sites: sites from expectation propagation make the weights nearly equal, and linear ones give minimax
tilting.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax.linalg import cholesky
from jax.scipy.linalg import solve_triangular

from bayesjax.engine.result import MethodResult
from bayesjax.gaussian.box import MAX_BOUND, Bounds, Box
from bayesjax.gaussian.box_ep import Sites, fit_sites
from bayesjax.gaussian.ordering import order_by_weight_variance
from bayesjax.gaussian.results import (
    add_rounding_error,
)
from bayesjax.gaussian.weighted import UNSAMPLED_DRAW_COUNT, WeightedSampler, choose_component
from bayesjax.numerics import sobol, truncated_normal
from bayesjax.numerics.control import run_if
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import PyTree
from bayesjax.numerics.weights import compute_ess, log_sum_exp, resample_systematic

# Coordinates are taken in blocks, so that most of the work is one matrix product per block.
_MAX_BLOCK_SIZE = 16
# The weight is evaluated along this many leading coordinates, at this distance in sds. The directions with
# the heaviest tails get defensive components.
_TESTED_COORDINATE_COUNT, _TEST_DISTANCE, _DEFENSIVE_DIRECTION_COUNT = 15, 4.0, 4
# The mean shifts of the components for one direction, and their mixture weights at a tail index of 1.
_MEAN_SHIFTS, _DEFENSIVE_WEIGHTS = (2.0, 4.5), (0.12, 0.03)
# A milder tail is harmless, and its component would be drawn too rarely to affect `stderr`.
_MIN_TAIL_INDEX = 0.1
# A bound that fewer draws than this are expected to reach may have no effect on any of them.
_MIN_EXPECTED_EXITS = 30


class _Steps(NamedTuple):
    """What each coordinate needs, in units of the sd with which it is drawn."""

    coupling: Array  # how the twisted conditional mean depends on earlier innovations
    sd_ratio: Array  # the sd without the coordinate's own site, over the sd with it
    drift: Array
    bounds: Bounds


class _BlockInputs(NamedTuple):
    """The parameters and random numbers of one block of coordinates."""

    start: Array
    steps: _Steps
    mean_shifts: Array
    shift_log_weights: Array
    uniforms: Array
    resampling_offset: Array | None


class _Particles(NamedTuple):
    """Draws in progress, one to a column."""

    innovations: Array
    component: Array  # one-hot
    log_responsibilities: Array  # of each component, given the innovations so far
    log_weights: Array


@frozen
class SequentialSampler(WeightedSampler):
    """Weighted draws inside a `Box`, in the user's coordinates."""

    steps: _Steps
    log_constant: Array
    mean_shifts: Array
    """The mean of the innovations in each component of a defensive mixture; the first is zero."""
    shift_log_weights: Array
    """For each component and coordinate, the approximate change in the log weight from the mean shift."""
    mixture_weights: Array
    rank: Array
    centre: Array
    scale: Array
    rounding: Array
    """The error in the log probability to be expected from rounding the correlations."""
    exit_probabilities: Array
    """For each bound, the probability beyond it: under the twisted Gaussian, and with unit variance, which is
    the heaviest tail that a truncated marginal can have."""
    min_batch_size: int = static(default=0)

    @staticmethod
    def from_sites(box: Box, sites: Sites, order: Array) -> SequentialSampler:
        """The sampler that takes the coordinates in this order."""
        box, precision, shift = box.permute(order), sites.precision[order], sites.shift[order]
        root = cholesky(box.correlation, symmetrize_input=False)
        # Factorising from the last coordinate back keeps the twisted root lower triangular.
        inner = jnp.eye(box.dim) + (root.T * precision) @ root
        upper = cholesky(inner[::-1, ::-1], symmetrize_input=False)[::-1, ::-1]
        twisted_root = solve_triangular(upper, root.T).T
        whitened_mean = solve_triangular(upper, shift @ twisted_root, trans=1)
        mean = root @ whitened_mean
        gradient = solve_triangular(root, whitened_mean, lower=True, trans=1)

        pivot, twisted_sd = jnp.diagonal(root), jnp.diagonal(twisted_root)
        sd = pivot * lax.rsqrt(jnp.maximum(jnp.diagonal(upper) ** 2 - precision * pivot**2, 1 / 2))
        coupling = jnp.tril(twisted_root, -1) / twisted_sd[:, None]
        steps = _Steps(coupling, sd / twisted_sd, sd * gradient, box.standardize_bounds(mean, sd))
        log_constant = jnp.sum(jnp.log(sd / pivot)) - whitened_mean @ whitened_mean / 2
        defensive_mixture = _fit_defensive_mixture(
            *lax.stop_gradient((steps, gradient @ twisted_root, jnp.max(precision) > 0))
        )
        rank = jnp.zeros_like(order).at[order].set(jnp.arange(box.dim, dtype=order.dtype))
        rounding = jnp.finfo(sd.dtype).eps * (jnp.linalg.norm(pivot**-2) + gradient @ gradient)
        margins = jnp.stack([mean - box.lower] + ([] if box.upper is None else [box.upper - mean]))
        margins = jnp.stack([margins / jnp.linalg.norm(twisted_root, axis=1), margins])
        exit_probabilities = lax.erfc(lax.stop_gradient(margins) / math.sqrt(2)) / 2
        centre, scale = box.mean + box.scale * mean, box.scale * sd
        return SequentialSampler(
            steps, log_constant, *defensive_mixture, rank, centre, scale, rounding, exit_probabilities
        )

    @property
    def dim(self) -> int:
        return len(self.rank) + 1

    @property
    def cost(self) -> float:
        return self.dim * (20 + self.dim / 25)

    @property
    def batch_size(self) -> int:
        return max(super().batch_size, self.min_batch_size)

    def enlarge_batches(self) -> SequentialSampler:
        return dataclasses.replace(self, min_batch_size=min(2048, 2 ** int(math.log2(2**21 / self.dim))))

    def compute_unsampled_error(self, draw_count: Array, log_mean: Array) -> Array:
        probabilities, upper_limits = self.exit_probabilities
        is_rare = probabilities * draw_count < _MIN_EXPECTED_EXITS
        return jnp.minimum(jnp.sum(upper_limits, where=is_rare), UNSAMPLED_DRAW_COUNT / draw_count)

    def get_rounding_error(self) -> Array:
        return self.rounding

    def add_bias_error(self, result: MethodResult) -> MethodResult:
        return add_rounding_error(result, self.rounding)

    def draw(self, uniforms: Array, seed: Array | None = None) -> tuple[Array, Array]:
        num_draws, count = len(uniforms), len(self.rank)
        block_count = -(-count // _MAX_BLOCK_SIZE)
        size = -(-count // block_count)
        padding = block_count * size - count

        def split_blocks(array: Array, fill: float) -> Array:
            padded = jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1), constant_values=fill)
            return padded.reshape(block_count, size, *array.shape[1:])

        # The last block is filled with coordinates that are independent and unbounded.
        lower, upper, width = self.steps.bounds
        upper, width = (None if x is None else split_blocks(x, MAX_BOUND) for x in (upper, width))
        steps = _Steps(
            split_blocks(jnp.pad(self.steps.coupling, [(0, 0), (0, padding)]), 0),
            split_blocks(self.steps.sd_ratio, 1),
            split_blocks(self.steps.drift, 0),
            (split_blocks(lower, -MAX_BOUND), upper, width),
        )
        offsets = None if seed is None else sobol.uniform(seed, 1, block_count, num_replicates=1)[0, 0]

        def draw_block(state: _Particles, inputs: _BlockInputs) -> tuple[_Particles, Array]:
            start, steps, mean_shifts, shift_log_weights, uniforms, offset = inputs
            state = state if offset is None else _resample_if_low_ess(offset, state)
            block_steps = steps._replace(coupling=lax.dynamic_slice_in_dim(steps.coupling, start, size, 1))
            earlier_means = steps.coupling @ state.innovations
            block_innovations, increment, values = _draw_block(
                block_steps, earlier_means, mean_shifts @ state.component, uniforms
            )
            # The weight is the component's times an approximate probability of that component given the draw.
            # Any normalised approximation is unbiased, and applying it per block keeps the ESS high.
            log_joint = (
                state.log_responsibilities
                + mean_shifts.T @ block_innovations
                - jnp.sum(mean_shifts**2 / 2 + shift_log_weights, 0)[:, None]
            )
            log_mixture = log_sum_exp(log_joint, 0)
            innovations = lax.dynamic_update_slice_in_dim(state.innovations, block_innovations, start, 0)
            log_weights = (
                state.log_weights + increment - jnp.sum(shift_log_weights, 0) @ state.component - log_mixture
            )
            return _Particles(innovations, state.component, log_joint - log_mixture, log_weights), values

        start = _Particles(
            jnp.zeros((block_count * size, num_draws), lower.dtype),
            jax.nn.one_hot(
                choose_component(uniforms[:, 0], self.mixture_weights),
                len(self.mixture_weights),
                dtype=lower.dtype,
            ).T,
            jnp.broadcast_to(jnp.log(self.mixture_weights)[:, None], (len(self.mixture_weights), num_draws)),
            jnp.zeros(num_draws, lower.dtype),
        )
        inputs = _BlockInputs(
            size * jnp.arange(block_count),
            steps,
            split_blocks(self.mean_shifts.T, 0),
            split_blocks(self.shift_log_weights.T, 0),
            split_blocks(uniforms.T[1:], 0.5),
            offsets,
        )
        end, values = lax.scan(draw_block, start, inputs)
        values = self.centre[:, None] + self.scale[:, None] * values.reshape(-1, num_draws)[:count]
        return values[self.rank].T, end.log_weights + self.log_constant


def _compute_step(steps: _Steps, mean: Array) -> tuple[Array, Bounds, Array]:
    """Given a coordinate's twisted mean: the centre of its draw, its bounds about that, its log weight."""
    centre = steps.sd_ratio * mean - steps.drift
    lower, upper, width = steps.bounds
    bounds = (lower - centre, None if upper is None else upper - centre, width)
    return centre, bounds, truncated_normal.log_mass(*bounds) + (centre - mean) * (centre + mean) / 2


def _fit_defensive_mixture(
    steps: _Steps, mean_direction: Array, is_twisted: Array
) -> tuple[Array, Array, Array]:
    """Fit defensive components for the directions in which the weight grows as ``exp(k x^2 / 2)``.

    Gaussian sites also narrow the directions in which the box is open. There the weights would have a
    Pareto tail of index k, and above 1/2 infinite variance. The candidates are the first coordinates, and the
    direction in which the truncation moves the mean.
    """
    size = len(mean_direction)
    mean_direction *= lax.rsqrt(mean_direction @ mean_direction + jnp.finfo(mean_direction.dtype).tiny)
    directions = jnp.vstack([mean_direction, jnp.eye(min(size, _TESTED_COORDINATE_COUNT), size)])
    directions = jnp.vstack([0 * mean_direction, directions, -directions])
    log_weights = jnp.sum(_compute_step(steps, _TEST_DISTANCE * jnp.inner(directions, steps.coupling))[2], 1)
    tail_index, heaviest = lax.top_k(
        jnp.nan_to_num(log_weights - log_weights[0]) * 2 / _TEST_DISTANCE**2, _DEFENSIVE_DIRECTION_COUNT
    )
    # Linear sites need no defensive component, and the bound of minimax tilting allows none.
    tail_index = jnp.where(is_twisted & (tail_index > _MIN_TAIL_INDEX), jnp.minimum(tail_index, 1), 0)
    mixture_weights = jnp.outer(
        jnp.array(_DEFENSIVE_WEIGHTS), tail_index / jnp.maximum(jnp.sum(tail_index), 1)
    ).ravel()
    displacements = jnp.vstack(
        [0 * mean_direction, *(mean_shift * directions[heaviest] for mean_shift in _MEAN_SHIFTS)]
    )
    # Away from its bound a coordinate has a larger sd, and so responds more to a mean shift.
    mean_shifts, mean = displacements / steps.sd_ratio**2, jnp.inner(displacements, steps.coupling)
    shifted, unshifted = _compute_step(steps, jnp.stack([mean + mean_shifts, mean]))[2]
    return mean_shifts, shifted - unshifted, jnp.append(1 - jnp.sum(mixture_weights), mixture_weights)


def _draw_block(
    steps: _Steps, earlier_means: Array, mean_shifts: Array, uniforms: Array
) -> tuple[Array, Array, Array]:
    """Innovations, log weights and standardised values of a block, given the mean from earlier blocks."""

    def draw_coordinate(state: tuple[Array, Array], inputs: PyTree) -> tuple[tuple[Array, Array], None]:
        (innovations, log_weights), (index, step, earlier_mean, mean_shift, uniform) = state, inputs
        mean = earlier_mean + step.coupling @ innovations
        centre, bounds, log_weight = _compute_step(step, mean + mean_shift)
        innovation = step.sd_ratio * (centre + truncated_normal.quantile(uniform, *bounds)) - mean
        return (
            lax.dynamic_update_index_in_dim(innovations, innovation, index, 0),
            log_weights + log_weight,
        ), None

    inputs = (jnp.arange(len(earlier_means), dtype="uint32"), steps, earlier_means, mean_shifts, uniforms)
    start = jnp.zeros_like(earlier_means), jnp.zeros_like(earlier_means[0])
    (innovations, log_weights), _ = lax.scan(draw_coordinate, start, inputs)
    values = (earlier_means + steps.coupling @ innovations + innovations) / steps.sd_ratio[:, None]
    return innovations, log_weights, values


def _resample_if_low_ess(offset: Array, particles: _Particles) -> _Particles:
    """Resampling makes the variance grow with the dimension in proportion, not exponentially."""
    count = len(particles.log_weights)

    def resample(old: _Particles) -> _Particles:
        ancestors = resample_systematic(offset, old.log_weights, count)
        log_weights = jnp.full_like(old.log_weights, log_sum_exp(old.log_weights) - jnp.log(count))
        return _Particles(*(array[:, ancestors] for array in old[:-1]), log_weights)  # type: ignore[call-arg]

    return run_if(compute_ess(particles.log_weights) < count / 2, resample, particles)


@jax.jit
def build_twisted_sampler(box: Box) -> SequentialSampler:
    """The sampler twisted by EP sites. It is differentiable in the box."""
    fixed = lax.stop_gradient(box)
    fit = fit_sites(fixed, 0.02)
    precision, shift = fit.sites
    # The sites follow the nearer bound as it moves, which keeps the noise in the gradient small.
    bound_shift = box.lower - fixed.lower
    if box.upper is not None and fixed.upper is not None:
        bound_shift = jnp.where(fixed.lower > -fixed.upper, bound_shift, box.upper - fixed.upper)
    order = order_by_weight_variance(fit.output.precision, fit.output.variance, precision)
    return SequentialSampler.from_sites(box, Sites(precision, shift + precision * bound_shift), order)
