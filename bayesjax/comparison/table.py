"""Bayes factors and posterior model probabilities from each model's evidence."""

import dataclasses
import itertools
from collections.abc import Hashable, Mapping

import numpy as np

from bayesjax.core.boundary import entry_point
from bayesjax.core.display import Displayed, Table, format_estimate, format_probability
from bayesjax.core.evidence import Evidence
from bayesjax.core.extras import ExternalObject, import_optional
from bayesjax.core.inputs import as_floats
from bayesjax.core.labeled_inputs import UserInput
from bayesjax.core.model import Model
from bayesjax.core.observations import check_same_observations, detect_different_observations
from bayesjax.core.status import Status
from bayesjax.numerics.control import get_array_module, is_tracing
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import NumericArray, Real


@frozen
class Estimate:
    """A value and its standard error.

    Examples:
        >>> from bayesjax.comparison.table import Estimate
        >>> Estimate(2.6251, 0.0013)
        2.6251 ± 0.0013
    """

    value: Real
    stderr: Real

    def __repr__(self) -> str:
        if isinstance(self.value, float):
            return format_estimate(self.value, self.stderr)
        return f"Estimate(value={self.value!r}, stderr={self.stderr!r})"


@frozen
class Comparison(Displayed):
    """The result of `compare`, which prints as a table. Each property is a dict by model name."""

    names: tuple[str, ...] = static()
    evidences: tuple[Evidence, ...]
    log_priors: NumericArray
    log_probabilities: NumericArray
    """Models along the last axis, as in `errors`."""
    errors: NumericArray

    @property
    def results(self) -> dict[str, Evidence]:
        """Each model's evidence."""
        return dict(zip(self.names, self.evidences, strict=True))

    @property
    def probability(self) -> dict[str, Real]:
        """Posterior probabilities."""
        return self._index_by_name(get_array_module().exp(self.log_probabilities))

    @property
    def stderr(self) -> dict[str, Real]:
        """The standard errors of the posterior probabilities."""
        return self._index_by_name(self.errors)

    @property
    def prior(self) -> dict[str, Real]:
        """Prior probabilities."""
        return self._index_by_name(get_array_module().exp(self.log_priors))

    def log_bayes_factor(self, numerator: str, denominator: str) -> Estimate:
        """``log Z_numerator - log Z_denominator``, with the two errors taken as independent."""
        for name in (numerator, denominator):
            if name not in self.names:
                raise ValueError(f"There is no model {name!r}; the models are {list(self.names)}")
        first, second = self.results[numerator], self.results[denominator]
        stderr = get_array_module().hypot(first.stderr, second.stderr) * (numerator != denominator)
        return Estimate(first.log_z - second.log_z, stderr)

    def bayes_factor(self, numerator: str, denominator: str) -> Estimate:
        """``Z_numerator / Z_denominator``."""
        log_factor = self.log_bayes_factor(numerator, denominator)
        with np.errstate(over="ignore"):
            value = get_array_module().exp(log_factor.value)
        return Estimate(value, value * log_factor.stderr)

    def strength(self, numerator: str, denominator: str) -> str | np.ndarray:
        """The Bayes factor in words, on the scale of Kass and Raftery; an array of strings for a batch."""

        def describe_factor(value: float) -> str:
            if np.isnan(value):
                return "unknown"
            favored, other = (numerator, denominator) if value >= 0 else (denominator, numerator)
            category = describe_strength(abs(value)).removesuffix(" for")
            return f"{category} evidence for {favored!r} over {other!r}"

        values = np.asarray(self.log_bayes_factor(numerator, denominator).value)
        labels = np.array([describe_factor(value) for value in values.flat], str).reshape(values.shape)
        return labels if labels.ndim else labels.item()

    def to_frame(self) -> ExternalObject:
        """A pandas frame with one row for each model or, for a batch, each data set and model."""
        pandas, shape = import_optional("pandas"), np.shape(self.log_probabilities)
        columns = {
            "log_z": np.stack(np.broadcast_arrays(*(result.log_z for result in self.evidences)), -1),
            "stderr": np.stack(np.broadcast_arrays(*(result.stderr for result in self.evidences)), -1),
            "prior": np.exp(self.log_priors),
            "probability": np.exp(self.log_probabilities),
            "probability_stderr": self.errors,
        }
        index = pandas.Index(self.names, name="model", tupleize_cols=False)
        if len(shape) > 1:
            index = pandas.MultiIndex.from_product(
                [range(np.prod(shape[:-1])), index], names=["dataset", "model"]
            )
        return pandas.DataFrame(
            {name: np.broadcast_to(x, shape).ravel() for name, x in columns.items()}, index
        )

    def to_arviz(self) -> dict[str, ExternalObject]:
        """Each model's `Evidence.to_arviz`, by name."""
        return {name: result.to_arviz() for name, result in self.results.items()}

    def _index_by_name(self, values: NumericArray) -> dict[str, Real]:
        return {name: values[..., index][()] for index, name in enumerate(self.names)}

    def _table(self) -> Table:
        log_probabilities = np.asarray(self.log_probabilities)
        if log_probabilities.ndim > 1:
            reliable_rows = log_probabilities[~np.isnan(log_probabilities).any(-1)]
            best_counts = np.bincount(reliable_rows.argmax(-1), minlength=len(self.names))
            means = [f"{total / max(len(reliable_rows), 1):.3g}" for total in np.exp(reliable_rows).sum(0)]
            title = f"{log_probabilities[..., 0].size} comparisons, {len(reliable_rows)} reliable"
            return Table(
                title,
                ["model", "most probable in", "mean probability"],
                list(zip(self.names, best_counts, means, strict=True)),
            )
        best, *others = (self.names[index] for index in np.argsort(-log_probabilities, kind="stable"))
        rows, prior, probability, stderr = [], self.prior, self.probability, self.stderr
        for name in (best, *others):
            result, factor = self.results[name], self.log_bayes_factor(name, best)
            rows.append(
                (
                    name,
                    f"{float(result.log_z):.2f}",
                    f"{round(float(result.stderr), 9):.2g}",
                    "0" if name == best else format_estimate(factor.value, factor.stderr),
                    f"{float(prior[name]):.3g}",
                    format_probability(probability[name], stderr[name]),
                )
            )
        notes = [f"There is {self.strength(best, name)}." for name in others[:1]]
        return Table(
            "", ("model", "log Z", "stderr", f"log BF vs {best}", "prior", "probability"), rows, notes
        )


