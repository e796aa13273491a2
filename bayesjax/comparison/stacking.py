"""Weights for predictions when no candidate model is true."""

import warnings
from collections.abc import Hashable, Mapping

import numpy as np
from jax import Array

from bayesjax.comparison.averaging import Source, get_draws, probabilities
from bayesjax.comparison.prediction import Outcome, compute_pointwise_log_density
from bayesjax.comparison.table import Comparison
from bayesjax.core.boundary import entry_point
from bayesjax.core.display import Displayed, Table, format_estimate
from bayesjax.core.draws import Draws
from bayesjax.core.extras import ExternalObject, build_data_tree, import_optional
from bayesjax.core.inputs import as_array, as_data, check_key
from bayesjax.core.labeled_inputs import UserInput
from bayesjax.core.status import Status, get_first_failure, is_reliable
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import Boolean, Integer, PyTree

_DRAW_COUNT = 2048
_MAX_PRECISE_PARETO_K, _MAX_PARETO_K = 0.7, 1.0


@frozen
class Stacking(Displayed):
    """The result of `stacking`. `predictive` and `expectation` average by its weights.

    Attributes:
        names: The models, in the order of each array.
        raw_weights: The stacking weights, even if they are not reliable.
        posterior_probability: The Bayesian model probabilities, by name.
        elpd: Each model's leave-one-out log predictive density.
        elpd_stderr: Its standard error over the observations.
        pareto_k: Each model's largest Pareto shape over the observations.
        draws: Each model's draws, by name.
        status: IMPRECISE if a shape is above 0.7, and HEAVY_TAILS if it is above 1.
    """

    names: tuple[Hashable, ...] = static()
    raw_weights: np.ndarray
    posterior_probability: dict[Hashable, float]
    elpd: np.ndarray
    elpd_stderr: np.ndarray
    pareto_k: np.ndarray
    draws: dict[Hashable, Draws]
    status: Integer

    @property
    def reliable(self) -> Boolean:
        """Whether the leave-one-out approximation holds for every observation."""
        return is_reliable(self.status)

    @property
    def probability(self) -> dict[Hashable, float]:
        """The stacking weights by name, or NaN if not `reliable`."""
        return dict(zip(self.names, np.where(self.reliable, self.raw_weights, np.nan).tolist(), strict=True))

    @property
    def stderr(self) -> dict[Hashable, float]:
        """Zeros: averages treat the weights as fixed."""
        return dict.fromkeys(self.names, 0.0)

    def to_frame(self) -> ExternalObject:
        """A pandas frame, with one row for each model."""
        columns = {"weight": self.probability, "probability": self.posterior_probability}
        frame = import_optional("pandas").DataFrame(columns).loc[list(self.names)].rename_axis("model")
        return frame.assign(elpd=self.elpd, elpd_stderr=self.elpd_stderr, pareto_k=self.pareto_k)

    def _table(self) -> Table:
        rows = [
            (
                name,
                f"{weight:.3f}",
                f"{self.posterior_probability[name]:.3g}",
                format_estimate(elpd, error),
                f"{k:.2f}",
            )
            for (name, weight), elpd, error, k in zip(
                self.probability.items(), self.elpd, self.elpd_stderr, self.pareto_k, strict=True
            )
        ]
        header = ["model", "stacking weight", "probability", "LOO elpd", "largest k"]
        advice = (
            f"{Status(int(self.status)).name}: some observations are too influential to leave out by "
            "reweighting. Look for outliers, use a heavier-tailed likelihood, or refit without each of them."
        )
        return Table("", header, rows, [advice] * bool(self.status != Status.OK))


