"""Label switching: a posterior with k! copies of each mode, folded onto one copy."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.density import Density
from bayesjax.core.model import Model
from bayesjax.core.structure import LabelSymmetry, ModelStructure
from bayesjax.core.supports import Support
from bayesjax.numerics import sobol
from bayesjax.numerics.compilation import quick_jit
from bayesjax.numerics.control import copy_to_host, get_array_module
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Boolean, NumericArray
from bayesjax.search.structure_gradients import GradientEvaluator


@frozen
class Folded(Density):
    """``k! p(x)`` where one labelled quantity is in increasing order and zero elsewhere: the same integral.

    Attributes:
        model: The model.
        symmetry: The permutations that may leave it invariant, if any.
        is_active: Whether they do. If not, this is the model's own density.
        pivot_index: The index of the labelled quantity that is ordered.
    """

    model: Model
    symmetry: LabelSymmetry | None
    is_active: Array
    pivot_index: Array

    @property
    def dim(self) -> int:
        return self.model.dim

    @property
    def footprint(self) -> int:
        return self.model.footprint

    def log_density(self, point: Array) -> Array:
        log_density = self.model.log_density(point)
        if self.symmetry is None:
            return log_density
        pivots = _get_labeled_values(self.model, self.symmetry, point)[:, self.pivot_index]
        folded = jnp.where(
            jnp.all(jnp.diff(pivots) >= 0), log_density + math.lgamma(len(pivots) + 1), -jnp.inf
        )
        return jnp.where(self.is_active, folded, log_density)

    def fold(self, points: NumericArray) -> Array:
        """Relabel `points` so that the pivot increases."""
        if self.symmetry is None:
            return jnp.asarray(points)
        values = jax.vmap(_get_labeled_values, (None, None, 0))(self.model, self.symmetry, points)
        return self._sort_labels(points, values[:, :, self.pivot_index])

    def unfold(self, key: Array, points: NumericArray) -> Array:
        """Relabel `points` at random."""
        if self.symmetry is None:
            return jnp.asarray(points)
        sort_keys = sobol.uniform(key, 1, self.symmetry.label_count, num_replicates=len(points))[:, 0]
        return self._sort_labels(points, sort_keys)

    def _sort_labels(self, points: NumericArray, sort_keys: Array) -> Array:
        assert self.symmetry is not None
        permute = jax.vmap(_permute_labels, (None, None, 0, 0))
        permuted = permute(self.model, self.symmetry, points, jnp.argsort(sort_keys, 1))
        return jnp.where(self.is_active & jnp.all(jnp.isfinite(permuted), 1, keepdims=True), permuted, points)


def detect_symmetries(rng: np.random.Generator, evaluator: GradientEvaluator) -> tuple[LabelSymmetry, ...]:
    """Return the candidate symmetries that do not change the density at two generic points."""
    model, candidates = evaluator.model, _list_candidates(evaluator.model)
    if not candidates:
        return ()
    # The density of a badly scaled model overflows at the first point.
    offsets = evaluator.draw_offsets(rng)
    points = [evaluator.base + 4 * offsets, offsets / 1000]
    pairs = [_compute_images(model, candidate, point) for candidate in candidates for point in points]
    images, log_jacobians = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    values = (evaluator.compute_values(images) - log_jacobians).reshape(len(candidates), len(points), -1)
    # A point with no finite image refutes nothing. `fold_labels` tests again at posterior points.
    is_kept = _is_invariant(values).all(2) | ~np.isfinite(values).any(2)
    return tuple(candidates[index] for index in np.flatnonzero(is_kept.all(1)))


def fold_labels(
    model: Model, structure: ModelStructure, points: NumericArray, is_multimodal: Boolean | bool
) -> tuple[Folded, int]:
    """Verify a symmetry at some posterior `points`, and order by the quantity that separates them best.

    Also return the calls of the user's likelihood.
    """
    points = jnp.asarray(points)
    symmetries = structure.symmetries or (() if structure.is_complete else _list_candidates(model))
    if not symmetries:
        return Folded(model, None, jnp.array(False), jnp.array(0)), 0

    symmetry, sample = symmetries[0], points[:: len(points) // 4]
    images, log_jacobians = jax.vmap(_apply_generators, (None, None, 0))(model, symmetry, sample)
    values = jax.vmap(jax.vmap(model.log_density))(images) - log_jacobians
    # A support that does not contain the permuted values fails to return to the same point.
    swap = _build_generators(symmetry.label_count)[1]
    restored = jax.vmap(_permute_labels, (None, None, 0, None))(model, symmetry, images[:, 1], swap)
    tolerance = 10 * jnp.sqrt(jnp.finfo(points.dtype).eps)
    is_symmetric = _is_invariant(values).all() & jnp.allclose(restored, sample, tolerance, tolerance)

    subset = points[:: max(1, len(points) // 256)]
    labeled_values = jax.vmap(_get_labeled_values, (None, None, 0))(model, symmetry, subset)
    gaps = jnp.diff(jnp.sort(labeled_values, 1), axis=1)
    separation = jnp.sum(jnp.log(jnp.mean(gaps, 0) / jnp.std(gaps, 0)), 0)
    pivot_index = jnp.argmax(jnp.nan_to_num(separation, nan=-jnp.inf))
    return Folded(model, symmetry, is_symmetric & is_multimodal, pivot_index), values.size


def _list_candidates(model: Model) -> tuple[LabelSymmetry, ...]:
    """Return a symmetry for each size that may count components: a simplex's, then the commonest first."""
    supports = [support for support in model.params.values() if support.shape]
    simplex_sizes = [support.shape[-1] for support in supports if _is_simplex(support)]
    leading_sizes = [support.shape[0] for support in supports]
    counts = [
        size
        for sizes in (simplex_sizes, leading_sizes)
        for size, _ in collections.Counter(sizes).most_common()
    ]
    candidates = []
    for count in dict.fromkeys(counts):
        axes = tuple(
            (name, axis)
            for name, support in model.params.items()
            if count in support.shape
            and (_is_batch_axis(support, axis := support.shape.index(count)) or _is_simplex(support))
        )
        if axes and count > 1:
            candidates.append(LabelSymmetry(count, axes))
    return tuple(candidates)


