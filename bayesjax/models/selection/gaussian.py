"""Variable selection for linear regression."""

import numpy as np
from jax import Array
from jax.tree_util import Partial
lazy from numpyro.distributions import Distribution, Normal

from bayesjax.comparison.averaging import make_generator
from bayesjax.core.boundary import entry_point
from bayesjax.core.inputs import check_count, check_positive
from bayesjax.core.labeled_inputs import UserInput
from bayesjax.models.arguments import read_regression_data
from bayesjax.models.chain_convergence import check_settings
from bayesjax.models.selection import enumeration, g_prior, tempered_gibbs
from bayesjax.models.selection.candidates import parse_candidates
from bayesjax.models.selection.model_priors import ModelPriorLike, tabulate_log_prior
from bayesjax.models.selection.result import Selection

_DEFAULT_MAX_ENUMERATED = 25
_MAX_ENUMERATED = 28


@entry_point
def linear(
    key: Array,
    X: UserInput,
    y: UserInput,
    g: float | None = None,
    model_prior: ModelPriorLike = "beta_binomial",
    *,
    forced: UserInput = None,
    groups: UserInput = None,
    max_size: int | None = None,
    method: str | None = None,
    tol: float = 0.003,
    budget: float = 40.0,
) -> Selection:
    """The posterior over subsets of the columns of X in a linear regression with Zellner's g-prior.

    Every model has an intercept, ``p(intercept, sigma^2) = 1 / sigma^2`` and, for its k centred columns,
    ``beta ~ N(0, g sigma^2 (X'X)^-1)``. Its Bayes factor against the intercept alone is
    ``(1 + g)^((n - 1 - k) / 2) (1 + g (1 - R^2))^(-(n - 1) / 2)``. A model with collinear candidates, or
    with more than n - 2 columns, has probability zero.

    Args:
        key: A PRNG key.
        X: An (n, p) matrix or frame, with no intercept column.
        y: The response.
        g: The prior's scale; None is n.
        model_prior: "beta_binomial", "uniform", an inclusion probability, or the result of `bernoulli` or
            `beta_binomial`. It counts candidates: a group is one, and a forced column none.
        forced: Columns in every model: names, indices or a mask. Forcing a column forces its group.
        groups: Columns that enter together: one label for each column, or a dict of columns or slices.
        max_size: The most columns in a model, forced ones aside.
        method: "enumeration" (exact; the default up to 25 candidates, and possible up to 28) or
            "tempered_gibbs".
        tol: The sampler runs until every inclusion probability has a standard error below this.
        budget: The sampler's limit on work, in approximate seconds of one core.

    Reference: Liang, Paulo, Molina, Clyde and Berger (2008), Mixtures of g priors for Bayesian variable
    selection, JASA 103.

    Examples:
        >>> crime = bj.datasets.load("uscrime")
        >>> X = np.log([crime["Ed"], crime["Po1"], crime["Ineq"], crime["Time"]]).T
        >>> bj.selection.linear(jax.random.key(0), X, np.log(crime["y"])).median_model
        (0, 1, 2)
    """
    criteria = check_settings(key, tol, budget)
    matrix, y = read_regression_data(X, y)
    candidates = parse_candidates(X, matrix, forced, groups)
    candidate_count = len(candidates.groups)
    log_prior = tabulate_log_prior(model_prior, candidate_count)
    if method is None:
        method = "enumeration" if candidate_count <= _DEFAULT_MAX_ENUMERATED else "tempered_gibbs"
    if method not in ("enumeration", "tempered_gibbs"):
        raise ValueError(f"method must be 'enumeration' or 'tempered_gibbs'; got {method!r}")
    if method == "enumeration" and candidate_count > _MAX_ENUMERATED:
        raise ValueError(
            f"method 'enumeration' takes at most {_MAX_ENUMERATED} candidates; got {candidate_count}. "
            "Use method='tempered_gibbs'"
        )
    reduced = g_prior.reduce_regression(
        matrix, y, candidates, float(len(y) if g is None else check_positive(g, "g"))
    )
    max_width = min(reduced.max_width, reduced.basis.shape[1])
    if max_size is not None:
        max_width = min(max_width, check_count(max_size, "max_size"))

    if method == "enumeration":
        search, log_bayes_factor = enumeration.enumerate_models(
            make_generator(key), reduced, log_prior, max_width
        )
    else:
        search = tempered_gibbs.sample_models(key, reduced, log_prior, max_width, criteria)
        log_bayes_factor = None
    mean = reduced.shrinkage * reduced.convert_coefficients(reduced.forced_fit, search.coefficients)
    sample_parameters, outcome = Partial(_sample_parameters, reduced), Partial(_build_outcome)
    return Selection(
        candidates, method, search, search.status, mean, sample_parameters, outcome, log_bayes_factor
    )


def _sample_parameters(
    reduced: g_prior.ReducedRegression, generator: np.random.Generator, rows: np.ndarray, models: np.ndarray
) -> dict[str, np.ndarray]:
    return reduced.sample_parameters(generator, models)


def _build_outcome(params: dict[str, Array], X: Array) -> Distribution:
    return Normal(params["intercept"] + X @ params["beta"], params["sigma"])
