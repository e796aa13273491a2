"""Adaptive quadrature of many one-dimensional log densities at once.

The log density is interpolated by a parabola in each interval, so that exponential tails of any length
need few nodes. Beyond the range in which the density can be computed it is extrapolated linearly.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.types import NumericArray

_MAGNITUDES = 2.0 ** np.array([-6, -3, -1, 0, 1, 2, 3, 4, 6, 8, 12, 20, 32, 50, 80, 100])
_FIXED_NODES = np.concatenate([-_MAGNITUDES, [0.0], _MAGNITUDES])
_SCALED_NODES = np.array([-3.1, -1.9, -1.1, -0.45, 0.0, 0.55, 1.2, 2.1, 3.3])
_SPLIT_FRACTIONS = np.array([0.25, 0.5, 0.75])
_SPLITS_PER_ITERATION = 8
_MAX_ITERATIONS = 40


class LineIntegrals(NamedTuple):
    """The results for each line. `error` is relative, and infinite where the integral is unknown."""

    log_mass: np.ndarray
    error: np.ndarray
    diverges: np.ndarray
    mode: np.ndarray
    peak: np.ndarray
    scale: np.ndarray
    """The standard deviation of a normal density with the same mass and peak."""


class _Tail(NamedTuple):
    mass: np.ndarray
    error: np.ndarray
    diverges: np.ndarray
    can_extend: np.ndarray
    """Whether the gap between the last finite node and the first NaN node is wide enough to split."""


def integrate_intervals(nodes: NumericArray, values: NumericArray) -> tuple[NumericArray, NumericArray]:
    """Return the integral of ``exp(values)`` over each interval of sorted `nodes`, and its error estimate."""
    xp = get_array_module()
    width, increment = xp.diff(nodes), xp.diff(values)
    derivative, max_value = increment / width, xp.maximum(values[:, 1:], values[:, :-1])

    def pad_with_nan(array: NumericArray) -> NumericArray:
        return xp.pad(array, [(0, 0), (1, 1)], constant_values=np.nan)

    # With t in [0, 1], the log density is linear plus quadratic * t * (1 - t).
    curvature = pad_with_nan(xp.diff(derivative) / (width[:, 1:] + width[:, :-1]))
    left_quadratic, right_quadratic = -curvature[:, :-1] * width**2, -curvature[:, 1:] * width**2
    quadratic = (left_quadratic + right_quadratic) / 2
    decay = xp.maximum(xp.nan_to_num(xp.abs(increment), nan=np.inf), 1e-12)
    linear = width * xp.exp(max_value) * -xp.expm1(-decay) / decay
    quadratic_weight = xp.where(decay < 0.1, 1 / 6, (1 / xp.tanh(decay / 2) - 2 / decay) / decay)
    is_resolved = (xp.abs(left_quadratic) < 1) & (xp.abs(right_quadratic) < 1)
    error = linear * quadratic_weight * (xp.abs(left_quadratic - right_quadratic) / 2 + quadratic**2 / 30)

    # A concave function lies below the extensions of the neighbouring secants.
    derivatives = pad_with_nan(derivative)
    upper_envelope = xp.minimum(
        values[:, :-1] + derivatives[:, :-2] * width, values[:, 1:] - derivatives[:, 2:] * width
    )
    bound = width * xp.exp(xp.minimum(xp.fmax(max_value, upper_envelope), 50))
    mass = linear * xp.exp(xp.where(is_resolved, quadratic * quadratic_weight, 0))
    return mass, xp.where(is_resolved, error, bound)


def integrate_lines(
    evaluate: Callable[[np.ndarray, np.ndarray], np.ndarray],
    origin: np.ndarray,
    scale: np.ndarray,
    tolerance: float,
    extra_node_count: int = 0,
) -> LineIntegrals:
    """Integrate each line to the relative error `tolerance`.

    Args:
        evaluate: Maps line indices and nodes of shape ``(len(indices), count)`` to log densities.
        origin: A point with positive density on each line.
        scale: An estimate of each density's width.
        tolerance: The relative error at which refinement stops.
        extra_node_count: Extra nodes, uniform in ``asinh(distance / scale)``, for narrow mixture components.
    """
    lines = np.arange(len(origin))
    offsets = np.concatenate([_SCALED_NODES, np.sinh(np.linspace(-12, 12, extra_node_count))])
    nodes = np.hstack([np.tile(_FIXED_NODES, (len(lines), 1)), origin[:, None] + scale[:, None] * offsets])
    values = evaluate(lines, nodes)
    results = np.empty((len(LineIntegrals._fields), len(lines)))

    for iteration in range(_MAX_ITERATIONS + 1):
        order = np.argsort(nodes, 1)
        nodes, values = np.take_along_axis(nodes, order, 1), np.take_along_axis(values, order, 1)
        current, reducible_error = _summarize_nodes(nodes, values, origin[lines])
        results[:, lines] = current
        is_active = (reducible_error.sum(1) > tolerance) & ~current.diverges
        if iteration == _MAX_ITERATIONS or not is_active.any():
            break
        lines, nodes, values = lines[is_active], nodes[is_active], values[is_active]
        new_nodes = _split_intervals(nodes, reducible_error[is_active], current.mode[is_active])
        nodes, values = np.hstack([nodes, new_nodes]), np.hstack([values, evaluate(lines, new_nodes)])
    return LineIntegrals(*results)._replace(diverges=results[2] > 0)


def _summarize_nodes(
    nodes: np.ndarray, values: np.ndarray, origin: np.ndarray
) -> tuple[LineIntegrals, np.ndarray]:
    """Return the current results, and the relative error of each interval that splitting it would reduce."""
    rows, columns = np.arange(len(nodes)), np.arange(nodes.shape[1])
    is_nan = ~(values < np.inf)
    values = np.where(is_nan, -np.inf, values)
    # The computable range ends at the first two consecutive NaN nodes on each side of the origin.
    is_gap = is_nan & (np.roll(is_nan, 1, 1) | np.roll(is_nan, -1, 1))
    first = np.where(is_gap & (nodes < origin[:, None]), columns, -1).max(1) + 1
    last = np.where(is_gap & (nodes > origin[:, None]), columns, len(columns)).min(1) - 1
    is_inside = (columns >= first[:, None]) & (columns <= last[:, None])
    values = np.where(is_inside, values, -np.inf)
    peak, mode = values.max(1), nodes[rows, values.argmax(1)]
    values = values - peak[:, None]

    mass, error = (
        np.where(is_inside[:, 1:] & is_inside[:, :-1], part, 0) for part in integrate_intervals(nodes, values)
    )
    reducible_error = np.where(np.diff(nodes) > 1e-15 * np.abs(nodes[:, 1:]), error, 0)
    upper = _extrapolate_tail(nodes - origin[:, None], values, last)
    lower = _extrapolate_tail(origin[:, None] - nodes[:, ::-1], values[:, ::-1], columns[-1] - first)
    for tail, interval in ((upper, np.minimum(last, columns[-2])), (lower, np.maximum(first - 1, 0))):
        reducible_error[rows, interval] += np.where(tail.can_extend, tail.error, 0)

    total = mass.sum(1) + upper.mass + lower.mass
    total_error = np.nan_to_num((error.sum(1) + upper.error + lower.error) / total, nan=np.inf, posinf=np.inf)
    is_known = total_error < 0.3
    scale = mass.sum(1) / np.sqrt(2 * np.pi)
    results = LineIntegrals(
        peak + np.log(total),
        np.where(is_known, total_error, np.inf),
        upper.diverges | lower.diverges,
        mode,
        peak,
        scale,
    )
    return results, np.nan_to_num(reducible_error / total[:, None], posinf=1e100)


def _extrapolate_tail(distance: np.ndarray, values: np.ndarray, last: np.ndarray) -> _Tail:
    """Estimate the mass beyond the node `last`, from the outer half of the increasing `distance`."""
    rows, columns = np.arange(len(last)), np.arange(distance.shape[1])
    end, end_value = distance[rows, last], values[rows, last]
    start_index = np.maximum(np.minimum(np.sum(distance < end[:, None] / 2, 1), last - 2), 0)
    start, start_value = distance[rows, start_index], values[rows, start_index]
    increment, length = end_value - start_value, end - start
    residual = values - start_value[:, None] - (distance - start[:, None]) * (increment / length)[:, None]
    residual = np.where((columns > start_index[:, None]) & (columns < last[:, None]), residual, 0)
    deviation = np.abs(residual).max(1)

    mass = np.where(increment < 0, np.exp(end_value) * length / -increment, 0)
    relative_curvature = 8 * deviation / increment**2
    # A concave tail lies below its linear extrapolation. A convex one may be a power law.
    is_concave = residual.max(1) >= deviation
    inflation = np.where(is_concave, 1 / (1 + relative_curvature), 1 / np.maximum(1 - relative_curvature, 0))
    error = np.where(increment < 0, mass * relative_curvature * inflation, np.inf)
    is_flat = (np.abs(increment) <= 5 * deviation + 1e-8) & (deviation < 1e-4)
    diverges = (end > 10) & (is_flat | (increment > 1e4 * deviation + 1e-8))

    # At the outermost fixed node the tail is taken to be a power law.
    is_outermost = last == columns[-1]
    exponent = -increment / np.log(end / start) - 1
    mass = np.where(is_outermost, 0, mass)
    error = np.where(is_outermost, np.exp(end_value) * end / np.maximum(exponent, 0), error)
    diverges = np.where(is_outermost, exponent < 1e-6, diverges)

    gap = distance[rows, np.minimum(last + 1, columns[-1])] - end
    can_extend, has_mass = gap > 0.01 * np.abs(end), np.exp(end_value) > 0
    error = np.where(has_mass, np.nan_to_num(error, nan=np.inf, posinf=np.inf), 0)
    return _Tail(np.where(has_mass, mass, 0), error, diverges & has_mass & ~can_extend, can_extend)


def _split_intervals(nodes: np.ndarray, error: np.ndarray, mode: np.ndarray) -> np.ndarray:
    """Return new nodes in the intervals of largest `error`, spaced geometrically in a long tail."""
    selected = np.argpartition(error, -_SPLITS_PER_ITERATION, 1)[:, -_SPLITS_PER_ITERATION:]
    left, right = (np.take_along_axis(nodes, selected + shift, 1)[..., None] for shift in (0, 1))
    center = mode[:, None, None]
    ratio = (right - center) / (left - center)
    is_long = (ratio > 0) & np.isfinite(ratio) & (np.abs(np.log(ratio)) > 2)
    geometric = center + (left - center) * ratio**_SPLIT_FRACTIONS
    return np.where(is_long, geometric, left + (right - left) * _SPLIT_FRACTIONS).reshape(len(nodes), -1)
