"""The conjugate update, and what can be done with its result."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.evidence import Evidence
from bayesjax.core.labels import build_coefficient_labels
from bayesjax.core.model import Model
from bayesjax.core.observations import Observations
from bayesjax.core.status import Status
from bayesjax.core.supports import real
from bayesjax.engine.result import MethodResult
from bayesjax.gaussian.box import UserArray
from bayesjax.gaussian.probability import DEFAULT_TOL, check_stopping_arguments
from bayesjax.gaussian.results import (
    SelectedResult,
    add_bias,
    add_log_factor,
    divide_results,
)
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.sobol import derive_seed
from bayesjax.numerics.types import Boolean, Real
from bayesjax.sun import variational
from bayesjax.sun.approximations import (
    PREDICTION_DRAW_COUNT,
    GaussianApproximation,
    PartiallyFactorized,
    approximate_evidence,
    approximate_log_normalizer,
    fit_gaussian,
)
from bayesjax.sun.blocks import MAX_SMALL_BLOCK_SIZE
from bayesjax.sun.distribution import SUN
from bayesjax.sun.factors import CdfFactor, Likelihood
from bayesjax.sun.families import Family
from bayesjax.sun.implicit_normal import Normal

# A model's data: the output of `build_prior_data`, a `Likelihood`, and any further items.
type ModelData = tuple[Any, ...]

_observe = jax.jit(Normal.observe)
_compute_rule_error = jax.jit(CdfFactor.compute_rule_error)


@frozen
class Posterior(SUN):
    """The posterior of a conjugate regression. It is a `SUN`, so it is also a prior for the next batch.

    Reference: Anceschi, Fasano, Durante and Zanella (2023), Bayesian conjugacy in probit, tobit, multinomial
    probit and extensions: a review and new results, JASA 118.

    Examples:
        >>> posterior = bj.sun.probit([[1.0]], [1], prior=bj.sun.normal(0.0, 1.0))
        >>> round(float(np.exp(posterior.evidence(jax.random.key(0)).log_z)), 6)
        0.5
    """

    prior: SUN
    likelihood: Likelihood
    log_constant: Real
    """The log marginal density of the rows that enter through a density."""
    family: Family

    __repr__ = SUN.__repr__

    @staticmethod
    def of(prior: SUN, likelihood: Likelihood, family: Family) -> Posterior:
        """Lemma 1 and Theorem 1: the density updates the Gaussian part, and the cdf joins the prior's."""
        prior = check_prior(prior).broadcast(likelihood.design.shape[1])
        base, log_constant = prior.base, likelihood.log_constant
        if len(likelihood.observed):
            base, log_marginal = _observe(base, likelihood.design, likelihood.observed)
            log_constant = log_constant + log_marginal
        factor = prior.factor.multiply(likelihood.factor)
        return Posterior(base, factor, prior, likelihood, log_constant, family, names=prior.names)

    @property
    def classes(self) -> tuple[Hashable, ...] | None:
        """The label of each column of `predict`, for a multinomial or multivariate probit."""
        return self.family.outcomes

    @entry_point
    def evidence(self, key: Array, *, tol: Real = DEFAULT_TOL, max_draws: int | None = None) -> Evidence:
        """The marginal likelihood: a Gaussian density times ``Phi(gamma; Gamma)``, over the prior's.

        `log_z` is differentiable in the prior's parameters, `sigma`, the error covariance and the design.

        Args:
            key: A JAX key.
            tol: The standard error to reach.
            max_draws: The limit on draws past the first few thousand; by default, about 20 s of work.
        """
        tol, max_draws = check_stopping_arguments(key, tol, max_draws)
        tol = tol / 2**0.5 if self.prior.latent_dim else tol
        result, method = self.joint_integral(key, tol, max_draws)
        if self.prior.latent_dim:
            normalizer, _ = self.prior._build_problem().integrate(derive_seed(key, 4), tol, max_draws)
            result = divide_results(result, normalizer)
        evidence = SelectedResult(result, method).to_evidence()
        return dataclasses.replace(evidence, observations=self.likelihood.observations)

    def joint_integral(self, key: Array, tol: Real, max_draws: int | None) -> SelectedResult:
        """The evidence times the prior's normalising constant."""
        result, method = self._build_problem().integrate(key, tol, max_draws)
        return SelectedResult(_add_density_term(result, self.log_constant, self.base.root.rounding), method)

    @entry_point
    def predict(
        self, key: Array, X_new: UserArray, *, num_draws: int = PREDICTION_DRAW_COUNT, **limits: UserArray
    ) -> Array:
        """The posterior predictive mean of the response for each new row.

        That is P(y = 1) for a probit, a column of it for each outcome of a multivariate probit, a column for
        each class of a multinomial probit, and E y for a tobit or skew-normal regression.

        Args:
            key: A JAX key.
            X_new: The new rows. If `X` was a frame, a frame's columns are selected by name.
            num_draws: The number of weighted draws to average over.
            **limits: For a tobit, `lower` and `upper` of the new rows. Each defaults to the training limit,
                and is required if that differed among rows.
        """
        family, X_new, _ = self.family.read_new_rows(self.dim, "X_new", X_new, **limits)
        return family.drop_labels().predict(self.summarize(key, num_draws), X_new)

    @entry_point
    def update(self, X: UserArray, y: UserArray, **limits: UserArray) -> Posterior:
        """The posterior after another batch of the same family. Its evidence is the new batch's alone.

        The coefficients keep their order. `X` and `limits` are as for `predict`.
        """
        family, X, y = self.family.read_new_rows(self.dim, "X", X, y, **limits)
        return Posterior.of(self, family.build_likelihood(X, y), family)

    def log_predictive(
        self, key: Array, X_new: UserArray, y_new: UserArray, *, tol: float = DEFAULT_TOL, **limits: UserArray
    ) -> Evidence:
        """``log p(y_new | y)``, jointly over the new rows. `X_new` and `limits` are as for `predict`."""
        return self.update(X_new, y_new, **limits).evidence(key, tol=tol)

    @entry_point
    def expectation_propagation(self) -> GaussianApproximation:
        """The EP Gaussian: the most accurate of the approximations, at O(m min(m, p)^2) per sweep."""
        return self._fit_gaussian("expectation_propagation")

    @entry_point
    def mean_field(self) -> GaussianApproximation:
        """Mean-field variational Bayes. Its evidence is a lower bound; it is far too narrow when p > m."""
        _require_rule(self.factor, "mean_field")
        return self._fit_gaussian("mean_field")

    @entry_point
    def partially_factorized(self) -> PartiallyFactorized | GaussianApproximation:
        """Partially factorised variational Bayes: a lower bound that is accurate when p >> m."""
        if not self.latent_dim:
            return self._fit_gaussian("partially_factorized")
        problem = self._build_problem()
        fit = variational.fit_partially_factorized(problem.whitened, problem.gram)
        evidence = self._build_approximate_evidence(fit.log_z, fit.has_converged, "partially_factorized")
        return PartiallyFactorized(problem.conditional, fit, evidence, self.family)

    def _fit_gaussian(self, method: str) -> GaussianApproximation:
        fit = (self.base, 0.0, np.True_)
        normal, log_z, has_converged = (
            fit_gaussian(self.base, self.factor, method) if self.latent_dim else fit
        )
        return GaussianApproximation(
            normal.mean,
            normal.root,
            self._build_approximate_evidence(log_z, has_converged, method),
            self.family,
        )

    def _build_approximate_evidence(self, log_z: Real, has_converged: Boolean, method: str) -> Evidence:
        if self.prior.latent_dim:
            log_normalizer, has_prior_converged = approximate_log_normalizer(
                self.prior.base, self.prior.factor
            )
            log_z, has_converged = log_z - log_normalizer, has_converged & has_prior_converged
        evidence = approximate_evidence(self.log_constant + log_z, has_converged, method)
        return dataclasses.replace(evidence, observations=self.likelihood.observations)

    def to_model(self, key: Array | None = None) -> Model:
        """The prior and likelihood as a `Model` with one parameter, "beta", for the general estimators.

        A skewed prior needs a `key`, to estimate its normalising constant to 0.0005.
        """
        _require_rule(self.factor, "to_model")
        likelihood = self.likelihood
        if self.factor.noise.max_block_size > 1:
            # A model cannot report the bias of the blocks' fixed rule, which is nearly constant over the
            # posterior, so it is removed at the posterior mean.
            log_constant = likelihood.log_constant + _compute_rule_correction(self.base, self.factor)
            likelihood = dataclasses.replace(likelihood, log_constant=log_constant)
        data = (build_prior_data(self.prior, key), likelihood)
        sampler = None if self.prior.latent_dim else sample_prior
        return Model(
            {"beta": real(self.dim)},
            log_prior,
            _log_likelihood,
            data,
            sampler,
            **build_coefficient_labels(self.names),
            prior_is_normalized=True,
            describe_observations=describe_observations,
        )


