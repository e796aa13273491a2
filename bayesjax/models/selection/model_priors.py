"""Priors on the subset of candidates in a regression."""

from collections.abc import Callable

import numpy as np
from scipy.special import betaln

from bayesjax.core.inputs import as_floats, check_positive

type ModelPrior = Callable[[np.ndarray, int], np.ndarray]
type ModelPriorLike = str | float | ModelPrior


def bernoulli(probability: float) -> ModelPrior:
    """Each of p candidates is included independently: a model of size k has prior ``w^k (1 - w)^(p - k)``.

    Reference: George and McCulloch (1993), Variable selection via Gibbs sampling, JASA 88.

    Examples:
        >>> np.exp(bj.selection.bernoulli(0.2)(np.arange(3), 2)).round(2)
        array([0.64, 0.16, 0.04])
    """
    w = as_floats(probability, "the inclusion probability of model_prior", ndim=0)
    if not 0 < w < 1:
        raise ValueError(f"the inclusion probability of model_prior must lie in (0, 1); got {probability!r}")
    return lambda size, candidate_count: size * np.log(w) + (candidate_count - size) * np.log1p(-w)


def beta_binomial(a: float = 1.0, b: float = 1.0) -> ModelPrior:
    """`bernoulli` with ``w ~ Beta(a, b)``: a model of size k has prior ``B(a + k, b + p - k) / B(a, b)``.

    Reference: Scott and Berger (2010), Bayes and empirical-Bayes multiplicity adjustment in the
    variable-selection problem, Annals of Statistics 38.

    Examples:
        >>> np.exp(bj.selection.beta_binomial()(np.arange(3), 2)).round(2)
        array([0.33, 0.17, 0.33])
    """
    a, b = check_positive(a, "a"), check_positive(b, "b")
    return lambda size, candidate_count: betaln(a + size, b + candidate_count - size) - betaln(a, b)


def tabulate_log_prior(model_prior: ModelPriorLike, candidate_count: int) -> np.ndarray:
    """Return the log prior of one model of each size from 0 to `candidate_count`."""
    priors_by_name = {"beta_binomial": beta_binomial(), "uniform": bernoulli(0.5)}
    if isinstance(model_prior, str):
        if model_prior not in priors_by_name:
            raise ValueError(
                "model_prior must be 'beta_binomial', 'uniform', an inclusion probability, or the result of "
                f"selection.bernoulli or selection.beta_binomial; got {model_prior!r}"
            )
        model_prior = priors_by_name[model_prior]
    elif not callable(model_prior):
        model_prior = bernoulli(model_prior)
    log_prior = as_floats(model_prior(np.arange(candidate_count + 1), candidate_count), "model_prior")
    if log_prior.shape != (candidate_count + 1,) or not np.isfinite(log_prior).all():
        raise ValueError("model_prior must give a finite log probability for every model size")
    return log_prior
