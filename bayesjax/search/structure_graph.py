"""The sparsity pattern of a Hessian, by group testing.

A test moves a set of coordinates, and reports each coordinate whose derivative changed. If the set is a small
random fraction of all, a negative result excludes many pairs at once. A row with d nonzeros needs
O(d log dim) tests, which all rows share. Symmetry then gives its column, so the rows of low degree are
removed first, and those of high degree are tested only against each other.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

type GroupTest = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps some coordinates, and masks of those to move, to masks of those whose derivative changed."""

# Up to here one test for each coordinate costs less than group testing.
_MAX_INDIVIDUAL_COUNT = 256
_MAX_MEDIAN_DEGREE = 64
_HUB_DEGREE_RATIO = 16
_GROUPS_PER_NEIGHBOR, _MIN_GROUP_COUNT = 6, 16
_DEGREE_REPLICATE_COUNT = 4
_MAX_PASS_COUNT = 12
_MAX_CONFIRMATION_COUNT = 24


class InteractionGraph(NamedTuple):
    """The pairs of coordinates with a nonzero mixed derivative."""

    edges: np.ndarray
    """Distinct pairs, the lower index first."""
    is_dense: np.ndarray
    """A mask of coordinates that all count as interacting. `edges` omits their pairs."""

    def compute_degrees(self) -> np.ndarray:
        """Return the number of neighbours of each coordinate."""
        degrees = np.bincount(self.edges.ravel(), minlength=len(self.is_dense))
        return degrees + self.is_dense * (self.is_dense.sum() - 1)

    def remove_coordinates(self, indices: np.ndarray) -> InteractionGraph:
        """Return the graph in which the coordinates `indices` have no neighbours."""
        is_kept = ~np.isin(np.arange(len(self.is_dense)), indices)
        return InteractionGraph(self.edges[is_kept[self.edges].all(1)], self.is_dense & is_kept)


def find_interactions(rng: np.random.Generator, run_tests: GroupTest, dim: int) -> InteractionGraph:
    """Return the graph. The coordinates that remain once no sparse rows are left count as dense."""
    remaining, parts = np.arange(dim), [np.zeros((0, 2), int)]
    for _ in range(_MAX_PASS_COUNT):
        if len(remaining) <= _MAX_INDIVIDUAL_COUNT:
            is_resolved = np.ones(len(remaining), bool)
            pairs = _test_individually(run_tests, remaining, is_resolved)
        elif (result := _resolve_rows(rng, run_tests, remaining)) is not None:
            pairs, is_resolved = result
        else:
            break
        parts.append(remaining[pairs])
        remaining = remaining[~is_resolved]
        if not len(remaining):
            break
    return InteractionGraph(get_distinct_pairs(np.concatenate(parts)), np.isin(np.arange(dim), remaining))


def get_distinct_pairs(pairs: np.ndarray) -> np.ndarray:
    """Return each unordered pair of different indices once, sorted."""
    pairs = np.sort(pairs[pairs[:, 0] != pairs[:, 1]], 1).astype(np.int64)
    return np.stack(np.divmod(np.unique(pairs[:, 0] << 32 | pairs[:, 1]), 1 << 32), 1)


def _resolve_rows(
    rng: np.random.Generator, run_tests: GroupTest, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the pairs of some rows, as offsets in `indices`, and a mask of those rows. None if dense."""
    degrees = _estimate_degrees(rng, run_tests, indices)
    median = np.median(degrees)
    # A hub adds to the degree of many rows, and one test gives all its pairs.
    is_hub = degrees > max(_HUB_DEGREE_RATIO * median, len(indices) / _HUB_DEGREE_RATIO)
    if 0 < is_hub.sum() <= _MAX_INDIVIDUAL_COUNT:
        return _test_individually(run_tests, indices, is_hub), is_hub
    if median > _MAX_MEDIAN_DEGREE:
        return None
    group_count = max(_MIN_GROUP_COUNT, int(_GROUPS_PER_NEIGHBOR * median))
    if group_count * np.log2(len(indices)) < len(indices):
        return _decode_sparse_rows(rng, run_tests, indices, group_count)
    is_tested = np.ones(len(indices), bool)
    return _test_individually(run_tests, indices, is_tested), is_tested


def _test_individually(run_tests: GroupTest, indices: np.ndarray, is_tested: np.ndarray) -> np.ndarray:
    tested, parts = np.flatnonzero(is_tested), []
    for start in range(0, len(tested), _MAX_INDIVIDUAL_COUNT):
        moved = tested[start : start + _MAX_INDIVIDUAL_COUNT]
        tests, rows = np.nonzero(run_tests(indices, moved[:, None] == np.arange(len(indices))))
        parts.append(np.stack([moved[tests], rows], 1))
    return np.concatenate(parts)


def _estimate_degrees(rng: np.random.Generator, run_tests: GroupTest, indices: np.ndarray) -> np.ndarray:
    """Estimate the nonzeros d of each row, to a factor of about 1.4.

    Of tests that move the fractions 1/2, 1/4, ... of the coordinates, log2(d) + 1/3 are positive on average.
    """
    fractions = np.repeat(0.5 ** np.arange(1, len(indices).bit_length() + 1), _DEGREE_REPLICATE_COUNT)
    has_changed = run_tests(indices, rng.random((len(fractions), len(indices))) < fractions[:, None])
    return 2 ** (has_changed.sum(0) / _DEGREE_REPLICATE_COUNT - 1 / 3)


def _decode_sparse_rows(
    rng: np.random.Generator, run_tests: GroupTest, indices: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Locate the nonzeros of all sparse rows by bisection, in memory proportional to their number.

    A row's candidates are intervals of ``2**shift`` columns. Each level halves them, assigns all intervals
    to `group_count` tests at random, and keeps the candidates whose test is positive.
    """
    columns, is_resolved = np.arange(len(indices)), np.ones(len(indices), bool)

    def test_intervals(groups: np.ndarray, shift: int) -> np.ndarray:
        return run_tests(indices, groups[columns >> shift] == np.arange(group_count)[:, None])

    def filter_candidates(pairs: np.ndarray, shift: int) -> np.ndarray:
        groups = rng.integers(group_count, size=(columns[-1] >> shift) + 1)
        pairs = pairs[pairs[:, 1] < len(groups)]
        return drop_dense_rows(pairs[test_intervals(groups, shift)[groups[pairs[:, 1]], pairs[:, 0]]])

    def drop_dense_rows(pairs: np.ndarray) -> np.ndarray:
        # With more positive tests, false candidates would multiply faster than they are excluded.
        is_resolved[np.bincount(pairs[:, 0], minlength=len(indices)) > group_count / 2.5] = False
        return pairs[is_resolved[pairs[:, 0]]]

    first_shift = int(columns[-1] // group_count).bit_length()
    pairs = drop_dense_rows(np.argwhere(test_intervals(np.arange(group_count), first_shift).T))
    for shift in reversed(range(first_shift)):
        pairs = filter_candidates(np.concatenate([pairs * [1, 2], pairs * [1, 2] + [0, 1]]), shift)

    # A false pair passes a further level with a probability below 1/3.
    unchanged_count = 0
    for _ in range(_MAX_CONFIRMATION_COUNT):
        previous_count, pairs = len(pairs), filter_candidates(pairs, 0)
        unchanged_count = unchanged_count + 1 if len(pairs) == previous_count else 0
        if unchanged_count == 4:
            break
    return pairs, is_resolved
