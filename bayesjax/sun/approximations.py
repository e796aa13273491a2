"""Deterministic approximations to a posterior, each with its approximate evidence and predictions."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import check_count, check_key
from bayesjax.core.status import Status, get_first_failure
from bayesjax.gaussian.box import UserArray
from bayesjax.numerics import truncated_normal
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.normal import compute_tail_moments
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Boolean, Real
from bayesjax.sun import ep, variational
from bayesjax.sun.factors import CdfFactor
from bayesjax.sun.families import Family
from bayesjax.sun.implicit_normal import Normal
from bayesjax.sun.method_selection import build_problem
from bayesjax.sun.mixture import LatentConditional, Mixture
from bayesjax.sun.variational import LatentFit

PREDICTION_DRAW_COUNT = 4096


@entry_point
def approximate_evidence(log_z: Real, has_converged: Boolean, method: str) -> Evidence:
    """Wrap an approximate log evidence, which has no standard error."""
    status = get_first_failure((~has_converged, Status.NOT_CONVERGED), (True, Status.APPROXIMATION))
    return Evidence.of(log_z, np.inf, status, method)


class Approximation(abc.ABC):
    """The base class of the approximations. The approximate log evidence is ``evidence.raw_log_z``."""

    evidence: Evidence
    family: Family

    @abc.abstractmethod
    def _build_mixture(self, key: Array) -> Mixture: ...

    @entry_point
    def predict(self, key: Array, X_new: UserArray, **limits: UserArray) -> Array:
        """The predictive mean of the response for each new row, as `Posterior.predict` gives it."""
        check_key(key)
        mixture = self._build_mixture(key)
        family, X_new, _ = self.family.read_new_rows(len(mixture.offset), "X_new", X_new, **limits)
        return family.drop_labels().predict(mixture, X_new)


@frozen
class GaussianApproximation(Normal, Approximation):
    """A Gaussian with `mean`, `variance` and `evidence`. It is a `Proposal` for `Posterior.to_model`."""

    evidence: Evidence
    family: Family

    @property
    @entry_point
    def variance(self) -> Array:
        """The variance of each coefficient."""
        return self.root.variance()

    @property
    @entry_point
    def covariance(self) -> Array:
        """The (p, p) covariance."""
        return self.root.covariance()

    def _build_mixture(self, key: Array) -> Mixture:
        return Mixture.from_normal(self)


@jax.jit(static_argnums=2)
def fit_gaussian(base: Normal, factor: CdfFactor, method: str) -> tuple[Normal, Array, Array]:
    """The Gaussian for ``base(b) factor(b)``, its approximate log integral, and whether it converged."""
    problem = build_problem(base, factor)
    whitened, gram = problem.whitened, problem.gram
    fit = (
        variational.fit_mean_field(whitened, gram) if method == "mean_field" else ep.fit_sites(whitened, gram)
    )
    root = base.root.add_precision(whitened.design, fit.precision.cholesky(), gram)
    return base.tilt(factor.design, root, fit.shift), fit.log_z, fit.has_converged


@jax.jit
def approximate_log_normalizer(base: Normal, factor: CdfFactor) -> tuple[Array, Array]:
    """EP's approximation to the log integral of ``base(b) factor(b)``, and whether it converged."""
    if not factor.size:
        return jnp.zeros(()), jnp.array(True)
    return fit_gaussian(base, factor, "expectation_propagation")[1:]


@frozen
class PartiallyFactorized(Approximation):
    """Independent truncated normal latent variables, and the coefficients' exact conditional given them."""

    given_latent: LatentConditional
    fit: LatentFit
    evidence: Evidence
    family: Family

    @property
    @entry_point
    def mean(self) -> Array:
        """The mean of each coefficient."""
        conditional = self.given_latent
        return (
            conditional.base.mean
            + (self.fit.sd * compute_tail_moments(self.fit.margin)[1] - conditional.latent_mean)
            @ conditional.regression_matrix
        )

    @property
    @entry_point
    def variance(self) -> Array:
        """The variance of each coefficient."""
        latent_variance = self.fit.sd**2 * compute_tail_moments(self.fit.margin)[2]
        return (
            self.given_latent.compute_covariance_root().variance()
            + latent_variance @ self.given_latent.regression_matrix**2
        )

    @entry_point
    def sample(self, key: Array, num_draws: int) -> Array:
        """Independent draws from the approximation, of shape ``(num_draws, p)``."""
        check_key(key)
        return self._sample(jax.random.split(key, (check_count(num_draws, "num_draws"), 2)))

    def _sample_latent(self, key: Array) -> Array:
        return self.fit.sd * (self.fit.margin + truncated_normal.sample(key, -self.fit.margin))

    @jax.jit
    def _sample(self, keys: Array) -> Array:
        def draw(key_pair: Array) -> Array:
            return self.given_latent.sample_one(key_pair[0], self._sample_latent(key_pair[1]))

        return chunked_map(
            draw, jax.random.key_data(keys), 2**10 if self.given_latent.is_wide else len(self.fit.sd)
        )

    @jax.jit
    def _build_mixture(self, key: Array) -> Mixture:
        conditional, keys = (
            self.given_latent,
            jax.random.key_data(jax.random.split(key, PREDICTION_DRAW_COUNT)),
        )
        weights = jnp.full(len(keys), 1 / len(keys))
        if conditional.is_wide:
            return conditional.build_mixture(weights, jax.vmap(self._sample_latent)(keys), int(Status.OK))
        shifts = chunked_map(
            lambda key: (self._sample_latent(key) - conditional.latent_mean) @ conditional.regression_matrix,
            keys,
            len(self.fit.sd),
        )
        return Mixture(
            weights,
            shifts,
            jnp.eye(conditional.base.dim),
            conditional.base.mean,
            conditional.compute_covariance_root(),
        )
