"""The result of variable selection."""

import dataclasses
import functools
from collections.abc import Callable, Hashable

import numpy as np
from jax import Array
from jax.tree_util import Partial

from bayesjax.comparison.averaging import make_generator, select_spaced_indices
from bayesjax.comparison.prediction import Predictive, predictive
from bayesjax.core.display import Displayed, Table, collect_advice
from bayesjax.core.draws import Draws
from bayesjax.core.extras import ExternalObject, import_optional
from bayesjax.core.labeled_inputs import UserInput, get_axis_labels, select_columns
from bayesjax.core.labels import Labels
from bayesjax.core.status import Status, is_reliable
from bayesjax.models.arguments import read_finite_array
from bayesjax.models.selection.candidates import Candidates
from bayesjax.models.selection.expected_loss import build_weighted_models, search_choices
from bayesjax.models.selection.search_result import SearchResult
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import Boolean

type Columns = tuple[Hashable, ...]


@frozen
class Selection(Displayed):
    """A posterior over subsets of columns. Its estimates are NaN where `reliable` is false.

    Attributes:
        method: "enumeration", which is exact, or the name of the sampler.
        status: A `Status`.
        log_bayes_factor: Of all models together against the intercept alone; None unless enumerated.
        max_size: The most columns, forced ones aside, that a model could include.
        to_columns: For a formula, the function that builds the columns of X from a new frame.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(50, 3))
        >>> result = bj.selection.linear(jax.random.key(0), X[:, :2], 2 * X[:, 1] + X[:, 2])
        >>> result.median_model, next(iter(result.probability))
        ((1,), (1,))
    """

    candidates: Candidates = static()
    method: str = static()
    search: SearchResult
    status: Status
    raw_coefficient_mean: np.ndarray
    draw_parameters: Partial
    outcome: Partial
    log_bayes_factor: float | None = None
    to_columns: Callable[[UserInput], UserInput] | None = static(default=None)

    @property
    def reliable(self) -> Boolean:
        """Whether the search passed its checks."""
        return is_reliable(self.status)

    @property
    def names(self) -> Columns:
        """The names of a frame's columns, or else their indices."""
        return self.candidates.names

    @property
    def max_size(self) -> int:
        return self.search.max_width

    @property
    def raw_inclusion_probability(self) -> np.ndarray:
        """`inclusion_probability`, whether or not it is reliable."""
        return self.candidates.expand_to_columns(self.search.inclusion, 1)

    @property
    def inclusion_probability(self) -> np.ndarray:
        """For each column of X, the posterior probability that it is in the model."""
        return self._mask_unreliable(self.raw_inclusion_probability)

    @property
    def stderr(self) -> np.ndarray:
        """The standard error of each inclusion probability."""
        return self.candidates.expand_to_columns(self.search.stderr, 0)

    @property
    def size_probability(self) -> np.ndarray:
        """Entry k is the probability that k candidates are included; forced columns do not count."""
        return self._mask_unreliable(self.search.size_probability)

    @property
    def coefficient_mean(self) -> np.ndarray:
        """The posterior mean of each column's coefficient, counting 0 where the column is excluded."""
        return self._mask_unreliable(self.raw_coefficient_mean)

    @property
    def median_model(self) -> Columns:
        """The columns whose inclusion probability exceeds 1/2 (Barbieri and Berger 2004)."""
        self._require_reliable()
        return self._get_column_names(self.inclusion_probability > 0.5)

    @functools.cached_property
    def probability(self) -> dict[Columns, float]:
        """Each model's probability by its columns, best first: up to 65,536 models, or those sampled."""
        order = self.search.rank_models()
        masks = self.candidates.expand_to_columns(self.search.models[order], True)
        return dict(
            zip(
                map(self._get_column_names, masks),
                self._mask_unreliable(self.search.weights[order]).tolist(),
                strict=True,
            )
        )

    def sample(self, key: Array, num_draws: int) -> Draws:
        """Averaged draws of "intercept", "beta" (0 if excluded), "included" and, if linear, "sigma"."""
        generator = make_generator(key)
        rows = select_spaced_indices(generator, len(self.search.sampled_models), num_draws)
        models = self.search.sampled_models[rows]
        values = self.draw_parameters(generator, rows, models)
        values["included"] = self.candidates.expand_to_columns(models, True)
        labels = Labels((("beta", ("column",)), ("included", ("column",))), (("column", self.names),))
        return Draws({name: value[None] for name, value in values.items()}, status=self.status, labels=labels)

    def predict(self, key: Array, X_new: UserInput, num_draws: int = 4000) -> Predictive:
        """The model-averaged predictive distribution of the response at each row of `X_new`."""
        X_new = X_new if self.to_columns is None else self.to_columns(X_new)
        X_new = select_columns(X_new, self.candidates.column_labels, "X_new")
        matrix = read_finite_array(X_new, "X_new", 2)
        if matrix.shape[1] != len(self.names):
            raise ValueError(f"X_new has {matrix.shape[1]} columns, but X had {len(self.names)}")
        result = predictive(key, self, self.outcome, matrix, num_draws=num_draws)
        return dataclasses.replace(result, index=get_axis_labels(X_new, 0))

    def compute_expected_loss(self, loss: Callable[[Columns, Columns], float]) -> dict[Columns, float]:
        """The posterior mean of ``loss(choice, model)`` for each choice that `bj.decide` evaluates.

        It counts every model, whether or not `probability` lists it.
        """
        self._require_reliable()
        masks, weights = build_weighted_models(self.search, self.method == "enumeration")
        models = list(map(self._get_column_names, self.candidates.expand_to_columns(masks, True)))

        def get_columns(mask: np.ndarray) -> Columns:
            return self._get_column_names(self.candidates.expand_to_columns(mask, True))

        def compute_risk(mask: np.ndarray) -> float:
            choice = get_columns(mask)
            return float(read_finite_array([loss(choice, model) for model in models], "loss", 1) @ weights)

        return {get_columns(mask): risk for mask, risk in search_choices(self.search, compute_risk)}

    def to_frame(self) -> ExternalObject:
        """A pandas frame, with one row for each column of X."""
        columns = {
            "inclusion": self.inclusion_probability,
            "stderr": self.stderr,
            "mean": self.coefficient_mean,
        }
        return import_optional("pandas").DataFrame(columns, list(self.names)).rename_axis("column")

    def _mask_unreliable(self, estimates: np.ndarray) -> np.ndarray:
        return estimates if self.reliable else np.full_like(estimates, np.nan)

    def _require_reliable(self) -> None:
        if not self.reliable:
            raise ValueError(f"the selection is not reliable: {Status(self.status).advice}")

    def _get_column_names(self, mask: np.ndarray) -> Columns:
        return tuple(self.names[column] for column in mask.nonzero()[0].tolist())

    def _table(self) -> Table:
        inclusion, stderr, mean = self.inclusion_probability, self.stderr, self.coefficient_mean
        rows = [
            (self.names[j], f"{inclusion[j]:.4f}", f"{stderr[j]:.4f}", f"{mean[j]:.4g}")
            for j in np.argsort(-inclusion, kind="stable")
        ]
        title = f"Selection by {self.method}: {Status(self.status).name}"
        return Table(title, ["column", "inclusion", "stderr", "mean"], rows, collect_advice(self.status))
