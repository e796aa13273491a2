"""Chib's identity, with the posterior ordinate as a product of means over chains."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.draws import Draws
from bayesjax.core.evidence import Evidence
from bayesjax.core.model import Model, Params
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.chains import MAX_BETWEEN_CHAIN_VARIANCE, MAX_CHAIN_STDERR
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.estimators.evidence_builder import attach_model
from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.types import NumericArray, PyTree, Real
from bayesjax.numerics.weights import WeightAccumulator, normalize

CHAIN_COUNT = 32
SWEEPS_PER_ITERATION = 128


def create_accumulators(count: int) -> WeightAccumulator:
    """Return `count` empty accumulators, stacked."""
    return jax.tree.map(lambda leaf: np.stack([leaf] * count), WeightAccumulator.empty(CHAIN_COUNT))


def estimate_log_evidence(log_joint: Real, accumulators: WeightAccumulator, tol: Real) -> MethodResult:
    """Return `log_joint` minus the log ordinate. Numerators and denominators alternate in `accumulators`.

    Chains are independent, but one chain's means are not, so errors are summed within each chain first.
    """
    means = jax.vmap(WeightAccumulator.summary)(accumulators)
    powers = np.resize([1, -1], len(means.log_mean))
    influence = powers @ (CHAIN_COUNT * normalize(accumulators.log_sums) - 1)
    stderr = jnp.sqrt(jnp.sum(influence**2) / (CHAIN_COUNT * (CHAIN_COUNT - 3)))
    # Both variances are relative to the squared mean.
    between_variance = CHAIN_COUNT * means.stderr**2
    within_variance = CHAIN_COUNT * accumulators.length / means.ess - 1 - between_variance
    is_unmixed = (between_variance > MAX_BETWEEN_CHAIN_VARIANCE * within_variance) & (means.stderr > tol)
    status = get_first_failure(
        (jnp.any(means.invalid_count > 0), Status.NAN_DENSITY),
        (means.is_heavy_tailed().any(), Status.HEAVY_TAILS),
        (is_unmixed.any() | ~(stderr < MAX_CHAIN_STDERR), Status.NOT_CONVERGED),
    )
    log_z = log_joint - powers @ means.log_mean
    return cast_dtypes(MethodResult(log_z, stderr, status, pareto_k=jnp.max(means.pareto_k)))


def build_chain_evidence(
    key: Array,
    model: Model,
    result: MethodResult,
    draws: Params,
    method: str,
    tol: Real,
    **diagnostics: PyTree,
) -> Evidence:
    """Return the `Evidence` for `result`, with the gradient rule at the posterior `draws`."""
    result = result.fail_if(result.stderr > tol, Status.IMPRECISE)
    diagnostics["pareto_k"] = result.pareto_k
    evidence = Evidence.of(result.log_z, result.stderr, result.status, method, diagnostics=diagnostics)
    evidence = dataclasses.replace(evidence, draws=Draws(draws, status=result.status, labels=model.labels))
    # The gradient rule reads the points only in a trace.
    points: NumericArray = np.zeros((0, 0))
    if is_tracing():
        points = unconstrain_chains(jax.lax.stop_gradient(model), draws)
    return attach_model(evidence, model, points, np.zeros(len(points)), key=key, tol=tol)


def unconstrain_chains(model: Model, draws: Params) -> Array:
    """Return the draws of all chains as unconstrained points of shape ``(point, dim)``."""
    return jax.vmap(jax.vmap(model.unconstrain))(draws).reshape(-1, model.dim)
