"""`regression`: a model from a formula and a frame."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from bayesjax.comparison.prediction import Predictive, predictive
from bayesjax.core.display import Displayed, Table
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import check_choice
from bayesjax.core.model import Model
from bayesjax.core.observations import Observations
from bayesjax.core.priors import get_supports, is_normalized
from bayesjax.core.supports import Support
from bayesjax.formula import priors
from bayesjax.formula.design import Design
from bayesjax.formula.families import FAMILIES, LIMIT_NAMES
from bayesjax.formula.identity import find_result_difference, identify_model
from bayesjax.formula.responses import apply_censoring, compute_offset, describe_response, encode_response
from bayesjax.formula.structure import declare_structure
from bayesjax.formula.types import Context, Frame, FrameLike, RegressionData, UserValue
from bayesjax.numerics.types import PyTree, Real
from bayesjax.planning.evidence import evidence
lazy from bayesjax.formula.term_selection import select_terms
lazy from bayesjax.models.selection.result import Selection

_ALIASES = {"normal": "gaussian", "logistic": "logit", "multinomial": "multinomial_probit"}


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Regression(Displayed, Model):
    """A `Model` of "beta" and perhaps "sigma" with its formula. Printing it shows its priors.

    Attributes:
        formula: As given.
        family: The family's name.
        levels: For a response of categories, their names. A binary model gives the probability of the second.
        learned: The design specification: columns, terms and levels.
        exposure: The column that multiplies a Poisson mean.
    """

    formula: str
    family: str
    levels: tuple[Hashable, ...]
    learned: Design
    exposure: str | None

    @property
    def response(self) -> str:
        """The left side of the formula."""
        return self.learned.response

    @property
    def observations(self) -> Observations | None:
        summary = super().observations
        return summary and identify_model(summary, self.family, self.data)

    @property
    def differentiable(self) -> bool:
        # Tracing the gradient takes longer than a conjugate fit. Only a user's prior of sigma may lack one.
        return self.prior_is_normalized or super().differentiable

    def design(self, frame: FrameLike) -> Frame:
        """The design matrix of a frame, as a pandas frame with the same index."""
        return self.learned.build_frame(frame)

    def outcome(self, frame: FrameLike | None = None) -> Partial:
        """``params -> distribution`` of the response in the rows of a frame, by default the training rows."""
        arrays = {
            name: self.data[name] for name in ("X", "offset", "sigma", *LIMIT_NAMES) if name in self.data
        }
        if frame is not None:
            arrays |= {"X": self.learned.build_matrix(frame)} | compute_offset(frame, self.exposure)
        return Partial(FAMILIES[self.family].bind_rows, arrays)

    def predict(
        self, key: Array, frame: FrameLike, result: Evidence | None = None, num_draws: int = 4000
    ) -> Predictive:
        """The predictive distribution of new rows. `result` is this model's evidence, if you have it."""
        return predictive(
            key, evidence(key, self) if result is None else result, self, frame, num_draws=num_draws
        )

    def check_result(self, result: object, name: str) -> None:
        """Raise ValueError if `result`, an `Evidence` or `Draws`, is known to come from another model."""
        if difference := find_result_difference(result, self.labels, self.observations):
            raise ValueError(
                f"{name} belongs to another model than {self.formula!r} ({self.family}): {difference}"
            )

    def select(self, key: Array, forced: str | Iterable[str] = (), **options: UserValue) -> Selection:
        """The posterior over subsets of the formula's terms, each in or out as a whole.

        Logit and probit keep this model's priors; a Gaussian regression takes the g-prior of
        `bj.selection.linear`. The result predicts on new frames.

        Args:
            key: A PRNG key.
            forced: Terms that are in every model.
            **options: For the function of `bj.selection`, such as `model_prior`.
        """
        return select_terms(key, self.learned, self.family, self.data, self.levels, forced, options)

    def _with(self, **changes: UserValue) -> Model:
        return Model(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(Model)} | changes
        )

    @classmethod
    def tree_unflatten(cls, structure: tuple[PyTree, ...], children: tuple[PyTree, ...]) -> Model:
        # Inside JAX it is a plain model, so formulas with arrays of the same shapes share compiled code.
        return Model.tree_unflatten(structure, children)

    def _table(self) -> Table:
        means, sds = priors.compute_marginals(self.learned, self.data)
        rows = [
            (name, f"Normal({mean:.4g}, {sd:.4g})")
            for name, mean, sd in zip(self.learned.columns, means, sds, strict=True)
        ]
        if "sigma" in self.data:
            rows.append(("sigma", f"fixed at {self.data['sigma']:.4g}"))
        elif (prior := self.data.get("prior_sigma")) is not None:
            values = (f"{name}={float(getattr(prior, name)):.4g}" for name in prior.arg_constraints)
            rows.append(("sigma", f"{type(prior).__name__}({', '.join(values)})"))
        standardizer, notes = self.data["standardizer"], []
        if self.learned.has_intercept and (
            standardizer.column_means.any() or standardizer.matrix is not None
        ):
            notes.append("The intercept's prior is on its value at the predictors' means.")
        if standardizer.matrix is not None:
            notes.append(
                "These are marginals: default priors are correlated, so that levels are exchangeable."
            )
        if self.family == "multinomial_probit":
            notes.append(f"Each of {list(self.levels[1:])} has these priors, against {self.levels[0]!r}.")
        elif self.levels:
            notes.append(f"The model gives the probability that {self.response} is {self.levels[1]!r}.")
        return Table(
            f"{self.formula} ({self.family}, {len(self.data['y'])} rows)", ["parameter", "prior"], rows, notes
        )