@entry_point
def stacking(
    key: Array,
    comparison: Comparison,
    outcomes: Mapping[Hashable, Outcome],
    y: UserInput = None,
    *args: PyTree,
    posteriors: Mapping[Hashable, Source] | None = None,
) -> Stacking:
    """The weights w that maximise ``sum_i log sum_m w_m p_m(y_i | the other y)``, by ArviZ's PSIS-LOO.

    Model probabilities concentrate on one model even if all are misspecified. These weights keep every
    model that improves prediction.

    Args:
        key: A PRNG key.
        comparison: The result of `compare`.
        outcomes: By model name, the distribution of the observations, as for `predictive`; or the models of
            `bj.regression`, which hold their data.
        y: The observations, which must be independent given the parameters.
        *args: Arrays for the outcomes. Series and frames are aligned with `y` by index.
        posteriors: As for `expectation`.

    Reference: Yao, Vehtari, Simpson and Gelman (2018), Using stacking to average Bayesian predictive
    distributions, Bayesian Analysis 13.

    Examples:
        >>> frame = bj.datasets.load("uscrime")
        >>> models = {term: bj.regression(f"log(y) ~ {term}", frame) for term in ("Po1", "Time")}
        >>> table = bj.compare({name: bj.evidence(jax.random.key(0), m) for name, m in models.items()})
        >>> bool(bj.stacking(jax.random.key(1), table, models).probability["Po1"] > 0.8)
        True
    """
    check_key(key)
    arviz, posterior_probability = import_optional("arviz"), probabilities(comparison)
    if not isinstance(comparison, Comparison) or len(posterior_probability) < 2:
        raise ValueError("comparison must be the result of compare, for at least two models")
    if not isinstance(outcomes, Mapping) or set(outcomes) != set(posterior_probability):
        raise ValueError(f"outcomes must be a dict with exactly the models {list(posterior_probability)}")
    if y is not None:
        as_array(y, "y")  # So that an error in y names "y".
    y, *arrays = as_data((y, *args), "(y, *args)")
    sources: dict[Hashable, Source] = dict(comparison.results.items()) | dict(posteriors or {})
    draws, loo_results, observed = {}, {}, []
    for index, name in enumerate(posterior_probability):
        draws[name] = get_draws(key, sources[name], _DRAW_COUNT, f"model {name!r}")
        outcome, observations = outcomes[name], y
        if hasattr(outcome, "outcome"):
            outcome.check_result(sources[name], f"the result for {name!r}")
            outcome, observations = outcome.outcome(), outcome.data["y"]
        elif y is None:
            raise ValueError("y must hold the observations")
        observed.append(as_array(observations, "y") * 1)
        if not np.array_equal(observed[0], observed[-1]):
            raise ValueError(
                f"model {name!r} has different observations from {next(iter(posterior_probability))!r}"
            )
        values = compute_pointwise_log_density(outcome, draws[name], observed[-1], tuple(arrays))
        if values.shape[1:] != observed[-1].shape[: values.ndim - 1] or values[0].size < 2:
            raise ValueError(
                f"outcomes[{name!r}] must return a density for each observation; got {values.shape[1:]}"
            )
        pointwise = Draws({"y": values.reshape(1, len(values), -1)}).to_dataset()
        tree = build_data_tree({"posterior": pointwise, "log_likelihood": pointwise})
        with warnings.catch_warnings(action="ignore"):
            loo_results[str(index)] = arviz.loo(tree, pointwise=True, reff=1.0)

    with warnings.catch_warnings(action="ignore"):
        table = arviz.compare(loo_results, method="stacking", round_to="none").loc[list(loo_results)]
    weights = table["weight"].to_numpy(float).clip(0)
    elpd = table["elpd"].to_numpy(float)
    pareto_ks = np.array([float(loo.pareto_k.max()) for loo in loo_results.values()])
    status = get_first_failure(
        (~(pareto_ks.max() < _MAX_PARETO_K), Status.HEAVY_TAILS),
        (pareto_ks.max() > _MAX_PRECISE_PARETO_K, Status.IMPRECISE),
    )
    errors = np.array([float(loo.se) for loo in loo_results.values()])
    return Stacking(
        tuple(posterior_probability),
        weights / weights.sum(),
        posterior_probability,
        elpd,
        errors,
        pareto_ks,
        draws,
        status,
    )
