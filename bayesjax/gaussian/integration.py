"""The mean weight of a `WeightedSampler` to a tolerance, and its gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.status import Status, get_first_failure, is_reliable
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.engine.stopping import Progress, StoppingCriteria, run_until_tolerance
from bayesjax.engine.thresholds import STRICT_PARETO_K, exceeds_significantly
from bayesjax.gaussian.fallback import detach
from bayesjax.gaussian.results import SelectedResult, build_deterministic_result
from bayesjax.gaussian.selection import Candidate, SamplingTask, Trial, select_sampler
from bayesjax.gaussian.surrogate import attach_derivative
from bayesjax.gaussian.weighted import WORK_BUDGET, WeightedSampler, generate_uniforms, sample_weighted
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.sobol import NUM_REPLICATES, derive_seed
from bayesjax.numerics.types import Boolean, PyTree, Real
from bayesjax.numerics.weights import WeightAccumulator, compute_ess, log_sum_exp

# Above this, the replicates are too skewed for their variance to give a standard error.
_MAX_STDERR = 0.15
_MIN_GRADIENT_ESS = 100
_TAIL_CHECK_BATCH_COUNT = 8
_MAX_PILOT_DRAW_COUNT = 2**16


class IntegrationState(NamedTuple):
    """The estimate so far, and the running sums from which it can be extended."""

    result: MethodResult
    accumulator: WeightAccumulator


class _LoopState(NamedTuple):
    integration: IntegrationState
    next_batch_count: Array


def integrate_best(
    key: Array, target: PyTree, candidates: tuple[Candidate, ...], tol: Real, max_draws: int | None
) -> SelectedResult:
    """Integrate with the first sampler of `target` or, if its pilot misses `tol`, that with the best pilot.

    The gradient is the weighted mean of d log weight under the first sampler, with the uniform numbers held
    fixed. It is NaN if that sampler failed, or if the selected estimate shows that it missed mass.
    """
    if len(candidates) == 1:
        sampler = candidates[0].build_sampler(target)
        first = integrate(key, detach(sampler), tol, max_draws).result
        selected = SelectedResult(first, np.int32(candidates[0].method))
    else:
        selected, trial = select_sampler(_IntegrationTask(target, key, tol, max_draws), candidates)
        sampler, first = trial.sampler, trial.pilot.result
    if is_concrete(sampler):
        return selected
    result = selected.result
    has_missed_mass = exceeds_significantly(result.log_z, result.stderr, first.log_z, first.stderr)
    is_usable = (selected.method == candidates[0].method) | (is_reliable(first.status) & ~has_missed_mass)
    log_z = attach_derivative(_estimate_log_total, result.log_z, sampler, (derive_seed(key), is_usable))
    return selected._replace(result=result._replace(log_z=log_z))


def _estimate_log_total(sampler: WeightedSampler, constants: tuple[Array, Boolean]) -> Array:
    seed, is_usable = constants
    _, log_weights = sample_weighted(seed, sampler, NUM_REPLICATES * sampler.batch_size)
    has_min_ess = compute_ess(jax.lax.stop_gradient(log_weights)) >= _MIN_GRADIENT_ESS
    return log_sum_exp(log_weights) * jnp.where(is_usable & has_min_ess, 1, jnp.nan)


@frozen
class _IntegrationTask(SamplingTask[IntegrationState, SelectedResult]):
    target: PyTree
    key: Array
    tol: Real
    max_draws: int | None = static()

    def run_pilot(self, sampler: WeightedSampler, is_first: bool) -> IntegrationState:
        limits = get_draw_limit(sampler, self.max_draws), get_draw_limit(sampler, None) // 16
        return integrate(self.key, sampler, self.tol, min(*limits, _MAX_PILOT_DRAW_COUNT) if is_first else 1)

    def is_sufficient(self, pilot: IntegrationState) -> Boolean:
        return pilot.result.is_ok & (pilot.result.stderr <= self.tol)

    def build_result(self, trial: Trial[IntegrationState]) -> SelectedResult:
        return SelectedResult(trial.pilot.result, np.int32(trial.method))

    def get_sort_key(
        self, trial: Trial[IntegrationState], trials: Sequence[Trial[IntegrationState]]
    ) -> tuple[float, ...]:
        result = trial.pilot.result
        # A sampler that misses mass underestimates, whatever its own standard error is.
        has_missed_mass = any(
            exceeds_significantly(other.log_z, other.stderr, result.log_z, result.stderr)
            for other in (each.pilot.result for each in trials)
            if is_reliable(other.status)
        )
        if is_reliable(result.status):
            return has_missed_mass, False, float(result.stderr**2 * result.draw_count * trial.sampler.cost)
        # The errors of failed pilots are unreliable, and the highest estimate has missed least.
        is_lower_bound = result.status in (Status.POOR_OVERLAP, Status.HEAVY_TAILS)
        return has_missed_mass, True, -float(result.log_z) if is_lower_bound else np.inf

    def complete(self, trial: Trial[IntegrationState]) -> SelectedResult:
        sampler, (pilot, accumulator) = trial.sampler, trial.pilot
        if pilot.stderr < _MAX_STDERR / 5:
            limit = get_draw_limit(sampler, self.max_draws)
            state = extend_integral(self.key, sampler, self.tol, limit, accumulator)
        else:
            state = integrate(derive_seed(self.key, 1), sampler.enlarge_batches(), self.tol, self.max_draws)
        return self.build_result(trial._replace(pilot=state))


def get_draw_limit(sampler: WeightedSampler, max_draws: int | None) -> int:
    """Return `max_draws`, or by default the number of draws within `WORK_BUDGET`."""
    return int(min(WORK_BUDGET / sampler.cost, 2**22)) if max_draws is None else max_draws


def integrate(key: Array, sampler: WeightedSampler, tol: Real, max_draws: int | None) -> IntegrationState:
    """Double the draws until the standard error is `tol`, or the next doubling would exceed `max_draws`."""
    accumulator = WeightAccumulator.empty(NUM_REPLICATES)
    return extend_integral(key, sampler, tol, get_draw_limit(sampler, max_draws), accumulator)


@jax.jit
def extend_integral(
    key: Array, sampler: WeightedSampler, tol: Real, max_draws: Real, accumulator: WeightAccumulator
) -> IntegrationState:
    """Add draws to `accumulator` as `integrate` does. A negative `max_draws` skips even the first batch."""

    def add_batch(_: Array, sums: WeightAccumulator) -> WeightAccumulator:
        def draw_replicate(inputs: tuple[Array, Array]) -> Array:
            uniforms, index = inputs
            return sampler.draw(uniforms, derive_seed(key, sums.length + index))[1]

        uniforms = generate_uniforms(key, sampler, sampler.batch_size, sums.length)
        return sums.add(jax.lax.map(draw_replicate, (uniforms, jnp.arange(NUM_REPLICATES))))

    def double_draws(state: _LoopState) -> tuple[_LoopState, Progress]:
        sums = jax.lax.fori_loop(0, state.next_batch_count, add_batch, state.integration.accumulator)
        batch_count, draw_count = sums.length // sampler.batch_size, NUM_REPLICATES * sums.length
        summary = sums.summary()
        if sampler.has_bounded_weights:
            summary = summary._replace(pareto_k=jnp.zeros(()))
        unsampled_error = sampler.compute_unsampled_error(draw_count, summary.log_mean)
        stderr = jnp.hypot(summary.compute_conservative_stderr(draw_count), unsampled_error)
        has_nan, has_heavy_tail = summary.invalid_count > 0, summary.is_heavy_tailed()
        status = get_first_failure(
            (has_nan, Status.NAN_DENSITY),
            (~(stderr < _MAX_STDERR), Status.POOR_OVERLAP),
            (has_heavy_tail, Status.HEAVY_TAILS),
            (stderr > tol, Status.IMPRECISE),
        )
        result = MethodResult(
            summary.log_mean,
            stderr,
            status,
            summary.ess / draw_count,
            summary.pareto_k,
            draw_count=draw_count,
        )
        # Heavy-tailed weights understate their error, and more draws often show that the tail is bounded.
        needs_tail_check = summary.is_heavy_tailed(STRICT_PARETO_K) & (batch_count < _TAIL_CHECK_BATCH_COUNT)
        progress = Progress(stderr, draw_count, draw_count, needs_tail_check | has_heavy_tail, has_nan)
        return _LoopState(IntegrationState(cast_dtypes(result), sums), batch_count), progress

    # A resumed run first draws nothing, and only tests the stopping criteria.
    batch_count = ((accumulator.length == 0) & (max_draws >= 0)).astype(accumulator.length.dtype)
    initial = _LoopState(IntegrationState(build_deterministic_result(np.nan), accumulator), batch_count)
    state = run_until_tolerance(double_draws, initial, StoppingCriteria(tol, max_draws)).integration
    return state._replace(result=sampler.add_bias_error(state.result))
