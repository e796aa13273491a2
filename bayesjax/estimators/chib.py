"""The evidence from Gibbs output, by Chib's identity."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.core.boundary import entry_point
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import check_key, check_positive
from bayesjax.core.model import Model, Params
from bayesjax.core.modes import Modes
from bayesjax.core.prior_scan import check_model
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.chains import get_chain_progress, run_chains
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.engine.stopping import Progress, StoppingCriteria, run_until_tolerance
from bayesjax.estimators import chib_labels
from bayesjax.estimators.chib_ordinates import (
    CHAIN_COUNT,
    SWEEPS_PER_ITERATION,
    build_chain_evidence,
    create_accumulators,
    estimate_log_evidence,
    unconstrain_chains,
)
from bayesjax.estimators.gibbs import Gibbs, add_mode_jumps
from bayesjax.numerics import variates
from bayesjax.numerics.control import copy_to_host, is_concrete, is_tracing, run_if
from bayesjax.numerics.host_callback import call_on_host
from bayesjax.numerics.types import Boolean, Real
from bayesjax.numerics.weights import WeightAccumulator
from bayesjax.samplers.gibbs import GibbsInfo, GibbsState
from bayesjax.samplers.gibbs_blocks import Block, Metropolis, compute_log_joint
from bayesjax.samplers.gibbs_checks import check_conditionals
from bayesjax.samplers.gibbs_warmup import choose_max_sweeps, run_warmup


class _Output(NamedTuple):
    """The estimate, the last iteration's posterior draws, and the point t of the ordinate."""

    result: MethodResult
    draws: Params
    point: Params
    sweep_count: Real


class _Runs(NamedTuple):
    """The state of all runs. Run r fixes the first r blocks at t, so run 0 samples the posterior.

    Attributes:
        log_joint: ``log p(y, t)``.
        burn_in_count: The iterations of the reduced runs that remain to be discarded.
        is_warmed_up: Whether the warm-up converged.
    """

    output: _Output
    states: GibbsState
    accumulators: WeightAccumulator
    log_joint: Array
    burn_in_count: Array
    is_warmed_up: Array


@entry_point
def chib(key: Array, sampler: Gibbs, *, tol: float = 0.01, max_sweeps: float | None = None) -> Evidence:
    """``log Z = log p(y, t) - sum over blocks b of log p(t_b | t_1, ..., t_(b-1), y)``, at a t near the mode.

    Each ordinate is the mean of the block's conditional density over a run with the earlier blocks fixed at
    t. A Metropolis block uses the ratio of Chib and Jeliazkov. For a mixture the first ordinate is averaged
    over all labellings, so the estimate does not depend on label switching (Berkhof et al. 2003). If the
    posterior has other modes, as when the prior conflicts with the data, the chains jump between them.
    The error comes from the variance between 32 independent chains.

    Args:
        key: A PRNG key.
        sampler: A ready-made sampler from `bj.gibbs`, or the result of `bj.gibbs.sampler`.
        tol: The standard error to reach.
        max_sweeps: The limit on the sweeps of all chains and runs together; by default, some tens of seconds.

    Reference: Chib (1995), Marginal likelihood from the Gibbs output, JASA 90.

    Examples:
        >>> sampler = bj.gibbs.probit(np.ones((4, 1)), [0, 1, 1, 1], prior=bj.sun.normal(0.0, 1.0))
        >>> round(float(np.exp(bj.chib(jax.random.key(0), sampler).log_z)), 2)
        0.05
    """
    check_key(key)
    if not isinstance(sampler, Gibbs):
        raise ValueError(
            f"sampler must come from bj.gibbs; got {type(sampler).__name__}. For a Model, call chib_jeliazkov"
        )
    model, tol = sampler.model, check_positive(tol, "tol")
    max_sweeps = check_positive(choose_max_sweeps(model) if max_sweeps is None else max_sweeps, "max_sweeps")
    is_invalid_input = (
        False if sampler.ready_made else check_model(key, model).improper.any() | check_conditionals(sampler)
    )
    sampler = lax.stop_gradient(sampler) if is_tracing() else jax.device_put(sampler)
    result, draws, point, sweep_count = _estimate(key, sampler, StoppingCriteria(tol, max_sweeps))
    status = get_first_failure((is_invalid_input, Status.INVALID_INPUT), (True, result.status))
    method = "chib_jeliazkov" if sampler.metropolis_indices else "chib"
    return build_chain_evidence(
        key, model, result._replace(status=status), draws, method, tol, sweeps=sweep_count, point=point
    )


