"""Bayesian model comparison on JAX."""

from bayesjax import datasets, variational
from bayesjax.core.boundary import EvidenceWarning
from bayesjax.core.draws import Draws
from bayesjax.core.evidence import Evidence
from bayesjax.core.model import Model
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status
from bayesjax.core.supports import (
    Support,
    correlation,
    covariance,
    interval,
    ordered,
    positive,
    real,
    simplex,
)
lazy from bayesjax import gaussian, plot, sun
lazy from bayesjax.batch.evidence import evidence_batch
lazy from bayesjax.comparison.averaging import expectation
lazy from bayesjax.comparison.decision import decide
lazy from bayesjax.comparison.hyperparameters import empirical_bayes, prior_sensitivity

# Imported on first use, so that the first call waits only for the modules that it needs.
lazy from bayesjax.comparison.moves import Move
lazy from bayesjax.comparison.prediction import predictive
lazy from bayesjax.comparison.reversible_jump import reversible_jump
lazy from bayesjax.comparison.stacking import stacking
lazy from bayesjax.comparison.table import compare
lazy from bayesjax.engine.method import Method, Plan
lazy from bayesjax.engine.result import MethodResult
lazy from bayesjax.engine.state import PlanState
lazy from bayesjax.estimators import arrays
lazy from bayesjax.estimators.bridge import bridge_sampling
lazy from bayesjax.estimators.chib import chib
lazy from bayesjax.estimators.importance import importance_sampling
lazy from bayesjax.estimators.laplace import laplace_approximation
lazy from bayesjax.estimators.nuts import nuts
lazy from bayesjax.estimators.prior import prior_monte_carlo
lazy from bayesjax.estimators.reciprocal import harmonic_mean, reciprocal_importance_sampling, thames
lazy from bayesjax.estimators.smc import smc
lazy from bayesjax.formula.model import regression
lazy from bayesjax.interop.host import from_numpy
lazy from bayesjax.interop.numpyro import from_numpyro
lazy from bayesjax.interop.pymc import from_pymc
lazy from bayesjax.models import change_points, gibbs, mixture, selection
lazy from bayesjax.planning.chib_jeliazkov import chib_jeliazkov
lazy from bayesjax.planning.evidence import evidence
lazy from bayesjax.planning.plans import build_plan

__all__ = [
    "Draws",
    "Evidence",
    "EvidenceWarning",
    "Method",
    "MethodResult",
    "Model",
    "Move",
    "Plan",
    "PlanState",
    "Proposal",
    "Status",
    "Support",
    "arrays",
    "bridge_sampling",
    "build_plan",
    "change_points",
    "chib",
    "chib_jeliazkov",
    "compare",
    "correlation",
    "covariance",
    "datasets",
    "decide",
    "empirical_bayes",
    "evidence",
    "evidence_batch",
    "expectation",
    "from_numpy",
    "from_numpyro",
    "from_pymc",
    "gaussian",
    "gibbs",
    "harmonic_mean",
    "importance_sampling",
    "interval",
    "laplace_approximation",
    "mixture",
    "nuts",
    "ordered",
    "plot",
    "positive",
    "predictive",
    "prior_monte_carlo",
    "prior_sensitivity",
    "real",
    "reciprocal_importance_sampling",
    "regression",
    "reversible_jump",
    "selection",
    "simplex",
    "smc",
    "stacking",
    "sun",
    "thames",
    "variational",
]


def __dir__() -> list[str]:
    return sorted(__all__)
