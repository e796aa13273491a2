"""Fits of a proposal to posterior draws."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bayesjax.core.boundary import entry_point, retraces_model
from bayesjax.core.given_draws import read_points
from bayesjax.core.inputs import as_floats, check_choice, check_count
from bayesjax.core.model import Model
from bayesjax.core.modes import check_dense
from bayesjax.core.prior_scan import check_model
from bayesjax.core.proposal import Proposal
from bayesjax.numerics.control import is_tracing
from bayesjax.proposals.gaussian import Gaussian
from bayesjax.proposals.mixture import Mixture
from bayesjax.proposals.moments import fit_gaussian, fit_gaussian_mixture
from bayesjax.variational import training
from bayesjax.variational.families import FAMILIES, parametrize
from bayesjax.variational.fits import Fit, attach_elbo


@entry_point
@retraces_model
def fit_to_draws(
    key: Array,
    model: Model,
    draws: object,
    family: str = "full_rank",
    *,
    weights: ArrayLike | None = None,
    num_components: int = 1,
    score_matching: bool = True,
    rank: int = 5,
    optimizer: training.Optimizer | None = None,
    num_steps: int = 1000,
) -> Fit:
    """Fit a family to posterior draws, by moments where it can be and by maximum likelihood otherwise.

    With `score_matching` and a gradient, the covariance S of a single component solves
    ``S Cov(gradient of log p) S = Cov(draws)``, which needs far fewer draws than the sample covariance.

    Args:
        key: A PRNG key.
        model: The model.
        draws: As for `evidence`.
        family: As for `fit`, except "hierarchical".
        weights: One for each draw, not necessarily normalised.
        num_components: More than one gives a `Mixture`, by EM.
        score_matching: Whether to use gradients at the draws.
        rank: As for `fit`.
        optimizer: As for `fit`.
        num_steps: As for `fit`.

    Reference: Micaletto and Vehtari, on score-matched proposals for bridge sampling.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> draws = {"position": np.random.default_rng(0).normal(size=(4, 100, 2))}
        >>> round(float(bj.variational.fit_to_draws(jax.random.key(0), model, draws).elbo), 3)
        1.838
    """
    check_model(key, model)
    check_dense(model)
    check_choice(family, FAMILIES, "family")
    points = read_points(model, draws)
    weights = np.ones(len(points)) if weights is None else as_floats(weights, "weights").ravel()
    if len(weights) != len(points) or (
        not is_tracing() and not (weights.min() >= 0 and 0 < weights.sum() < np.inf)
    ):
        raise ValueError(f"weights must be {len(points)} finite, non-negative numbers, not all zero")
    sizes = (
        check_count(num_components, "num_components"),
        check_count(rank, "rank"),
        check_count(num_steps, "num_steps"),
    )
    uses_scores = score_matching and model.differentiable
    proposal = _fit_to_points(
        key, jax.lax.stop_gradient(model), points, weights, family, uses_scores, optimizer, *sizes
    )
    return attach_elbo(key, model, proposal)


@jax.jit(static_argnums=(4, 5, 6, 7, 8, 9))
def _fit_to_points(
    key: Array,
    model: Model,
    points: Array,
    weights: Array,
    family: str,
    uses_scores: bool,
    optimizer: training.Optimizer | None,
    component_count: int,
    rank: int,
    num_steps: int,
) -> Proposal:
    weights /= jnp.sum(weights)
    initial_fit: Gaussian | Mixture
    if component_count > 1:
        initial_fit = fit_gaussian_mixture(points, weights, component_count)
    else:
        initial_fit = fit_gaussian(points, weights, model.scores(points)[1] if uses_scores else None)
    initial_parameters, build_proposal = parametrize(key, family, initial_fit, rank)
    if family in ("mean_field", "full_rank", "student_t"):
        return build_proposal(initial_parameters)
    return training.train_proposal(
        key,
        training.make_likelihood_loss(points, jnp.log(weights), 256),
        build_proposal,
        initial_parameters,
        optimizer,
        num_steps,
    )
