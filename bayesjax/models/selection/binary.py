"""Variable selection for probit and logit regression."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from scipy import sparse
lazy from numpyro.distributions import Bernoulli, Distribution

from bayesjax.core.boundary import entry_point
from bayesjax.core.inputs import as_floats, check_count
from bayesjax.core.labeled_inputs import UserInput, align_axis, get_axis_labels
from bayesjax.models.arguments import read_regression_data
from bayesjax.models.chain_convergence import check_settings
from bayesjax.models.selection import binary_jumps
from bayesjax.models.selection.binary_sets import Link, LinkTerms, select_sets
from bayesjax.models.selection.candidates import Candidates, parse_candidates
from bayesjax.models.selection.g_prior import normalize_columns
from bayesjax.models.selection.model_priors import ModelPriorLike, tabulate_log_prior
from bayesjax.models.selection.result import Selection
from bayesjax.numerics.normal import compute_tail_moments, log_ndtr


@entry_point
def probit(
    key: Array,
    X: UserInput,
    y: UserInput,
    model_prior: ModelPriorLike = "beta_binomial",
    **options: UserInput,
) -> Selection:
    """The posterior over subsets of the columns of X when ``P(y = 1) = Phi(intercept + x'beta)``.

    The intercept and each coefficient in the model are independently ``N(prior_mean, prior_sd^2)``.

    Args:
        key: A PRNG key.
        X: An (n, p) matrix or frame, with no intercept column.
        y: Zeros and ones.
        model_prior: As for `linear`.
        **options: `prior_mean` (0) and `prior_sd` (2.5) are scalars, or have p + 1 entries with the
            intercept first. With `standardize` (True) the prior is on centred columns of unit variance;
            results are always in the units of X. `forced`, `groups`, `tol` (0.005) and `budget` are as for
            `linear`, and `max_size` is the most candidates in a model.

    Reference: Green (1995), Reversible jump Markov chain Monte Carlo computation and Bayesian model
    determination, Biometrika 82.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(60, 4))
        >>> bj.selection.probit(jax.random.key(0), X[:, :3], 2 * X[:, 1] > X[:, 3], tol=0.02).median_model
        (1,)
    """
    return _select_columns(_evaluate_probit, key, X, y, model_prior, **options)


@entry_point
def logit(
    key: Array,
    X: UserInput,
    y: UserInput,
    model_prior: ModelPriorLike = "beta_binomial",
    **options: UserInput,
) -> Selection:
    """Like `probit`, when ``P(y = 1) = 1 / (1 + exp(-intercept - x'beta))``.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(60, 4))
        >>> bj.selection.logit(jax.random.key(0), X[:, :3], 2 * X[:, 1] > X[:, 3], tol=0.02).median_model
        (1,)
    """
    return _select_columns(_evaluate_logit, key, X, y, model_prior, **options)


def _select_columns(
    link: Link,
    key: Array,
    X: UserInput,
    y: UserInput,
    model_prior: ModelPriorLike,
    *,
    prior_mean: UserInput = 0.0,
    prior_sd: UserInput = 2.5,
    standardize: bool = True,
    forced: UserInput = None,
    groups: UserInput = None,
    max_size: int | None = None,
    tol: float = 0.005,
    budget: float = 40.0,
) -> Selection:
    criteria = check_settings(key, tol, budget)
    matrix, y = read_regression_data(X, y, binary=True)
    candidates = parse_candidates(X, matrix, forced, groups)
    coefficient_count, candidate_count = matrix.shape[1] + 1, len(candidates.groups)
    max_size = (
        candidate_count if max_size is None else min(candidate_count, check_count(max_size, "max_size"))
    )
    mean = _read_prior_parameter(prior_mean, "prior_mean", candidates)
    sd = _read_prior_parameter(prior_sd, "prior_sd", candidates)
    if np.any(sd <= 0):
        raise ValueError(f"prior_sd must be positive; got {prior_sd!r}")
    centre, scale = np.zeros(matrix.shape[1]), np.ones(matrix.shape[1])
    if standardize:
        sds = normalize_columns(matrix)[1] / np.sqrt(max(len(y) - 1, 1))
        centre, scale = matrix.mean(0), np.where(np.ptp(matrix, axis=0) > 0, sds, 1)

    # Row 0 is the intercept, and one more row of zeros pads the groups.
    columns = np.vstack([np.ones(len(y)), ((matrix - centre) / scale).T]) * sd[:, None]
    signed, means = np.vstack([columns * (2 * y - 1), np.zeros(len(y))]), np.append(mean / sd, 0)
    forced_rows = np.array([-1, *candidates.forced]) + 1
    members = np.full((candidate_count + 1, max(map(len, candidates.groups))), coefficient_count)
    for row, group in zip(members, candidates.groups, strict=False):
        row[: len(group)] = np.array(group) + 1
    log_prior = tabulate_log_prior(model_prior, candidate_count)
    fields = signed[forced_rows], signed[members], means[forced_rows], means[members], log_prior
    problem = binary_jumps.Problem(*jax.device_put(fields))
    sets = select_sets(columns[1:].T, y, candidates)
    search, draws = binary_jumps.sample_models(key, problem, sets, link, max_size, criteria)

    order = np.argsort(np.append(forced_rows, members))[:coefficient_count]
    units = sd / np.append(1, scale)
    draws = draws[:, order] * units
    get_draws = Partial(_get_draws, draws[:, 0] - draws[:, 1:] @ centre, sparse.csr_array(draws[:, 1:]))
    outcome = Partial(_build_probit_outcome if link is _evaluate_probit else _build_logit_outcome)
    coefficient_mean = (search.coefficients[order] * units)[1:]
    return Selection(
        candidates, "reversible_jump", search, search.status, coefficient_mean, get_draws, outcome
    )


def _read_prior_parameter(value: UserInput, name: str, candidates: Candidates) -> np.ndarray:
    """Return one value for each coefficient, the intercept's first."""
    count, labels, column_labels = (
        len(candidates.names) + 1,
        get_axis_labels(value, 0),
        candidates.column_labels,
    )
    if labels is not None and column_labels is not None:
        # The label that matches no column is the intercept's.
        intercept = next((label for label in labels if label not in column_labels), "intercept")
        value = align_axis(value, 0, (intercept, *column_labels), name, "X")
    array = as_floats(value, name)
    if array.shape not in ((), (count,)) or np.isinf(array).any():
        raise ValueError(
            f"{name} must be one finite number, or {count} with the intercept's first; got {value!r}"
        )
    return np.broadcast_to(array, count)


def _evaluate_probit(signed: Array) -> LinkTerms:
    derivative, mean_excess, _ = compute_tail_moments(signed)
    return LinkTerms(log_ndtr(signed), derivative, derivative * mean_excess)


def _evaluate_logit(signed: Array) -> LinkTerms:
    max_probability = 1 / (1 + jnp.exp(-jnp.abs(signed)))
    return LinkTerms(
        jnp.log(max_probability) + jnp.minimum(signed, 0),
        jnp.where(signed > 0, 1 - max_probability, max_probability),
        max_probability * (1 - max_probability),
    )


def _get_draws(
    intercept: np.ndarray,
    beta: sparse.csr_array,
    generator: np.random.Generator,
    rows: np.ndarray,
    models: np.ndarray,
) -> dict[str, np.ndarray]:
    return {"intercept": intercept[rows], "beta": beta[rows].toarray()}


def _build_probit_outcome(params: dict[str, Array], X: Array) -> Distribution:
    predictor = params["intercept"] + X @ params["beta"]
    return Bernoulli(logits=log_ndtr(predictor) - log_ndtr(-predictor))


def _build_logit_outcome(params: dict[str, Array], X: Array) -> Distribution:
    return Bernoulli(logits=params["intercept"] + X @ params["beta"])
