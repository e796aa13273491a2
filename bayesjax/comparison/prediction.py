"""Posterior predictive distributions, for one model or averaged over many."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from scipy.special import logsumexp

from bayesjax.comparison.averaging import (
    Component,
    Source,
    check_same_shape,
    collect_components,
    convert_to_partial,
    make_generator,
    map_over_draws,
    pool_chains,
    select_spaced_indices,
)
from bayesjax.core.boundary import entry_point
from bayesjax.core.display import Displayed, Table
from bayesjax.core.draws import Draws
from bayesjax.core.extras import ExternalObject, import_optional
from bayesjax.core.inputs import as_array, as_data, as_floats
from bayesjax.core.labeled_inputs import UserInput, align_arguments, get_axis_labels, get_labels, is_labeled
from bayesjax.core.observations import find_difference
from bayesjax.numerics.types import PyTree

# A function of one draw, a `Regression`, or a dict of either by model name.
type Outcome = ExternalObject

# With fewer effective draws, the relative error of a mean of densities exceeds 0.2.
_MIN_JOINT_ESS = 25


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictive(Displayed):
    """The distribution of new data given the old, returned by `predictive`.

    Attributes:
        draws: Draws of the new data, along the first axis.
        levels: For a response of categories, their names; the draws hold indices into it.
        index: The labels of a new frame's rows.

    Examples:
        >>> import numpyro.distributions as dist
        >>> posterior = bj.Draws({"rate": np.full((1, 100), 3.0)})
        >>> counts = bj.predictive(jax.random.key(0), posterior, lambda params: dist.Poisson(params["rate"]))
        >>> float(counts.mean), round(float(counts.log_density(0)), 6)
        (3.0, -3.0)
    """

    draws: np.ndarray
    components: list[Component]
    args: tuple[PyTree, ...]
    levels: tuple[Hashable, ...] = ()
    index: ExternalObject = None

    @functools.cached_property
    def mean(self) -> np.ndarray:
        """The predictive mean: from the distribution's mean where it has one, else from the draws."""
        try:
            return self._compute_exact_mean()
        except NotImplementedError, AttributeError:
            return self.draws.mean(0)

    @property
    def chances(self) -> dict[Hashable, np.ndarray]:
        """For a response of categories, the probability of each, by level."""
        if not self.levels:
            raise ValueError("the response has no categories; read mean and interval")
        probabilities = self.mean if self.mean.ndim == 2 else np.column_stack([1 - self.mean, self.mean])
        return dict(zip(self.levels, probabilities.T, strict=True))

    @property
    def sd(self) -> np.ndarray:
        """The standard deviation of the draws."""
        return self.draws.std(0)

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of the central interval that holds `level` of the probability."""
        if not 0 < as_floats(level, "level", ndim=0) < 1:
            raise ValueError(f"level must lie in (0, 1); got {level!r}")
        lower, upper = np.quantile(
            self.draws * 1, [(1 - level) / 2, (1 + level) / 2], 0, method="inverted_cdf"
        )
        return lower, upper

    @entry_point
    def log_density(self, y: UserInput, joint: bool = False) -> np.ndarray:
        """``log p(y_new | y)`` for each new observation by itself or, if `joint`, for all together.

        Leading axes of `y` beyond the shape of one draw hold further values, such as a grid. A series is
        aligned with `index`.
        """
        if self.index is not None:
            rows = import_optional("pandas").Series(0, self.index)
            _, y = align_arguments({"the new rows": rows, "y": y}, {"y": (1 - self.draws.ndim,)})
        if self.levels:
            y = _encode_levels(y, self.levels, "y")
        y, shape = as_array(y, "y") * 1, self.draws.shape[1:]
        if y.shape[y.ndim - len(shape) :] != shape and y.shape != ():
            raise ValueError(f"y must end in the shape of one draw, {shape}; got {y.shape}")
        log_terms = []
        for component in self.components:
            values = map_over_draws(
                Partial(_compute_log_prob, component.function), component.draws, (y, *self.args)
            )
            values = values.reshape(component.draw_count, -1).sum(1) if joint else values
            log_terms.append(values + np.log(component.probability / component.draw_count))
        total = logsumexp([logsumexp(values, 0) for values in log_terms], 0)
        if joint and total > -np.inf:
            ess = 1 / sum(np.sum(np.exp(2 * (values - total))) for values in log_terms)
            if ess < min(_MIN_JOINT_ESS, sum(map(len, log_terms)) / 2):
                raise ValueError(
                    f"the joint density of y is based on {ess:.1f} effective posterior draws, so its "
                    "error is unknown. Subtract the log evidence of the old data from that of old and new"
                )
        return total

    @entry_point
    def _compute_exact_mean(self) -> PyTree:
        return sum(
            component.probability
            * np.mean(
                map_over_draws(Partial(_compute_mean, component.function), component.draws, self.args), 0
            )
            for component in self.components
        )

    def to_frame(self, level: float = 0.9) -> ExternalObject:
        """A pandas frame of each new observation's mean and interval, or its class probabilities."""
        return import_optional("pandas").DataFrame(self._get_columns(level), self._get_entry_labels())

    def _get_entry_labels(self) -> ExternalObject:
        return self.index if self.draws.ndim == 2 else None

    def _get_columns(self, level: float) -> dict[Hashable, np.ndarray]:
        if self.levels:
            return self.chances
        statistics = (self.mean, self.sd, *self.interval(level))
        names = ("mean", "sd", f"{50 * (1 - level):g}%", f"{50 * (1 + level):g}%")
        return {name: np.ravel(statistic) for name, statistic in zip(names, statistics, strict=True)}

    def _table(self) -> Table:
        columns = self._get_columns(0.9)
        labels = itertools.count() if (index := self._get_entry_labels()) is None else index
        rows = [
            (label, *(f"{x:.4g}" for x in row))
            for label, *row in zip(labels, *columns.values(), strict=False)
        ]
        return Table(
            f"Predictive({len(self.draws)} draws of shape {self.draws.shape[1:]})",
            ["", *map(str, columns)],
            rows,
        )


