"""Numerical tests of the structure of a log density: independence, identical and normal conditionals."""

from typing import NamedTuple

import numpy as np

from bayesjax.numerics.integration.integrand import Integrand

_FINGERPRINT_NODES = np.array([0.7, -0.4, 1.9, -2.3, 13.0, -11.0, 1e3, -1e3, 1e9, -1e9])
_MIN_DIM_TO_GROUP = 8
_MAX_PAIRWISE_DIM = 64
_MAX_HUB_COUNT = 16


def draw_test_points(
    integrand: Integrand, rng: np.random.Generator, base: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Draw points around `base` at several multiples of `scale`: 64 if they are cheap, and at least 4."""
    count = int(np.clip(2**19 / (integrand.dim * integrand.cost), 4, 64))
    multipliers = np.resize([1.0, 3.0, 1.5, 0.5], count)[:, None]
    return base + multipliers * scale * rng.normal(size=(count, integrand.dim))


class SliceGroups(NamedTuple):
    """Each coordinate's group, each group's representative, and each slice minus its representative's."""

    labels: np.ndarray
    representatives: np.ndarray
    offsets: np.ndarray


def group_identical_slices(integrand: Integrand, base: np.ndarray) -> SliceGroups:
    """Group the coordinates whose conditional densities at `base` are equal."""
    columns = np.arange(integrand.dim)
    if integrand.dim < _MIN_DIM_TO_GROUP:
        return SliceGroups(columns, columns, np.zeros(integrand.dim))
    values = integrand.evaluate_changes(base[None], np.array(0), (columns[:, None], _FINGERPRINT_NODES))
    # The nodes do not locate a truncation point, and a huge value hides the differences in its rounding.
    is_comparable = ~np.any(values == -np.inf, 1) & (np.abs(values[:, 0]) < 1e7)
    fingerprints = np.nan_to_num(values - values[:, :1], nan=1.0, posinf=1.0)
    magnitudes = np.abs(values) + np.abs(values[:, :1])
    order = np.argsort(fingerprints[:, 2], kind="stable")
    is_first = np.ones(integrand.dim, bool)
    is_first[1:] = integrand.is_different(
        fingerprints[order[1:]], fingerprints[order[:-1]], magnitudes[order[1:]]
    ).any(1)
    is_first[1:] |= ~is_comparable[order[1:]] | ~is_comparable[order[:-1]]
    labels, representatives = (np.cumsum(is_first) - 1)[np.argsort(order)], order[is_first]
    offsets = np.where(is_comparable, values[:, 0] - values[representatives[labels], 0], 0)
    return SliceGroups(labels, representatives, offsets)


def find_dependent(
    integrand: Integrand, base: np.ndarray, points: np.ndarray, labels: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask of the coordinates whose group in `labels` interacts with another group.

    A group is independent if moving it from `base` to a test point changes the log density by the same
    amount whether the other groups are at `base` or at that point.
    """
    labels = np.arange(integrand.dim) if labels is None else labels
    group_count, base_value = labels.max() + 1, integrand(base)

    def evaluate_swaps(targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
        rows, groups = np.divmod(np.arange(len(points) * group_count), group_count)

        def build_points(chunk: slice) -> np.ndarray:
            return np.where(labels == groups[chunk, None], sources[rows[chunk]], targets[rows[chunk]])

        return integrand.evaluate_chunks(len(rows), build_points).reshape(len(points), group_count)

    bases = np.broadcast_to(base, points.shape)
    moved = evaluate_swaps(bases, points)
    is_truncated = np.any(moved == -np.inf, 0)
    # One group outside its support hides all interactions, so three points in four are kept inside.
    is_reset = ~np.isfinite(moved) & (np.arange(len(points)) % 4 != 2)[:, None]
    points, moved = np.where(is_reset[:, labels], base, points), np.where(is_reset, base_value, moved)
    joint, reverted = integrand(points)[:, None], evaluate_swaps(points, bases)

    magnitude = np.abs(moved) + np.abs(base_value) + np.abs(joint) + np.abs(reverted)
    is_dependent = integrand.is_different(moved - base_value, joint - reverted, magnitude).any(0)
    has_joint_constraint = np.any((joint == -np.inf)[:, 0] & np.isfinite(moved).all(1)) or np.any(
        np.isfinite(joint) & ((moved == -np.inf) | (reverted == -np.inf))
    )
    if has_joint_constraint:
        is_dependent |= is_truncated
        if is_dependent.sum() < 2:
            is_dependent[:] = True
    return is_dependent[labels]


def build_interaction_graph(integrand: Integrand, base: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the adjacency matrix of the pairs of coordinates with a nonzero mixed difference at `base`."""
    columns, base_value = np.arange(integrand.dim), integrand(base)
    adjacency = np.zeros((integrand.dim, integrand.dim), bool)
    # A piecewise linear density interacts only where a step crosses a kink, so try several steps.
    targets, row = points[: int(np.clip(2**20 / (integrand.dim**2 * integrand.cost), 1, 16))], np.array(0)
    moved = integrand.evaluate_changes(base[None], row, (columns, targets))

    def test_pairs(first: np.ndarray, second: np.ndarray) -> None:
        first, second = (side.ravel() for side in np.broadcast_arrays(first, second))
        changes = (first, targets[:, first]), (second, targets[:, second])
        both, separate = (
            integrand.evaluate_changes(base[None], row, *changes),
            moved[:, first] + moved[:, second],
        )
        is_edge = integrand.is_different(both + base_value, separate, np.abs(both) + np.abs(separate)).any(0)
        adjacency[first, second] = adjacency[second, first] = is_edge & (first != second)

    # In a large hierarchy, removing the hyperparameters leaves no pairs to test.
    remaining = columns
    while len(remaining) > _MAX_PAIRWISE_DIM:
        sample = remaining[[len(remaining) // 2, -1]]
        test_pairs(sample[:, None], remaining)
        common = remaining[adjacency[sample][:, remaining].all(0)]
        if not 0 < len(common) <= _MAX_HUB_COUNT:
            break
        test_pairs(common[:, None], remaining)
        remaining = np.setdiff1d(remaining, common)
        remaining = remaining[
            find_dependent(integrand.restrict(base, remaining), base[remaining], points[:, remaining])
        ]
    integrand.budget.require(len(remaining) ** 2 * integrand.cost)
    test_pairs(*(remaining[side] for side in np.triu_indices(len(remaining), 1)))
    return adjacency


def label_components(adjacency: np.ndarray) -> np.ndarray:
    """Return the index of each vertex's connected component."""
    labels = np.full(len(adjacency), -1)
    while (unlabeled := np.flatnonzero(labels < 0)).size:
        frontier, label = unlabeled[:1], labels.max() + 1
        while frontier.size:
            labels[frontier] = label
            frontier = np.flatnonzero(adjacency[frontier].any(0) & (labels < 0))
    return labels


def is_quadratic(integrand: Integrand, values: np.ndarray) -> np.ndarray:
    """Test whether four equally spaced log densities, on the last axis, have a third difference of zero."""
    has_third_difference = integrand.is_different(
        values @ [-1, 3, -3, 1], np.zeros(()), 10 * np.abs(values).sum(-1)
    )
    is_truncated = np.any(values == -np.inf, -1) & np.any(values > -np.inf, -1)
    return ~has_third_difference & ~is_truncated
