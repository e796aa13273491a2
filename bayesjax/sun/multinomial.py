"""The multinomial probit families."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.response import build_response
from bayesjax.gaussian.box import UserArray
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.normal import log_ndtr
from bayesjax.numerics.pytree import frozen, static
from bayesjax.sun import orthant
from bayesjax.sun.blocks import Blocks
from bayesjax.sun.class_labels import encode_classes
from bayesjax.sun.factors import CdfFactor, Likelihood
from bayesjax.sun.families import Family, as_labels, as_response, build_cdf_factor, expand_outcomes
from bayesjax.sun.mixture import Mixture


def _build_contrasts(num_classes: int) -> np.ndarray:
    """For each class, the rows that take every other class's utility from its own."""
    identity = np.eye(num_classes)
    return np.stack([identity[label] - np.delete(identity, label, 0) for label in range(num_classes)])


def _read_classes(family: Choice | Sequential, X: Array, y: UserArray) -> Array:
    indices = encode_classes(y, family.outcomes or tuple(range(family.num_classes)))
    return as_labels(as_response(indices, X), family.num_classes)


@frozen
class Choice(Family):
    """The class of largest utility ``X b + e``, ``e ~ N(0, cov)``; None is the identity.

    With `class_specific`, every class but the last has its own coefficients on the unit's covariates.
    """

    cov: Array | None
    num_classes: int = static()
    class_specific: bool = static()

    @property
    def design_axes(self) -> tuple[int, ...]:  # type: ignore[override]
        return (2,) if self.class_specific else (3,)

    def count_coefficients(self, X: Array) -> int:
        if X.ndim == 3 and X.shape[1] != self.num_classes:
            raise ValueError(f"X has {X.shape[1]} classes, but the model has {self.num_classes}")
        return X.shape[-1] * (self.num_classes - 1 if self.class_specific else 1)

    @property
    def _has_shared_factor(self) -> bool:
        return self.cov is None and self.num_classes > 2

    def _build_utility_design(self, X: Array) -> Array:
        if self.class_specific:
            return jnp.pad(expand_outcomes(X, self.num_classes - 1), [(0, 0), (0, 1), (0, 0)])
        return X

    def _get_error_cov(self) -> Array:
        return jnp.eye(self.num_classes) if self.cov is None else self.cov

    def build_likelihood(self, X: Array, y: UserArray) -> Likelihood:
        labels = _read_classes(self, X, y)
        likelihood = self.drop_labels()._build_likelihood(X, labels)
        return dataclasses.replace(likelihood, response=build_response(labels, True, X))

    @jax.jit
    def _build_likelihood(self, X: Array, labels: Array) -> Likelihood:
        contrasts = jnp.asarray(_build_contrasts(self.num_classes))[labels.astype(int)]
        design = (contrasts @ self._build_utility_design(X)).reshape(-1, self.count_coefficients(X))
        noise = Blocks((contrasts @ self._get_error_cov() @ contrasts.mT,))
        offset = jnp.repeat(0 * labels, self.num_classes - 1)
        return Likelihood.from_cdf(CdfFactor(offset, design, noise, (self._has_shared_factor,)))

    @jax.jit
    def predict(self, mixture: Mixture, X: Array) -> Array:
        has_shared_factor = self._has_shared_factor and mixture.covariance_root is None

        def compute_probabilities(mean: Array, cov: Array) -> Array:
            def compute_log_probability(contrast: Array) -> Array:
                if has_shared_factor:
                    return orthant.shared_log_cdf(contrast @ mean)
                return orthant.log_cdf(contrast @ mean, contrast @ (self._get_error_cov() + cov) @ contrast.T)

            return jax.nn.softmax(
                jax.lax.map(compute_log_probability, jnp.asarray(_build_contrasts(self.num_classes)))
            )

        return mixture.compute_expectation(
            compute_probabilities,
            self._build_utility_design(X),
            orthant.count_nodes(self.num_classes - 1, has_shared_factor),
        )


@frozen
class Sequential(Family):
    """The first class l with ``x'b_l + e_l > 0``, for independent standard normal errors; else the last."""

    num_classes: int = static()

    def count_coefficients(self, X: Array) -> int:
        return X.shape[-1] * (self.num_classes - 1)

    def build_likelihood(self, X: Array, y: UserArray) -> Likelihood:
        response = build_response(_read_classes(self, X, y), True, X)
        labels, stages = response.values[:, None], np.arange(self.num_classes - 1)
        sign = (2.0 * (labels == stages) - 1 + 0 * labels).ravel()
        design = sign[:, None] * expand_outcomes(X, len(stages)).reshape(
            sign.size, self.count_coefficients(X)
        )
        design = np.asarray(design) if is_concrete(design) else design
        return Likelihood.from_cdf(build_cdf_factor(~(stages > labels).ravel(), 0 * sign, design), response)

    @jax.jit
    def predict(self, mixture: Mixture, X: Array) -> Array:
        stages = self.num_classes - 1

        def compute_probabilities(mean: Array, cov: Array) -> Array:
            # The probability of passing the first l stages; the class probabilities are its differences.
            if mixture.covariance_root is None:
                log_passed = jnp.cumsum(log_ndtr(-mean))
            else:
                total = cov + jnp.eye(stages)
                log_passed = jnp.stack(
                    [orthant.log_cdf(-mean[:k], total[:k, :k]) for k in range(1, stages + 1)]
                )
            passed = jnp.exp(jax.lax.cummin(log_passed))
            return -jnp.diff(passed, prepend=1, append=0)

        element_count = stages if mixture.covariance_root is None else orthant.count_nodes(stages)
        return mixture.compute_expectation(compute_probabilities, expand_outcomes(X, stages), element_count)