@entry_point
def predictive[Name: Hashable](
    key: Array,
    source: Source,
    outcome: Outcome,
    *args: PyTree,
    posteriors: Mapping[Name, Source] | None = None,
    num_draws: int = 4000,
) -> Predictive:
    """``p(y_new | y) = sum over models m of P(m | y) integral of p(y_new | theta, m) p(theta | y, m)``.

    Args:
        key: A PRNG key.
        source: As for `expectation`.
        outcome: ``(params, *args) -> distribution`` of the new data for one draw, or a dict of such
            functions by model name. A distribution is NumPyro's, or has ``sample(key)`` and ``log_prob(y)``.
            A model of `bj.regression` can be passed as the outcome.
        *args: Arrays for `outcome`, such as new covariates; for regressions, one frame. Series and frames
            with the same labels are aligned, and their index labels the result.
        posteriors: As for `expectation`.
        num_draws: The number of draws of the new data.

    Reference: Hoeting, Madigan, Raftery and Volinsky (1999), Bayesian model averaging: a tutorial,
    Statistical Science 14.

    Examples:
        >>> import numpyro.distributions as dist
        >>> posterior = bj.Draws({"slope": np.full((1, 100), 2.0)})
        >>> line = lambda params, x: dist.Normal(params["slope"] * x, 0.01)
        >>> np.round(bj.predictive(jax.random.key(0), posterior, line, [1.0, 2.0]).interval(0.9), 1)
        array([[2., 4.],
               [2., 4.]])
    """
    levels: tuple[Hashable, ...] = ()
    index = _find_row_labels(args)
    models = dict(outcome) if isinstance(outcome, Mapping) else {None: outcome}
    if models and all(hasattr(model, "outcome") for model in models.values()):
        _check_regressions(models, source, posteriors, args)
        bound = {name: model.outcome(*args) for name, model in models.items()}
        levels, index = next(iter(models.values())).levels, get_axis_labels(args[0], 0)
        outcome, args = bound if isinstance(outcome, Mapping) else bound[None], ()
    components, args = collect_components(key, source, outcome, posteriors, num_draws), as_data(args, "args")
    generator, num_draws = make_generator(key), int(num_draws)
    cumulative_counts = (
        np.cumsum([0, *(component.probability for component in components)]) * num_draws + generator.random()
    )
    values = []
    for component in components:
        # The same number of draws from each model keeps shapes, and so compiled code, the same.
        rows = generator.permutation(select_spaced_indices(generator, component.draw_count, num_draws))
        seeds = generator.integers(2**32, size=(num_draws, 2), dtype=np.uint32)
        selected = jax.tree.map(lambda leaf, rows=rows: leaf[rows], component.draws)
        values.append(map_over_draws(Partial(_sample_outcome, component.function), (seeds, selected), args))
    check_same_shape(components, values, "outcome")
    counts = np.diff(cumulative_counts.astype(int))
    draws = np.concatenate([value[:count] for value, count in zip(values, counts, strict=True)])
    if index is not None and draws.shape[1:2] != (len(index),):
        index = None
    return Predictive(generator.permutation(draws), components, args, levels, index)


