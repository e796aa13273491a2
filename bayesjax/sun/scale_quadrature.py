"""A trapezoid rule over one scale parameter, for an integrand that may have several narrow peaks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MAX_ABSOLUTE_NODE = 110
_MAX_PARITY_DIFFERENCE = 0.003


class Rule(NamedTuple):
    """Nodes on a lattice of spacing `step`, kept only around the peaks of the integrand."""

    nodes: np.ndarray
    weights: np.ndarray
    log_terms: np.ndarray
    step: float
    error: float
    """The relative error; infinite if the rule has not converged."""


def build_rule(
    log_integrand: Callable[[np.ndarray], np.ndarray],
    bounds: tuple[float, float],
    step: float,
    *,
    depth: float,
    max_evaluations: int,
    refinement: int = 2,
    max_curvature: float = 1.0,
) -> Rule:
    """Scan `bounds`, then extend and refine the lattice around every peak that may hold mass.

    Args:
        log_integrand: The log integrand at each of an array of nodes.
        bounds: An interval that meets the basin of every peak.
        step: The spacing of the first scan, which must be less than the width of a basin.
        depth: How many nats below its maximum the integrand is negligible.
        max_evaluations: The limit on the number of nodes evaluated.
        refinement: The factor by which each refinement divides the step.
        max_curvature: The largest second difference of the log integrand at a resolved peak.
    """
    indices, values, evaluation_count = np.zeros(0, int), np.zeros(0), 0
    new_indices = np.arange(int(np.floor(bounds[0] / step)), int(np.ceil(bounds[1] / step)) + 1)
    while evaluation_count < max_evaluations and np.abs(new_indices).max() * step < _MAX_ABSOLUTE_NODE:
        indices, order = np.unique(np.append(indices, new_indices), return_index=True)
        values = np.append(values, log_integrand(new_indices * step))[order]
        evaluation_count += len(new_indices)
        log_values = np.where(values < np.inf, values, -np.inf)
        if log_values.max() == -np.inf:
            break
        is_relevant, curvature = _classify_nodes(indices, log_values, depth)
        required = np.unique(indices[is_relevant, None] + np.arange(-1, 2))
        if len(new_indices := np.setdiff1d(required, indices)):
            continue

        is_kept = np.isin(indices, required)
        indices, values, log_values = indices[is_kept], values[is_kept], log_values[is_kept]
        weights = np.exp(log_values - log_values.max())
        weights /= weights.sum()
        # Halving the step of this rule at least squares its error, which the alternate nodes reveal.
        parity_difference = abs(weights @ (-1.0) ** (indices % 2))
        if parity_difference < _MAX_PARITY_DIFFERENCE and curvature < max_curvature:
            error = np.inf if np.isnan(values).any() else parity_difference**2 + np.exp(-depth)
            return Rule(indices * step, weights, log_values + np.log(step), step, error)
        new_indices = (
            refinement * indices[:-1][np.diff(indices) == 1, None] + np.arange(1, refinement)
        ).ravel()
        indices, step = refinement * indices, step / refinement
    return Rule(np.zeros(1), np.ones(1), np.full(1, np.nan), step, np.inf)


def _classify_nodes(indices: np.ndarray, log_values: np.ndarray, depth: float) -> tuple[np.ndarray, float]:
    """Which nodes may be next to mass, and the largest second difference at a peak among them."""
    with np.errstate(invalid="ignore"):
        increments = np.where(np.diff(indices) == 1, np.diff(log_values), np.nan)
        left_drop, right_drop = np.append(np.nan, increments), np.append(-increments, np.nan)
        is_peak = ~(left_drop < 0) & ~(right_drop < 0) & (log_values > -np.inf)
        # A concave peak between the nodes exceeds the nearest one by at most the larger drop beside it.
        upper_bound = log_values + np.where(is_peak, np.fmax(np.fmax(left_drop, right_drop), 0), 0)
        is_relevant = upper_bound >= log_values.max() - depth
        return is_relevant, np.max(left_drop + right_drop, where=is_peak & is_relevant, initial=0)
