"""Importance sampling in iterations of a fixed size, until a tolerance is met."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.density import Density, WeightedPoints
from bayesjax.core.evidence import LogRatios
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine import progress
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.engine.stopping import Progress, StoppingCriteria, run_until_tolerance
from bayesjax.engine.thresholds import STRICT_PARETO_K
from bayesjax.numerics import devices, sobol
from bayesjax.numerics.compilation import quick_jit
from bayesjax.numerics.control import copy_to_host, get_array_module, is_tracing
from bayesjax.numerics.types import Boolean, Integer, NumericArray, Real
from bayesjax.numerics.weights import TAIL_SIZE, WeightAccumulator, WeightSummary, log_sum_exp

# The fraction of `tol` for each of two errors: that between replicates, and that from unsampled tail mass.
TOLERANCE_FRACTION = 0.5**0.5
_TAIL_POINT_COUNT, _TAIL_STRETCH = 4096, 4.0
# The variance of inflated noise is 1 + this / dim, which is optimal for weights that are cubic in the noise.
_EXCESS_VARIANCE = 3
# A run stops when its estimated error is low, partly by chance. One standard deviation of that estimate
# restores the coverage of the runs that stop first.
_STOPPING_CORRECTION = 1 + (2 * (sobol.NUM_REPLICATES - 1)) ** -0.5


class SamplingSettings(NamedTuple):
    """Options of `sample_to_tolerance`, each of which may be traced.

    Attributes:
        stream_index: Selects the random numbers.
        min_relative_ess: The run fails at once if the relative ESS is below this.
        min_draw_count: The run continues at least until this many draws.
        max_log_weight: Log weights are cut here, which the caller must correct for.
        inflate: Whether to enlarge the variance of the noise. None selects a smaller program that never does.
    """

    stream_index: Integer = 0
    min_relative_ess: Real = 0.0
    min_draw_count: Real = 0.0
    max_log_weight: Real = np.inf
    inflate: Boolean | bool | None = None


class _RatioSums(NamedTuple):
    """Running sums for inflated noise, with w the weight and r the ratio of the noise densities."""

    ratio_sums: NumericArray
    """Of r, in each replicate."""
    log_second_moment: NumericArray
    """The log of the sum of r w^2."""
    max_residual: NumericArray
    """The largest |r (w / Z - 1)|."""


class _RunningSums(NamedTuple):
    weights: WeightAccumulator
    """Of w, or with inflated noise of r w."""
    ratios: _RatioSums | None
    evaluations: NumericArray


class _LoopState(NamedTuple):
    sums: _RunningSums
    result: MethodResult


def choose_iteration_size(density: Density, limit: int = 16384) -> int:
    """Return the draws in an iteration. Sobol error falls faster than time grows, so cheap ones get more."""
    work = density.cost + 16 * density.dim
    return int(np.clip(2 ** round(np.log2(2**22 / work)), 1024 if work > 2**15 else 4096, limit))


def sample_to_tolerance(
    key: Array,
    density: Density,
    proposal: Proposal,
    criteria: StoppingCriteria,
    size: int,
    settings: SamplingSettings,
) -> MethodResult:
    """Extend scrambled Sobol sequences by `size` draws at a time. The points returned are the last `size`.

    A few hundred draws from a close fit usually lack the rare large weights in its tails, so the estimate,
    its error and its ESS all err together, and the runs that stop first are biased low. With
    `settings.inflate` the noise has a larger variance, which makes those weights common, and the estimate is
    ``sum(r w) / sum(r)``, with r the ratio of the noise densities. It is still exact for constant w.

    Reference: Hesterberg (1995), Weighted average importance sampling and defensive mixture distributions,
    Technometrics 37.
    """
    xp, real = get_array_module(), jnp.result_type(float)
    typed_settings = jax.tree.map(lambda value: xp.asarray(value, real), settings)

    def iterate(state: _LoopState) -> tuple[_LoopState, Progress]:
        sums, result = copy_to_host(_run_iteration(key, density, proposal, state.sums, typed_settings, size))
        iteration_evaluations = sums.evaluations - state.sums.evaluations
        progress.report_progress(iteration_evaluations, result.stderr)
        # A tail that looks heavy in a small sample often turns out to be bounded.
        needs_tail_check = (result.status == int(Status.HEAVY_TAILS)) & (result.draw_count < 4 * size)
        has_failed = ~xp.greater_equal(result.relative_ess, settings.min_relative_ess)
        has_failed |= (result.status == int(Status.NAN_DENSITY)) | (
            sums.weights.length >= sobol.MAX_POINTS // 2
        )
        needs_more_draws = needs_tail_check | (result.draw_count < settings.min_draw_count)
        return _LoopState(sums, result), Progress(
            result.stderr, sums.evaluations, iteration_evaluations, needs_more_draws, has_failed
        )

    weights = WeightAccumulator.empty(sobol.NUM_REPLICATES, min(TAIL_SIZE, size // 8))
    zero, zeros = np.zeros((), real), np.zeros(sobol.NUM_REPLICATES, real)
    ratios = None if settings.inflate is None else _RatioSums(zeros, weights.log_sum_squares, zero)
    initial = _LoopState(
        _RunningSums(weights, ratios, zero), MethodResult.make_placeholder(size, density.dim)
    )
    result = run_until_tolerance(iterate, initial, criteria).result
    return result if is_tracing() else result._replace(log_ratios=LogRatios(result.log_weights, None))


@jax.jit
def add_tail_mass_error(
    key: Array, density: Density, proposal: Proposal, result: MethodResult, max_tail_mass: Real
) -> MethodResult:
    """Add to the error the mass whose weights exceed any drawn, or fail if it is above `max_tail_mass`.

    Without it an estimate with a low ESS is biased low, and a polynomial tail can begin beyond the last draw,
    where the Pareto fit cannot show it. Half of the test points stretch one coordinate of the noise, and half
    widen them all.
    """
    dim, half = proposal.noise_dim, _TAIL_POINT_COUNT // 2
    widening = 1 + 1.5 / np.sqrt(dim)
    stretches = np.where(np.arange(half)[:, None] % dim == np.arange(dim), _TAIL_STRETCH, 1)
    noise = sobol.normal(sobol.derive_seed(key, 31), half, dim, num_replicates=2)
    noise = jnp.concatenate([stretches * noise[0], widening * noise[1]])
    log_noise_ratio = jnp.logaddexp(
        log_sum_exp(noise[:, :half] ** 2 * (1 - _TAIL_STRETCH**-2) / 2, 1)
        - np.log(_TAIL_STRETCH * min(dim, half)),
        jnp.sum(noise**2, 1) * (1 - widening**-2) / 2 - dim * np.log(widening),
    )
    sample = density.weigh(proposal, noise)
    relative = sample.log_weights - result.log_z
    # The error already counts the largest weight drawn, so none was above this.
    is_unsampled = (relative > jnp.log(1 + result.draw_count * result.stderr) + 0.01) & (relative < jnp.inf)
    tail_mass = jnp.sum(jnp.where(is_unsampled, jnp.exp(relative - log_noise_ratio), 0)) / half
    has_failed = tail_mass > jnp.maximum(result.stderr, max_tail_mass)
    result = result.fail_if(has_failed, Status.HEAVY_TAILS).add_evaluations(sample.evaluations)
    return result._replace(stderr=jnp.hypot(result.stderr, jnp.where(has_failed, 0, tail_mass)))


def compute_weight_status(summary: WeightSummary, max_pareto_k: float, min_ess: Real) -> Array:
    """Return the status of an importance sampling estimate, as far as its weights show it."""
    return get_first_failure(
        (summary.invalid_count > 0, Status.NAN_DENSITY),
        (~(summary.ess >= min_ess), Status.POOR_OVERLAP),
        (summary.is_heavy_tailed(max_pareto_k), Status.HEAVY_TAILS),
    )


@functools.partial(quick_jit, static_argnums=5)
def _run_iteration(
    key: Array,
    density: Density,
    proposal: Proposal,
    sums: _RunningSums,
    settings: SamplingSettings,
    size: int,
) -> _LoopState:
    dim, seed = proposal.noise_dim, sobol.derive_seed(key, settings.stream_index)
    noise = sobol.antithetic_normal(seed, size // sobol.NUM_REPLICATES, dim, start=sums.weights.length)

    def weigh_and_cap(noise: Array) -> WeightedPoints:
        sample = density.weigh(proposal, noise)
        capped = jnp.minimum(sample.log_weights, settings.max_log_weight)
        return sample._replace(log_weights=jnp.where(sample.log_weights < jnp.inf, capped, jnp.nan))

    if sums.ratios is None or settings.inflate is None:
        points, log_weights, evaluations = weigh_and_cap(noise)
        weights, ratios = sums.weights.add(log_weights), None
        summary = weights.summary()
        summary = summary._replace(
            stderr=summary.compute_conservative_stderr(weights.length * sobol.NUM_REPLICATES)
        )
    else:
        variance = 1 + settings.inflate * _EXCESS_VARIANCE / dim
        log_ratios = (dim * jnp.log(variance) - (variance - 1) * jnp.sum(noise**2, -1)) / 2
        points, plain_log_weights, evaluations = weigh_and_cap(jnp.sqrt(variance) * noise)
        log_weights = log_ratios + plain_log_weights
        weights = sums.weights.add(log_weights)
        ratios, summary = _update_ratio_estimate(sums.ratios, weights, log_ratios, plain_log_weights)
        summary = summary._replace(stderr=_STOPPING_CORRECTION**settings.inflate * summary.stderr)

    draw_count = (weights.length * sobol.NUM_REPLICATES).astype(float)
    min_ess = jnp.maximum(settings.min_relative_ess * draw_count, 100)
    sums = _RunningSums(weights, ratios, sums.evaluations + evaluations)
    result = MethodResult(
        summary.log_mean,
        summary.stderr,
        compute_weight_status(summary, STRICT_PARETO_K, min_ess),
        summary.ess / draw_count,
        summary.pareto_k,
        sums.evaluations,
        points.reshape(size, -1),
        log_weights.ravel(),
        draw_count=draw_count,
    )
    return devices.replicate(_LoopState(sums, cast_dtypes(result)))


def _update_ratio_estimate(
    old: _RatioSums, products: WeightAccumulator, log_ratios: Array, log_weights: Array
) -> tuple[_RatioSums, WeightSummary]:
    ratios, replicate_count = jnp.exp(log_ratios), sobol.NUM_REPLICATES
    ratio_sums = old.ratio_sums + jnp.sum(ratios, 1)
    ratio_total = jnp.sum(ratio_sums)
    log_z = log_sum_exp(products.log_sums) - jnp.log(ratio_total)
    log_second_moment = jnp.logaddexp(old.log_second_moment, log_sum_exp(log_ratios + 2 * log_weights))
    max_residual = jnp.maximum(old.max_residual, jnp.max(ratios * jnp.abs(jnp.expm1(log_weights - log_z))))
    # The delta method on the replicates. As for plain weights, the largest residual counts once more.
    residuals = jnp.exp(products.log_sums - log_z) - ratio_sums
    squared_error = jnp.sum(residuals**2) * replicate_count / (replicate_count - 3) + max_residual**2
    summary = products.summary()._replace(
        log_mean=log_z,
        stderr=jnp.sqrt(squared_error) / ratio_total,
        ess=jnp.exp(2 * log_z - log_second_moment) * ratio_total * products.length * replicate_count,
    )
    return _RatioSums(ratio_sums, log_second_moment, max_residual), summary