def regression(
    formula: str,
    frame: FrameLike,
    family: str = "gaussian",
    *,
    prior: Mapping[str, UserValue] | None = None,
    prior_scale: Real = 1.0,
    lower: float | None = 0.0,
    upper: float | None = None,
    exposure: str | None = None,
    context: Context | None = None,
) -> Regression:
    """A regression of the response on ``eta = X beta``, with proper priors that follow the data's scales.

    By default a coefficient is ``N(0, (prior_scale u / sd(column))^2)``, where u is the response's sd for
    gaussian and tobit, 1.6 for logit and otherwise 1. A column of two values takes half its range as its sd.
    Any difference between two levels of a factor has sd ``2 prior_scale u``, for any reference level.
    The intercept at the predictors' means has sd 2.5 u, and sigma is exponential with mean u.

    Args:
        formula: In formulaic's language, such as ``"y ~ x + C(group)"``.
        frame: A pandas or polars frame, or a dict of columns. A missing value in a used column is an error.
        family: "gaussian", "logit", "probit", "poisson", "tobit" or "multinomial_probit".
        prior: ``(mean, sd)`` or a NumPyro Normal by term or column name, "Intercept" included; and for
            "sigma", a NumPyro distribution or its known value.
        prior_scale: Multiplies the default sd of every coefficient but the intercept.
        lower: Where a tobit is censored below, or None.
        upper: Where it is censored above, or None.
        exposure: The column that multiplies a Poisson mean.
        context: Functions and values for the formula, by name, in addition to formulaic's.

    References: Gelman, Jakulin, Pittau and Su (2008), A weakly informative default prior distribution for
    logistic and other regression models, Annals of Applied Statistics 2. Rouder, Morey, Speckman and Province
    (2012), Default Bayes factors for ANOVA designs, Journal of Mathematical Psychology 56.

    Examples:
        >>> bj.regression("diabetes ~ glu", bj.datasets.load("pima"), family="probit")
        diabetes ~ glu (probit, 532 rows)
        parameter               prior
        Intercept      Normal(0, 2.5)
        glu        Normal(0, 0.03229)
        The intercept's prior is on its value at the predictors' means.
        The model gives the probability that diabetes is 1.
    """
    family = _ALIASES.get(family, family)
    check_choice(family, FAMILIES, "family")
    if (exposure is not None and family != "poisson") or (
        family != "tobit" and (lower, upper) != (0.0, None)
    ):
        raise ValueError(
            "exposure requires family='poisson', and lower and upper require family='tobit'; "
            f"got family={family!r}"
        )
    if not isinstance(formula, str) or not isinstance(prior or {}, Mapping):
        raise ValueError("formula must be a string such as 'y ~ x', and prior a dict by term or column name")
    design, prior, family_class = Design(formula, frame, context), dict(prior or {}), FAMILIES[family]
    y, levels = encode_response(design, family)
    data: RegressionData = {"X": design.training_matrix, "y": y, **compute_offset(design.frame, exposure)}
    if family == "tobit":
        data |= apply_censoring(design.response, y, lower, upper)

    unit, location = family_class.unit, 0.0
    if family_class.has_sigma:
        y = data["y"]
        unit, location = y.std() if np.ptp(y) else abs(y[0]) or 1.0, y.mean()
    elif family == "poisson":
        location = np.log((y.sum() + 0.5) / np.sum(np.exp(data.get("offset", 0 * y))))
    scale_priors, is_prior_normalized = {}, True
    if family_class.has_sigma:
        given = prior.pop("sigma", None)
        sigma = priors.read_sigma_prior(given, unit)
        if hasattr(sigma, "log_prob"):
            data["prior_sigma"] = scale_priors["sigma"] = sigma
            is_prior_normalized = given is None or is_normalized(scale_priors)
        else:
            data["sigma"] = sigma
    class_shape = (len(levels) - 1,) * (family == "multinomial_probit")
    data |= priors.build_coefficient_prior(
        design, prior, prior_scale, unit=unit, location=location, class_shape=class_shape
    )
    shape = data["prior_mean"].shape

    return Regression(
        {"beta": Support(shape, shape, data["standardizer"])} | get_supports(scale_priors),
        priors.compute_log_prior,
        family_class.compute_log_likelihood,
        data,
        priors.sample_prior,
        dims={"beta": ("level", "term")[-len(shape) :]},
        coords={"term": design.columns} | ({"level": levels[1:]} if class_shape else {}),
        prior_is_normalized=is_prior_normalized,
        describe_observations=functools.partial(describe_response, design, family),
        structure=declare_structure(design, family, data),
        formula=formula,
        family=family,
        levels=levels,
        learned=design,
        exposure=exposure,
    )
