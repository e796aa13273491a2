"""A tobit whose sigma has a prior: conjugate given sigma, and a trapezoid rule over it."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from bayesjax.core.boundary import entry_point
from bayesjax.core.draws import Draws
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import check_count, check_key
from bayesjax.core.labels import build_coefficient_labels
from bayesjax.core.model import Model
from bayesjax.core.priors import get_supports, is_normalized
from bayesjax.core.status import Status, is_reliable
from bayesjax.core.supports import Support, real
from bayesjax.engine.chains import run_chain
from bayesjax.engine.result import MethodResult
from bayesjax.gaussian.box import UserArray
from bayesjax.gaussian.fallback import run_fallback_if
from bayesjax.gaussian.probability import DEFAULT_TOL, check_stopping_arguments
from bayesjax.gaussian.results import (
    build_deterministic_result,
    divide_results,
)
from bayesjax.gaussian.surrogate import attach_derivative
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.control import is_concrete, select_tree
from bayesjax.numerics.normal import log_ndtr
from bayesjax.numerics.precision import full_precision
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.sobol import derive_seed
from bayesjax.numerics.types import PyTree, Real
from bayesjax.sun import posterior as conjugate
from bayesjax.sun.approximations import approximate_log_normalizer
from bayesjax.sun.distribution import SUN
from bayesjax.sun.factors import CdfFactor, Likelihood
from bayesjax.sun.families import Tobit
from bayesjax.sun.mixture import Moments
from bayesjax.sun.scale_quadrature import Rule, build_rule

# The rule extends to this far below the peak of the log integrand.
_MAX_LOG_DENSITY_DEFICIT = 16.0
_MAX_EVALUATIONS = 500
# A node of lower weight keeps EP's approximation.
_MIN_NODE_WEIGHT = 1e-5
# The standard error of each node's log weight, for moments, predictions and draws.
_NODE_WEIGHT_TOL = 0.05
_SIGMA_STEP_COUNT = 12

# A NumPyro distribution; NumPyro is optional.
type Distribution = Any


class _Node(NamedTuple):
    t: float
    log_term: float
    posterior: conjugate.Posterior


class _Quadrature(NamedTuple):
    """The nodes of non-negligible weight, their spacing, and the estimate from all nodes."""

    nodes: list[_Node]
    weights: np.ndarray
    step: float
    result: MethodResult


@frozen
class ScalePrior:
    """A NumPyro distribution of sigma or of its square, and the unconstrained t that spans its support."""

    distribution: Distribution
    name: str = static()

    def at(self, t: Array) -> tuple[Array, Array]:
        """Sigma, and the log density of t."""
        value, log_jacobian = self.support().constrain(jnp.reshape(t, 1), {}, None)
        return self.sigma(value), self.distribution.log_prob(value) + log_jacobian

    def sigma(self, value: Array) -> Array:
        """Sigma from a value of the distribution."""
        return jnp.sqrt(value) if self.name == "variance" else value

    def support(self) -> Support:
        """The support of the distribution."""
        return get_supports({self.name: self.distribution})[self.name]


@frozen
class UnknownScalePosterior:
    """The posterior of a tobit's coefficients and sigma.

    Examples:
        >>> import numpyro.distributions as dist
        >>> prior = bj.sun.normal(0.0, 2.0)
        >>> bj.sun.tobit(np.ones((3, 1)), [0.0, 0.4, 1.3], sigma=dist.HalfNormal(1.0), prior=prior)
        UnknownScalePosterior(dim=1)
    """

    prior: SUN
    scale_prior: ScalePrior
    unit_likelihood: Likelihood
    """The likelihood at sigma = 1."""
    family: Tobit

    @entry_point
    def given(self, sigma: Real) -> conjugate.Posterior:
        """The conjugate posterior of the coefficients at this sigma."""
        family = dataclasses.replace(self.family, sigma=sigma)
        likelihood = dataclasses.replace(
            _rescale(self.unit_likelihood, sigma), response=self.unit_likelihood.response
        )
        return conjugate.Posterior.of(self.prior, likelihood, family)

    def _condition_on_node(self, t: float) -> tuple[conjugate.Posterior, float]:
        """Return the posterior at the node `t`, and the log prior density of `t`."""
        sigma, log_density = jax.device_get(_evaluate_prior(self.scale_prior, np.float64(t)))
        return self.given(sigma), float(log_density)

    def _approximate_log_integrand(self, t: float) -> float:
        posterior, log_density = self._condition_on_node(t)
        log_normalizer, _ = approximate_log_normalizer(posterior.base, posterior.factor)
        return log_density + float(posterior.log_constant) + float(log_normalizer)

    def _build_rule(self) -> Rule:
        """Return the rule for EP's approximation to the integrand, less the prior's normalising constant."""
        candidates = np.arange(-30.0, 31.0)
        sigmas = np.asarray(_compute_sigmas(self.scale_prior, candidates))
        lower, upper = candidates[np.searchsorted(sigmas[:-1], self._bracket_sigma())]
        return build_rule(
            np.vectorize(self._approximate_log_integrand),
            (lower - 2, upper + 1),
            1.0,
            depth=_MAX_LOG_DENSITY_DEFICIT,
            max_evaluations=_MAX_EVALUATIONS,
        )

    def _bracket_sigma(self) -> tuple[float, float]:
        """The residual sd at the least-squares coefficients, and at the prior's location.

        If the prior conflicts with the data, the posterior of sigma has a mode near each.
        """
        unit, location = jax.device_get((self.unit_likelihood, self.prior.xi))
        margins = unit.factor.offset + unit.factor.design @ location
        max_sigma = np.sqrt(
            np.mean(np.concatenate([unit.observed - unit.design @ location, margins, [1e-3]]) ** 2)
        )
        if len(unit.observed) <= len(location):
            return max_sigma * np.exp(-8), max_sigma
        residuals = unit.observed - unit.design @ np.linalg.lstsq(unit.design, unit.observed)[0]
        return np.clip(np.sqrt(np.mean(residuals**2)), 1e-12 * max_sigma, max_sigma), max_sigma

    def _integrate_nodes(
        self, key: Array, compute_tol: Callable[[float], float], max_draws: int | None = None
    ) -> _Quadrature:
        """Replace EP's approximation at each node by an estimate, whose `tol` depends on its weight."""
        rule, nodes = self._build_rule(), []
        log_terms, stderrs = rule.log_terms.copy(), np.zeros(len(rule.nodes))
        status = int(Status.OK if np.isfinite(rule.error) else Status.NOT_CONVERGED)
        for index in np.flatnonzero(rule.weights > _MIN_NODE_WEIGHT):
            posterior, log_density = self._condition_on_node(rule.nodes[index])
            tol = np.float64(compute_tol(rule.weights[index]))
            result, _ = posterior.joint_integral(derive_seed(key, 8 + index), tol, max_draws)
            log_terms[index] = float(result.log_z) + log_density + np.log(rule.step)
            stderrs[index], status = result.stderr, max(status, int(result.status))
            nodes.append(_Node(rule.nodes[index], log_terms[index], posterior))
        log_z = np.logaddexp.reduce(log_terms) if np.isfinite(rule.error) else np.nan
        stderr = np.hypot(np.linalg.norm(np.exp(log_terms - log_z) * stderrs), rule.error)
        weights = softmax([node.log_term for node in nodes])
        return _Quadrature(
            nodes,
            weights,
            rule.step,
            build_deterministic_result(log_z, stderr)._replace(status=np.int32(status)),
        )

    def _weight_nodes(self, key: Array) -> _Quadrature:
        return self._integrate_nodes(key, lambda _: _NODE_WEIGHT_TOL)

    @entry_point
    def evidence(self, key: Array, *, tol: float = DEFAULT_TOL, max_draws: int | None = None) -> Evidence:
        """The marginal likelihood, with the coefficients and sigma integrated out. Its gradient is NaN."""
        tol, max_draws = check_stopping_arguments(key, tol, max_draws)
        template = build_deterministic_result(np.nan)
        result = _run_eagerly(UnknownScalePosterior._integrate, template, self, key, tol, max_draws=max_draws)
        if not is_concrete(self):
            result = result._replace(log_z=attach_derivative(_sum_to_nan, result.log_z, self, ()))
        method = "quadrature_over_sigma"
        observations = self.unit_likelihood.observations
        return Evidence.of(result.log_z, result.stderr, result.status, method, observations=observations)

    def _integrate(self, key: Array, tol: Real, max_draws: int | None) -> MethodResult:
        tol = tol / 2**0.5 if self.prior.latent_dim else tol
        quadrature = self._integrate_nodes(
            key, lambda weight: min(0.9 * tol / np.sqrt(weight), 0.1), max_draws
        )
        normalizer, _ = self.prior._build_problem().integrate(key, tol, max_draws)
        return divide_results(quadrature.result, normalizer)

    @entry_point
    def moments(self, key: Array) -> Moments:
        """The mean and variance of "beta" and "sigma", as dicts."""
        check_key(key)
        zeros = _split_parameters(np.zeros(self.prior.dim + 1))
        return _run_eagerly(UnknownScalePosterior._compute_moments, Moments(zeros, zeros, zeros), self, key)

    def _compute_moments(self, key: Array) -> Moments:
        nodes, weights, _, result = self._weight_nodes(key)
        weights = weights * (1 if is_reliable(result.status) else np.nan)
        parts = [node.posterior.moments(derive_seed(key, i)) for i, node in enumerate(nodes)]
        sigmas = [node.posterior.family.sigma for node in nodes]  # type: ignore[attr-defined]
        means = np.column_stack([[part.mean for part in parts], sigmas])
        mean = weights @ means
        variance = weights @ ((means - mean) ** 2 + [[*part.variance, 0] for part in parts])
        stderr = np.sqrt(weights**2 @ np.square([[*part.compute_mean_stderr, 0] for part in parts]))
        status = max(int(each.status) for each in (result, *parts))  # type: ignore[attr-defined]
        return Moments(
            _split_parameters(mean), _split_parameters(variance), _split_parameters(stderr), status
        )

    @entry_point
    def predict(self, key: Array, X_new: UserArray, **limits: UserArray) -> Array:
        """The posterior predictive mean of the response for each new row, as in `Posterior.predict`."""
        check_key(key)
        family, X_new, _ = self.family.read_new_rows(self.prior.dim, "X_new", X_new, **limits)
        return _run_eagerly(UnknownScalePosterior._predict, np.zeros(len(X_new)), self, key, X_new, family)  # type: ignore[return-value]

    def _predict(self, key: Array, X_new: Array, family: Tobit) -> np.ndarray:
        nodes, weights, _, result = self._weight_nodes(key)
        predictions = [
            node.posterior.predict(derive_seed(key, i), X_new, lower=family.lower, upper=family.upper)
            for i, node in enumerate(nodes)
        ]
        return weights @ np.array(predictions) * (1 if is_reliable(result.status) else np.nan)

    @entry_point
    def sample(self, key: Array, num_draws: int) -> Draws:
        """Draws of "beta" and "sigma", as a dict.

        Each selects a node of the rule and draws the coefficients there. Metropolis steps on sigma given the
        coefficients then make sigma continuous.
        """
        check_key(key)
        num_draws = check_count(num_draws, "num_draws")
        template = Draws(_split_parameters(np.zeros((num_draws, self.prior.dim + 1))), 0.0, 0.0)
        return _run_eagerly(UnknownScalePosterior._sample, template, self, key, num_draws=num_draws)

    def _sample(self, key: Array, num_draws: int) -> Draws:
        nodes, weights, step, result = self._weight_nodes(key)
        indices = np.asarray(jax.random.choice(derive_seed(key, 5), len(nodes), (num_draws,), p=weights))
        beta, ess, rhat, status = np.empty((num_draws, self.prior.dim)), 0.0, 1.0, int(result.status)
        for index, count in zip(*np.unique(indices, return_counts=True), strict=True):
            # Sizes are rounded up to powers of 4, because each size compiles.
            size = 1024 * 4 ** int(max(np.ceil(np.log(count / 1024) / np.log(4)), 0))
            draws = nodes[index].posterior.sample(derive_seed(key, 1000 + index), size)
            beta[indices == index] = draws.values[:count]
            ess, rhat, status = (
                ess + draws.ess * count / size,
                max(rhat, draws.rhat),
                max(status, draws.status),
            )
        starts = np.array([node.t for node in nodes])[indices]
        sigma = _update_sigma(self.scale_prior, self.unit_likelihood, derive_seed(key, 6), beta, starts, step)
        return Draws({"beta": beta, "sigma": sigma}, ess, rhat, status=status)

    def to_model(self, key: Array | None = None) -> Model:
        """A `Model` with the parameters "beta" and "sigma" or "variance", whichever was given a prior."""
        params = {"beta": real(self.prior.dim), self.scale_prior.name: self.scale_prior.support()}
        data = (conjugate.build_prior_data(self.prior, key), self.unit_likelihood, self.scale_prior)
        return Model(
            params,
            _log_prior,
            _log_likelihood,
            data,
            None if self.prior.latent_dim else _sample_prior,
            **build_coefficient_labels(self.prior.names),
            prior_is_normalized=is_normalized({self.scale_prior.name: self.scale_prior.distribution}),
            describe_observations=conjugate.describe_observations,
        )

    def __repr__(self) -> str:
        return f"UnknownScalePosterior(dim={self.prior.dim})"


