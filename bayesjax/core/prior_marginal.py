"""The prior of a large model with its independent normal effects integrated out, in linear time."""

import dataclasses

import numpy as np

from bayesjax.core import prior_gradients
from bayesjax.core.model import Model
from bayesjax.numerics.integration.integrand import Integrand
from bayesjax.numerics.offsets import make_distinct_offsets

_MAX_KEPT_COUNT = 64
_NEWTON_STEP_COUNT = 2
# The time of one marginal density, in evaluations of the prior.
_RELATIVE_COST = 16
_TAIL_DISTANCE = 20


def marginalize_effects(
    model: Model, integrand: Integrand, is_candidate: np.ndarray, start: np.ndarray, scale: np.ndarray
) -> Integrand | None:
    """Return the log integral of the prior over independent candidates, as a function of the rest.

    The function is NaN wherever those effects are not normal. The result is None if the rest are too many.
    """
    is_effect = np.asarray(prior_gradients.select_independent_coordinates(model, is_candidate))
    kept = np.flatnonzero(~is_effect)
    if len(kept) > _MAX_KEPT_COUNT:
        return None
    offsets = make_distinct_offsets(model.dim)
    test_offsets = np.array([2 * offsets, offsets + _TAIL_DISTANCE, offsets - _TAIL_DISTANCE]) * is_effect

    def integrate_effects(values: np.ndarray) -> float:
        mean, width = start.copy(), scale
        mean[kept] = values
        # One step is exact but for rounding. The second has steps of the right size.
        for _ in range(_NEWTON_STEP_COUNT):
            shifted = mean + is_effect * np.maximum(width, 1e-9 * np.abs(mean))
            _, (gradient, shifted_gradient) = prior_gradients.differentiate_prior(
                model, np.stack([mean, shifted])
            )
            variance = np.where(is_effect, (shifted - mean) / (gradient - shifted_gradient), 1)
            mean, width = np.where(is_effect, mean + gradient * variance, mean), np.sqrt(variance)
        if not np.all((width > 1e-7 * np.abs(mean)) | ~is_effect):
            return np.nan

        points = np.vstack([mean, mean + test_offsets * width])
        log_priors, gradients = prior_gradients.differentiate_prior(model, points)
        standardized = (points - mean) / width
        # The values show a truncation or a jump, which the gradients do not.
        has_normal_values = np.all(np.abs(log_priors - log_priors[0] + np.sum(standardized**2, 1) / 2) < 0.01)
        has_normal_gradients = np.all(np.abs(is_effect * (gradients * width + standardized)) < 1e-5)
        log_mass = log_priors[0] + np.log(width * np.sqrt(2 * np.pi)) @ is_effect
        return log_mass if has_normal_values and has_normal_gradients else np.nan

    def evaluate(points: np.ndarray) -> np.ndarray:
        integrand.budget.remaining -= len(points) * cost
        return np.array([integrate_effects(values) for values in points])

    cost = _RELATIVE_COST * integrand.cost
    return dataclasses.replace(integrand, function=evaluate, indices=kept, cost=cost, noise=1e-6)
