"""The estimators on plain arrays of log ratios, for densities that need not be written in JAX.

Throughout, a log ratio is ``log p(y, theta) - log q(theta)`` for a normalised proposal q. Ratios at proposal
draws have shape ``(draw,)`` if the draws are independent, or ``(replicate, draw)`` if only the rows are, as
with randomised Sobol points. Ratios at posterior draws have shape ``(draw,)`` or ``(chain, draw)``, in the
order drawn; emcee's ``(step, walker)`` order is recognised.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.chain_order import order_by_chain
from bayesjax.core.evidence import Evidence
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.adaptive_sampling import compute_weight_status
from bayesjax.engine.result import MethodResult
from bayesjax.engine.thresholds import STRICT_PARETO_K
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.weights import (
    WeightSummary,
    average_replicates,
    compute_ess,
    log_sum_exp,
    normalize,
    summarize,
)
from bayesjax.samplers.diagnostics import compute_mean_stderr

type ArrayInput = object
"""Anything that converts to an array of floats, such as a list or a series."""

_MIN_ESS = 50
_MAX_VARIANCE_REDUCTION = 50


@entry_point
def importance_sampling(log_ratios: ArrayInput) -> Evidence:
    """``Z = E_q[p(y, theta) / q(theta)]``, from log ratios at proposal draws.

    Reference: Vehtari, Simpson, Gelman, Yao and Gabry (2024), Pareto smoothed importance sampling, JMLR 25.

    Examples:
        >>> x = np.random.default_rng(0).normal(0, 2, 100_000)
        >>> log_ratios = -(x**2) / 2 + x**2 / 8 + np.log(2)  # two normalised densities
        >>> round(float(bj.arrays.importance_sampling(log_ratios).log_z), 2) + 0
        0.0
    """
    return average_weights(_read_replicates(log_ratios, "log_ratios"), "importance_sampling")


@entry_point
def reciprocal_importance_sampling(log_ratios: ArrayInput) -> Evidence:
    """``1 / Z = E_posterior[q(theta) / p(y, theta)]``, from log ratios at posterior draws.

    q must have lighter tails than the posterior. A ratio of plus infinity marks a draw where q is zero.

    Reference: Gelfand and Dey (1994), Bayesian model choice: asymptotics and exact calculations, JRSS B 56.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=100_000)
        >>> log_ratios = -(x**2) / 2 + 2 * x**2 - np.log(2)  # q has half the posterior's scale
        >>> round(float(bj.arrays.reciprocal_importance_sampling(log_ratios).log_z), 2) + 0
        0.0
    """
    return average_reciprocals(_read_chains(log_ratios, "log_ratios"))


@entry_point
def bridge_sampling(posterior_log_ratios: ArrayInput, proposal_log_ratios: ArrayInput) -> Evidence:
    """The optimal bridge: Z solves ``E_q[w / (s w + (1 - s) Z)] = Z E_posterior[1 / (s w + (1 - s) Z)]``.

    Here w is the ratio and s the posterior draws' fraction of the effective sample. q must not have been
    fitted to these posterior draws.

    Reference: Meng and Wong (1996), Simulating ratios of normalizing constants via a simple identity,
    Statistica Sinica 6.

    Examples:
        >>> x, z = np.random.default_rng(0).normal(size=(2, 100_000))
        >>> log_ratio = lambda x: -(x**2) / 2 + (x - 1) ** 2 / 2  # q is N(1, 1)
        >>> round(float(bj.arrays.bridge_sampling(log_ratio(x), log_ratio(z + 1)).log_z), 2) + 0
        0.0
    """
    bridge = solve_bridge(
        _read_chains(posterior_log_ratios, "posterior_log_ratios"),
        _read_replicates(proposal_log_ratios, "proposal_log_ratios"),
    )
    return Evidence.of(
        bridge.log_z,
        bridge.stderr,
        bridge.status,
        "bridge_sampling",
        diagnostics={"overlap": bridge.relative_ess * bridge.draw_count},
    )


@jax.jit(static_argnums=1)
def average_weights(log_weights: Array, method: str) -> Evidence:
    """The estimate from replicated log weights."""
    summary = summarize(log_weights)
    status = compute_weight_status(summary, 0.7, _MIN_ESS)
    return Evidence.of(
        summary.log_mean, summary.stderr, status, method, diagnostics=_get_diagnostics(summary)
    )


@jax.jit
def average_reciprocals(log_ratios: Array, max_pareto_k: float = STRICT_PARETO_K) -> Evidence:
    """The estimate from chains of log ratios."""
    summary = summarize(-log_ratios.reshape(-1, 1))
    stderr = compute_mean_stderr(jnp.exp(-log_ratios - summary.log_mean))
    status = get_first_failure(
        ((summary.invalid_count == 0) & summary.is_heavy_tailed(max_pareto_k), Status.HEAVY_TAILS),
        (True, compute_weight_status(summary, max_pareto_k, _MIN_ESS)),
    )
    return Evidence.of(
        -summary.log_mean,
        stderr,
        status,
        "reciprocal_importance_sampling",
        diagnostics=_get_diagnostics(summary),
    )


class _RootState(NamedTuple):
    """A Newton iterate, and the interval that brackets the root."""

    log_z: Array
    residual: Array
    lower: Array
    upper: Array
    iteration: Array


@jax.jit
def solve_bridge(posterior: Array, proposal: Array, dependence: float = 1.0) -> MethodResult:
    """Solve on chains and replicates of log ratios. `dependence` multiplies the posterior side's variance.

    The result's ESS is the overlap: the smaller of the two samples' effective sizes where both have mass.
    """
    is_invalid = ~(jnp.all(posterior < jnp.inf) & jnp.all(proposal < jnp.inf))
    # Weigh each sample by its effective size: less for autocorrelation, more for Sobol points.
    bounded = jax.nn.sigmoid(posterior - jnp.mean(posterior))
    posterior_ess = jnp.nan_to_num(
        jnp.var(bounded) / compute_mean_stderr(bounded) ** 2, nan=posterior.size, posinf=posterior.size
    )
    bounded = jax.nn.sigmoid(proposal - jnp.mean(posterior))
    variance_reduction = jnp.nan_to_num(
        jnp.var(bounded) / (proposal.shape[1] * jnp.var(jnp.mean(bounded, 1))), nan=1
    )
    proposal_ess = proposal.size * jnp.clip(variance_reduction, 1, _MAX_VARIANCE_REDUCTION)
    log_odds = jax.lax.stop_gradient(jnp.log(posterior_ess / proposal_ess))

    def compute_log_terms(log_z: Array) -> tuple[Array, Array]:
        return jax.nn.log_sigmoid(log_z - log_odds - posterior), jax.nn.log_sigmoid(
            proposal + log_odds - log_z
        )

    def compute_residual(log_z: Array) -> Array:
        posterior_sum, proposal_sum = map(log_sum_exp, compute_log_terms(log_z))
        return proposal_sum - posterior_sum + np.log(posterior.size / proposal.size) - log_odds

    def take_step(state: _RootState) -> _RootState:
        residual, derivative = jax.jvp(compute_residual, (state.log_z,), (jnp.ones_like(state.log_z),))
        lower, upper = (
            jnp.where(residual > 0, state.log_z, state.lower),
            jnp.where(residual > 0, state.upper, state.log_z),
        )
        trial = state.log_z - residual / jnp.minimum(derivative, -0.1)
        log_z = jnp.where((lower <= trial) & (trial <= upper), trial, (lower + upper) / 2)
        return _RootState(log_z, residual, lower, upper, state.iteration + 1)

    start, infinity = jnp.mean(posterior), jnp.array(jnp.inf)
    tolerance = 1e-10 + 16 * jnp.finfo(start.dtype).eps * (1 + jnp.abs(start))
    log_z = jax.lax.while_loop(
        lambda state: (state.iteration < 100) & (jnp.abs(state.residual) > tolerance),
        take_step,
        _RootState(start, infinity, -infinity, infinity, jnp.array(0)),
    ).log_z

    posterior_terms, proposal_terms = compute_log_terms(log_z)
    posterior_error = compute_mean_stderr(
        posterior.size * normalize(posterior_terms.ravel()).reshape(posterior.shape)
    )
    _, proposal_error = average_replicates(log_sum_exp(proposal_terms, 1))
    # The error formula cannot exceed about 1, however wrong the estimate, so the status uses the overlap.
    overlap = jnp.minimum(
        jnp.minimum(compute_ess(proposal_terms.ravel()), compute_ess(posterior_terms.ravel())),
        jnp.minimum(posterior_error**-2, jnp.exp(log_sum_exp(posterior_terms))),
    )
    status = get_first_failure(
        (is_invalid, Status.NAN_DENSITY),
        (jnp.any(posterior == -jnp.inf), Status.DRAWS_MISMATCH),
        (~(overlap > _MIN_ESS / 2), Status.POOR_OVERLAP),
    )
    stderr = jnp.sqrt(dependence * posterior_error**2 + proposal_error**2)
    return MethodResult(
        log_z, stderr, status, relative_ess=overlap / posterior.size, draw_count=posterior.size
    )


def _get_diagnostics(summary: WeightSummary) -> dict[str, Array]:
    return {"ess": summary.ess, "pareto_k": summary.pareto_k}


def _read_log_ratios(values: ArrayInput, name: str) -> Array:
    try:
        array = get_array_module().asarray(values, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.ndim not in (1, 2) or array.size < _MIN_ESS:
        raise ValueError(
            f"{name} must have one or two axes and at least {_MIN_ESS} values; got shape {array.shape}"
        )
    return array


def _read_replicates(values: ArrayInput, name: str) -> Array:
    array = _read_log_ratios(values, name)
    if array.ndim == 2 and 1 < len(array) < 8:
        raise ValueError(
            f"{name} must have at least 8 replicates, or one axis of independent draws; got {array.shape}"
        )
    return array if array.ndim == 2 and len(array) > 1 else array.reshape(-1, 1)


def _read_chains(values: ArrayInput, name: str) -> Array:
    array = _read_log_ratios(values, name)
    # More rows than columns suggests (draw, chain), whose rows must not be taken for independent chains.
    has_chain_rows = array.ndim == 2 and array.shape[1] >= max(len(array), 8)
    return order_by_chain(array.ravel()).reshape(array.shape if has_chain_rows else (1, -1))
