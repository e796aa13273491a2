"""Posterior expectations, averaged over models, from any result that holds draws or can sample."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from bayesjax.core.boundary import entry_point
from bayesjax.core.draws import Draws
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import as_data, check_count, check_key
from bayesjax.core.status import Status
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.shared_programs import trace_function
from bayesjax.numerics.types import PyTree, Real

# Any result with `probability`, `draws` or `sample`. Higher layers and users define such classes too.
type Source = Any
type DrawFunction = Callable[..., PyTree]

_BATCH_COUNT = 16
# A model with no draws is omitted from an average if its probability is below this.
_NEGLIGIBLE_PROBABILITY = 1e-3


class Component(NamedTuple):
    """One model of an average: its weight, draws along one axis, and the user's function of one draw."""

    name: Hashable
    probability: float
    stderr: float
    draws: PyTree
    function: Partial

    @property
    def draw_count(self) -> int:
        return len(jax.tree.leaves(self.draws)[0])


class Expectation(NamedTuple):
    """A posterior mean, its Monte Carlo error, the posterior standard deviation, and each model's mean."""

    value: Real
    stderr: Real
    sd: Real
    by_model: dict[Hashable, np.ndarray]


@entry_point
def expectation[Name: Hashable](
    key: Array,
    source: Source,
    function: DrawFunction | Mapping[Name, DrawFunction],
    *args: PyTree,
    posteriors: Mapping[Name, Source] | None = None,
    num_draws: int = 4000,
) -> Expectation:
    """``E[f | y] = sum over models m of P(m | y) E[f_m(theta) | y, m]``.

    Args:
        key: A PRNG key.
        source: The result of `compare`, `reversible_jump`, a selection, a mixture or a change-point fit; or,
            for one model, `Draws`, an `Evidence` with draws, or a posterior with ``sample(key, num_draws)``.
        function: ``(params, *args) -> array`` for one draw, or a dict of such functions by model name.
        *args: Arrays for `function`. New ones of the same shape compile nothing.
        posteriors: Draws or posteriors by model name, for results of `compare` that hold no draws.
        num_draws: The number of draws to request from a source that can sample.

    Reference: Hoeting, Madigan, Raftery and Volinsky (1999), Bayesian model averaging: a tutorial,
    Statistical Science 14.

    Examples:
        >>> draws = bj.Draws({"theta": np.tile([1.0, 3.0], (4, 50))})
        >>> float(bj.expectation(jax.random.key(0), draws, lambda params: params["theta"] ** 2).value)
        5.0
    """
    components, args = collect_components(key, source, function, posteriors, num_draws), as_data(args, "args")
    values = [map_over_draws(item.function, item.draws, args).astype(float) for item in components]
    check_same_shape(components, values, "function")
    means = [value.mean(0) for value in values]
    mean = sum(item.probability * model_mean for item, model_mean in zip(components, means, strict=True))
    posterior_variance, error_variance = np.zeros_like(mean), np.zeros_like(mean)
    for item, value, model_mean in zip(components, values, means, strict=True):
        posterior_variance += item.probability * np.mean((value - mean) ** 2, 0)
        # Means of consecutive draws account for autocorrelation.
        batch_means = [batch.mean(0) for batch in np.array_split(value, min(_BATCH_COUNT, len(value)))]
        error_variance += item.probability**2 * np.var(batch_means, 0) / max(len(batch_means) - 1, 1)
        if item.probability < 1:
            error_variance += (item.stderr * (model_mean - mean)) ** 2 / (1 - item.probability)
    by_model = {item.name: x for item, x in zip(components, means, strict=True) if item.name is not None}
    return Expectation(mean, np.sqrt(error_variance), np.sqrt(posterior_variance), by_model)


