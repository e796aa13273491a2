"""Variable selection for linear, probit and logit regression."""

from bayesjax.models.selection.binary import logit, probit
from bayesjax.models.selection.gaussian import linear
from bayesjax.models.selection.model_priors import bernoulli, beta_binomial
from bayesjax.models.selection.result import Selection

__all__ = ["Selection", "bernoulli", "beta_binomial", "linear", "logit", "probit"]
