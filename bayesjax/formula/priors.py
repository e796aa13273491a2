"""A regression's priors: normal in the coordinates of its `Standardizer`, and exchangeable over classes."""

import numbers
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from numpyro.distributions import Distribution, Exponential

from bayesjax.core.inputs import as_floats, check_positive
from bayesjax.core.model import Params
from bayesjax.formula.design import Design
from bayesjax.formula.standardizer import build_standardizer
from bayesjax.formula.types import RegressionData, UserValue
from bayesjax.numerics.normal import log_pdf
from bayesjax.numerics.types import Real

_INTERCEPT_SCALE = 2.5


def build_coefficient_prior(
    design: Design,
    prior: Mapping[str, UserValue],
    prior_scale: Real,
    *,
    unit: float,
    location: float,
    class_shape: tuple[int, ...],
) -> RegressionData:
    """Return the model's data that defines the prior: the defaults, then `prior` by term, then by column.

    Args:
        design: The design.
        prior: The user's normal priors.
        prior_scale: Multiplies each default sd but the intercept's.
        unit: The scale of the linear predictor.
        location: The default mean of the intercept.
        class_shape: For a multinomial response, the number of classes besides the base class; else empty.
    """
    indices_of = {name: [index] for index, name in enumerate(design.columns)} | design.terms
    if unknown := [name for name in prior if name not in indices_of]:
        raise ValueError(
            f"prior names {unknown}, which are not among the terms and columns {list(indices_of)}"
        )
    mean, sd = np.zeros((2, len(design.columns)))
    for name in sorted(prior, key=lambda name: -len(indices_of[name])):
        mean[indices_of[name]], sd[indices_of[name]] = _read_normal_prior(prior[name], f"prior[{name!r}]")
    is_default = sd == 0
    standardizer, is_location = build_standardizer(design, unit, np.flatnonzero(~is_default).tolist())
    multipliers = is_location * _INTERCEPT_SCALE + ~is_location * check_positive(prior_scale, "prior_scale")
    ones = np.ones((*class_shape, len(mean)))
    data = {
        "standardizer": standardizer,
        "prior_mean": (mean + is_default * is_location * location) * ones,
        "prior_sd": (sd + is_default * multipliers * standardizer.scale) * ones,
    }
    # Differences of independent utilities from the base class's have correlation 1/2.
    return data | ({"class_correlation": is_default / 2} if class_shape else {})


def compute_marginals(design: Design, data: RegressionData) -> tuple[np.ndarray, np.ndarray]:
    """The prior mean and sd of each coefficient, with the intercept taken at the predictors' means."""
    mean, sd = (np.atleast_2d(data[name])[0] for name in ("prior_mean", "prior_sd"))
    if (inverse := data["standardizer"].inverse) is None:
        return mean, sd
    if design.has_intercept:
        inverse = np.vstack([np.arange(len(mean)) == 0, inverse[1:]])
    return inverse @ mean, np.linalg.norm(inverse * sd, axis=1)


def read_sigma_prior(given: UserValue, unit: float) -> Distribution | Real:
    """Return a NumPyro distribution of sigma, or its known value."""
    if given is None:
        return Exponential(np.float64(1 / unit))
    if isinstance(given, numbers.Real):
        return check_positive(given, "prior['sigma']")
    if (
        not isinstance(given, Distribution)
        or given.shape()
        or not getattr(given.support, "lower_bound", -1) >= 0
    ):
        raise ValueError(
            f"prior['sigma'] must be a number, or a NumPyro distribution on positive scalars; got {given!r}"
        )
    return given


def compute_log_prior(params: Params, data: RegressionData) -> Array:
    """The log density of the coefficients and sigma."""
    standardizer, sd = data["standardizer"], data["prior_sd"]
    standard = (standardizer.compute_coordinates(params["beta"]) - data["prior_mean"]) / sd
    total = standardizer.log_det * (sd.size // sd.shape[-1])
    if (correlation := data.get("class_correlation")) is not None:
        standard = _apply_correlation_power(standard, correlation, -0.5)
        total -= jnp.sum((len(sd) - 1) * jnp.log1p(-correlation) + jnp.log1p((len(sd) - 1) * correlation)) / 2
    total += jnp.sum(log_pdf(standard) - jnp.log(sd))
    return total + data["prior_sigma"].log_prob(params["sigma"]) if "sigma" in params else total


def sample_prior(key: Array, data: RegressionData) -> Params:
    """One draw of the coefficients and sigma."""
    beta_key, sigma_key = jax.random.split(key)
    noise = jax.random.normal(beta_key, data["prior_mean"].shape)
    if (correlation := data.get("class_correlation")) is not None:
        noise = _apply_correlation_power(noise, correlation, 0.5)
    sigma = {"sigma": data["prior_sigma"].sample(sigma_key)} if "prior_sigma" in data else {}
    return {"beta": data["standardizer"].compute_beta(data["prior_mean"] + data["prior_sd"] * noise), **sigma}


def _apply_correlation_power(values: Array, correlation: Array, power: float) -> Array:
    """Multiply each column of `values` by a power of its equicorrelation matrix over classes."""
    mean = values.mean(0)
    return (1 - correlation) ** power * (values - mean) + (
        1 + (len(values) - 1) * correlation
    ) ** power * mean


def _read_normal_prior(given: UserValue, name: str) -> tuple[float, float]:
    if hasattr(given, "log_prob"):
        if type(given).__name__ != "Normal":
            raise ValueError(
                f"{name} must be normal; for another prior, write a bj.Model on `model.design(frame)`"
            )
        given = (given.loc, given.scale)
    pair = as_floats(given, name)
    if pair.shape != (2,) or not np.isfinite(pair).all() or pair[1] <= 0:
        raise ValueError(
            f"{name} must be a finite mean and a positive sd, or a NumPyro Normal; got {given!r}"
        )
    return pair[0], pair[1]