def _find_row_labels(args: tuple[PyTree, ...]) -> ExternalObject:
    """Return the row labels that `as_data` aligns with: those of the first frame or else series."""
    leaves = sorted(jax.tree.leaves(args, is_leaf=is_labeled), key=lambda leaf: -len(get_labels(leaf)))
    return next((labels for leaf in leaves if (labels := get_axis_labels(leaf, 0)) is not None), None)


def _check_regressions[Name: Hashable](
    models: Mapping[Hashable, Outcome],
    source: Source,
    posteriors: Mapping[Name, Source] | None,
    args: tuple[PyTree, ...],
) -> None:
    """Raise ValueError unless the models share their response, and each matches its result."""
    if len(args) != 1:
        raise ValueError(f"regressions predict on one frame of new rows; got {len(args)} arguments")
    (first_name, first), *others = models.items()
    for name, model in others:
        difference = find_difference(first.observations, model.observations)
        if model.levels != first.levels:
            difference = f"their levels are {first.levels} and {model.levels}"
        if difference:
            raise ValueError(f"{first_name!r} and {name!r} must have the same response, but {difference}")
    if not hasattr(source, "probability"):
        first.check_result(source, "the result")
        return
    results = {**(getattr(source, "results", None) or getattr(source, "draws", {})), **(posteriors or {})}
    for name, result in results.items():
        if (model := models.get(name, models.get(None))) is not None:
            model.check_result(result, f"the result for {name!r}")


def compute_pointwise_log_density(
    outcome: Outcome, draws: Draws, y: UserInput, args: tuple[PyTree, ...]
) -> np.ndarray:
    """Return the log density of each observation, for each draw."""
    return map_over_draws(
        Partial(_compute_log_prob, convert_to_partial(outcome)), pool_chains(draws), (y, *args)
    )


def _encode_levels(values: UserInput, levels: tuple[Hashable, ...], name: str) -> np.ndarray:
    """Return the index of each value in `levels`."""
    values, indices = np.asarray(values, object), {level: index for index, level in enumerate(levels)}
    if unknown := [value for value in dict.fromkeys(values.ravel()) if value not in indices]:
        raise ValueError(
            f"{name} has the values {unknown[:5]}, which are not among the levels {list(levels)}"
        )
    return np.array([indices[value] for value in values.ravel()], int).reshape(values.shape)


def _sample_outcome(outcome: Partial, draw: tuple[Array, PyTree], *args: PyTree) -> Array:
    seed, params = draw
    distribution = outcome(params, *args)
    if not hasattr(distribution, "sample") or not hasattr(distribution, "log_prob"):
        raise ValueError("outcome must return a distribution, with sample(key) and log_prob(y)")
    return distribution.sample(jax.random.wrap_key_data(seed, impl="threefry2x32"))


def _compute_log_prob(outcome: Partial, params: PyTree, y: Array, *args: PyTree) -> Array:
    distribution = outcome(params, *args)
    log_prob = distribution.log_prob(y)
    # NumPyro's formulas give finite numbers outside the support.
    support = getattr(distribution, "support", None)
    return jnp.where(support(y), log_prob, -jnp.inf) if callable(support) else log_prob


def _compute_mean(outcome: Partial, params: PyTree, *args: PyTree) -> Array:
    return jnp.asarray(outcome(params, *args).mean, float)
