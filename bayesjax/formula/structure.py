"""The `ModelStructure` that a formula declares."""

import dataclasses

import numpy as np
from jax.tree_util import Partial

from bayesjax.core.structure import Conjugacy, Effects, ModelStructure
from bayesjax.formula.design import Design
from bayesjax.formula.families import restore_limits
from bayesjax.formula.types import RegressionData
from bayesjax.sun.conjugate_regression import ConjugateRegression


def declare_structure(design: Design, family: str, data: RegressionData) -> ModelStructure:
    """Return the structure of a regression with fixed effects."""
    is_conjugate = family in ("gaussian", "probit", "multinomial_probit") or (
        family == "tobit" and "sigma" in data
    )
    conjugacy = Conjugacy(family, Partial(_RegressionDescriber(design.response))) if is_conjugate else None
    if not design.has_intercept:
        # Nothing is centered, so the coefficients of a factor may be independent, which detection finds.
        return ModelStructure(conjugacy=conjugacy)
    coefficient_count, no_indices = data["prior_mean"].size, np.zeros(0, int)
    sigma_indices = np.array([coefficient_count]) if "prior_sigma" in data else no_indices
    return ModelStructure(
        hyperparameters=sigma_indices,
        effects=Effects.from_blocks(np.arange(coefficient_count)[None]),
        prior_scales=no_indices,
        posterior_scales=sigma_indices,
        conjugacy=conjugacy,
        is_complete=True,
    )


@dataclasses.dataclass(frozen=True)
class _RegressionDescriber:
    """Maps a model's data to its regression. All instances are equal, so formulas share compiled code."""

    response_name: str = dataclasses.field(compare=False)

    def __call__(self, data: RegressionData) -> ConjugateRegression | None:
        if "offset" in data:
            return None
        standardizer = data["standardizer"]
        return ConjugateRegression(
            design=standardizer.recode_columns(data["X"]),
            response=restore_limits(data["y"], data),
            response_name=self.response_name,
            prior_mean=data["prior_mean"],
            prior_sd=data["prior_sd"],
            class_correlation=data.get("class_correlation"),
            sigma=data.get("sigma"),
            sigma_prior=data.get("prior_sigma"),
            lower=data.get("lower"),
            upper=data.get("upper"),
            basis=standardizer.inverse,
            column_means=standardizer.column_means,
        )
