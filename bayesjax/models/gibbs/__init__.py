"""Gibbs samplers: compose one from blocks, or take a ready-made one."""

from bayesjax.estimators.gibbs import Gibbs, sampler
from bayesjax.models.gibbs.normal_mixture import mixture
from bayesjax.models.gibbs.regression import linear, probit, tobit
from bayesjax.samplers.gibbs_blocks import block, metropolis

__all__ = ["Gibbs", "block", "linear", "metropolis", "mixture", "probit", "sampler", "tobit"]
