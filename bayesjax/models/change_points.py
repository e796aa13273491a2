"""Poisson processes whose rate changes an unknown number of times."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from scipy.special import gammaln
lazy from numpyro.distributions import Distribution, Poisson

from bayesjax.comparison.averaging import Expectation, expectation, make_generator
from bayesjax.comparison.prediction import Predictive, predictive
from bayesjax.core.boundary import entry_point
from bayesjax.core.inputs import check_count, check_positive
from bayesjax.core.labeled_inputs import UserInput
from bayesjax.models import change_point_kernel as kernel
from bayesjax.models import rounded_times, sizes
from bayesjax.models.arguments import read_finite_array, read_gamma_prior
from bayesjax.models.chain_convergence import Iteration, check_settings, run_to_convergence
from bayesjax.numerics.pytree import frozen

__all__ = ["ChangePoints", "poisson"]

_MAX_CHANGES = 500
# Ties that change a probability by this much are reported after a few iterations, not after the whole run.
_TIE_CHECK_ITERATION, _EARLY_MAX_SHIFT = 2, 0.05


@frozen
class ChangePoints(sizes.SizePosterior):
    """The posterior of a step function. ``draws[k]`` holds k "positions" and k + 1 "rates".

    Examples:
        >>> events = np.r_[np.linspace(0.1, 5, 8), np.linspace(5, 9.9, 80)]
        >>> result = bj.change_points.poisson(jax.random.key(0), events, (0, 10), tol=0.02)
        >>> result.rate(jax.random.key(1), [2.5, 7.5]).value.round(-1)
        array([ 0., 20.])
    """

    window: np.ndarray

    def rate(self, key: Array, times: UserInput, num_draws: int = 4000) -> Expectation:
        """The posterior mean of the rate at each of `times`, averaged over k."""
        times = read_finite_array(times, "times", 1)
        _check_within_window(times, self.window)
        return expectation(key, self, _evaluate_rate, times, num_draws=num_draws)

    def predict(self, key: Array, edges: UserInput, num_draws: int = 4000) -> Predictive:
        """The counts between consecutive `edges` in a replicate; the end rates apply outside the window."""
        edges = read_finite_array(edges, "edges", 1)
        if len(edges) < 2 or np.any(np.diff(edges) <= 0):
            raise ValueError(f"edges must be at least two increasing times; got {edges}")
        return predictive(key, self, _build_outcome_distribution, edges, num_draws=num_draws)


class _State(NamedTuple):
    """Each chain's positions and, if `resolution` is given, its draw of the exact times."""

    positions: np.ndarray
    times: np.ndarray
    iteration: int


class _Record(NamedTuple):
    """Sorted positions and the event count of each segment, of shape ``(chain, draw, index)``."""

    positions: np.ndarray
    event_counts: np.ndarray
    switch_counts: np.ndarray