def _estimate(key: Array, sampler: Gibbs, criteria: StoppingCriteria) -> _Output:
    sampler, modes = add_mode_jumps(key, sampler)
    runs = run_until_tolerance(
        lambda runs: copy_to_host(_run_iteration(key, sampler, criteria.tol, runs)),
        _initialize_runs(key, sampler, criteria.max_evaluations / 3),
        criteria,
    )
    result, draws = runs.output.result, runs.output.draws
    if modes is not None:
        is_missed = run_if(
            modes.log_mass[0] > result.log_z + 1,
            lambda _: _is_mode_missed(sampler.model, modes, draws, result.log_z),
            np.False_,
        )
        result = result.fail_if(is_missed, Status.MISSED_MASS)
    output = runs.output._replace(result=result)
    for names in chib_labels.list_label_candidates(sampler):
        output = _correct_label_switching(key, sampler, criteria, names, output)
    return output


def _correct_label_switching(
    key: Array, sampler: Gibbs, criteria: StoppingCriteria, names: tuple[str, ...], output: _Output
) -> _Output:
    """Estimate again with the labels `names`, if the posterior has a separate mode for each labelling."""
    is_symmetric, is_far = copy_to_host(chib_labels.detect_label_symmetry(sampler.model, output.draws, names))
    if is_concrete(is_symmetric) and not is_symmetric:
        return output
    failed = output._replace(result=cast_dtypes(output.result._replace(status=np.int32(Status.MISSED_MASS))))
    try:
        labelled = chib_labels.add_labels(sampler, names)
        jax.eval_shape(_compute_first_log_terms, key, labelled)
    except ValueError:
        if not is_tracing() and is_far:
            raise
        return run_if(is_symmetric & is_far, lambda _: failed, output)
    # Chains that switch labels only by jumps between modes are correct, but converge slowly.
    is_needed = is_symmetric & (is_far | (sampler.jumps is not None and sampler.jumps.is_active))

    def estimate_again(output: _Output) -> _Output:
        # Few models need the second run, so a trace does not compile it.
        arguments = is_needed, output, key, labelled, criteria
        return call_on_host(_estimate_if, output, *arguments) if is_tracing() else _estimate_if(*arguments)

    return run_if(is_needed, estimate_again, output)


def _estimate_if(
    is_needed: Boolean, previous: _Output, key: Array, sampler: Gibbs, criteria: StoppingCriteria
) -> _Output:
    # Under vmap, the elements that need no second run get here too.
    return _estimate(key, sampler, criteria) if is_needed else previous


@jax.jit
def _compute_first_log_terms(key: Array, sampler: Gibbs) -> Array:
    state, info = sampler.step(key, sampler.init(key))
    return _compute_log_terms(sampler, state.params, 0, key, state, info)


@jax.jit
def _is_mode_missed(model: Model, modes: Modes, draws: Params, log_z: Real) -> Array:
    points = unconstrain_chains(model, draws)
    return modes.is_missed_by(points, model.log_densities(points), log_z)


def _count_runs(sampler: Gibbs) -> int:
    return len(sampler.blocks) + isinstance(sampler.blocks[-1], Metropolis)


@jax.jit
def _initialize_runs(key: Array, sampler: Gibbs, max_sweeps: Real) -> _Runs:
    """Warm up, choose the point t, and start every run from the warmed-up chains."""
    model, run_count = sampler.model, _count_runs(sampler)
    warmup = run_warmup(variates.fold_in(key, 0), sampler, CHAIN_COUNT, max_sweeps)
    point = model.constrain(warmup.centre)
    # The reduced runs must start in the labelling of the point.
    params = jax.vmap(lambda params: model.constrain(sampler.position(params)))(warmup.states.params)

    def fix_at_point(names: tuple[str, ...]) -> GibbsState:
        fixed = {name: jnp.broadcast_to(point[name], params[name].shape) for name in names}
        return GibbsState(params | fixed, warmup.states.scales)

    fixed_names = itertools.accumulate((block.names for block in sampler.blocks[: run_count - 1]), initial=())
    draws = {name: jnp.zeros((CHAIN_COUNT, SWEEPS_PER_ITERATION, *x.shape)) for name, x in point.items()}
    return _Runs(
        _Output(MethodResult.make_placeholder(0, 0), draws, point, warmup.sweep_count),
        jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(fix_at_point, fixed_names)),
        create_accumulators(2 * run_count),
        compute_log_joint(model, point),
        (run_count > 1) * warmup.has_converged * jnp.ceil(warmup.window_length / SWEEPS_PER_ITERATION),
        warmup.has_converged,
    )


