"""A numerical test for the values that move a discontinuity of the log density across the posterior.

Segments of the lines through pairs of posterior points are bisected down to their least smooth interval.
If the density jumps there, each value is perturbed to see whether the jump leaves the interval.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.weights import resample_low_discrepancy

type LogDensity = Callable[[list[Array], Array], Array]

_SEGMENT_COUNT = 256
_CELL_COUNT = 8
_REFINEMENT_COUNT = 4
# A jump is at least this fraction of the density, and this many times the change in an adjacent interval.
_MIN_RELATIVE_JUMP = 1e-4
_MIN_JUMP_RATIO = 4.0
# Larger arrays are perturbed as a whole.
_MAX_ELEMENTWISE_SIZE = 32
# A value's scale is unknown, so it is perturbed at every scale.
_PERTURBATIONS = 100.0 ** np.arange(-7, 7)


class _Interval(NamedTuple):
    """The points from ``centre - step / 2`` to ``centre + step / 2``."""

    centre: Array
    step: Array


class _Jump(NamedTuple):
    """Changes of the density around an `_Interval`, relative to its largest value there."""

    size: Array
    """The absolute change across the interval, net of the trend in the adjacent intervals."""
    adjacent_change: Array
    rounding_error: Array
    log_density: Array


def find_moving_values(
    log_density: LogDensity, values: list[Array], points: Array, log_weights: Array, element_count: int
) -> list[Array]:
    """Boolean masks like `values`: whether each element moves a jump of ``log_density(values, point)``.

    `points` and `log_weights` represent the posterior, and `element_count` is the footprint of one call.
    """
    # The permutation makes the two points of a pair independent.
    selected = np.random.default_rng(0).permutation(16 * _SEGMENT_COUNT)[: 2 * _SEGMENT_COUNT]
    indices = resample_low_discrepancy(log_weights, 16 * _SEGMENT_COUNT)[0][selected]
    first, second = points[indices].reshape(2, _SEGMENT_COUNT, -1)
    # Segments extend past both points, because no posterior point lies beyond a bound of the support.
    offsets = np.linspace(-0.5, 1.5, _SEGMENT_COUNT)[:, None]
    lengths = np.resize([1.0, 0.25], _SEGMENT_COUNT)[:, None]
    segments = _Interval(first + offsets * (second - first), lengths * (second - first))

    def search_segment(segment: _Interval) -> tuple[_Interval, _Jump]:
        interval = _locate_jump(lambda point: log_density(values, point), segment)
        return interval, _measure_jump(lambda point: log_density(values, point), interval)

    intervals, jumps = chunked_map(search_segment, segments, (_CELL_COUNT + 3) * element_count)
    # Far in the tails, a smooth density can overflow to zero.
    typical = jnp.nanmedian(jnp.where(jnp.isfinite(jumps.log_density), jumps.log_density, jnp.nan))
    is_jump = (jumps.log_density > typical - 20 - 2 * points.shape[1]) & (
        jumps.size > _MIN_RELATIVE_JUMP + jumps.rounding_error + _MIN_JUMP_RATIO * jumps.adjacent_change
    )
    return _attribute_jumps(log_density, values, intervals, jumps.size, is_jump)


def _evaluate_along(function: Callable[[Array], Array], interval: _Interval, offsets: np.ndarray) -> Array:
    log_densities = jax.vmap(function)(interval.centre + offsets[:, None] * interval.step)
    return jnp.where(jnp.isfinite(log_densities), log_densities, -jnp.inf)


def _locate_jump(function: Callable[[Array], Array], segment: _Interval) -> _Interval:
    """Repeatedly keep the cell with the largest third difference, which is zero for a Gaussian."""
    offsets = np.arange(-1, _CELL_COUNT + 2) / _CELL_COUNT - 0.5

    def refine_interval(_: Array, interval: _Interval) -> _Interval:
        log_densities = jnp.maximum(_evaluate_along(function, interval, offsets), -1e30)
        index = jnp.argmax(jnp.abs(jnp.diff(log_densities, 3)))
        shift = (index + 0.5) / _CELL_COUNT - 0.5
        return _Interval(interval.centre + shift * interval.step, interval.step / _CELL_COUNT)

    centre, step = lax.fori_loop(0, _REFINEMENT_COUNT, refine_interval, segment)
    # The interval must contain the jump with a margin, even after its ends are rounded.
    resolution = 8 * jnp.finfo(step.dtype).eps * jnp.abs(centre)
    scale = jnp.maximum(2, jnp.median(resolution / jnp.maximum(jnp.abs(step), jnp.finfo(step.dtype).tiny)))
    return _Interval(centre, scale * step)


def _measure_jump(function: Callable[[Array], Array], interval: _Interval) -> _Jump:
    log_densities = _evaluate_along(function, interval, np.arange(4) - 1.5)
    maximum = jnp.max(log_densities)
    reference = jnp.where(maximum > -jnp.inf, maximum, 0)
    before, across, after = jnp.diff(jnp.exp(log_densities - reference))
    rounding_error = 16 * jnp.finfo(maximum.dtype).eps * jnp.abs(reference)
    adjacent_change = jnp.maximum(jnp.abs(before), jnp.abs(after))
    return _Jump(jnp.abs(across - (before + after) / 2), adjacent_change, rounding_error, maximum)


def _attribute_jumps(
    log_density: LogDensity, values: list[Array], intervals: _Interval, sizes: Array, is_jump: Array
) -> list[Array]:
    """Mark the smallest groups of elements whose perturbation moves each jump."""
    flat_values, unflatten = ravel_pytree(values)
    bounds = _list_groups([value.size for value in values])
    contains = (bounds[:, None, 0] <= bounds[:, 0]) & (bounds[:, 1] <= bounds[:, None, 1])
    np.fill_diagonal(contains, False)
    positions = jnp.arange(len(flat_values))
    # Distinct factors, so that the elements of a difference do not cancel.
    direction = 1 + jnp.sin(positions).astype(flat_values.dtype) / 2
    perturbations = np.outer([-1, 1], _PERTURBATIONS).astype(flat_values.dtype)
    order = jnp.argsort(~is_jump)

    def attribute_jump(rank: Array, mask: Array) -> Array:
        interval, size = jax.tree.map(lambda leaf: leaf[order[rank]], (intervals, sizes))

        def test_group(bound: Array) -> Array:
            members = (bound[0] <= positions) & (positions < bound[1])

            def measure_perturbed(perturbation: Array) -> _Jump:
                perturbed = unflatten(flat_values + perturbation * direction * members)
                return _measure_jump(lambda point: log_density(perturbed, point), interval)

            jumps = lax.map(jax.vmap(measure_perturbed), perturbations)
            # A value that only changes the size of the jump cannot remove it in both directions.
            is_removed = jnp.all(jumps.size + jumps.rounding_error < size / 4, 0)
            return jnp.any(is_removed & jnp.any(jumps.log_density > -jnp.inf, 0))

        moves = lax.map(test_group, bounds)
        # Tied elements, as in a maximum, move a jump only together.
        is_minimal = moves & ~jnp.any(contains & moves, 1)
        changes = jnp.zeros(len(mask) + 1, int).at[bounds].add(is_minimal[:, None] * np.array([1, -1]))
        return mask | (jnp.cumsum(changes)[:-1] > 0)

    mask = lax.fori_loop(0, jnp.sum(is_jump), attribute_jump, jnp.zeros(len(flat_values), bool))
    return [leaf > 0 for leaf in unflatten(mask.astype(flat_values.dtype))]


def _list_groups(sizes: list[int]) -> np.ndarray:
    """The start and stop, in the concatenated arrays, of all arrays, of each, and of small ones' elements."""
    groups = {(0, sum(sizes))}
    for size, stop in zip(sizes, np.cumsum(sizes).tolist(), strict=True):
        groups.add((stop - size, stop))
        if size <= _MAX_ELEMENTWISE_SIZE:
            groups.update((index, index + 1) for index in range(stop - size, stop))
    return np.array(sorted(groups))
