"""The prior and the result of samplers over a model size k: a number of components or of change points."""

import numpy as np
from jax import Array

from bayesjax.comparison.averaging import make_generator, select_spaced_indices
from bayesjax.comparison.jumps import Jumps
from bayesjax.core.draws import Draws
from bayesjax.core.inputs import as_floats
from bayesjax.core.labeled_inputs import UserInput, align_axis
from bayesjax.models.chain_convergence import PooledEstimate
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import PyTree

_MAX_DRAWS_PER_CHAIN = 256


@frozen
class SizePosterior(Jumps):
    """`Jumps` between models that differ in a size k, so that their draws can be padded to one shape."""

    def sample(self, key: Array, num_draws: int) -> Draws:
        """Model-averaged draws, padded to the largest k; "k" holds the size of each."""
        rows = np.unravel_index(
            select_spaced_indices(make_generator(key), self.index.size, num_draws), self.index.shape
        )
        return Draws({name: value[rows][None] for name, value in self.states.items()}, status=self.status)


def compute_log_prior(k_prior: UserInput, default_log_weights: np.ndarray, min_size: int) -> np.ndarray:
    """Return the log prior probability of each size from `min_size`, from `k_prior` unless it is None."""
    if k_prior is None:
        return default_log_weights - np.logaddexp.reduce(default_log_weights)
    sizes = range(min_size, min_size + len(default_log_weights))
    weights = as_floats(align_axis(k_prior, 0, sizes, "k_prior", "the range of k"), "k_prior", ndim=1)
    if len(weights) != len(sizes) or not np.all((weights > 0) & (weights < np.inf)):
        raise ValueError(
            f"k_prior needs a positive weight for each k from {min_size} to {sizes[-1]}; got {weights}"
        )
    return np.log(weights / weights.sum())


def thin_draws(draws: np.ndarray) -> np.ndarray:
    """Return at most `_MAX_DRAWS_PER_CHAIN` evenly spaced `draws`, of shape ``(chain, draw, ...)``."""
    return draws[:, :: -(-draws.shape[1] // _MAX_DRAWS_PER_CHAIN)]


def build_jumps_fields(
    estimate: PooledEstimate, log_prior: np.ndarray, min_size: int, draw_sizes: np.ndarray
) -> dict[str, PyTree]:
    """Return the fields of `Jumps` that do not depend on the model. Each record has `switch_counts`."""
    is_visited = estimate.mean > 0
    relative_means = estimate.chain_means / np.where(is_visited, estimate.mean, 1)
    log_posterior = np.log(estimate.mean, out=np.full(len(log_prior), -np.inf), where=is_visited)
    return {
        "names": tuple(range(min_size, min_size + len(log_prior))),
        "log_prior": log_prior,
        "raw_log_evidence": log_posterior - log_prior,
        "covariance": np.atleast_2d(np.cov(relative_means.T)) / len(relative_means),
        "switches": estimate.sum_records(lambda record: record.switch_counts),
        "index": draw_sizes - min_size,
        "status": estimate.status,
    }