def describe_strength(log_bayes_factor: Real) -> str:
    """Return Kass and Raftery's category for a log Bayes factor, such as "strong for" or "weak against"."""
    if np.isnan(log_bayes_factor):
        return "unknown"
    category = ("weak", "positive", "strong", "very strong")[
        np.searchsorted([1, 3, 5], np.abs(log_bayes_factor))
    ]
    return f"{category} {'for' if log_bayes_factor >= 0 else 'against'}"


@entry_point
def compare(results: Mapping[str, Evidence], prior: UserInput = None) -> Comparison:
    """Posterior model probabilities, ``P(m | y) = prior_m Z_m / sum_k prior_k Z_k``, and Bayes factors.

    Errors are propagated by the delta method, so give each model a separate key. Results for
    different observations or improper priors raise ValueError, as does an unreliable result. In a trace, and
    for an unreliable result in a batch, the probabilities are NaN instead.

    Args:
        results: Each model's `Evidence`, by name. All must be for the same observations.
        prior: Prior weights, as a dict by name or in the order of `results`. Equal by default.

    Reference: Kass and Raftery (1995), Bayes factors, JASA 90.

    Examples:
        >>> a, b = bj.Evidence.of(-10.0, 0.03, 0, "given"), bj.Evidence.of(-12.0, 0.04, 0, "given")
        >>> table = bj.compare({"a": a, "b": b})
        >>> table.log_bayes_factor("a", "b")
        2.000 ± 0.050
        >>> table
        model   log Z  stderr     log BF vs a  prior      probability
        a      -10.00    0.03               0    0.5  0.8808 ± 0.0052
        b      -12.00    0.04  -2.000 ± 0.050    0.5  0.1192 ± 0.0052
        There is positive evidence for 'a' over 'b'.
    """
    check_comparable(results)
    xp, names = get_array_module(), tuple(results)
    if is_tracing():
        is_invalid = detect_different_observations(result.observations for result in results.values())
        results = {
            name: dataclasses.replace(
                result, status=xp.where(is_invalid, Status.INVALID_INPUT, result.status)
            )
            for name, result in results.items()
        }
    log_priors = compute_log_model_prior(prior, names)
    log_z = xp.stack(xp.broadcast_arrays(*(result.log_z for result in results.values())), -1)
    variance = xp.stack(xp.broadcast_arrays(*(result.stderr**2 for result in results.values())), -1)

    log_joint = log_z + log_priors
    log_joint = log_joint - xp.max(log_joint, -1, keepdims=True)
    log_probabilities = log_joint - xp.log(xp.sum(xp.exp(log_joint), -1, keepdims=True))
    probability = xp.exp(log_probabilities)
    # d P_m / d log Z_k = P_m (1[m = k] - P_k)
    terms = probability**2 * variance
    other_terms = xp.maximum(xp.sum(terms, -1, keepdims=True) - terms, 0)
    errors = probability * xp.sqrt((1 - probability) ** 2 * variance + other_terms)
    return Comparison(names, tuple(results.values()), log_priors, log_probabilities, errors)


