"""Reciprocal importance sampling, with THAMES and the harmonic mean as special cases."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from bayesjax.core.boundary import entry_point
from bayesjax.core.density import WeightedPoints
from bayesjax.core.evidence import Evidence, LogRatios
from bayesjax.core.model import Model
from bayesjax.core.modes import Modes, check_dense
from bayesjax.core.prior_scan import check_model
from bayesjax.core.proposal import Proposal, check_proposal
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.result import MethodResult
from bayesjax.engine.thresholds import STRICT_PARETO_K
from bayesjax.estimators.arrays import average_reciprocals
from bayesjax.estimators.cross_fit import (
    DrawTerms,
    fit_to_other_fold,
    propagate_status,
    split_into_folds,
    validate_draws,
)
from bayesjax.estimators.evidence_builder import build_evidence
from bayesjax.numerics import sobol
from bayesjax.numerics.control import copy_to_host
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.weights import average_replicates, log_sum_exp
from bayesjax.proposals.gaussian import Affine, Gaussian
from bayesjax.proposals.prior import Prior
from bayesjax.search.mode_search import find_modes_if_possible

_PROPOSAL_DRAW_COUNT = 8192
_LOG_MAX_TERM = math.log(5)


@entry_point
def reciprocal_importance_sampling(
    key: Array, model: Model, draws: object = None, proposal: Proposal | None = None, *, truncate: bool = True
) -> Evidence:
    """Estimate the evidence from ``1 / Z = E_posterior[q(theta) / p(y, theta)]``.

    The variance is finite only if q has lighter tails than the posterior. Truncation makes sure of it: q is
    cut to where it is at most five times the posterior density, and renormalised by Sobol draws.

    Args:
        key: A PRNG key.
        model: The model.
        draws: Posterior draws, as for `evidence`. By default NUTS makes them.
        proposal: One that was not fitted to these draws, such as a variational fit. By default a Gaussian is
            fitted to each half of the draws and used on the other half.
        truncate: Without it, a proposal that is too wide gives the status HEAVY_TAILS.

    References: Gelfand and Dey (1994), Bayesian model choice: asymptotics and exact calculations, JRSS B 56;
    Geweke (1999), Using simulation methods for Bayesian econometric models, Econometric Reviews 18.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> draws = {"position": np.random.default_rng(0).normal(size=(4, 500, 2))}
        >>> round(float(bj.reciprocal_importance_sampling(jax.random.key(0), model, draws).log_z), 2)
        1.84
    """
    return _estimate_evidence(key, model, draws, proposal, truncate, "reciprocal_importance_sampling")


@entry_point
def thames(key: Array, model: Model, draws: object = None) -> Evidence:
    """Reciprocal importance sampling with q uniform on the posterior ellipsoid of radius ``sqrt(d + 1)``.

    Reference: Metodiev, Perrot-Dockes, Ouadah, Irons, Latouche and Raftery (2024), Easily computed marginal
    likelihoods from posterior simulation using the THAMES estimator, Bayesian Analysis.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> draws = {"position": np.random.default_rng(0).normal(size=(4, 500, 2))}
        >>> round(float(bj.thames(jax.random.key(0), model, draws).log_z), 1)
        1.8
    """
    return _estimate_evidence(key, model, draws, None, False, "thames")


@entry_point
def harmonic_mean(key: Array, model: Model, draws: object = None) -> Evidence:
    """Reciprocal importance sampling with the prior as q: ``1 / Z = E_posterior[1 / p(y | theta)]``.

    Its variance is infinite unless the prior is more informative than the data, so the status is nearly
    always HEAVY_TAILS. It is here to show that.

    Reference: Newton and Raftery (1994), Approximate Bayesian inference with the weighted likelihood
    bootstrap, JRSS B 56.

    Examples:
        >>> import numpyro.distributions as dist
        >>> log_likelihood = lambda params, y: -0.5 * (y - params["mean"]) ** 2
        >>> model = bj.Model.from_priors({"mean": dist.Normal(0, 10)}, log_likelihood, 0.0)
        >>> draws = {"mean": np.random.default_rng(0).normal(0, 0.995, 2000)}
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore"):
        ...     bj.harmonic_mean(jax.random.key(0), model, draws).status
        <Status.HEAVY_TAILS: 5>
    """
    if isinstance(model, Model) and model.improper:
        raise ValueError(f"model has improper priors on {list(model.improper)}, which cannot serve as q")
    return _estimate_evidence(key, model, draws, None, False, "harmonic_mean")


@frozen
class _Ellipsoid(Affine):
    """The uniform density on the image of the ball of radius sqrt(d + 1)."""

    @property
    def noise_dim(self) -> int:
        return self.dim + 1

    @property
    def _log_density_inside(self) -> Array:
        return (
            math.lgamma(self.dim / 2 + 1)
            - self.dim / 2 * math.log(math.pi * (self.dim + 1))
            - self.log_volume
        )

    def transform(self, noise: Array) -> tuple[Array, Array]:
        radius = math.sqrt(self.dim + 1) * ndtr(noise[0]) ** (1 / self.dim)
        return self.unwhiten(radius * noise[1:] / jnp.linalg.norm(noise[1:])), self._log_density_inside

    def log_prob(self, point: Array) -> Array:
        return jnp.where(jnp.sum(self.whiten(point) ** 2) <= self.dim + 1, self._log_density_inside, -jnp.inf)


def _estimate_evidence(
    key: Array, model: Model, draws: object, proposal: Proposal | None, truncate: bool, method: str
) -> Evidence:
    prior_scan = check_model(key, model)
    check_dense(model)
    proposal = None if proposal is None else check_proposal(proposal, model.dim)
    folds, modes = split_into_folds(key, model, draws), find_modes_if_possible(key, model, prior_scan)
    fixed, proposal = jax.lax.stop_gradient((model, proposal))
    result = propagate_status(
        folds, copy_to_host(_average_over_folds(key, fixed, folds.points, modes, proposal, truncate, method))
    )
    result = result.add_evaluations(folds.evaluations + (0 if modes is None else modes.evaluations))
    return build_evidence(key, model, result, method, prior_scan.improper.any(), given_draws=draws)


class _FoldTerms(NamedTuple):
    """Log densities and ratios at one fold's draws, and a weighted sample against which to test them."""

    log_densities: Array
    log_ratios: Array
    test_log_ratios: Array
    sample: WeightedPoints
    has_infinite_variance: Array