def collect_components[Name: Hashable](
    key: Array, source: Source, function: object, posteriors: Mapping[Name, Source] | None, num_draws: int
) -> list[Component]:
    """Return the models of `source`, with probabilities that sum to one."""
    if is_tracing():
        raise ValueError("models must be averaged outside jit and vmap, as their numbers of draws differ")
    check_key(key)
    num_draws = check_count(num_draws, "num_draws")
    if not hasattr(source, "probability") or (
        hasattr(source, "sample") and not isinstance(function, Mapping)
    ):
        draws = pool_chains(get_draws(key, source, num_draws, "source"))
        return [Component(None, 1.0, 0.0, draws, convert_to_partial(function))]

    table = probabilities(source)
    sources = getattr(source, "results", None) or getattr(source, "draws", None)
    if sources is None:
        raise ValueError("this source needs one function for all models, as its draws share their parameters")
    for argument, names in (("posteriors", posteriors), ("the dict of functions", function)):
        if isinstance(names, Mapping) and (unknown := [name for name in names if name not in table]):
            raise ValueError(f"{argument} names {unknown}, which are not among the models {list(table)}")
    sources, components = {**sources, **(posteriors or {})}, []
    for index, (name, probability) in enumerate(table.items()):
        if probability < 1e-12 or (name not in sources and probability < _NEGLIGIBLE_PROBABILITY):
            continue
        if isinstance(function, Mapping) and name not in function:
            raise ValueError(f"the dict of functions lacks the model {name!r}")
        draws = pool_chains(
            get_draws(jax.random.fold_in(key, index), sources.get(name), num_draws, f"model {name!r}")
        )
        partial = convert_to_partial(function[name] if isinstance(function, Mapping) else function)
        components.append(Component(name, probability, float(source.stderr[name]), draws, partial))
    total = sum(item.probability for item in components)
    return [item._replace(probability=item.probability / total) for item in components]


def probabilities(source: Source) -> dict[Hashable, float]:
    """Return the model probabilities of a result or a dict. Raise ValueError unless they are reliable."""
    table = getattr(source, "probability", source)
    if not isinstance(table, Mapping) or not table:
        raise ValueError(f"source must hold model probabilities by name; got {type(source).__name__}")
    if any(np.ndim(probability) for probability in table.values()):
        raise ValueError("source holds a batch of comparisons; pass one at a time")
    for name, probability in table.items():
        if np.isnan(probability):
            raise ValueError(f"source is not reliable: the probability of model {name!r} is NaN")
        if not 0 <= probability <= 1 + 1e-9:
            raise ValueError(f"the probability of model {name!r} must lie in [0, 1]; got {probability}")
    return {name: float(probability) for name, probability in table.items()}


def map_over_draws(function: DrawFunction, draws: PyTree, args: tuple[PyTree, ...]) -> np.ndarray:
    """Return ``function(draw, *args)`` for each draw, evaluated in chunks."""
    draw = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), draws)
    return np.asarray(_map_in_chunks(trace_function(convert_to_partial(function), draw, *args), draws, args))


@jax.jit
def _map_in_chunks(function: Partial, draws: PyTree, args: tuple[PyTree, ...]) -> Array:
    element_count = max((jnp.size(leaf) for leaf in jax.tree.leaves(args)), default=1)
    return chunked_map(lambda draw: function(draw, *args), draws, min(element_count, 512))


def check_same_shape(components: list[Component], values: list[np.ndarray], name: str) -> None:
    """Raise ValueError unless the function `name` returned the same shape for every model."""
    shapes = {item.name: value.shape[1:] for item, value in zip(components, values, strict=True)}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"{name} must return the same shape for every model; got {shapes}")


def make_generator(key: Array) -> np.random.Generator:
    """Return a NumPy generator that depends only on `key`, for work that is too small to compile."""
    check_key(key)
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def select_spaced_indices(generator: np.random.Generator, total: int, num_draws: int) -> np.ndarray:
    """Return evenly spaced indices below `total`, in order, so that correlated draws stay adjacent."""
    num_draws = check_count(num_draws, "num_draws")
    return ((np.arange(num_draws) + generator.random()) * total / num_draws).astype(int)


def get_draws(key: Array, source: Source, num_draws: int, label: str) -> Draws:
    """Return the draws that `source` holds or can sample. Raise ValueError unless they are reliable."""
    if hasattr(source, "sample"):
        source = source.sample(key, num_draws)
    draws = source.draws if isinstance(source, Evidence) else source
    for result in (source, draws):
        if result is not None and not getattr(result, "reliable", True):
            raise ValueError(f"{label} is not reliable: {Status(int(result.status)).advice}")
    if not isinstance(draws, Draws):
        raise ValueError(
            f"{label} has no draws. Pass bj.Draws or a posterior that can sample; for the result of compare, "
            "as posteriors={name: posterior}"
        )
    return draws


def pool_chains(draws: Draws) -> PyTree:
    """Return the draws of all chains along one axis."""
    values = as_data(draws.values, "draws")
    if not isinstance(values, Mapping):
        return values
    return {name: np.concatenate(value) for name, value in Draws(values).chains().items()}


def convert_to_partial(function: object) -> Partial:
    """Return a user's function as a pytree."""
    if not callable(function):
        raise ValueError(f"one model needs one function of its parameters; got {type(function).__name__}")
    return function if isinstance(function, Partial) else Partial(function)
