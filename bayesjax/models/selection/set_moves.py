"""Moves that add or remove a set of nearly dependent candidates at once."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.models.selection.dependent_sets import DependentSet
from bayesjax.models.selection.g_prior import ReducedRegression

MAX_SET_COUNT = 32
# Up to this many columns every set is used, since that costs little.
_MAX_UNSCREENED_COLUMNS = 64


def select_sets(
    reduced: ReducedRegression,
    log_prior: np.ndarray,
    sets: list[DependentSet],
    models: np.ndarray,
    min_odds: float,
) -> list[int]:
    """Return the indices of `sets` whose addition to one of `models` has odds above `min_odds`, sorted."""
    if not sets:
        return []
    directions = np.stack([residual / np.linalg.norm(residual) for _, residual in sets])
    max_log_odds = np.full(len(sets), -np.inf)
    for model in models:
        log_posterior, residual = _fit_model(reduced, log_prior, model)
        # A set that the model already contains is orthogonal to its residual, but not to the response.
        scores = np.abs(directions @ np.column_stack([residual, reduced.residual]))
        for index in np.unique(np.argsort(-scores, 0)[:MAX_SET_COUNT]):
            extended_model = model | mask_candidates(reduced, sets[index])
            max_log_odds[index] = max(
                max_log_odds[index], _fit_model(reduced, log_prior, extended_model)[0] - log_posterior
            )
    threshold = np.log(min_odds) if reduced.basis.shape[1] > _MAX_UNSCREENED_COLUMNS else -np.inf
    return [int(index) for index in np.argsort(-max_log_odds) if max_log_odds[index] > threshold]


def mask_candidates(reduced: ReducedRegression, dependent_set: DependentSet) -> np.ndarray:
    """Return whether each candidate has a column in the set."""
    return np.isin(np.arange(len(reduced.widths)), reduced.owners[dependent_set.columns])


def propose_model(sets: Array, included: Array, uniforms: Array) -> tuple[Array, Array]:
    """Return a model that differs from `included` within one of `sets`, and the log proposal ratio.

    An incomplete set is completed. A complete one is emptied or, equally often, replaced by a random subset.
    `uniforms` has two entries, and one more for each candidate.
    """
    members = sets[(uniforms[0] * len(sets)).astype(int)]
    is_complete = jnp.all(included | ~members)
    subset = (uniforms[1] < 0.5) & (uniforms[2:] < 0.5)
    proposed = jnp.where(members, subset | ~is_complete, included)
    is_empty = ~jnp.any(members & jnp.where(is_complete, proposed, included))
    log_probability = jnp.log((is_empty + 0.5 ** members.sum()) / 2)
    return proposed, jnp.where(is_complete, -log_probability, log_probability)


def _fit_model(
    reduced: ReducedRegression, log_prior: np.ndarray, model: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the unnormalised log posterior of a model, and its residual."""
    columns = reduced.basis[:, model[reduced.owners]]
    residual = reduced.residual - columns @ np.linalg.lstsq(columns, reduced.residual, rcond=1e-14)[0]
    log_bayes_factor = reduced.compute_log_bayes_factor(residual @ residual, columns.shape[1])
    return log_bayes_factor + log_prior[model.sum()], residual
