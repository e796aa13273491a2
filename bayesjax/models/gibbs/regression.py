"""Gibbs samplers for linear, probit and tobit regression.

All three are a normal regression on a response that may be partly latent. In coordinates that make the prior
standard and the columns orthogonal, the coefficients are independent given the rest, whatever the variance.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from bayesjax.core.censoring import snap_to_limits
from bayesjax.core.inputs import as_floats, check_positive
from bayesjax.core.labeled_inputs import UserInput, align_axis, align_rows, get_column_names
from bayesjax.core.labels import build_coefficient_labels
from bayesjax.core.model import Model, Params
from bayesjax.core.observations import Observations
from bayesjax.core.response import Response, build_response
from bayesjax.core.supports import positive, real
from bayesjax.estimators.gibbs import Gibbs
from bayesjax.models.arguments import read_finite_array, read_gamma_prior, read_regression_data
from bayesjax.models.gibbs.conditionals import InverseGamma, Normal
from bayesjax.numerics import variates
from bayesjax.numerics.control import get_array_module, is_tracing
from bayesjax.numerics.normal import log_ndtr
from bayesjax.numerics.types import NumericArray, Real
from bayesjax.proposals.gaussian import Gaussian
from bayesjax.samplers.gibbs_blocks import block

_MAX_COLUMN_COUNT = 2048


class _Data(NamedTuple):
    """Rows whose response is observed, and rows whose response is only known to exceed a bound.

    A response known to lie below a bound is stored with the row and the bound negated. `variance` is a number
    if it is known, and else its prior.
    """

    observed_rows: NumericArray
    observed: NumericArray
    censored_rows: NumericArray
    bounds: NumericArray
    prior: Gaussian
    variance: Real | InverseGamma
    response: Response


class _Rotated(NamedTuple):
    """The data with ``beta = prior.mean + to_beta @ a``, where a is standard normal under the prior."""

    data: _Data
    to_beta: NumericArray
    from_beta: NumericArray
    log_volume: Real
    eigenvalues: NumericArray
    observed_score: NumericArray
    """The rotated columns times the observed responses, minus the prior mean's prediction for all rows."""


class _Coefficients(NamedTuple):
    rotated: _Rotated
    normal: Normal

    def sample(self, key: Array) -> Array:
        return jnp.dot(self.rotated.to_beta, self.normal.sample(key)) + self.rotated.data.prior.mean

    def log_prob(self, beta: Array) -> Array:
        position = self.rotated.from_beta @ (beta - self.rotated.data.prior.mean)
        return self.normal.log_prob(position).sum() - self.rotated.log_volume


def linear(
    X: UserInput, y: UserInput, *, prior: UserInput, variance_prior: UserInput = None, sigma: UserInput = None
) -> Gibbs:
    """The sampler for ``y ~ N(X beta, variance)``, with independent priors on "beta" and "variance".

    Args:
        X: An (n, p) matrix, as given: no intercept is added. p is at most 2,048.
        y: The response.
        prior: The normal prior of beta: ``bj.sun.normal(...)``, or a pair of a mean and a standard deviation.
        variance_prior: The shape and scale of the variance's inverse gamma prior.
        sigma: The standard deviation of the errors, if it is known instead.

    Reference: Carlin and Chib (1995), Bayesian model choice via Markov chain Monte Carlo methods, JRSS B 57.

    Examples:
        >>> bj.gibbs.linear(np.ones((3, 1)), [1.0, 2.0, 4.0], prior=(0.0, 10.0), variance_prior=(3.0, 2.0))
        Gibbs(variance | beta)
    """
    names, (X, y) = get_column_names(X), read_regression_data(X, y)
    priors = _check_normal_prior(prior, X, names), _check_variance(sigma, variance_prior)
    return _build_sampler(_Data(X, y, X[:0], y[:0], *priors, build_response(y, False, X)), names)


