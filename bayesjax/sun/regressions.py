"""The regressions to which the unified skew-normal is conjugate."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.inputs import check_count, check_positive
from bayesjax.core.labeled_inputs import (
    align_arguments,
    align_axis,
    align_rows,
    find_order,
    get_column_names,
    get_labels,
    get_shared_labels,
)
from bayesjax.core.response import build_response
from bayesjax.gaussian.box import COV_AXES, UserArray, as_covariance, as_finite, as_vector
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.types import Real
from bayesjax.sun import families, multinomial
from bayesjax.sun.blocks import Blocks
from bayesjax.sun.class_labels import MAX_CLASSES, find_classes
from bayesjax.sun.distribution import SUN
from bayesjax.sun.factors import CdfFactor, Likelihood
from bayesjax.sun.families import Family, as_design
from bayesjax.sun.posterior import Posterior, check_prior
from bayesjax.sun.unknown_scale import Distribution, ScalePrior, UnknownScalePosterior

# A `Posterior` or an `UnknownScalePosterior`, depending on the type of an argument.
type TobitPosterior = Any


def _read_design(family: Family, X: UserArray, prior: SUN, name: str = "X") -> tuple[Family, Array, SUN]:
    """The family with the column labels of `X`, the checked design, and the prior in column order."""
    columns, design, prior = get_column_names(X), family.check_design(X, name), check_prior(prior)
    if (
        columns is None
        and isinstance(prior, Posterior)
        and len(prior.family.columns or ()) == design.shape[-1]
    ):
        columns = prior.family.columns
    family = dataclasses.replace(family, columns=columns)
    names = family.get_coefficient_names(design)
    prior = prior.reorder(names).broadcast(family.count_coefficients(design))
    return family, design, dataclasses.replace(prior, names=names or prior.names)


def _build_posterior(family: Family, X: UserArray, y: UserArray, prior: SUN) -> Posterior:
    X, y = align_rows(X=X, y=y)
    family, X, prior = _read_design(family, X, prior)
    return Posterior.of(prior, family.build_likelihood(X, y), family)


def _get_outcome_labels(X: UserArray, cov: UserArray) -> tuple[Hashable, ...] | None:
    """The labels of the outcomes or classes along the middle axis of `X`, or else along `cov`."""
    return get_shared_labels({"X": X, "cov": cov}, {"X": (1,) if len(get_labels(X)) == 3 else (), **COV_AXES})


@entry_point
def probit(X: UserArray, y: UserArray, *, prior: SUN) -> Posterior:
    """The posterior of b in ``P(y = 1) = Phi(x'b)``.

    Args:
        X: The (n, p) design, as given: no intercept is added.
        y: n labels, each 0 or 1, or booleans.
        prior: SUN `SUN`, such as `normal` or an earlier posterior.

    Reference: Durante (2019), Conjugate Bayes for probit regression via unified skew-normal distributions,
    Biometrika 106.

    Examples:
        >>> posterior = bj.sun.probit([[1.0], [1.0]], [1, 1], prior=bj.sun.normal(0.0, 1.0))
        >>> round(float(np.exp(posterior.evidence(jax.random.key(0)).log_z)), 6)
        0.333333
    """
    return _build_posterior(families.Probit(), X, y, prior)


@entry_point
def multivariate_probit(X: UserArray, y: UserArray, *, cov: UserArray, prior: SUN) -> Posterior:
    """The posterior of b in ``y_i = 1(X_i b + e_i > 0)``, with k outcomes and ``e_i ~ N(0, cov)``.

    Args:
        X: Shape (n, k, p); or (n, p), which gives each outcome its own p coefficients, outcome by outcome.
        y: Shape (n, k), each 0 or 1.
        cov: The (k, k) covariance of the errors.
        prior: SUN `SUN`.

    Reference: Chib and Greenberg (1998), Analysis of multivariate probit models, Biometrika 85.

    Examples:
        >>> y, cov = [[1, 1], [0, 1], [0, 0]], [[1.0, 0.5], [0.5, 1.0]]
        >>> bj.sun.multivariate_probit(np.ones((3, 1)), y, cov=cov, prior=bj.sun.normal(0, 1))
        Posterior(dim=2, latent_dim=6)
    """
    outcomes = get_column_names(y) or _get_outcome_labels(X, cov)
    return _build_posterior(
        families.MultivariateProbit(_read_error_cov(cov, outcomes), outcomes=outcomes), X, y, prior
    )


@entry_point
def multinomial_probit(
    X: UserArray,
    y: UserArray,
    *,
    prior: SUN,
    kind: str = "class_specific",
    cov: UserArray = None,
    num_classes: int | None = None,
) -> Posterior:
    """The posterior of b in a multinomial probit with L classes, in the order of `Posterior.classes`.

    - "class_specific" (Stern 1992): y is the argmax of ``x'b_l + e_l``, and the last class has ``b_l = 0``.
    - "sequential" (Tutz 1991): y is the first l with ``x'b_l + e_l > 0``, or else the last class.
    - "discrete_choice" (Hausman and Wise 1978): y is the argmax of ``x_l'b + e_l``.

    Args:
        X: Shape (n, p), and b stacks L - 1 vectors of length p; for "discrete_choice", shape (n, L, p).
        y: n labels: whole numbers that start at 0 or 1, other codes, text or a categorical.
        prior: SUN `SUN`.
        kind: One of the three above.
        cov: The (L, L) covariance of the errors, by default the identity. "sequential" takes none.
        num_classes: L. By default it follows from `X`, `cov`, the length of the prior, or the labels in `y`.

    Reference: Fasano and Durante (2022), A class of conjugate priors for multinomial probit models which
    includes the multivariate normal one, JMLR 23.

    Examples:
        >>> bj.sun.multinomial_probit(np.ones((4, 1)), [0, 2, 1, 2], prior=bj.sun.normal(0.0, 1.0))
        Posterior(dim=2, latent_dim=8)
    """
    if kind not in ("class_specific", "sequential", "discrete_choice"):
        raise ValueError(f"kind must be 'class_specific', 'sequential' or 'discrete_choice'; got {kind!r}")
    if kind == "sequential" and cov is not None:
        raise ValueError("cov does not apply to kind='sequential', whose errors are independent")
    X, y = align_rows(X=X, y=y)
    design, declared = (
        as_design(X, "X", (3,) if kind == "discrete_choice" else (2,)),
        _get_outcome_labels(X, cov),
    )
    if num_classes is None:
        num_classes = _count_classes(design, check_prior(prior), cov)
    num_classes = None if num_classes is None else check_count(num_classes, "num_classes", 2)
    # The coefficients of an earlier batch fix what each class means, whichever classes this batch has.
    is_update = isinstance(getattr(prior, "family", None), multinomial.Choice | multinomial.Sequential)
    classes = prior.classes if is_update and kind != "discrete_choice" else None  # type: ignore[attr-defined]
    if classes is None or num_classes not in (None, len(classes)):
        classes = find_classes(
            y, num_classes, declared, needs_order=kind != "class_specific" or cov is not None
        )
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"y has {len(classes)} classes; the limit is {MAX_CLASSES}")
    if kind == "sequential":
        return _build_posterior(multinomial.Sequential(len(classes), outcomes=classes), X, y, prior)
    if declared is not None and set(declared) != set(classes):
        # y counts positions, so the labels only relate X to cov.
        cov = None if cov is None else _read_error_cov(cov, declared)
        X = X.drop_vars(X.dims[1], errors="ignore") if len(get_labels(X)) == 3 else X
    cov = None if cov is None else _read_error_cov(cov, classes, len(classes))
    if cov is not None and is_concrete(cov) and np.array_equal(cov, np.eye(len(classes))):
        cov = None
    return _build_posterior(
        multinomial.Choice(cov, len(classes), kind == "class_specific", outcomes=classes), X, y, prior
    )


def _count_classes(X: Array, prior: SUN, cov: UserArray) -> int | None:
    if X.ndim == 3:
        return X.shape[1]
    if cov is not None:
        return len(as_covariance(cov, "cov"))
    return prior.dim // X.shape[1] + 1 if prior.dim > 1 and prior.dim % X.shape[1] == 0 else None


def _read_error_cov(cov: UserArray, outcomes: tuple[Hashable, ...] | None, size: int | None = None) -> Array:
    """The covariance of the errors, in the order of `outcomes`."""
    order = find_order(get_shared_labels({"cov": cov}, COV_AXES), outcomes, "cov", "y")
    cov = as_covariance(cov, "cov", size)
    return cov if order is None else cov[order][:, order]


@entry_point
def tobit(
    X: UserArray,
    y: UserArray,
    sigma: Real | Distribution | None = None,
    *,
    prior: SUN,
    lower: UserArray = 0.0,
    upper: UserArray = None,
    variance: Real | Distribution | None = None,
) -> TobitPosterior:
    """The posterior of b in ``y = clip(x'b + sigma e, lower, upper)``, with e standard normal.

    Args:
        X: The (n, p) design, as given.
        y: n responses; one that equals a limit, up to rounding, is censored there.
        sigma: The sd of the errors, by default 1; or a NumPyro distribution, to integrate over it.
        prior: SUN `SUN`, independent of sigma.
        lower: The censoring point below: a scalar, one for each row, or None.
        upper: The censoring point above, likewise.
        variance: The square of sigma, or its distribution, in place of `sigma`.

    Returns:
        A `Posterior`, or an `UnknownScalePosterior` if sigma has a distribution.

    Reference: Tobin (1958), Estimation of relationships for limited dependent variables, Econometrica 26.

    Examples:
        >>> bj.sun.tobit(np.ones((3, 1)), [0.0, 0.4, 1.3], sigma=1.0, prior=bj.sun.normal(0.0, 2.0))
        Posterior(dim=1, latent_dim=1)
    """
    if sigma is not None and variance is not None:
        raise ValueError("give sigma or variance, not both")
    name, scale = (
        ("variance", variance) if variance is not None else ("sigma", 1.0 if sigma is None else sigma)
    )
    X, y, lower, upper = align_rows(X=X, y=y, lower=lower, upper=upper)
    lower, upper = families.as_limits(lower, upper)
    if not hasattr(scale, "log_prob"):
        scale = check_positive(scale, name)
        return _build_posterior(
            families.Tobit(scale**0.5 if name == "variance" else scale, lower, upper), X, y, prior
        )

    scale_prior = ScalePrior(scale, name)
    if scale_prior.support().shape != () or not np.all(
        getattr(scale_prior.distribution.support, "lower_bound", -1) >= 0
    ):
        raise ValueError(f"{name} must have a distribution on positive scalars")
    family, X, prior = _read_design(families.Tobit(1.0, lower, upper), X, prior)
    if not is_concrete(y, lower, upper):
        raise ValueError(f"y, lower and upper cannot be traced when {name} has a distribution")
    return UnknownScalePosterior(prior, scale_prior, family.build_likelihood(X, y), family)  # type: ignore[arg-type]


@entry_point
def skew_normal_regression(X: UserArray, y: UserArray, *, sigma: Real, alpha: Real, prior: SUN) -> Posterior:
    """The posterior of b when ``r = (y - x'b) / sigma`` has the density ``2 phi(r) Phi(alpha r)``.

    ``x'b`` is the location of y, not its mean.

    Reference: Azzalini (1985), A class of distributions which includes the normal ones, Scandinavian Journal
    of Statistics 12.

    Examples:
        >>> prior = bj.sun.normal(0.0, 2.0)
        >>> bj.sun.skew_normal_regression([[1.0], [1.0]], [0.2, 1.9], sigma=1.0, alpha=3.0, prior=prior)
        Posterior(dim=1, latent_dim=2)
    """
    return _build_posterior(
        families.SkewNormal(check_positive(sigma, "sigma"), as_finite(alpha, "alpha", 0)), X, y, prior
    )


@entry_point
def conjugate(
    *,
    prior: SUN,
    y1: UserArray = None,
    X1: UserArray = None,
    Sigma1: UserArray = 1.0,
    y0: UserArray = 0.0,
    X0: UserArray = None,
    Sigma0: UserArray = 1.0,
    log_constant: UserArray = 0.0,
) -> Posterior:
    """The posterior under the likelihood ``exp(log_constant) phi(y1 - X1 b; Sigma1) Phi(y0 + X0 b; Sigma0)``.

    Either factor may be left out. Each covariance is a scalar or a vector of variances, a matrix, or an array
    of shape (count, k, k) that holds the blocks of a block-diagonal matrix.

    Reference: Anceschi, Fasano, Durante and Zanella (2023), JASA 118, Lemma 1 and Theorem 1.

    Examples:
        >>> posterior = bj.sun.conjugate(prior=bj.sun.normal(0.0, 1.0), y1=[2.0], X1=[[1.0]])
        >>> posterior.xi.round(6), posterior.Omega.round(6)
        (array([1.]), array([[0.5]]))
    """
    if (X1 is None) != (y1 is None) or (X0 is None and X1 is None):
        raise ValueError("give X1 with y1, or X0, or all three")
    X1, y1, Sigma1 = align_arguments({"X1": X1, "y1": y1, "Sigma1": Sigma1}, {"Sigma1": (0, 1)})
    X0, y0, Sigma0 = align_arguments({"X0": X0, "y0": y0, "Sigma0": Sigma0}, {"Sigma0": (0, 1)})
    X0 = align_axis(X0, 1, get_column_names(X1), "X0", "X1")
    family, _, prior = _read_design(
        families.Linear(), *((X0, prior, "X0") if X1 is None else (X1, prior, "X1"))
    )
    X1, X0 = (None if X is None else as_design(X, name) for X, name in ((X1, "X1"), (X0, "X0")))
    if X1 is not None and X0 is not None and X1.shape[1] != X0.shape[1]:
        raise ValueError(f"X1 has {X1.shape[1]} columns, but X0 has {X0.shape[1]}")
    if X0 is None:
        factor = CdfFactor.empty(X1.shape[1])
    else:
        factor = CdfFactor(
            as_vector(as_finite(y0, "y0"), "y0", len(X0)), X0, _as_blocks(Sigma0, "Sigma0", len(X0))
        )
    log_constant = as_finite(log_constant, "log_constant", 0)
    if X1 is None:
        return Posterior.of(prior, Likelihood(np.zeros(0), X0[:0], log_constant, factor), family)  # type: ignore[arg-type]
    y1 = as_finite(y1, "y1", 1)
    if len(y1) != len(X1):
        raise ValueError(f"X1 has {len(X1)} rows, but y1 has {len(y1)}")
    whitener = _as_blocks(Sigma1, "Sigma1", len(X1)).cholesky().inverse()
    # A cdf factor or a constant, such as a Jacobian, makes y1 something other than the observations.
    is_response = X0 is None and is_concrete(log_constant) and log_constant == 0
    response = build_response(y1, False, X1) if is_response else None
    log_constant = log_constant + whitener.log_det()
    return Posterior.of(
        prior, Likelihood(whitener @ y1, whitener @ X1, log_constant, factor, response), family
    )


def _as_blocks(cov: UserArray, name: str, size: int) -> Blocks:
    cov = as_finite(cov, name)
    if cov.ndim == 2 and is_concrete(cov) and np.array_equal(cov, np.diag(np.diagonal(cov))):
        cov = as_covariance(cov, name, size).diagonal()
    cov = as_vector(cov, name, size)[:, None, None] if cov.ndim < 2 else cov
    blocks = as_covariance(cov, name, allow_stack=True)
    blocks = blocks.reshape(-1, *blocks.shape[-2:])
    if blocks.shape[0] * blocks.shape[1] != size:
        raise ValueError(f"{name} must cover {size} rows; got shape {cov.shape}")
    return Blocks((blocks,))
