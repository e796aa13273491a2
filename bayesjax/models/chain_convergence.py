"""Run independent chains over a model space until their averages agree to within a tolerance."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from bayesjax.core.inputs import check_key, check_positive
from bayesjax.core.status import Status
from bayesjax.engine.stopping import Progress, StoppingCriteria, run_until_tolerance
from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.types import NumericArray, Real

_MIN_ITERATIONS = 5
_MIN_ESS_PER_CHAIN = 8


class Iteration[Record](NamedTuple):
    """The output of all chains between two calls of the stopping rule.

    Attributes:
        sums: Weighted sums of the probabilities to estimate, of shape ``(chain, quantity)``.
        total_weights: The sum of each chain's weights.
        record: The sampler's draws and other statistics.
        has_kernel_changed: Whether to discard this iteration and all earlier ones.
    """

    sums: np.ndarray
    total_weights: np.ndarray
    record: Record
    has_kernel_changed: bool = False


class PooledEstimate[Record](NamedTuple):
    """The estimates, their standard errors from the between-chain variance, and the iterations used."""

    mean: np.ndarray
    stderr: np.ndarray
    chain_means: np.ndarray
    status: Status
    iterations: Sequence[Iteration[Record]]

    def concatenate_draws(self, get_field: Callable[[Record], NumericArray]) -> np.ndarray:
        """Concatenate a recorded field of shape ``(chain, draw, ...)`` along the draws."""
        return np.concatenate([get_field(iteration.record) for iteration in self.iterations], axis=1)

    def sum_records(self, get_field: Callable[[Record], NumericArray]) -> np.ndarray:
        """Sum a recorded field of shape ``(chain, ...)`` over chains and iterations."""
        return np.sum([get_field(iteration.record).sum(0) for iteration in self.iterations], 0)


# Static, so that the loop does not copy a sampler's device arrays to the host.
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Run[State, Record]:
    state: State
    history: tuple[Iteration[Record], ...] = ()
    iteration_count: int = 0
    seconds: float = 0.0
    next_check_length: int = _MIN_ITERATIONS


def check_settings(key: Array, tol: float, budget: float) -> StoppingCriteria:
    """Validate a sampler's arguments and return its criteria, with the budget in seconds."""
    if is_tracing():
        raise ValueError("this function chooses its own sizes and run length; call it outside jit and vmap")
    check_key(key)
    return StoppingCriteria(check_positive(tol, "tol"), check_positive(budget, "budget"))


def exceeds_time_limit(iteration_seconds: float, criteria: StoppingCriteria) -> bool:
    """Whether the shortest run is too far above the budget to start."""
    return _MIN_ITERATIONS * iteration_seconds > _get_time_limit(criteria)


def run_to_convergence[State, Record](
    key: Array,
    run_iteration: Callable[[Array, State], tuple[State, Iteration[Record]]],
    estimate_seconds: Callable[[State], float],
    state: State,
    criteria: StoppingCriteria,
) -> PooledEstimate[Record]:
    """Apply `run_iteration` until every standard error meets the tolerance, or the budget is spent.

    `estimate_seconds` gives the approximate time of an iteration on one core. It depends on sizes and never
    on a clock, so that the result is a function of `key`.
    """

    def iterate(run: _Run[State, Record]) -> tuple[_Run[State, Record], Progress]:
        seconds = estimate_seconds(run.state)
        if exceeds_time_limit(seconds, criteria):
            raise ValueError(
                f"estimated minimum run time of {_MIN_ITERATIONS * seconds:.0f} s exceeds the limit of "
                f"{_get_time_limit(criteria):.0f} s for budget={criteria.max_evaluations}; increase budget, "
                "or reduce the row count or the maximum model size"
            )
        state, latest = run_iteration(jax.random.fold_in(key, run.iteration_count), run.state)
        history = () if latest.has_kernel_changed else (*run.history, latest)
        next_check_length = run.next_check_length if history else _MIN_ITERATIONS
        progress = Progress(np.inf, run.seconds + seconds, seconds)
        if len(history) < _MIN_ITERATIONS:
            # The diagnostics need this many iterations, so the budget does not apply yet.
            progress = Progress(np.inf, 0.0, 0.0)
        elif len(history) >= next_check_length:
            # Pooling reads the whole history, so the checks are geometrically spaced.
            estimate, next_check_length = _pool_chains(history, criteria.tol), int(1.2 * len(history)) + 1
            progress = progress._replace(
                stderr=estimate.stderr.max(),
                needs_more_draws=estimate.status == Status.NOT_CONVERGED,
                has_failed=estimate.status == Status.NAN_DENSITY,
            )
        return _Run(
            state, history, run.iteration_count + 1, run.seconds + seconds, next_check_length
        ), progress

    initial: _Run[State, Record] = _Run(state)
    return _pool_chains(run_until_tolerance(iterate, initial, criteria).history, criteria.tol)


def _get_time_limit(criteria: StoppingCriteria) -> float:
    return max(4 * float(criteria.max_evaluations), 60)


def _pool_chains[Record](history: Sequence[Iteration[Record]], tol: Real) -> PooledEstimate[Record]:
    def compute_chain_means(iterations: Sequence[Iteration[Record]]) -> np.ndarray:
        total_weights = np.asarray(sum(iteration.total_weights for iteration in iterations))
        return sum(iteration.sums for iteration in iterations) / total_weights[:, None]

    def compute_stderr(chain_means: np.ndarray) -> np.ndarray:
        return chain_means.std(0, ddof=1) / np.sqrt(len(chain_means))

    # The warm-up is the first fifth, so it grows with the run.
    retained = history[len(history) // 5 :]
    chain_means, middle = compute_chain_means(retained), len(retained) // 2
    mean, stderr = chain_means.mean(0), compute_stderr(chain_means)
    drift = compute_chain_means(retained[:middle]) - compute_chain_means(retained[middle:])
    is_drifting = np.abs(drift.mean(0)) > np.maximum(5 * compute_stderr(drift), tol)
    # A chain that stays in one model has a mean of 0 or 1, with the variance of a single draw.
    has_low_ess = (chain_means.var(0) * _MIN_ESS_PER_CHAIN > mean * (1 - mean)) & (stderr > tol)
    if not np.isfinite(mean).all():
        status = Status.NAN_DENSITY
    elif is_drifting.any() or has_low_ess.any():
        status = Status.NOT_CONVERGED
    else:
        status = Status.OK if stderr.max() <= tol else Status.IMPRECISE
    return PooledEstimate(mean, stderr, chain_means, status, retained)
