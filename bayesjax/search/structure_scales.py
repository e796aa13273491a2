"""The detection of log scale parameters: coordinates in which the curvature of others grows exponentially."""

import jax.numpy as jnp
import numpy as np

from bayesjax.search.structure_gradients import GradientEvaluator

_NEAR_SHIFTS, _FAR_SHIFTS = (0.0, -5.0, 5.0), (-10.0, 10.0)
# An effect raises the curvature of its own scale only as a square, so by a factor of 4.
_MIN_CURVATURE_RATIO = 30
_MAX_SMALL_CLASS_SIZE, _MAX_TESTED_CLASS_SIZE = 8, 256


def find_scales(
    rng: np.random.Generator, evaluator: GradientEvaluator, parameter_indices: np.ndarray, degrees: np.ndarray
) -> np.ndarray:
    """Return masks of the scales of the prior and of the posterior, of shape ``(2, dim)``.

    Coordinates of one parameter with similar `degrees` form a class. Three of them represent a large class
    unless they disagree, so the number of gradients does not grow with the number of effects.
    """
    dim, offsets = len(degrees), evaluator.draw_offsets(rng) / 100
    labels = parameter_indices * 64 + np.log2(np.maximum(degrees, 1)).astype(int) // 2
    is_tested, sampled_classes = degrees > 0, []
    for label in np.unique(labels[is_tested]):
        members = np.flatnonzero(is_tested & (labels == label))
        is_global = 8 * degrees[members].max() >= dim
        if len(members) > (_MAX_TESTED_CLASS_SIZE if is_global else _MAX_SMALL_CLASS_SIZE):
            representatives = members[[0, len(members) // 2, -1]]
            is_tested[members] = np.isin(members, representatives)
            sampled_classes.append((members, representatives))

    masks = np.zeros((2, dim), bool)
    masks[:, is_tested] = _test_axes(evaluator, np.flatnonzero(is_tested), offsets)
    for members, representatives in sampled_classes:
        results = masks[:, representatives]
        if np.any(results != results[:, :1]) and len(members) <= _MAX_TESTED_CLASS_SIZE:
            masks[:, members] = _test_axes(evaluator, members, offsets)
        else:
            masks[:, members] |= results.all(1, keepdims=True)
    # The likelihood's curvature can hide a scale of the prior.
    masks[1] |= masks[0]
    return masks


def _test_axes(evaluator: GradientEvaluator, axes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    shifts, dim = np.array([*_NEAR_SHIFTS, *_FAR_SHIFTS])[:, None], len(offsets)
    # With this weight the prior's gradient is not lost in the rounding of the likelihood's.
    prior_weight = 2.0 ** (200 if jnp.result_type(float) == np.float64 else 40)
    parts = [np.zeros((2, 0), bool)]
    for chunk in evaluator.split_into_chunks(axes, 4 * len(shifts)):
        is_axis = (chunk[:, None] == np.arange(dim))[:, None]
        starts = evaluator.base + shifts * is_axis
        ends = np.stack([starts, starts + ~is_axis * offsets])
        points = ends.reshape(-1, dim)
        posterior, weighted = (
            evaluator.compute_scores(np.vstack([points, points]), np.repeat([1, prior_weight], len(points)))
            .gradients.astype(float)
            .reshape(2, *ends.shape)
        )
        is_prior_dominant = np.all(100 * np.abs(posterior) < np.abs(weighted), 0)
        gradients = np.stack([np.where(is_prior_dominant, weighted / prior_weight, 0), posterior])
        changes = np.where(is_axis, 0, (gradients[:, 1] - gradients[:, 0]) * evaluator.step)
        near, far = np.split(np.linalg.norm(changes, axis=-1), [len(_NEAR_SHIFTS)], -1)
        parts.append(np.fmax.reduce(far, -1) > _MIN_CURVATURE_RATIO * np.fmax.reduce(near, -1))
    return np.concatenate(parts, 1)