_evaluate_prior = jax.jit(ScalePrior.at)


def _run_eagerly[Result](
    method: Callable[..., Result], template: Result, *args: PyTree, **settings: Hashable
) -> Result:
    """Call `method` on concrete values, which determine the node count; in a trace, on the host."""
    return run_fallback_if(True, _run_in_float64, template, *args, method=method, **settings)


def _run_in_float64[Result](
    _: Result, *args: PyTree, method: Callable[..., Result], **settings: Hashable
) -> Result:
    # The posterior at each node is built in float64, whatever the precision of the trace.
    with full_precision(float64=True):
        args = jax.tree.map(
            lambda x: np.asarray(x, float) if getattr(x, "dtype", None) == np.float32 else x, args
        )
        return jax.device_get(method(*args, **settings))


def _sum_to_nan(posterior: UnknownScalePosterior, _: tuple[()]) -> Array:
    return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(posterior)) * jnp.nan  # type: ignore[return-value]


def _split_parameters(values: np.ndarray) -> PyTree:
    return {"beta": values[..., :-1], "sigma": values[..., -1]}


@jax.jit
def _compute_sigmas(scale_prior: ScalePrior, nodes: Array) -> Array:
    return jax.vmap(scale_prior.at)(nodes)[0]


@jax.jit
def _rescale(unit: Likelihood, sigma: Array) -> Likelihood:
    factor = CdfFactor(unit.factor.offset / sigma, unit.factor.design / sigma, unit.factor.noise)
    return Likelihood(
        unit.observed / sigma, unit.design / sigma, -len(unit.observed) * jnp.log(sigma), factor
    )


