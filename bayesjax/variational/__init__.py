"""Proposal families, and their fits to a model or to draws."""

from bayesjax.proposals.flow import Flow
from bayesjax.proposals.gaussian import Gaussian, LowRankGaussian, StudentT
from bayesjax.proposals.hierarchical import Hierarchical
from bayesjax.proposals.mixture import Defensive, Mixture
from bayesjax.proposals.prior import Prior
from bayesjax.proposals.warped import Warped
from bayesjax.variational.fits import Fit, fit, laplace
from bayesjax.variational.fits_to_draws import fit_to_draws

__all__ = [
    "Defensive",
    "Fit",
    "Flow",
    "Gaussian",
    "Hierarchical",
    "LowRankGaussian",
    "Mixture",
    "Prior",
    "StudentT",
    "Warped",
    "fit",
    "fit_to_draws",
    "laplace",
]