@entry_point
def poisson(
    key: Array,
    times: UserInput,
    window: tuple[float, float],
    *,
    resolution: float | None = None,
    rate_prior: tuple[float, float] | None = None,
    max_changes: int = 30,
    k_prior: UserInput = None,
    tol: float = 0.002,
    budget: float = 40.0,
) -> ChangePoints:
    """The posterior of the number k and the positions of the changes in the rate of a Poisson process.

    The log likelihood is ``sum_i log rate(t_i) - integral of the rate``. The k positions are the even order
    statistics of 2k + 1 uniform points, which discourages short steps, and the k + 1 rates are independent.

    Args:
        key: A PRNG key.
        times: The times of the events, in any order.
        window: When observation began and ended.
        resolution: For rounded times: each event lies between its time and that time plus `resolution`.
            Without it times are exact, and ties whose rounding would change the result raise `ValueError`.
        rate_prior: The shape and rate of each rate's gamma prior. None is the exponential whose mean is the
            overall rate of events.
        max_changes: The largest k, at most 500.
        k_prior: Positive weights for k = 0, ..., max_changes; None is Poisson(3).
        tol: Run until each probability of k has a standard error below this.
        budget: The limit on work, in approximate seconds of one core.

    Reference: Green (1995), Reversible jump Markov chain Monte Carlo computation and Bayesian model
    determination, Biometrika 82.

    Examples:
        >>> events = np.r_[np.linspace(0.1, 5, 8), np.linspace(5, 9.9, 80)]
        >>> bj.decide(bj.change_points.poisson(jax.random.key(0), events, (0, 10), tol=0.02)).choice
        1
    """
    criteria = check_settings(key, tol, budget)
    times, ends = np.sort(read_finite_array(times, "times", 1)), read_finite_array(window, "window", 1)
    if ends.shape != (2,) or ends[0] >= ends[1]:
        raise ValueError(f"window must be a start and a later end; got {window!r}")
    _check_within_window(times, ends)
    if check_count(max_changes, "max_changes") > _MAX_CHANGES:
        raise ValueError(f"max_changes must be at most {_MAX_CHANGES}; got {max_changes}")
    length, k = ends[1] - ends[0], np.arange(int(max_changes) + 1)
    shape, rate = read_gamma_prior(
        (1, length / max(len(times), 1)) if rate_prior is None else rate_prior, "rate_prior"
    )
    log_prior = sizes.compute_log_prior(k_prior, k * np.log(3) - gammaln(k + 1), 0)
    times, generator = (times - ends[0]) / length, make_generator(key)
    width = None if resolution is None else check_positive(resolution, "resolution") / length
    if width is not None and np.any(times + width > 1 + 1e-3 * width):
        raise ValueError(
            f"with resolution={resolution}, each time is the start of an interval inside the window; the "
            f"interval from {ends[0] + length * times[-1]:g} ends after {ends[1]:g}"
        )

    def sample_rates(positions: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return generator.gamma(shape + counts, 1 / (rate + length * np.diff(positions, prepend=0, append=1)))

    def sample_times(positions: np.ndarray, rates: np.ndarray) -> np.ndarray:
        if width is None:
            return times
        chains = zip(positions, rates, strict=True)
        return np.stack([rounded_times.sample_exact_times(generator, times, width, *draw) for draw in chains])

    def check_ties(positions: np.ndarray, rates: np.ndarray, max_shift: float) -> None:
        tie_count = rounded_times.count_tied_events(times) if width is None else 0
        if tie_count and rounded_times.is_sensitive_to_rounding(times, positions, rates, max_shift):
            raise ValueError(
                f"times has ties ({tie_count} of {len(times)} events repeat an earlier time), and the "
                "posterior depends on how they were rounded. Pass the width of the rounding as resolution "
                f"(the ties suggest {length * rounded_times.estimate_resolution(times):.3g}), with each time "
                "at the start of its interval"
            )

    initial_times = sample_times(np.zeros((kernel.CHAIN_COUNT, 0)), np.ones((kernel.CHAIN_COUNT, 1)))
    problem = kernel.build_problem(np.atleast_2d(initial_times)[0], shape, rate / length, log_prior)

    def run_iteration(key: Array, state: _State) -> tuple[_State, Iteration[_Record]]:
        current_problem = problem._replace(times=kernel.append_sentinel(state.times))
        positions, histogram, draws, switch_counts = jax.device_get(
            kernel.run_sweeps(key, current_problem, state.positions)
        )
        path = np.sort(np.concatenate([draws, positions[:, None]], 1))
        counts = _count_events(state.times, path)
        if state.iteration == _TIE_CHECK_ITERATION:
            check_ties(path, sample_rates(path, counts), _EARLY_MAX_SHIFT + tol)
        exact_times = sample_times(path[:, -1], sample_rates(path[:, -1], counts[:, -1]))
        record = _Record(path[:, :-1], counts[:, :-1], switch_counts)
        return _State(positions, exact_times, state.iteration + 1), Iteration(
            histogram, histogram.sum(1), record
        )

    def estimate_seconds(_: _State) -> float:
        nanoseconds = kernel.SWEEPS_PER_ITERATION * (500 + 30 * len(k) + 150 * np.log2(len(times) + 2))
        return kernel.CHAIN_COUNT * (nanoseconds + (0 if width is None else 100 * len(times))) / 1e9

    is_used = k[1:] <= generator.integers(min(len(k), 16), size=(kernel.CHAIN_COUNT, 1))
    initial = _State(np.where(is_used, generator.random(is_used.shape), 1), initial_times, 0)
    estimate = run_to_convergence(key, run_iteration, estimate_seconds, initial, criteria)

    positions = sizes.thin_draws(estimate.concatenate_draws(lambda record: record.positions))
    counts = sizes.thin_draws(estimate.concatenate_draws(lambda record: record.event_counts))
    change_counts = np.sum(positions < 1, -1)
    positions = positions[..., : change_counts.max()]
    rates = sample_rates(positions, counts[..., : change_counts.max() + 1])
    check_ties(positions, rates, tol)
    # The padding repeats the last rate, which therefore also applies after the window.
    rates = np.take_along_axis(rates, np.minimum(np.arange(rates.shape[-1]), change_counts[..., None]), -1)
    states = {"positions": ends[0] + length * positions, "rates": rates, "k": change_counts}
    fields = sizes.build_jumps_fields(estimate, log_prior, 0, change_counts)
    return ChangePoints(**fields, states=states, unpad=Partial(_unpad_draws), window=ends)


def _count_events(times: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Count the events in each segment, for sorted `positions` of shape ``(chain, draw, index)``."""
    event_count = times.shape[-1]
    chains = zip(np.broadcast_to(times, (len(positions), event_count)), positions, strict=True)
    ranks = [np.searchsorted(*chain) for chain in chains]
    return np.diff(np.where(positions < 1, ranks, event_count), prepend=0, append=event_count)


def _check_within_window(times: np.ndarray, window: np.ndarray) -> None:
    if len(outside := times[(times < window[0]) | (times > window[1])]):
        raise ValueError(f"times must lie in the window {window.tolist()}; got {outside[0]}")


def _unpad_draws(k: int, states: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"positions": states["positions"][..., :k], "rates": states["rates"][..., : k + 1]}


def _evaluate_rate(params: dict[str, Array], times: Array) -> Array:
    return params["rates"][jnp.sum(params["positions"] <= times[:, None], 1)]


def _build_outcome_distribution(params: dict[str, Array], edges: Array) -> Distribution:
    bounds = jnp.pad(params["positions"], 1, constant_values=(-jnp.inf, jnp.inf))
    return Poisson(jnp.diff(jnp.clip(bounds, edges[:-1, None], edges[1:, None])) @ params["rates"])
