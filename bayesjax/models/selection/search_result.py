"""The posterior over subsets of candidates, as the enumeration and the samplers return it."""

from typing import NamedTuple

import numpy as np

from bayesjax.core.status import Status
from bayesjax.models.chain_convergence import PooledEstimate

MAX_LISTED_COUNT = 2**16
MAX_CHAIN_DRAW_COUNT = 8192


class SearchResult(NamedTuple):
    """A posterior over models. A model is a row of booleans, one for each candidate.

    Attributes:
        coefficients: The model-averaged coefficients, in the coordinates of the method.
        models: The most probable models, or the distinct sampled ones; `weights` are their probabilities.
        sampled_models: Posterior draws.
        max_width: The limit on a model's size on which the posterior is conditional.
    """

    inclusion: np.ndarray
    stderr: np.ndarray
    size_probability: np.ndarray
    coefficients: np.ndarray
    models: np.ndarray
    weights: np.ndarray
    sampled_models: np.ndarray
    max_width: int
    status: Status

    @staticmethod
    def from_chains(estimate: PooledEstimate, active: np.ndarray, max_width: int) -> SearchResult:
        """Summarise chains that record `size_sums` and `coefficient_sums`.

        Each row of `active` has the candidates of one draw, padded with the number of candidates.
        """
        candidate_count = len(estimate.mean)
        total_weight = sum(iteration.total_weights.sum() for iteration in estimate.iterations)
        size_sums = np.pad(estimate.sum_records(lambda record: record.size_sums), (0, candidate_count))
        padded_models = np.zeros((len(active), candidate_count + 1), bool)
        np.put_along_axis(padded_models, active, True, axis=1)
        models = padded_models[:, :candidate_count]
        packed = np.ascontiguousarray(np.packbits(models, axis=1))
        _, indices, counts = np.unique(
            packed.view(f"V{packed.shape[1]}"), return_index=True, return_counts=True
        )
        return SearchResult(
            inclusion=np.clip(estimate.mean, 0, 1),
            stderr=estimate.stderr,
            size_probability=size_sums[: candidate_count + 1] / total_weight,
            coefficients=estimate.sum_records(lambda record: record.coefficient_sums) / total_weight,
            models=models[indices],
            weights=counts / len(models),
            sampled_models=models,
            max_width=max_width,
            status=estimate.status,
        )

    def rank_models(self) -> np.ndarray:
        """Return the indices of at most `MAX_LISTED_COUNT` of `models`, most probable first."""
        return np.argsort(-self.weights, kind="stable")[:MAX_LISTED_COUNT]