def probit(X: UserInput, y: UserInput, *, prior: UserInput) -> Gibbs:
    """The sampler for ``P(y = 1) = Phi(x'beta)``, which draws ``z ~ N(x'beta, 1)`` with its sign set by y.

    `X` and `prior` are as for `linear`, and `y` holds zeros and ones.

    Reference: Albert and Chib (1993), Bayesian analysis of binary and polychotomous response data, JASA 88.

    Examples:
        >>> bj.gibbs.probit(np.ones((4, 1)), [0, 1, 1, 1], prior=bj.sun.normal(0.0, 5.0))
        Gibbs(beta)
    """
    names, (X, y) = get_column_names(X), read_regression_data(X, y, binary=True)
    signed_rows, priors = X * (2 * y - 1)[:, None], (_check_normal_prior(prior, X, names), np.ones(()))
    return _build_sampler(_Data(X[:0], y[:0], signed_rows, 0 * y, *priors, build_response(y, True, X)), names)


def tobit(
    X: UserInput,
    y: UserInput,
    *,
    prior: UserInput,
    variance_prior: UserInput = None,
    sigma: UserInput = None,
    lower: float = 0.0,
) -> Gibbs:
    """The sampler for ``y = max(lower, z)``, ``z ~ N(X beta, variance)``, which draws the censored z.

    The other arguments are as for `linear`. Build it outside jit, as `y` decides which rows are censored:
    those that equal `lower`, up to rounding.

    Reference: Chib (1992), Bayes inference in the Tobit censored regression model, J. Econometrics 51.

    Examples:
        >>> bj.gibbs.tobit(np.ones((3, 1)), [0.0, 2.0, 4.0], prior=(0.0, 10.0), sigma=1.5)
        Gibbs(beta)
    """
    names, (X, y), lower = (
        get_column_names(X),
        read_regression_data(X, y),
        read_finite_array(lower, "lower", 0),
    )
    if isinstance(y, jax.core.Tracer) or isinstance(lower, jax.core.Tracer):
        raise ValueError("y and lower decide which rows are censored, so they cannot be traced")
    y = snap_to_limits(y, lower, np.inf)
    is_observed, priors = (
        y > lower,
        (_check_normal_prior(prior, X, names), _check_variance(sigma, variance_prior)),
    )
    data = _Data(
        X[is_observed],
        y[is_observed],
        -X[~is_observed],
        -y[~is_observed],
        *priors,
        build_response(y, ~is_observed, X),
    )
    return _build_sampler(data, names)


def _check_normal_prior(prior: UserInput, X: NumericArray, names: tuple[Hashable, ...] | None) -> Gaussian:
    xp, dim = get_array_module(), X.shape[1]
    if dim > _MAX_COLUMN_COUNT:
        raise ValueError(
            f"X has {dim} columns, and these samplers take at most {_MAX_COLUMN_COUNT}; see bj.sun"
        )
    if getattr(prior, "latent_dim", None) == 0:
        prior = prior.reorder(names)
        mean, scale = xp.asarray(prior.xi), xp.linalg.cholesky(prior.Omega)
        scale = scale[0] if len(scale) == 1 else scale
    elif isinstance(prior, list | tuple) and len(prior) == 2:
        parts = [align_axis(part, 0, names, "prior", "X") for part in prior]
        parts = list(align_rows(mean=parts[0], sd=parts[1])) if names is None else parts
        mean, scale = (read_finite_array(as_floats(part, "prior").ravel(), "prior", 1) for part in parts)
        if not is_tracing() and np.any(scale <= 0):
            raise ValueError(f"the standard deviation of prior must be positive; got {prior[1]!r}")
    else:
        raise ValueError("prior must be normal: bj.sun.normal(mean, sd), or a pair (mean, sd)")
    if not {len(mean), len(scale)} <= {1, dim}:
        raise ValueError(f"prior has {max(len(mean), len(scale))} coefficients, but X has {dim} columns")
    return Gaussian(mean * np.ones(dim), scale if scale.ndim == 2 else scale * np.ones(dim))


def _check_variance(sigma: UserInput, variance_prior: UserInput) -> Real | InverseGamma:
    if (sigma is None) == (variance_prior is None):
        raise ValueError("give either sigma or variance_prior")
    return (
        InverseGamma(*read_gamma_prior(variance_prior, "variance_prior", "scale"))
        if sigma is None
        else check_positive(sigma, "sigma") ** 2
    )