def compute_log_model_prior(prior: UserInput, names: tuple[Hashable, ...]) -> NumericArray:
    """Return normalised log prior probabilities, in the order of `names`."""
    if hasattr(prior, "keys"):
        if set(prior.keys()) != set(names):
            raise ValueError(f"prior must name exactly the models {list(names)}; got {list(prior.keys())}")
        prior = [prior[name] for name in names]
    weights = np.ones(len(names)) if prior is None else as_floats(prior, "prior")
    if weights.shape != (len(names),):
        raise ValueError(
            f"prior must have one weight for each of {len(names)} models; got shape {weights.shape}"
        )
    if isinstance(weights, np.ndarray) and not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise ValueError(
            "prior must be finite, non-negative and not all zero; "
            f"got {dict(zip(names, weights.tolist(), strict=True))}"
        )
    with np.errstate(divide="ignore"):
        return get_array_module().log(weights / weights.sum())


def check_comparable(results: object) -> None:
    """Raise ValueError for results whose ratios are undefined."""
    if not isinstance(results, Mapping) or not results:
        raise ValueError("results must be a dict of Evidence by model name")
    for name, result in results.items():
        if not isinstance(result, Evidence):
            raise ValueError(
                f"results[{name!r}] must be an Evidence, as from bj.evidence; got {type(result).__name__}"
            )
        if not is_tracing() and np.ndim(result.status) == 0 and not result.reliable:
            status = Status(int(result.status))
            raise ValueError(f"results[{name!r}] is not reliable ({status.name}). {status.advice}")
    shapes = {name: np.shape(result.raw_log_z) for name, result in results.items()}
    try:
        np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(f"results must be for the same data sets; their shapes are {shapes}") from None
    check_same_improper_priors(results)
    check_same_observations(results)


def check_same_improper_priors[Name](candidates: Mapping[Name, Model | Evidence]) -> None:
    """Raise ValueError unless all models or results have improper priors of the same names and sizes."""
    distinct = {(item.improper, item.improper_sizes): (name, item) for name, item in candidates.items()}
    for (first_name, first), (second_name, second) in itertools.combinations(distinct.values(), 2):
        # A user-constructed result may name its improper priors without their sizes.
        sizes = [dict(itertools.zip_longest(item.improper, item.improper_sizes)) for item in (first, second)]
        has_sizes = first.improper_sizes and second.improper_sizes
        if sizes[0].keys() != sizes[1].keys() or (has_sizes and sizes[0] != sizes[1]):
            first_priors, second_priors = (
                ", ".join(f"{name!r} (size {size})" if size else repr(name) for name, size in item.items())
                or "no parameter"
                for item in sizes
            )
            raise ValueError(
                f"{first_name!r} has improper priors on {first_priors} and {second_name!r} on "
                f"{second_priors}. Their arbitrary constants do not cancel, so there is no Bayes factor. "
                "Give proper priors to the parameters that are not shared."
            )