def _is_simplex(support: Support) -> bool:
    return support.free_shape == (*support.shape[:-1], support.shape[-1] - 1)


def _is_batch_axis(support: Support, axis: int) -> bool:
    """Whether the unconstrained form of a parameter has `axis` too."""
    return support.free_shape[: axis + 1] == support.shape[: axis + 1]


def _is_invariant(values: NumericArray) -> NumericArray:
    """Compare log densities with the first on the last axis."""
    tolerance = math.sqrt(jnp.finfo(jnp.result_type(float)).eps)
    xp, first = get_array_module(), values[..., :1]
    return xp.abs(values - first) < tolerance * (1 + 0.01 * xp.abs(first))


def _build_generators(label_count: int) -> np.ndarray:
    """Return the identity, a swap and a cycle, which generate every permutation."""
    identity = np.arange(label_count)
    return np.array([identity, [1, 0, *identity[2:]], np.roll(identity, 1)])


def _compute_images(
    model: Model, symmetry: LabelSymmetry, point: np.ndarray
) -> tuple[NumericArray, NumericArray]:
    """Like `_apply_generators` up to a constant in the log Jacobian. It compiles only for a simplex."""
    if not all(_is_batch_axis(model.params[name], axis) for name, axis in symmetry.axes):
        return copy_to_host(_apply_generators(model, symmetry, point))
    orders = _build_generators(symmetry.label_count)
    images = np.tile(point, (len(orders), 1))
    for name, axis in symmetry.axes:
        values = point[model.slices[name]].reshape(model.params[name].free_shape)
        images[:, model.slices[name]] = [np.take(values, order, axis).ravel() for order in orders]
    return images, np.zeros(len(orders))


@quick_jit
def _apply_generators(model: Model, symmetry: LabelSymmetry, point: NumericArray) -> tuple[Array, Array]:
    """Return the image of `point` under each generator, and the log Jacobian of the supports there."""
    orders = _build_generators(symmetry.label_count)
    images = jax.vmap(_permute_labels, (None, None, None, 0))(model, symmetry, point, orders)
    return images, jax.vmap(model.constrain_with_jacobian)(images)[1]


def _get_labeled_values(model: Model, symmetry: LabelSymmetry, point: NumericArray) -> Array:
    """Return every labelled quantity, of shape ``(label, quantity)``."""
    params, count = model.constrain(jnp.asarray(point)), symmetry.label_count
    return jnp.hstack(
        [jnp.moveaxis(params[name], axis, 0).reshape(count, -1) for name, axis in symmetry.axes]
    )


def _permute_labels(model: Model, symmetry: LabelSymmetry, point: NumericArray, order: NumericArray) -> Array:
    params = model.constrain(jnp.asarray(point))
    return model.unconstrain(
        params | {name: jnp.take(params[name], order, axis) for name, axis in symmetry.axes}
    )
