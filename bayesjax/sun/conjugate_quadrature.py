"""An adaptive midpoint rule with a fixed node count, for one variable and any number of narrow peaks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesjax.numerics.control import get_array_module, run_while
from bayesjax.numerics.types import Boolean, Integer, NumericArray, Real

_NODE_COUNT = 1024
_MAX_ABSOLUTE_NODE = 100
_MAX_ITERATIONS = 8
# The integrand is negligible this many nats below its maximum.
_LOG_CUTOFF = 30.0
# The second difference at a peak is (step / sd)^2. Quantiles need a shorter step than the integral does.
_TARGET_CURVATURE, _MAX_CURVATURE = 0.01, 1.0
_MAX_ERROR = 0.03

type Integrand = Callable[[NumericArray], tuple[NumericArray, NumericArray]]


class Quadrature(NamedTuple):
    """A log integral with its error, and the distribution of an increasing function of the variable."""

    log_integral: Real
    error: Real
    has_converged: Boolean
    values: NumericArray
    weights: NumericArray

    def compute_quantiles(self, probabilities: NumericArray) -> NumericArray:
        """Interpolate `values` at each probability."""
        xp = get_array_module()
        cumulative = xp.cumsum(self.weights)
        return xp.interp(probabilities * cumulative[-1], cumulative - self.weights / 2, self.values)


class _Grid(NamedTuple):
    """The centres of cells of width `step`, in increasing order. Those past `node_count` are padding."""

    nodes: NumericArray
    node_count: Integer
    step: Real


class _State(NamedTuple):
    next_grid: _Grid
    quadrature: Quadrature
    iteration: Integer
    should_refine: Boolean


def integrate_peaks(integrand: Integrand) -> Quadrature:
    """Scan ``(-100, 100)``, then repeatedly divide the nodes among the cells that may hold mass.

    `integrand` maps nodes to the log integrand and to the `values` of the result.
    """
    xp = get_array_module()
    zero, zeros = xp.zeros(()), xp.zeros(_NODE_COUNT)
    step = zero + 2 * _MAX_ABSOLUTE_NODE / _NODE_COUNT
    grid = _Grid((xp.arange(_NODE_COUNT) + 0.5) * step - _MAX_ABSOLUTE_NODE, xp.int32(_NODE_COUNT), step)
    initial = _State(grid, Quadrature(zero, zero, np.False_, zeros, zeros), xp.int32(0), np.True_)
    with np.errstate(all="ignore"):
        return run_while(
            lambda state: state.should_refine & (state.iteration < _MAX_ITERATIONS),
            lambda state: _refine(integrand, state),
            initial,
        ).quadrature


def _refine(integrand: Integrand, state: _State) -> _State:
    xp, grid, indices = get_array_module(), state.next_grid, np.arange(_NODE_COUNT)
    raw_log_values, values = integrand(grid.nodes)
    is_used = indices < grid.node_count
    log_values = xp.where(is_used & (raw_log_values < np.inf), raw_log_values, -np.inf)
    log_maximum = xp.max(log_values)

    has_next = xp.pad((xp.diff(grid.nodes) < 1.5 * grid.step) & is_used[1:], (0, 1))
    right_drop = xp.where(has_next, log_values - xp.roll(log_values, -1), np.nan)
    left_drop = -xp.roll(right_drop, 1)
    is_peak = ~(left_drop < 0) & ~(right_drop < 0) & (log_values > -np.inf)
    # A concave peak between the nodes exceeds the nearest one by at most the larger drop beside it.
    upper_bound = log_values + xp.where(is_peak, xp.fmax(xp.fmax(left_drop, right_drop), 0), 0)
    is_relevant = upper_bound > log_maximum - _LOG_CUTOFF
    is_retained = is_relevant | xp.roll(is_relevant & has_next, 1) | (xp.roll(is_relevant, -1) & has_next)
    curvature = xp.max(xp.where(is_peak & is_relevant, xp.nan_to_num(left_drop + right_drop), 0))

    weights = xp.exp(log_values - log_maximum)
    total = xp.sum(weights)
    # The difference between the rules on the even and on the odd nodes.
    error = xp.abs(xp.sum(xp.where(indices % 2, weights, -weights))) / total
    is_interior = has_next & xp.roll(has_next, 1)
    is_truncated = xp.any((is_relevant & ~is_interior) | (is_retained & xp.isnan(raw_log_values)))
    has_converged = (error < _MAX_ERROR) & (curvature < _MAX_CURVATURE) & ~is_truncated
    log_integral = log_maximum + xp.log(total * grid.step)
    quadrature = Quadrature(log_integral, error + np.exp(-_LOG_CUTOFF), has_converged, values, weights)

    retained_count = xp.sum(is_retained)
    is_resolved = has_converged & (curvature < _TARGET_CURVATURE)
    should_refine = ~is_resolved & (retained_count > 0) & (2 * retained_count <= _NODE_COUNT)
    return _State(_subdivide(grid, is_retained), quadrature, state.iteration + 1, should_refine)


def _subdivide(grid: _Grid, is_retained: NumericArray) -> _Grid:
    """Divide each retained cell into the largest even number of parts that `_NODE_COUNT` allows."""
    xp = get_array_module()
    ranks = xp.cumsum(is_retained)
    cell_count = xp.clip(ranks[-1], 1, _NODE_COUNT // 2)
    part_count = _NODE_COUNT // (2 * cell_count) * 2
    node_count, step = cell_count * part_count, grid.step / part_count
    rank, part = xp.divmod(xp.minimum(xp.arange(_NODE_COUNT), node_count - 1), part_count)
    centres = grid.nodes[xp.searchsorted(ranks[:-1], rank + 1)]
    return _Grid(centres + (part + (1 - part_count) / 2) * step, node_count.astype(np.int32), step)