def check_prior(prior: object) -> SUN:
    """Return `prior`, or raise if it is not a `SUN`."""
    if not isinstance(prior, SUN):
        raise ValueError(f"prior must be a SUN, such as bj.sun.normal(0.0, 5.0); got {type(prior).__name__}")
    return prior


@entry_point
def _compute_rule_correction(base: Normal, factor: CdfFactor) -> Array:
    base, factor = jax.lax.stop_gradient((base, factor))
    mean = fit_gaussian(base, factor, "expectation_propagation")[0].mean
    return -_compute_rule_error(factor, mean)


def _require_rule(factor: CdfFactor, name: str) -> None:
    if not factor.has_rule:
        raise ValueError(
            f"{name} allows {MAX_SMALL_BLOCK_SIZE} correlated latent variables in a block; "
            f"got {factor.noise.max_block_size}"
        )


@jax.jit
def _add_density_term(result: MethodResult, log_constant: Real, rounding: Array) -> MethodResult:
    return add_bias(add_log_factor(result, log_constant), rounding, Status.ROUNDING)


def build_prior_data(prior: SUN, key: Array | None) -> tuple[SUN, Real]:
    """What `log_prior` and `sample_prior` expect as the first item of a model's data."""
    if not prior.latent_dim:
        return prior.drop_names(), 0.0
    _require_rule(prior.factor, "to_model")
    if key is None:
        raise ValueError("key is needed to normalise a skewed prior")
    return prior.drop_names(), prior.log_normalizer(key, tol=5e-4).log_z


def describe_observations(data: ModelData) -> Observations | None:
    """The observations of a model whose data has a `Likelihood` as its second item."""
    return data[1].observations


def log_prior(params: dict[str, Array], data: ModelData) -> Array:
    """The log prior of the coefficients."""
    prior, log_normalizer = data[0]
    return prior.base.log_prob(params["beta"]) + prior.factor.log_value(params["beta"]) - log_normalizer


def sample_prior(key: Array, data: ModelData) -> dict[str, Array]:
    """One draw from a normal prior."""
    base = data[0][0].base
    return {"beta": base.transform(jax.random.normal(key, (base.dim,)))[0]}


def _log_likelihood(params: dict[str, Array], data: ModelData) -> Array:
    return data[1].log_value(params["beta"])
