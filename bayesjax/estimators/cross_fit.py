"""What the estimators from posterior draws share: two folds, a fit to each, and a test of the draws."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.given_draws import read_points
from bayesjax.core.model import Model
from bayesjax.core.modes import Modes
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.result import MethodResult
from bayesjax.engine.state import Folds
from bayesjax.numerics.control import copy_to_host
from bayesjax.numerics.types import Integer, Real
from bayesjax.numerics.weights import normalize
from bayesjax.proposals.gaussian import Gaussian
from bayesjax.proposals.moments import fit_gaussian
from bayesjax.samplers.diagnostics import compute_mean_stderr
lazy from bayesjax.estimators.nuts import sample_with_nuts

_MAX_MONITORED_COUNT = 64


def split_into_folds(key: Array, model: Model, draws: object) -> Folds:
    """Split the draws in two. Without any, NUTS makes them."""
    status: Integer = np.int32(Status.OK)
    evaluations: Real = 0.0
    if draws is None:
        draws, evaluations = sample_with_nuts(key, model)
        status = copy_to_host(draws.status)
    points = read_points(model, draws)
    return Folds(points[: len(points) // 8 * 8].reshape(2, -1, model.dim), status, evaluations)


def propagate_status(folds: Folds, result: MethodResult) -> MethodResult:
    """An estimate from `folds` fails if their sampler did."""
    status = get_first_failure((folds.status != int(Status.OK), folds.status), (True, result.status))
    return result._replace(status=status)


def fit_to_other_fold(model: Model, folds: Array) -> tuple[Gaussian, int]:
    """Return stacked Gaussians, each fitted to the other fold, and the evaluations.

    A fit to the same draws would bias the estimate.
    """
    # Matching scores needs few points, and each costs a gradient.
    step = max(1, folds.shape[1] // max(256, 8 * model.dim)) if model.differentiable else 1
    points = folds[::-1, ::step]
    weights = jnp.full(points.shape[1], 1 / points.shape[1])
    fits = jax.lax.map(
        lambda x: fit_gaussian(x, weights, model.scores(x)[1] if model.differentiable else None), points
    )
    return fits, model.differentiable * 2 * len(weights) * model.gradient_call_count


class DrawTerms(NamedTuple):
    """Posterior points with their log ratios to a proposal and log densities, by fold and draw."""

    points: Array
    log_ratios: Array
    log_densities: Array


def validate_draws(
    modes: Modes | None, log_z: Real, draws: DrawTerms, proposal_points: Array, proposal_log_ratios: Array
) -> Array:
    """Return the status of two tests: that the draws follow the density, and that they reach all its modes.

    With ``r = sigmoid(log ratio - log Z)``, true draws weighted by 1 - r and proposal points weighted by r
    follow the same distribution, so each coordinate's first two moments must agree.
    """
    dim = draws.points.shape[-1]
    centre, standard_deviation = jnp.mean(draws.points, (0, 1)), jnp.std(draws.points, (0, 1))
    monitored_indices = np.unique(np.linspace(0, dim - 1, _MAX_MONITORED_COUNT).astype(int))

    def average_features(points: Array, log_weights: Array) -> tuple[Array, Array]:
        # Bounded features keep the test valid for heavy tails.
        standard = jnp.clip(jnp.nan_to_num((points - centre) / standard_deviation), -4, 4).reshape(-1, dim)
        monitored = standard[:, monitored_indices]
        features = jnp.hstack([monitored, monitored**2, jnp.mean(standard**2, 1, keepdims=True)])
        weights = normalize(log_weights.ravel())
        mean = weights @ features
        return mean, len(weights) * weights[:, None] * (features - mean)

    draw_mean, draw_terms = average_features(draws.points, jax.nn.log_sigmoid(log_z - draws.log_ratios))
    expected, proposal_terms = average_features(
        proposal_points, jax.nn.log_sigmoid(proposal_log_ratios - log_z)
    )
    variance = compute_mean_stderr(draw_terms.reshape(2, -1, len(expected))) ** 2
    variance += jnp.var(proposal_terms, 0) / len(proposal_terms)
    # The floor allows for rounded digits and the like, however many draws there are.
    is_mismatch = jnp.any(jnp.abs(draw_mean - expected) > 5.5 * jnp.sqrt(variance) + 0.02)
    is_missed = modes is not None and modes.is_missed_by(
        draws.points.reshape(-1, dim), draws.log_densities, log_z
    )
    return get_first_failure((is_mismatch, Status.DRAWS_MISMATCH), (is_missed, Status.MISSED_MASS))
