"""The posterior expected loss of choosing a subset, when the subsets are too many to sum over."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesjax.models.selection.search_result import SearchResult

# Each of these limits bounds the number of calls of the user's loss function.
_MAX_CHOICE_COUNT = 100
_MAX_EXACT_COUNT = 4096
_MAX_CALIBRATED_COUNT = 256
_MAX_SEARCH_CHOICE_COUNT = 400


class _Choice(NamedTuple):
    model: np.ndarray
    risk: float


def build_weighted_models(search: SearchResult, is_enumerated: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return models, as rows of booleans, and weights that turn a posterior mean into a sum.

    An enumeration that lists all the mass is used as it is. Otherwise its most probable models keep their
    exact weights, and posterior draws represent the rest. The draws' weights are calibrated by regression to
    give the known inclusion probabilities, so a loss that is a sum over columns has no further error.
    """
    order = search.rank_models()
    if is_enumerated and search.weights[order].sum() > 1 - 1e-9:
        return search.models[order], search.weights[order]
    order = order[: _MAX_EXACT_COUNT if is_enumerated else 0]
    exact_models, exact_weights = search.models[order], search.weights[order]
    listed = {model.tobytes() for model in exact_models}
    draws = search.sampled_models[[model.tobytes() not in listed for model in search.sampled_models]]
    if not len(draws):
        return exact_models, exact_weights / exact_weights.sum()

    draws, counts = np.unique(draws, axis=0, return_counts=True)
    remaining_mass, frequencies = 1 - exact_weights.sum(), counts / counts.sum()
    sample_mean = frequencies @ draws
    inclusion_error = search.inclusion - exact_weights @ exact_models - remaining_mass * sample_mean
    columns = np.argsort(np.abs(sample_mean - 0.5))[: min(_MAX_CALIBRATED_COUNT, len(draws))]
    centered = draws[:, columns] - sample_mean[columns]
    multipliers = np.linalg.lstsq(centered.T * frequencies @ centered, inclusion_error[columns], rcond=1e-10)[
        0
    ]
    weights = frequencies * (remaining_mass + centered @ multipliers)
    return np.vstack([exact_models, draws]), np.append(exact_weights, weights)


def search_choices(search: SearchResult, compute_risk: Callable[[np.ndarray], float]) -> list[_Choice]:
    """Return each model that was evaluated as the choice, with its expected loss.

    These are the most probable models, and those with every candidate above some inclusion probability, such
    as the median model. From the best, single candidates are flipped while the loss decreases.
    """
    evaluated: dict[bytes, _Choice] = {}

    def evaluate_choice(model: np.ndarray) -> float:
        if model.tobytes() not in evaluated:
            evaluated[model.tobytes()] = _Choice(model, compute_risk(model))
        return evaluated[model.tobytes()].risk

    for model in search.models[search.rank_models()[:_MAX_CHOICE_COUNT]]:
        evaluate_choice(model)
    ranked_candidates = np.argsort(-search.inclusion, kind="stable")[:_MAX_CHOICE_COUNT]
    for threshold in 0.5, *search.inclusion[ranked_candidates], -1.0:
        if (model := search.inclusion > threshold).sum() <= min(search.max_width, _MAX_CHOICE_COUNT):
            evaluate_choice(model)

    best, best_risk = min(evaluated.values(), key=lambda choice: choice.risk)
    has_improved = True
    while has_improved and len(evaluated) < _MAX_SEARCH_CHOICE_COUNT:
        has_improved = False
        for candidate in ranked_candidates:
            neighbor = best ^ (np.arange(len(best)) == candidate)
            if neighbor.sum() <= search.max_width and (risk := evaluate_choice(neighbor)) < best_risk:
                best, best_risk, has_improved = neighbor, risk, True
    return list(evaluated.values())