@jax.jit
def _run_iteration(key: Array, sampler: Gibbs, tol: Real, old: _Runs) -> tuple[_Runs, Progress]:
    run_count, point = _count_runs(sampler), old.output.point
    branches = [functools.partial(_compute_log_terms, sampler, point, index) for index in range(run_count)]

    def advance_run(key: Array, index: Array, states: GibbsState) -> tuple[GibbsState, tuple[Params, Array]]:
        def run_sweep(key: Array, state: GibbsState) -> tuple[GibbsState, Array]:
            state, info = sampler.step(key, state, index)
            return state, lax.switch(index, branches, variates.fold_in(key, 2**30), state, info)

        return run_chains(key, run_sweep, states, SWEEPS_PER_ITERATION, lambda state, x: (state.params, x))

    key = variates.fold_in(key, jnp.asarray(old.output.sweep_count / CHAIN_COUNT).astype("uint32"))
    inputs = variates.split(key, run_count), jnp.arange(run_count), old.states
    states, (params, log_terms) = lax.map(lambda arguments: advance_run(*arguments), inputs)
    log_terms = jnp.moveaxis(log_terms, -1, 1).reshape(2 * run_count, CHAIN_COUNT, SWEEPS_PER_ITERATION)
    accumulators = jax.vmap(WeightAccumulator.add)(old.accumulators, log_terms)
    result = estimate_log_evidence(old.log_joint, accumulators, tol)
    is_unconverged = ~old.is_warmed_up & (result.status != int(Status.NAN_DENSITY))
    result = result._replace(status=jnp.where(is_unconverged, np.int32(Status.NOT_CONVERGED), result.status))

    is_burn_in, iteration_size = old.burn_in_count > 0, run_count * CHAIN_COUNT * SWEEPS_PER_ITERATION
    sweep_count = old.output.sweep_count + iteration_size
    new = old._replace(
        output=_Output(result, {name: value[0] for name, value in params.items()}, point, sweep_count),
        states=states,
        accumulators=jax.tree.map(functools.partial(jnp.where, is_burn_in), old.accumulators, accumulators),
        burn_in_count=old.burn_in_count - 1,
    )
    # The estimate of a discarded iteration is never returned, whatever the tolerance and the budget.
    progress = get_chain_progress(result, sweep_count, iteration_size, old.is_warmed_up)
    return new, progress._replace(
        evaluations=jnp.where(is_burn_in, -jnp.inf, sweep_count),
        needs_more_draws=is_burn_in | progress.needs_more_draws,
    )


def _compute_log_terms(
    sampler: Gibbs, point: Params, index: int, key: Array, state: GibbsState, info: GibbsInfo
) -> Array:
    """Return one log term of the numerator of block `index`, and one of the previous block's denominator."""
    blocks, model, variables = dict(enumerate(sampler.blocks)), sampler.model, state.params | info.latent
    block, previous_block = blocks.get(index), blocks.get(index - 1)
    numerator = denominator = jnp.zeros(())
    if isinstance(block, Metropolis):
        numerator = block.compute_log_transition(model, state.params, point, state.scales[index])
    elif isinstance(block, Block) and index == 0 and sampler.labels:
        numerator = chib_labels.average_over_labellings(block, point, variables, sampler.data)
    elif isinstance(block, Block):
        numerator = jnp.sum(block.compute_log_terms(point, variables, sampler.data))
    if isinstance(previous_block, Metropolis):
        denominator = previous_block.propose(key, model, state.params, state.scales[index - 1])[1]
    return jnp.stack([numerator, denominator])
