"""Event times that were rounded, in a Poisson process with a piecewise constant rate on the window (0, 1).

Read as exact, m tied events support an arbitrarily short segment by a factor of about m!, although rounding
alone produces them.
"""

import numpy as np
from scipy.optimize import bisect
from scipy.special import softmax

# Times that differ by less than this fraction of the window are tied.
_TIE_TOLERANCE = 1e-9
_MIN_RELATIVE_ESS = 0.25


def count_tied_events(times: np.ndarray) -> int:
    """Count the sorted `times` that equal their predecessor."""
    return int(np.sum(np.diff(times) <= _TIE_TOLERANCE))


def estimate_resolution(times: np.ndarray) -> float:
    """Estimate the width of the rounding that would produce the ties in sorted `times`.

    On a grid, pairs of events one step apart are twice as frequent as tied pairs. The estimate is the
    distance within which there are as many untied pairs as there are tied ones.
    """

    def count_pairs(log_distance: float) -> int:
        stops = np.searchsorted(times, times + np.exp(log_distance), side="right")
        return int(np.sum(stops - np.arange(1, len(times) + 1)))

    log_min_distance = np.log(_TIE_TOLERANCE)
    target_count = min(2 * count_pairs(log_min_distance), count_pairs(0)) - 0.5
    if count_pairs(log_min_distance) > target_count:
        return 1.0
    return float(
        np.exp(bisect(lambda log_distance: count_pairs(log_distance) - target_count, log_min_distance, 0))
    )


def is_sensitive_to_rounding(times: np.ndarray, positions: np.ndarray, rates: np.ndarray, tol: float) -> bool:
    """Whether rounding at the estimated resolution may change some probability of k by more than `tol`.

    Draws for exact times, of shape ``(chain, draw, ...)``, are reweighted to the likelihood of rounded ones.
    `positions` are sorted and padded with 1.
    """
    values, multiplicities = np.unique(times, return_counts=True)
    width = estimate_resolution(times)
    # Times on a grid may also have been rounded down or up, if the window allows it.
    offsets = [(-width / 2, width / 2)]
    steps = np.diff(values) / width
    if np.allclose(steps, steps.round(), rtol=0, atol=0.01):
        offsets += [(0, width)] if times[-1] + width <= 1 + 1e-3 * width else []
        offsets += [(-width, 0)] if times[0] - width >= -1e-3 * width else []
    for offset in offsets:
        chains = zip(positions, rates, strict=True)
        log_weights = [_compute_log_weights(values, multiplicities, offset, *chain) for chain in chains]
        if _changes_probabilities(np.stack(log_weights), positions, tol):
            return True
    return False


def _changes_probabilities(log_weights: np.ndarray, positions: np.ndarray, tol: float) -> bool:
    weights = softmax(log_weights)
    if not 1 / np.sum(weights**2) >= _MIN_RELATIVE_ESS * weights.size:
        return True
    indicators = np.sum(positions < 1, -1)[..., None] == np.arange(positions.shape[-1] + 1)
    shifts = np.einsum("cd,cdk->ck", weights - 1 / weights.size, indicators - indicators.mean((0, 1)))
    return bool(np.any(np.abs(shifts.sum(0)) > tol + np.sqrt(len(shifts)) * shifts.std(0)))


def _compute_log_weights(
    times: np.ndarray,
    multiplicities: np.ndarray,
    offset: tuple[float, float],
    positions: np.ndarray,
    rates: np.ndarray,
) -> np.ndarray:
    """For each draw, the summed log of the mean rate in ``time + offset`` over the rate at ``time``."""
    # Only events whose interval contains a change contribute. List the pairs of such a draw and event.
    starts = np.searchsorted(times, positions - offset[1])
    counts = np.where(positions < 1, np.searchsorted(times, positions - offset[0]) - starts, 0).ravel()
    events = np.repeat(starts.ravel() - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    draws = np.repeat(np.indices(positions.shape)[0].ravel(), counts)
    draws, events = np.divmod(np.unique(draws * len(times) + events), len(times))

    edges = np.pad(positions, [(0, 0), (1, 1)], constant_values=(0, 1))[draws]
    lengths = np.diff(np.clip(edges, times[events, None] + offset[0], times[events, None] + offset[1]))
    mean_rates = np.sum(lengths * rates[draws], 1) / lengths.sum(1)
    exact_rates = rates[draws, np.sum((edges[:, 1:-1] <= times[events, None]) & (edges[:, 1:-1] < 1), 1)]
    return np.bincount(draws, multiplicities[events] * np.log(mean_rates / exact_rates), len(positions))


def sample_exact_times(
    generator: np.random.Generator, starts: np.ndarray, width: float, positions: np.ndarray, rates: np.ndarray
) -> np.ndarray:
    """Draw sorted times, each within `width` after its start, given sorted `positions` and their `rates`."""
    edges = np.r_[0, positions, 1]
    cumulative = np.r_[0, np.cumsum(np.diff(edges) * rates)]
    lower, upper = np.interp([starts, starts + width], edges, cumulative)
    times = np.interp(generator.uniform(lower, upper), cumulative, edges)
    return np.sort(np.clip(times, starts, starts + width))
