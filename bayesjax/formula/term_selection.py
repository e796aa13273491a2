"""Variable selection over the terms of a formula."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable

import numpy as np
from jax import Array
from jax.tree_util import Partial

from bayesjax.comparison.prediction import Predictive
from bayesjax.core.extras import import_optional
from bayesjax.formula.design import Design
from bayesjax.formula.priors import compute_marginals
from bayesjax.formula.standardizer import build_standardizer
from bayesjax.formula.types import FrameLike, RegressionData, UserValue
from bayesjax.models import selection
from bayesjax.models.selection.result import Selection
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import NumericArray

# Singular values below this fraction of a block's norm are rounding errors.
_RANK_RTOL = 1e-9


@frozen
class LabeledSelection(Selection):
    """A selection for a binary response whose predictions are labelled by `levels`."""

    levels: tuple[Hashable, ...] = static(default=())

    def predict(self, key: Array, X_new: FrameLike, num_draws: int = 4000) -> Predictive:
        return dataclasses.replace(super().predict(key, X_new, num_draws), levels=self.levels)


def select_terms(
    key: Array,
    design: Design,
    family: str,
    data: RegressionData,
    levels: tuple[Hashable, ...],
    forced: str | Iterable[str],
    options: dict[str, UserValue],
) -> Selection:
    """Select among the terms in exchangeable coordinates, and report the coefficients of `design.columns`."""
    terms = {name: indices for name, indices in design.terms.items() if indices and indices != [0]}
    if family not in ("gaussian", "logit", "probit") or not design.has_intercept or not terms:
        raise ValueError(
            "select takes a gaussian, logit or probit regression with an intercept and at least one "
            "term; for others, compare the evidence of each formula"
        )
    forced = [forced] if isinstance(forced, str) else list(forced)
    if unknown := [name for name in forced if name not in terms]:
        raise ValueError(f"forced names {unknown}, which are not among the terms {list(terms)}")

    if family == "gaussian":
        columns, recoding = _recode_for_g_prior(design, terms)
    else:
        recoding, mean, sd = data["standardizer"].inverse, data["prior_mean"], data["prior_sd"]
        if "prior_mean" in options or "prior_sd" in options:
            # These options refer to the columns as named.
            recoding, (mean, sd) = None, compute_marginals(design, data)
        columns = data["X"] if recoding is None else data["X"] @ recoding
        is_scaled = (
            (np.ptp(columns, axis=0) > 0) & (np.arange(len(mean)) > 0) & options.get("standardize", True)
        )
        column_scales = np.where(is_scaled, columns.std(0, ddof=1), 1)
        options = {"prior_mean": mean * column_scales, "prior_sd": sd * column_scales} | options
    result = getattr(selection, "linear" if family == "gaussian" else family)(
        key,
        import_optional("pandas").DataFrame(columns[:, 1:], columns=design.columns[1:]),
        data["y"],
        groups={name: [design.columns[index] for index in indices] for name, indices in terms.items()},
        forced=[design.columns[index] for name in forced for index in terms[name]],
        **options,
    )
    result = dataclasses.replace(result, to_columns=design.build_frame)
    if levels not in ((), (0, 1)):
        fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
        result = LabeledSelection(**fields, levels=levels)
    if recoding is None:
        return result
    return dataclasses.replace(
        result,
        raw_coefficient_mean=recoding[1:, 1:] @ result.raw_coefficient_mean,
        draw_parameters=Partial(_sample_coefficients, result.draw_parameters, recoding),
    )


def _recode_for_g_prior(
    design: Design, terms: dict[str, list[int]]
) -> tuple[np.ndarray, NumericArray | None]:
    """Return columns whose span for each term is invariant to the order of levels, and their map from X."""
    X, recoding = design.training_matrix, build_standardizer(design, 1.0)[0].inverse
    if recoding is None:
        return X, None
    columns = X @ recoding
    for name, indices in terms.items():
        margins = [other for other in terms if design.term_factors[other] < design.term_factors[name]]
        if not margins:
            continue
        # Empty cells make an interaction collinear with its margins, which would give the full model
        # probability zero. Keep only the part that the margins do not span.
        margin_indices = [0, *(index for other in margins for index in terms[other])]
        lengths = np.linalg.norm(columns[:, margin_indices], axis=0).clip(np.finfo(float).tiny)
        margin_columns, block = columns[:, margin_indices] / lengths, columns[:, indices]
        projection = np.linalg.lstsq(margin_columns, block, _RANK_RTOL)[0]
        _, singular_values, axes = np.linalg.svd(np.linalg.qr(block - margin_columns @ projection, "r"))
        rank = np.count_nonzero(singular_values > _RANK_RTOL * np.linalg.norm(block))
        if rank < len(indices):
            rotation = axes.T * (np.arange(len(indices)) < rank)
            for matrix in columns, recoding:
                residual = matrix[:, indices] - matrix[:, margin_indices] / lengths @ projection
                matrix[:, indices] = residual @ rotation
    return columns, recoding


def _sample_coefficients(
    sample_coordinates: Callable[..., dict[str, np.ndarray]], recoding: np.ndarray, *arguments: object
) -> dict[str, np.ndarray]:
    values = sample_coordinates(*arguments)
    coefficients = np.column_stack([values["intercept"], values["beta"]]) @ recoding.T
    return values | {"intercept": coefficients[:, 0], "beta": coefficients[:, 1:]}
