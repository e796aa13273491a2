"""Regression families: how data become a `Likelihood`, and how coefficients become predictions."""

import abc
import dataclasses
from collections.abc import Hashable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.censoring import snap_to_limits
from bayesjax.core.inputs import as_floats
from bayesjax.core.labeled_inputs import align_axis, align_rows, select_columns
from bayesjax.core.response import build_response
from bayesjax.gaussian.box import UserArray, as_finite
from bayesjax.numerics.control import get_array_module, is_concrete
from bayesjax.numerics.normal import compute_tail_moments, log_ndtr
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import NumericArray, Real
from bayesjax.sun.blocks import Blocks
from bayesjax.sun.factors import CdfFactor, Likelihood
from bayesjax.sun.mixture import Mixture

# The offset of a masked row: Phi of it is 1 in any precision.
SATURATED_MARGIN = 40.0


def as_design(X: UserArray, name: str, axes: tuple[int, ...] = (2,)) -> Array:
    """A finite design with one of these numbers of axes."""
    X = as_finite(X, name)
    if X.ndim not in axes or not all(X.shape[1:]):
        expected = " or ".join({2: "(rows, columns)", 3: "(rows, outcomes, columns)"}[n] for n in axes)
        raise ValueError(f"{name} must have shape {expected}; got {X.shape}")
    return X


def as_response(y: UserArray, X: Array, ndim: int = 1) -> Array:
    """A finite response with a row for each row of the design. A single column counts as a vector."""
    y = as_finite(y, "y")
    y = y[:, 0] if ndim == 1 and y.shape[1:] == (1,) else as_floats(y, "y", ndim)
    if len(y) != len(X):
        raise ValueError(f"X has {len(X)} rows, but y has {len(y)}")
    return y


def as_labels(y: Array, num_classes: int) -> Array:
    """Check that labels are 0, ..., ``num_classes - 1``. In a trace, one that is not becomes NaN."""
    is_valid = (y >= 0) & (y < num_classes) & (y % 1 == 0)
    if not is_concrete(y):
        return jnp.where(is_valid, y, jnp.nan)
    if not is_valid.all():
        expected = "0 or 1" if num_classes == 2 else f"whole numbers from 0 to {num_classes - 1}"
        raise ValueError(f"y must hold labels that are {expected}; found {y[~is_valid][0]:g}")
    return y


def as_limits(lower: UserArray, upper: UserArray) -> tuple[Array, Array]:
    """Checked censoring limits, infinite in place of None."""
    lower = as_floats(-np.inf if lower is None else lower, "lower")
    upper = as_floats(np.inf if upper is None else upper, "upper")
    if lower.ndim and upper.ndim and lower.shape != upper.shape:
        raise ValueError(f"lower has shape {lower.shape}, but upper has shape {upper.shape}")
    if is_concrete(lower, upper) and (lower >= upper).any():
        raise ValueError("lower must be below upper")
    return lower, upper


@jax.jit
def scale_rows(scale: Array, matrix: Array) -> Array:
    """Each row times its scale."""
    return scale[:, None] * matrix


