"""The evidence of any model from Metropolis-Hastings output."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bayesjax.core.boundary import entry_point, unwrap_entry_point
from bayesjax.core.evidence import Evidence, compute_rounding_error
from bayesjax.core.inputs import check_positive
from bayesjax.core.model import Model
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.chains import get_chain_progress, run_chain
from bayesjax.engine.result import MethodResult
from bayesjax.engine.stopping import Progress, StoppingCriteria, run_until_tolerance
from bayesjax.engine.thresholds import exceeds_significantly
from bayesjax.estimators.chib import chib
from bayesjax.estimators.chib_ordinates import (
    CHAIN_COUNT,
    SWEEPS_PER_ITERATION,
    build_chain_evidence,
    create_accumulators,
    estimate_log_evidence,
)
from bayesjax.estimators.evidence_builder import constrain_chains
from bayesjax.estimators.gibbs import Gibbs
from bayesjax.numerics import variates
from bayesjax.numerics.control import copy_to_host
from bayesjax.numerics.types import Real
from bayesjax.numerics.weights import WeightAccumulator
from bayesjax.planning.independence_proposal import IndependenceProposalFit, fit_independence_proposal
from bayesjax.samplers.gibbs_warmup import choose_max_sweeps


class _ChainState(NamedTuple):
    """Each chain's point and log importance weight, and the index of the next proposal."""

    points: Array
    log_weights: Array
    step_index: Array


class _Run(NamedTuple):
    """The chains so far.

    Attributes:
        points: The last iteration's points, of shape ``(chain, step, dim)``.
        log_weights: The log importance weight of each chain's current point.
        reference_log_weight: That of the point t of the ordinate.
    """

    points: Array
    log_weights: Array
    reference_log_weight: Array
    accumulators: WeightAccumulator
    result: MethodResult


@entry_point
def chib_jeliazkov(
    key: Array,
    model: Model | Gibbs,
    *,
    proposal: Proposal | None = None,
    tol: float = 0.01,
    max_sweeps: float | None = None,
) -> Evidence:
    """``log Z = log p(y, t) - log p(t | y)``, with the ordinate at a point t from Metropolis-Hastings output.

    ``p(t | y) = E[alpha(theta, t) q(t)] / E[alpha(t, theta')]``, where alpha is the acceptance probability,
    theta follows the posterior, and theta' the proposal q. A `Model` is one block, with a proposal fitted to
    its posterior. A sampler from `bj.gibbs` keeps its blocks, and is passed to `chib`.

    Args:
        key: A PRNG key.
        model: A model, or a sampler with Metropolis blocks.
        proposal: A proposal to use instead of the automatic fit.
        tol: The standard error to reach.
        max_sweeps: The limit on the steps of all chains together; by default, some tens of seconds.

    Reference: Chib and Jeliazkov (2001), Marginal likelihood from the Metropolis-Hastings output, JASA 96.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> fit = bj.variational.StudentT(np.zeros(2), np.ones(2))
        >>> round(float(bj.chib_jeliazkov(jax.random.key(0), model, proposal=fit).log_z), 1)
        1.8
    """
    if isinstance(model, Gibbs):
        if proposal is not None:
            raise ValueError("proposal requires a Model; a sampler's Metropolis blocks adapt their proposals")
        return unwrap_entry_point(chib)(key, model, tol=tol, max_sweeps=max_sweeps)
    tol = check_positive(tol, "tol")
    max_sweeps = None if max_sweeps is None else check_positive(max_sweeps, "max_sweeps")
    fit, constant_model = fit_independence_proposal(key, model, proposal), jax.lax.stop_gradient(model)
    run = run_until_tolerance(
        lambda run: copy_to_host(_run_iteration(key, constant_model, fit, tol, run)),
        _initialize_run(constant_model, fit),
        StoppingCriteria(tol, choose_max_sweeps(model) if max_sweeps is None else max_sweeps),
    )
    result, pilot = run.result, fit.pilot
    estimates = (
        (result.log_z, result.stderr + compute_rounding_error(result.log_z)),
        (pilot.log_z, pilot.stderr),
    )
    has_conflict = exceeds_significantly(*estimates[0], *estimates[1])
    has_conflict |= exceeds_significantly(*estimates[1], *estimates[0])
    status = get_first_failure(
        (~pilot.is_ok, pilot.status), (~result.is_ok, result.status), (has_conflict, Status.DISAGREEMENT)
    )
    draws, sweep_count = (
        constrain_chains(constant_model, run.points),
        run.accumulators.length[0] * CHAIN_COUNT,
    )
    return build_chain_evidence(
        key, model, result._replace(status=status), draws, "chib_jeliazkov", tol, sweeps=sweep_count
    )


@jax.jit
def _initialize_run(model: Model, fit: IndependenceProposalFit) -> _Run:
    """Start the chains at points of the pilot, and take its point of highest density as t."""
    points = jnp.asarray(fit.pilot.points)
    log_densities = model.log_densities(points)
    log_weights = log_densities - jax.vmap(fit.proposal.log_prob)(points)
    return _Run(
        jnp.repeat(points[:CHAIN_COUNT, None], SWEEPS_PER_ITERATION, 1),
        log_weights[:CHAIN_COUNT],
        log_weights[jnp.argmax(log_densities)],
        create_accumulators(2),
        MethodResult.make_placeholder(0, 0),
    )


@jax.jit
def _run_iteration(
    key: Array, model: Model, fit: IndependenceProposalFit, tol: Real, old: _Run
) -> tuple[_Run, Progress]:
    noise_key, chain_key = variates.split(variates.fold_in(key, old.accumulators.length[0]))
    # The proposals do not depend on the state, so all of them are evaluated in one batch.
    noise = variates.normal(noise_key, SWEEPS_PER_ITERATION, CHAIN_COUNT, fit.proposal.noise_dim)
    proposed = model.weigh(fit.proposal, noise)

    def run_step(key: Array, state: _ChainState) -> tuple[_ChainState, None]:
        points, log_weights = proposed.points[state.step_index], proposed.log_weights[state.step_index]
        is_accepted = jnp.log(variates.uniform(key, CHAIN_COUNT)) < log_weights - state.log_weights
        points = jnp.where(is_accepted[:, None], points, state.points)
        log_weights = jnp.where(is_accepted, log_weights, state.log_weights)
        return _ChainState(points, log_weights, state.step_index + 1), None

    initial = _ChainState(old.points[:, -1], old.log_weights, jnp.array(0))
    last, path = run_chain(chain_key, run_step, initial, SWEEPS_PER_ITERATION)
    proposed_log_weights = jnp.where(proposed.log_weights < jnp.inf, proposed.log_weights, jnp.nan)
    reference = old.reference_log_weight
    log_acceptances = jnp.minimum(
        jnp.stack([reference - path.log_weights, proposed_log_weights - reference]), 0
    )
    accumulators = jax.vmap(WeightAccumulator.add)(old.accumulators, log_acceptances.mT)
    result = estimate_log_evidence(reference, accumulators, tol)
    progress = get_chain_progress(
        result, accumulators.length[0] * CHAIN_COUNT, SWEEPS_PER_ITERATION * CHAIN_COUNT, fit.pilot.is_ok
    )
    return _Run(path.points.swapaxes(0, 1), last.log_weights, reference, accumulators, result), progress