def _build_log_likelihood(unit: Likelihood, beta: Array) -> Callable[[Array], Array]:
    """The log likelihood at these coefficients, as a function of sigma."""
    squares = jnp.sum((unit.observed - unit.design @ beta) ** 2)
    margins = unit.factor.offset + unit.factor.design @ beta
    count = len(unit.observed)
    return lambda sigma: (
        jnp.sum(log_ndtr(margins / sigma))
        - squares / (2 * sigma**2)
        - count * jnp.log(sigma * np.sqrt(2 * np.pi))
    )


class _SigmaState(NamedTuple):
    t: Array
    log_density: Array
    step_size: Array


@jax.jit
def _update_sigma(
    prior: ScalePrior, unit: Likelihood, key: Array, beta: Array, starts: Array, step: Array
) -> Array:
    """Run a random-walk Metropolis chain on t from each of `starts`, given that row of `beta`."""

    def update_row(inputs: tuple[Array, Array, Array]) -> Array:
        point, start, row_key = inputs
        log_likelihood = _build_log_likelihood(unit, point)

        def take_step(key: Array, state: _SigmaState) -> tuple[_SigmaState, None]:
            noise = jax.random.normal(key, (3,))
            t = state.t + state.step_size * noise[0]
            sigma, log_density = prior.at(t)
            log_density += log_likelihood(sigma)
            is_accepted = (noise[1] ** 2 + noise[2] ** 2) / 2 > state.log_density - log_density
            t, log_density = select_tree(is_accepted, (t, log_density), (state.t, state.log_density))
            return _SigmaState(t, log_density, step), None

        # The first step has length zero, and only evaluates the start.
        initial = _SigmaState(start, jnp.asarray(-jnp.inf, start.dtype), 0 * step)
        return prior.at(run_chain(row_key, take_step, initial, _SIGMA_STEP_COUNT, lambda *_: None)[0].t)[0]

    keys = jax.random.key_data(jax.random.split(key, len(beta)))
    return chunked_map(update_row, (beta, starts, keys), len(unit.observed) + unit.factor.size + 1)


def _log_prior(params: dict[str, Array], data: conjugate.ModelData) -> Array:
    return conjugate.log_prior(params, data) + data[2].distribution.log_prob(params[data[2].name])


def _log_likelihood(params: dict[str, Array], data: conjugate.ModelData) -> Array:
    return _build_log_likelihood(data[1], params["beta"])(data[2].sigma(params[data[2].name]))


def _sample_prior(key: Array, data: conjugate.ModelData) -> dict[str, Array]:
    first, second = jax.random.split(key)
    return {**conjugate.sample_prior(first, data), data[2].name: data[2].distribution.sample(second)}