def build_cdf_factor(mask: NumericArray, offset: NumericArray, design: NumericArray) -> CdfFactor:
    """The product of the cdfs of the rows in `mask`. If that is traced, the other rows equal 1."""
    if is_concrete(mask):
        return CdfFactor.from_independent_rows(offset[mask], design[mask])
    return CdfFactor.from_independent_rows(jnp.where(mask, offset, SATURATED_MARGIN), mask[:, None] * design)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Family(abc.ABC):
    """A pytree of the fixed parameters of a likelihood.

    Attributes:
        columns: The labels of the training design's columns, if it had any.
        outcomes: The labels of the classes, or of the columns of a multivariate response.
    """

    columns: tuple[Hashable, ...] | None = static(default=None)
    outcomes: tuple[Hashable, ...] | None = static(default=None)
    design_axes: ClassVar[tuple[int, ...]] = (2,)

    @abc.abstractmethod
    def build_likelihood(self, X: Array, y: UserArray) -> Likelihood:
        """The likelihood of a checked design and a user's response."""

    @abc.abstractmethod
    def predict(self, mixture: Mixture, X: Array) -> Array:
        """The predictive mean of the response for each row of a checked design."""

    def count_coefficients(self, X: Array) -> int:
        """The number of coefficients for this design."""
        return X.shape[-1]

    def get_coefficient_names(self, X: Array) -> tuple[Hashable, ...] | None:
        """`columns`; or ``(outcome, column)`` pairs, where each outcome has its own coefficients."""
        block_count = self.count_coefficients(X) // X.shape[-1]
        if self.columns is None or block_count == 1:
            return self.columns
        outcomes = (self.outcomes or range(block_count))[:block_count]
        return tuple((outcome, column) for outcome in outcomes for column in self.columns)

    def drop_labels(self) -> Self:
        """The family to pass to compiled code, so that other labels compile nothing."""
        return dataclasses.replace(self, columns=None, outcomes=None)

    def with_limits(self, **limits: UserArray) -> Self:
        """The family for new rows, with these censoring limits."""
        if limits:
            raise ValueError(f"{' and '.join(limits)} can be given only for a tobit")
        return self

    def read_new_rows(
        self, dim: int, name: str, X: UserArray, y: UserArray = None, **limits: UserArray
    ) -> tuple[Self, Array, UserArray]:
        """The family for new rows, their checked design, and their response in the same row order."""
        X, y, *values = align_rows(**{name: X, "y": y}, **limits)
        family = self.with_limits(**dict(zip(limits, values, strict=True)))
        return family, family.check_design(X, name, dim), y

    def check_design(self, X: UserArray, name: str, dim: int | None = None) -> Array:
        """A user's design, in the training order of columns. It must imply `dim` coefficients, if given."""
        X = select_columns(X, self.columns, name)
        if getattr(X, "ndim", None) == 3:
            X = align_axis(X, 1, self.outcomes, f"axis 1 of {name}", "the model")
        X = as_design(X, name, self.design_axes)
        if dim not in (None, self.count_coefficients(X)):
            raise ValueError(
                f"{name} of shape {X.shape} needs {self.count_coefficients(X)} coefficients; there are {dim}"
            )
        return X


@frozen
class Linear(Family):
    """The general form, whose prediction is the linear predictor."""

    def build_likelihood(self, X: Array, y: UserArray) -> Likelihood:
        raise ValueError(
            "the general form has no family; pass this posterior as the prior of bj.sun.conjugate"
        )

    @jax.jit
    def predict(self, mixture: Mixture, X: Array) -> Array:
        return X @ mixture.moments().mean


def _compute_positive_probability(mean: Array, variance: Array) -> Array:
    return jnp.exp(log_ndtr(mean * jax.lax.rsqrt(variance)))


@frozen
class Probit(Family):
    """``P(y = 1) = Phi(x'b)``."""

    def build_likelihood(self, X: Array, y: UserArray) -> Likelihood:
        y = as_labels(as_response(y, X), 2)
        factor = CdfFactor.from_independent_rows(np.zeros(len(X)), scale_rows(2 * y - 1, X))
        return Likelihood.from_cdf(factor, build_response(y, True, X))

    @jax.jit
    def predict(self, mixture: Mixture, X: Array) -> Array:
        return mixture.compute_expectation(
            lambda mean, cov: _compute_positive_probability(mean[0], 1 + cov[0, 0]), X[:, None]
        )


def expand_outcomes(X: Array, num_outcomes: int) -> Array:
    """A design with a row for each outcome. Covariates of the unit get their own coefficients for each."""
    if X.ndim == 3:
        return X
    expanded = jnp.eye(num_outcomes)[:, :, None] * X[:, None, None]
    return expanded.reshape(len(X), num_outcomes, num_outcomes * X.shape[1])


@frozen
class MultivariateProbit(Family):
    """``y = 1(X b + e > 0)`` with ``e ~ N(0, cov)``."""

    cov: Array
    design_axes: ClassVar[tuple[int, ...]] = (2, 3)

    def count_coefficients(self, X: Array) -> int:
        if X.ndim == 3 and X.shape[1] != len(self.cov):
            raise ValueError(f"X has {X.shape[1]} outcomes, but cov has {len(self.cov)}")
        return X.shape[-1] * (len(self.cov) if X.ndim == 2 else 1)

    def build_likelihood(self, X: Array, y: UserArray) -> Likelihood:
        y = as_labels(as_response(align_axis(y, 1, self.outcomes, "y", "the model"), X, ndim=2), 2)
        sign = 2 * y - 1
        if sign.shape[1] != len(self.cov):
            raise ValueError(f"y has {sign.shape[1]} outcomes, but cov has {len(self.cov)}")
        rows = expand_outcomes(X, len(self.cov)).reshape(sign.size, self.count_coefficients(X))
        noise = Blocks((sign[:, :, None] * self.cov * sign[:, None],))
        factor = CdfFactor(jnp.zeros(sign.size), scale_rows(sign.ravel(), rows), noise)
        return Likelihood.from_cdf(factor, build_response(y, True))

    @jax.jit
    def predict(self, mixture: Mixture, X: Array) -> Array:
        designs = expand_outcomes(X, len(self.cov))
        return mixture.compute_expectation(
            lambda mean, cov: _compute_positive_probability(mean, jnp.diagonal(self.cov + cov)),
            designs,
            len(self.cov),
        )