@jax.jit(static_argnums=(5, 6))
def _average_over_folds(
    key: Array,
    model: Model,
    folds: Array,
    modes: Modes | None,
    given: Proposal | None,
    truncate: bool,
    method: str,
) -> MethodResult:
    is_harmonic, draw_count = method == "harmonic_mean", folds.shape[1]
    ray_step = max(1, draw_count // 128)

    def evaluate_fold(fold: tuple[Array, Gaussian, Array]) -> _FoldTerms:
        draws, fit, stream_index = fold
        special_cases = {
            "thames": _Ellipsoid(fit.mean, fit.scale),
            "harmonic_mean": Prior(model, log_mass=0.0),
        }
        proposal = special_cases.get(method, given or fit)
        # The prior need not have a sampler, so the fit takes its place in the test of the draws.
        test_proposal = fit if is_harmonic else proposal
        seed = sobol.derive_seed(key, stream_index)
        noise = sobol.normal(seed, _PROPOSAL_DRAW_COUNT // 32, test_proposal.noise_dim, num_replicates=16)
        # The second moment is the integral of q^2 / p, which must be small far out along every draw's ray.
        lengths = jnp.linalg.norm(jax.vmap(fit.whiten)(draws[::ray_step]), axis=1, keepdims=True)
        far_points = fit.mean + 10 * np.sqrt(model.dim) * (draws[::ray_step] - fit.mean) / lengths
        points = jnp.concatenate([draws, far_points])
        log_densities, log_probs = model.log_densities(points), jax.vmap(proposal.log_prob)(points)
        is_outside = (log_probs == -jnp.inf) | ((log_densities == -jnp.inf) & (not is_harmonic))
        at_draws, far = jnp.split(
            jnp.where(is_outside, -jnp.inf, 2 * log_probs - log_densities), [draw_count]
        )
        return _FoldTerms(
            log_densities[:draw_count],
            (log_densities - log_probs)[:draw_count],
            log_densities[:draw_count] - jax.vmap(test_proposal.log_prob)(draws),
            model.weigh(test_proposal, noise),
            jnp.nanmax(far) + model.dim * np.log(10) > jnp.max(at_draws),
        )

    fits, fit_evaluations = fit_to_other_fold(model, folds)
    terms = jax.lax.map(evaluate_fold, (folds, fits, jnp.array([80, 81])))
    log_weights = terms.sample.log_weights.reshape(32, -1)

    # Even untruncated, q must be cut to the posterior's support.
    floor = log_sum_exp(log_weights) - np.log(log_weights.size) - _LOG_MAX_TERM if truncate else -jnp.inf
    log_kept, kept_error = (
        (0.0, 0.0) if is_harmonic else average_replicates(jnp.log(jnp.mean(log_weights > floor, 1)))
    )
    # A cut or an ellipsoid bounds the terms, so the shape of their tail is no concern.
    is_bounded = truncate or method == "thames"
    log_ratios = jnp.where(terms.log_ratios < floor, jnp.inf, terms.log_ratios)
    average = average_reciprocals(log_ratios, 1.5 if is_bounded else STRICT_PARETO_K)
    log_z = average.raw_log_z + log_kept
    stderr = jnp.hypot(average.stderr * (1.0 if given or is_harmonic else 1.2), kept_error)
    at_draws = DrawTerms(folds, terms.test_log_ratios, terms.log_densities)
    status = get_first_failure(
        (~jnp.all(terms.log_densities < jnp.inf) | ~jnp.all(log_weights < jnp.inf), Status.NAN_DENSITY),
        (jnp.any(terms.log_densities == -jnp.inf), Status.DRAWS_MISMATCH),
        (jnp.any(terms.has_infinite_variance) & (not truncate), Status.HEAVY_TAILS),
        (~average.reliable, average.status),
        (~(stderr < 0.25), Status.POOR_OVERLAP),
        (True, validate_draws(modes, log_z, at_draws, terms.sample.points, log_weights)),
    )
    evaluations = log_ratios.size + 2 * len(range(0, draw_count, ray_step)) + fit_evaluations
    return MethodResult(
        log_z,
        stderr,
        status,
        relative_ess=average.diagnostics["ess"] / log_ratios.size,
        pareto_k=average.diagnostics["pareto_k"],
        evaluations=evaluations + terms.sample.evaluations.sum(),
        points=folds.reshape(log_ratios.size, -1),
        log_weights=jnp.zeros(log_ratios.size),
        log_ratios=LogRatios(None, log_ratios.ravel() + log_kept),
    )
