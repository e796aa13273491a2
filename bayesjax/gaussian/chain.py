"""Markov chains that turn a `WeightedSampler` into unweighted draws.

The chains move in the sampler's noise, by the preconditioned Crank-Nicolson step (Cotter, Roberts, Stuart and
White 2013). At a high relative ESS a full step is accepted, and this is the independence sampler. At a low
one the step shrinks, so the cost is linear, and not exponential, in the variance of the log weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
lazy from blackjax import diagnostics

from bayesjax.core.draws import Draws
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.chains import run_chain
from bayesjax.engine.stopping import Progress, StoppingCriteria, run_until_tolerance
from bayesjax.engine.thresholds import MAX_RHAT
from bayesjax.gaussian.results import MAX_BIAS
from bayesjax.gaussian.weighted import WORK_BUDGET, WeightedSampler
from bayesjax.numerics.control import copy_to_host, get_array_module
from bayesjax.numerics.sobol import derive_seed
from bayesjax.numerics.types import Integer

MAX_THINNING = 1024
TARGET_RELATIVE_ESS = 1 / 3
_MIN_ESS = 100
_TARGET_ACCEPTANCE = 0.4
# On shorter chains, split R-hat exceeds `MAX_RHAT` even at the target ESS.
_MIN_LENGTH = 32
_MIN_CHAIN_COUNT = 32
_WARM_UP_LENGTH = 16


class Chains(NamedTuple):
    """The state of all the chains, one in each row."""

    noise: Array
    values: Array
    log_weights: Array
    step_size: Array
    refresh_rate: Array
    """The mean fraction of the noise that a recent step replaced."""


# Maps a key, the sampler, the state and the rate of step size adaptation to the next state.
type Transition[Sampler] = Callable[[Array, Sampler, Chains, Array], Chains]


class _ThinnedState(NamedTuple):
    chains: Chains
    thinning: Array
    draw_index: Array
    """Negative during the warm-up."""


class _Run(NamedTuple):
    chains: Chains
    values: Array
    ess: Array
    rhat: Array
    thinning: Array


def _take_pcn_step(key: Array, sampler: WeightedSampler, chains: Chains, adaptation_rate: Array) -> Chains:
    normals = jax.random.normal(key, (len(chains.noise), sampler.dim + 2), chains.noise.dtype)
    correlation = jnp.sqrt(1 - chains.step_size**2)
    noise = correlation * chains.noise + chains.step_size * normals[:, 2:]
    eps = jnp.finfo(noise.dtype).epsneg
    values, log_weights = sampler.draw(jnp.clip(lax.erfc(noise * -(0.5**0.5)) / 2, eps, 1 - eps))
    # Half the sum of two squared normals is a standard exponential.
    is_accepted = jnp.sum(normals[:, :2] ** 2, 1) / 2 > chains.log_weights - log_weights
    acceptance = jnp.mean(is_accepted, dtype=noise.dtype)
    return Chains(
        jnp.where(is_accepted[:, None], noise, chains.noise),
        jnp.where(is_accepted[:, None], values, chains.values),
        jnp.where(is_accepted, log_weights, chains.log_weights),
        jnp.minimum(chains.step_size * jnp.exp(adaptation_rate * (acceptance - _TARGET_ACCEPTANCE)), 1),
        0.7 * chains.refresh_rate + 0.3 * acceptance * (1 - correlation),
    )


@jax.jit(static_argnums=(1, 2))
def _initialize_run(sampler: WeightedSampler, chain_count: int, length: int) -> _Run:
    noise = jnp.zeros((chain_count, sampler.dim))
    values = jnp.full(jax.eval_shape(sampler.draw, noise)[0].shape, jnp.nan, noise.dtype)
    one = jnp.ones((), noise.dtype)
    chains = Chains(noise, values, jnp.full(chain_count, -jnp.inf * one), one, one)
    return _Run(chains, jnp.zeros((length, *values.shape), one.dtype), one, one, jnp.zeros((), int))


@jax.jit(static_argnums=0)
def _run_iteration(
    transition: Transition[WeightedSampler],
    key: Array,
    sampler: WeightedSampler,
    run: _Run,
    max_thinning: Integer,
) -> _Run:
    """Adapt the step size and the thinning, which at least doubles, and then replace `run.values`."""

    def take_thinned_step(key: Array, state: _ThinnedState) -> tuple[_ThinnedState, None]:
        # Enough steps to replace nine tenths of the noise.
        step_count = jnp.ceil(-2.3 / jnp.log1p(-jnp.clip(state.chains.refresh_rate, 1e-6, 0.99)))
        adapted = jnp.minimum(jnp.maximum(step_count.astype(int), 2 * run.thinning), max_thinning)
        thinning = jnp.where(state.draw_index <= 0, adapted, state.thinning)
        rate = jnp.where(state.draw_index < 0, lax.rsqrt(thinning.astype(run.values.dtype)), 0)
        chains = lax.fori_loop(
            0,
            thinning,
            lambda i, chains: transition(derive_seed(key, i), sampler, chains, rate),
            state.chains,
        )
        return _ThinnedState(chains, thinning, state.draw_index + 1), None

    state, values = run_chain(
        derive_seed(key, run.thinning),
        take_thinned_step,
        _ThinnedState(run.chains, run.thinning, jnp.int32(-_WARM_UP_LENGTH)),
        _WARM_UP_LENGTH + len(run.values),
        lambda state, _: state.chains.values,
    )
    values = values[_WARM_UP_LENGTH:]
    return _Run(state.chains, values, *_compute_ess_and_rhat(values), state.thinning)


def _compute_ess_and_rhat(values: Array) -> tuple[Array, Array]:
    half = len(values) // 2
    split = jnp.concatenate([values[:half], values[-half:]], 1)
    # The diagnostics are undefined for a coordinate that is constant up to rounding.
    resolution = 4 * jnp.finfo(values.dtype).eps * jnp.max(jnp.abs(values), (0, 1))
    is_constant = jnp.std(values, (0, 1)) <= resolution
    ess = diagnostics.effective_sample_size(values, chain_axis=1, sample_axis=0)
    rhat = diagnostics.potential_scale_reduction(split, chain_axis=1, sample_axis=0)
    draw_count = values.shape[0] * values.shape[1]
    ess = jnp.where(is_constant, draw_count, jnp.minimum(ess, draw_count))
    return jnp.min(ess), jnp.max(jnp.where(is_constant, 1, rhat))


def choose_chain_count(num_draws: int) -> int:
    """Return the number of chains. Consecutive draws come from consecutive chains."""
    return (
        256 if num_draws >= 256 * _MIN_LENGTH else 64 if num_draws >= 64 * _MIN_LENGTH else _MIN_CHAIN_COUNT
    )


def sample_by_chains[Sampler: WeightedSampler](
    key: Array,
    sampler: Sampler,
    num_draws: int,
    max_thinning: int = MAX_THINNING,
    transition: Transition[Sampler] = _take_pcn_step,
) -> Draws:
    """Return draws from many chains, thinned until they are nearly independent, with their diagnostics."""
    xp, chain_count = get_array_module(), choose_chain_count(num_draws)
    length = max(_MIN_LENGTH, -(-num_draws // chain_count))
    draw_count = chain_count * length
    # The budget is for a thousand draws, so that a larger `num_draws` does not lower their quality.
    budget_thinning = WORK_BUDGET / (sampler.cost * _MIN_CHAIN_COUNT * (_MIN_LENGTH + _WARM_UP_LENGTH))
    max_thinning = int(min(max(budget_thinning, 4), max_thinning))

    def iterate(run: _Run) -> tuple[_Run, Progress]:
        run = copy_to_host(_run_iteration(transition, key, sampler, run, max_thinning))
        return run, Progress(run.ess**-0.5, run.thinning, 1, needs_more_draws=run.rhat > MAX_RHAT)

    # The error is that of a mean, in standard deviations, and the work is counted in steps per draw.
    criteria = StoppingCriteria((TARGET_RELATIVE_ESS * draw_count) ** -0.5, max_thinning)
    run = run_until_tolerance(iterate, _initialize_run(sampler, chain_count, length), criteria)
    status = get_first_failure(
        (xp.greater(sampler.get_rounding_error(), MAX_BIAS), Status.ROUNDING),
        (~xp.isfinite(run.chains.log_weights).all(), Status.NAN_DENSITY),
        (~((run.rhat <= MAX_RHAT) & (run.ess > _MIN_ESS)), Status.NOT_CONVERGED),
    )
    values = run.values.reshape(draw_count, -1)[:num_draws]
    return Draws(values, run.ess * (num_draws / draw_count), run.rhat, exact=xp.asarray(False), status=status)