@frozen
class Tobit(Family):
    """``y = clip(x'b + sigma e, lower, upper)``; an infinite bound is no bound."""

    sigma: Real
    lower: Array
    upper: Array

    def _check_rows(self, count: int) -> None:
        for name, bound in ("lower", self.lower), ("upper", self.upper):
            if np.shape(bound) not in ((), (count,)):
                raise ValueError(f"{name} must be a scalar or have one value for each of the {count} rows")

    def with_limits(self, **limits: UserArray) -> Self:
        if unknown := sorted(limits.keys() - {"lower", "upper"}):
            raise ValueError(f"a tobit takes the limits lower and upper; got {unknown}")
        for name in "lower", "upper":
            if name not in limits and np.ndim(limit := getattr(self, name)):
                if not (is_concrete(limit) and len(np.unique(limit)) == 1):
                    raise ValueError(
                        f"{name} differed among the training rows; pass {name}= for the new rows"
                    )
                limits[name] = limit[0]
        lower, upper = as_limits(limits.get("lower", self.lower), limits.get("upper", self.upper))
        return dataclasses.replace(self, lower=lower, upper=upper)

    def build_likelihood(self, X: Array, y: UserArray) -> Likelihood:
        y = snap_to_limits(as_response(y, X), self.lower, self.upper)
        xp = np if is_concrete(y, self.lower, self.upper) else jnp
        is_at_upper = y == self.upper
        is_uncensored = ~(is_at_upper | (y == self.lower))
        response, sign = build_response(y, ~is_uncensored, X), xp.where(is_at_upper, 1.0, -1.0) / self.sigma
        factor = build_cdf_factor(~is_uncensored, -sign * y, sign[:, None] * X)
        log_constant = -is_uncensored.sum() * get_array_module().log(self.sigma)
        if xp is np:
            return Likelihood(
                y[is_uncensored] / self.sigma, X[is_uncensored] / self.sigma, log_constant, factor, response
            )
        log_constant += (~is_uncensored).sum() * np.log(2 * np.pi) / 2
        return Likelihood(
            is_uncensored * y / self.sigma,
            is_uncensored[:, None] * X / self.sigma,
            log_constant,
            factor,
            response,
        )

    @jax.jit
    def predict(self, mixture: Mixture, X: Array) -> Array:
        self._check_rows(len(X))

        def compute_mean(mean: Array, cov: Array, lower: Array, upper: Array) -> Array:
            sd = jnp.sqrt(self.sigma**2 + cov[0, 0])
            margins = jnp.maximum(jnp.stack([lower - mean[0], mean[0] - upper]) / sd, -SATURATED_MARGIN)
            excess = sd * jnp.exp(log_ndtr(margins)) * compute_tail_moments(margins)[1]
            return jnp.clip(mean[0] + excess[0] - excess[1], lower, upper)

        bounds = (jnp.broadcast_to(bound, len(X)) for bound in (self.lower, self.upper))
        return mixture.compute_expectation(compute_mean, X[:, None], 2, *bounds)


@frozen
class SkewNormal(Family):
    """``y`` has density ``2 phi(r) Phi(alpha r) / sigma``, with ``r = (y - x'b) / sigma``."""

    sigma: Real
    alpha: Real

    def build_likelihood(self, X: Array, y: UserArray) -> Likelihood:
        response = build_response(as_response(y, X), False, X)
        y, X = response.values / self.sigma, X / self.sigma
        factor = CdfFactor.from_independent_rows(self.alpha * y, -self.alpha * X)
        return Likelihood(y, X, len(y) * get_array_module().log(2 / self.sigma), factor, response)

    @jax.jit
    def predict(self, mixture: Mixture, X: Array) -> Array:
        return X @ mixture.moments().mean + self.sigma * self.alpha * jnp.sqrt(
            2 / np.pi / (1 + self.alpha**2)
        )
