"""The gradients from which a model's structure is detected."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.core.model import Model
from bayesjax.core.prior_scan import PriorScan
from bayesjax.search.mode_search import choose_search_sizes
from bayesjax.search.weighted_prior import Scores, compute_scores

# Up to this dimension the mode search evaluates gradients with `compute_scores`.
_MAX_SHARED_DIM = 64
_LARGE_BLOCK_SIZE = 8
_CHUNK_ELEMENTS = 2**20


class GradientEvaluator:
    """Evaluates gradients around a generic point, outside a trace, and counts the calls of the likelihood.

    Attributes:
        model: The model.
        step: A short distance along each axis.
        base: The generic point.
        evaluations: Calls of the user's likelihood so far.
    """

    def __init__(self, rng: np.random.Generator, model: Model, prior_scan: PriorScan) -> None:
        self.model, self.evaluations = model, 0
        self.step = np.minimum(np.asarray(prior_scan.scale, float), 1) / 8
        self.base = np.asarray(prior_scan.centre, float) + self.draw_offsets(rng)
        self._offsets, self._block_size = 2 * self.draw_offsets(rng), _choose_block_size(model)
        self._base_scores: Scores | None = None

    def draw_offsets(self, rng: np.random.Generator) -> np.ndarray:
        """Draw a displacement of about `step` along every axis."""
        return self.step * rng.choice([-1, 1], len(self.step)) * rng.uniform(0.5, 1.5, len(self.step))

    def compute_scores(self, points: np.ndarray, prior_weights: np.ndarray | None = None) -> Scores:
        """Return the values and gradients at the rows of `points`."""
        scores = compute_scores(self.model, points, self._block_size, prior_weights)
        self.evaluations += int(scores.evaluations)
        return scores

    def compute_values(self, points: np.ndarray) -> np.ndarray:
        """Return the log densities at the rows of `points`."""
        if self.model.differentiable:
            return np.asarray(self.compute_scores(points).values)
        self.evaluations += len(points)
        return np.asarray(jax.jit(Model.log_densities)(self.model, points))

    def split_into_chunks(self, items: np.ndarray, points_per_item: int = 1) -> Iterator[np.ndarray]:
        """Yield slices of `items` whose points take bounded memory, and fill whole blocks."""
        block_count = max(1, _CHUNK_ELEMENTS // (self.model.dim * points_per_item * self._block_size))
        size = block_count * self._block_size
        return (items[start : start + size] for start in range(0, len(items), size))

    def run_group_tests(self, indices: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """For each mask over `indices`, move those coordinates and mark the derivatives that change."""
        needs_base = self._base_scores is None
        # The unmoved point shares a block with the first tests.
        masks = np.vstack([np.zeros((int(needs_base), len(indices)), bool), masks])
        parts = []
        for chunk in self.split_into_chunks(masks):
            is_moved = np.zeros((len(chunk), self.model.dim), bool)
            is_moved[:, indices] = chunk
            scores = self.compute_scores(self.base + is_moved * self._offsets)
            self._base_scores = self._base_scores or Scores(scores.values[0], scores.gradients[0], 0)
            differences = np.abs(scores.gradients - self._base_scores.gradients)
            # NaN counts as a change.
            parts.append(~(differences <= self._bound_rounding_error(self._base_scores))[:, indices])
        return np.concatenate(parts)[int(needs_base) :]

    def _bound_rounding_error(self, scores: Scores) -> np.ndarray:
        eps = float(jnp.finfo(scores.gradients.dtype).eps)
        error = 64 * eps * np.abs(scores.gradients)
        if self.model.gradient_call_count == 1:
            return error
        # A central difference divides the rounding error of the value by a step of about eps^(1/3).
        return error + 256 * eps ** (2 / 3) * (1 + np.abs(scores.values)) / self.step


def _choose_block_size(model: Model) -> int:
    """Return the block size of the mode search, so that its compiled gradient is reused."""
    return _LARGE_BLOCK_SIZE if model.dim > _MAX_SHARED_DIM else choose_search_sizes(model).block_size