def _build_sampler(data: _Data, names: tuple[Hashable, ...] | None) -> Gibbs:
    params, blocks = {"beta": real(data.prior.dim)}, [block("beta", _get_coefficient_conditional)]
    if isinstance(data.variance, InverseGamma):
        # The larger block goes last, where its ordinate has the least left to average over.
        params["variance"], blocks = positive(), [block("variance", _get_variance_conditional), *blocks]
    model = Model(
        params,
        _compute_log_prior,
        _compute_log_likelihood,
        data,
        **build_coefficient_labels(names),
        prior_is_normalized=True,
        describe_observations=_describe_observations,
    )
    latent = Partial(_sample_censored_responses) if len(data.bounds) else None
    rotated = _rotate_data(jax.lax.stop_gradient(data) if is_tracing() else data)
    return Gibbs(model, tuple(blocks), rotated, latent, Partial(_sample_start), ready_made=True)


def _rotate_data(data: _Data) -> _Rotated:
    xp, scale = get_array_module(), data.prior.scale
    root = xp.diag(scale) if scale.ndim == 1 else scale
    rows = xp.vstack([data.observed_rows, data.censored_rows])
    # Decomposing the rows themselves, not their cross-products, keeps columns of very different sizes exact.
    _, singular_values, axes = xp.linalg.svd(xp.linalg.qr(rows @ root, mode="r"))
    to_beta, from_beta = root @ axes.T, axes @ xp.linalg.inv(root)
    offsets = xp.concatenate([data.observed, 0 * data.bounds]) - rows @ data.prior.mean
    eigenvalues = xp.pad(singular_values**2, (0, len(root) - len(singular_values)))
    return _Rotated(
        data, to_beta, from_beta, xp.log(xp.diagonal(root)).sum(), eigenvalues, offsets @ rows @ to_beta
    )


def _describe_observations(data: _Data) -> Observations | None:
    return data.response.summarize()


def _get_variance(params: Params, data: _Data) -> Real:
    return params["variance"] if isinstance(data.variance, InverseGamma) else data.variance


def _compute_log_prior(params: Params, data: _Data) -> Array:
    log_prior = data.prior.log_prob(params["beta"])
    if isinstance(data.variance, InverseGamma):
        return log_prior + data.variance.log_prob(params["variance"])
    return log_prior


def _compute_log_likelihood(params: Params, data: _Data) -> Array:
    beta, sd = params["beta"], jnp.sqrt(_get_variance(params, data))
    return (
        Normal(data.observed_rows @ beta, sd).log_prob(data.observed).sum()
        + log_ndtr((data.censored_rows @ beta - data.bounds) / sd).sum()
    )


def _sample_censored_responses(key: Array, params: Params, rotated: _Rotated) -> Params:
    data = rotated.data
    mean, sd = params["beta"] @ data.censored_rows.T, jnp.sqrt(_get_variance(params, data))
    return {"z": mean + sd * variates.normal_above(key, (data.bounds - mean) / sd)}


def _get_coefficient_conditional(state: Params, rotated: _Rotated) -> _Coefficients:
    data, variance = rotated.data, _get_variance(state, rotated.data)
    score = rotated.observed_score + state.get("z", data.bounds) @ data.censored_rows @ rotated.to_beta
    precision = 1 + rotated.eigenvalues / variance
    return _Coefficients(rotated, Normal(score / variance / precision, jax.lax.rsqrt(precision)))


def _get_variance_conditional(state: Params, rotated: _Rotated) -> InverseGamma:
    data, beta = rotated.data, state["beta"]
    assert isinstance(data.variance, InverseGamma)
    residuals = jnp.append(
        data.observed - beta @ data.observed_rows.T, state.get("z", data.bounds) - beta @ data.censored_rows.T
    )
    return InverseGamma(
        data.variance.shape + len(residuals) / 2, data.variance.scale + residuals @ residuals / 2
    )


def _sample_start(key: Array, rotated: _Rotated) -> Params:
    """Return a draw given responses one sd past their bounds, overdispersed to reveal slow mixing."""
    data, variance_key, beta_key = rotated.data, *variates.split(key)
    params = {}
    if isinstance(data.variance, InverseGamma):
        responses = jnp.append(data.observed, -data.bounds)
        params["variance"] = (jnp.var(responses) + data.variance.scale / (data.variance.shape + 1)) * jnp.exp(
            variates.normal(variance_key)
        )
    normal = _get_coefficient_conditional(
        params | {"z": jnp.sqrt(_get_variance(params, data)) + data.bounds}, rotated
    ).normal
    return params | {"beta": _Coefficients(rotated, normal._replace(sd=4 * normal.sd)).sample(beta_key)}
