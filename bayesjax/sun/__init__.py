"""The unified skew-normal distribution, and the probit and tobit regressions to which it is conjugate."""

from bayesjax.sun.approximations import GaussianApproximation, PartiallyFactorized
from bayesjax.sun.distribution import SUN
from bayesjax.sun.mixture import Moments
from bayesjax.sun.posterior import Posterior
from bayesjax.sun.priors import normal, unified
from bayesjax.sun.regressions import (
    conjugate,
    multinomial_probit,
    multivariate_probit,
    probit,
    skew_normal_regression,
    tobit,
)
from bayesjax.sun.unknown_scale import UnknownScalePosterior

__all__ = [
    "SUN",
    "GaussianApproximation",
    "Moments",
    "PartiallyFactorized",
    "Posterior",
    "UnknownScalePosterior",
    "conjugate",
    "multinomial_probit",
    "multivariate_probit",
    "normal",
    "probit",
    "skew_normal_regression",
    "tobit",
    "unified",
]
