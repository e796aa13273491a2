"""The Gibbs sampler for a normal mixture with a known number of components."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from bayesjax.core.inputs import check_count, check_positive
from bayesjax.core.labeled_inputs import UserInput, align_axis
from bayesjax.core.model import Model, Params
from bayesjax.core.observations import Observations, summarize_observations
from bayesjax.core.supports import positive, real, simplex
from bayesjax.estimators.gibbs import Gibbs
from bayesjax.models.arguments import read_finite_array, read_gamma_prior
from bayesjax.models.gibbs.conditionals import Dirichlet, InverseGamma, Normal
from bayesjax.numerics import variates
from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.types import NumericArray
from bayesjax.numerics.weights import log_sum_exp
from bayesjax.samplers.gibbs_blocks import block
from bayesjax.samplers.gibbs_checks import MAX_LABEL_COUNT


class _Data(NamedTuple):
    y: NumericArray
    means: Normal
    variances: InverseGamma
    weights: Dirichlet


def mixture(
    y: UserInput,
    num_components: int,
    *,
    mean_prior: UserInput = None,
    variance_prior: UserInput = None,
    concentration: float = 1.0,
    equal_variance: bool = False,
) -> Gibbs:
    """The sampler for ``y_i ~ sum over j of weights_j N(means_j, variances_j)``, with no order imposed.

    Args:
        y: The observations, a vector.
        num_components: At most 10.
        mean_prior: The mean and standard deviation of each mean's normal prior. None is the midpoint and the
            length R of the data's range.
        variance_prior: The shape and scale of each variance's inverse gamma prior; None is ``(2, R^2 / 50)``.
        concentration: Of the weights' symmetric Dirichlet prior.
        equal_variance: Whether the components share one variance.

    Reference: Diebolt and Robert (1994), Estimation of finite mixture distributions through Bayesian
    sampling, JRSS B 56.

    Examples:
        >>> y = bj.datasets.load("galaxy")["velocity"]
        >>> bj.gibbs.mixture(y, 3, mean_prior=(20, 10), variance_prior=(3, 20))
        Gibbs(means | variances | weights)
    """
    y, count = read_finite_array(y, "y", 1), check_count(num_components, "num_components")
    if count > MAX_LABEL_COUNT:
        raise ValueError(
            f"num_components must be at most {MAX_LABEL_COUNT}; got {count}. bj.mixture.gaussian takes more"
        )
    if not len(y):
        raise ValueError("y must hold at least one observation")
    data_range = y.max() - y.min()
    if (mean_prior is None or variance_prior is None) and not is_tracing() and data_range == 0:
        raise ValueError("y needs two distinct values to set the priors' scale; or give both priors")
    mean_prior = align_axis(mean_prior, 0, ("mean", "sd"), "mean_prior", "the distribution")
    mean_prior = read_finite_array(
        (y.min() + data_range / 2, data_range) if mean_prior is None else mean_prior, "mean_prior", 1
    )
    if len(mean_prior) != 2:
        raise ValueError(f"mean_prior must be a mean and a standard deviation; got {mean_prior}")
    data = _Data(
        y,
        Normal(mean_prior[0], check_positive(mean_prior[1], "the standard deviation of mean_prior")),
        InverseGamma(
            *read_gamma_prior(
                (2, data_range**2 / 50) if variance_prior is None else variance_prior,
                "variance_prior",
                "scale",
            )
        ),
        Dirichlet(check_positive(concentration, "concentration") * np.ones(count)),
    )
    params = {"means": real(count), "variances": positive() if equal_variance else positive(count)}
    blocks = [block("means", _get_mean_conditional), block("variances", _get_variance_conditional)]
    if count > 1:
        params["weights"] = simplex(count)
        blocks.append(block("weights", _get_weight_conditional))
    labels = tuple(name for name, support in params.items() if support.shape)
    model = Model(
        params,
        _compute_log_prior,
        _compute_log_likelihood,
        data,
        prior_is_normalized=True,
        describe_observations=_describe_observations,
    )
    start = Partial(_sample_equal_variance_start if equal_variance else _sample_start)
    return Gibbs(model, tuple(blocks), data, Partial(_sample_allocations), start, labels, ready_made=True)


def _describe_observations(data: _Data) -> Observations:
    return summarize_observations(data.y, False)


def _compute_log_prior(params: Params, data: _Data) -> Array:
    return sum((getattr(data, name).log_prob(value).sum() for name, value in params.items()), jnp.zeros(()))


def _compute_log_terms(params: Params, data: _Data) -> Array:
    components = Normal(params["means"][:, None], jnp.sqrt(params["variances"])[..., None])
    return jnp.log(params.get("weights", jnp.ones(1)))[:, None] + components.log_prob(data.y)


def _compute_log_likelihood(params: Params, data: _Data) -> Array:
    return log_sum_exp(_compute_log_terms(params, data), 0).sum()


def _sample_allocations(key: Array, params: Params, data: _Data) -> Params:
    terms = _compute_log_terms(params, data)
    labels = variates.categorical(variates.uniform(key, len(data.y)), jnp.exp(terms - terms.max(0)))
    return {"members": 1.0 * (labels == np.arange(len(terms))[:, None])}


def _get_mean_conditional(state: Params, data: _Data) -> Normal:
    precision = data.means.sd**-2 + state["members"].sum(1) / state["variances"]
    shift = state["members"] @ (data.y - data.means.mean) / state["variances"] / precision
    return Normal(data.means.mean + shift, jax.lax.rsqrt(precision))


def _get_variance_conditional(state: Params, data: _Data) -> InverseGamma:
    members, axis = state["members"], 1 if state["variances"].ndim else None
    squares = jnp.sum(members * (data.y - state["means"][:, None]) ** 2, axis)
    return InverseGamma(data.variances.shape + members.sum(axis) / 2, data.variances.scale + squares / 2)


def _get_weight_conditional(state: Params, data: _Data) -> Dirichlet:
    return Dirichlet(data.weights.concentration + state["members"].sum(1))


def _sample_start(key: Array, data: _Data) -> Params:
    """Return means at observations, each sampled in proportion to its squared distance (k-means++)."""
    count, distances, means = len(data.weights.concentration), jnp.ones_like(data.y), []
    for uniform in variates.uniform(key, count):
        means.append(data.y[variates.categorical(uniform, distances)])
        distances = jnp.min((data.y - jnp.stack(means)[:, None]) ** 2, 0)
    variance = (data.variances.scale + distances.sum() / 2) / (data.variances.shape + len(data.y) / 2)
    params = {"means": jnp.stack(means), "variances": jnp.full(count, variance)}
    return params | {"weights": jnp.full(count, 1 / count)} if count > 1 else params


def _sample_equal_variance_start(key: Array, data: _Data) -> Params:
    params = _sample_start(key, data)
    return params | {"variances": params["variances"][0]}
