"""A fixed-size summary of what a model observes, with which `compare` rejects results on different data."""

import itertools
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Boolean, NumericArray

_PROJECTION_COUNT = 3
_MAX_COVARIATE_COUNT = 16
_MAX_REFERENCE_COUNT = 4
_MAX_SUMMARIZED_DATA_SETS = 32
# About 8 float32 ulps, relative to the norm of the values.
_PROJECTION_RTOL = 1e-6
# With so few distinct values, unrelated responses often have equal counts of each.
_MAX_CLASS_COUNT = 4

type _Int32 = np.int32 | np.uint32 | NumericArray


@frozen
class Observations:
    """A summary of observed values, built by `summarize_observations`.

    Every field is a numeric leaf whose shape does not depend on the data. Results for different data
    therefore have one pytree structure: they stack, and share compiled code. A digest of 0 means absent.

    Attributes:
        count: The number of observed values, or -1 for a data set of a batch that was not summarised.
        discrete_count: The number that have a probability mass rather than a density, or -1 if unknown.
        distinct_count: The number of distinct values.
        norm: The Euclidean norm of the values.
        sorted_projections: Pseudorandom projections of the sorted values, divided by `norm`.
        ordered_projections: The same projections of the values in row order.
        name_digest: A digest of the response's name.
        index_digests: Digests of the multisets of row labels and of (label, value) pairs.
        covariate_digests: The same two digests for each covariate, and 1 if its values identify the rows.
    """

    count: _Int32
    discrete_count: _Int32
    distinct_count: _Int32
    norm: NumericArray
    sorted_projections: NumericArray
    ordered_projections: NumericArray
    name_digest: _Int32
    index_digests: NumericArray
    covariate_digests: NumericArray


class HasObservations(Protocol):
    """A model or a result."""

    @property
    def observations(self) -> Observations | None: ...


def summarize_observations(
    values: ArrayLike,
    is_discrete: ArrayLike | None,
    *,
    covariates: Iterable[ArrayLike] = (),
    index: Sequence[Hashable] | np.ndarray | None = None,
    name: str | None = None,
) -> Observations:
    """Summarise observed values. Their shape, dtype and row order do not affect a comparison.

    The keyword arguments identify the rows, which distinguishes two responses that have the same multiset of
    values from one data set in two row orders.

    Args:
        values: All observed values.
        is_discrete: Whether the likelihood is a probability mass, as one boolean or one for each value (True
            at a censored value); None if unknown.
        covariates: Vectors or matrices with one row for each value, such as the design matrix or the columns
            of the frame. Those that are not numeric or have another length are ignored.
        index: The row labels, if the values come from a frame.
        name: The response's column name, if the values come from a frame.
    """
    discrete_count = -1 if is_discrete is None else np.broadcast_to(is_discrete, np.shape(values)).sum()
    values = np.nan_to_num(np.asarray(values, float).ravel(), posinf=1e30, neginf=-1e30)
    sorted_values, value_hashes = np.sort(values), _hash_elements(values)
    norm = np.hypot.reduce(values, initial=0.0)
    weights = np.random.default_rng(0).uniform(-1, 1, (_PROJECTION_COUNT, values.size)) / (norm or 1.0)

    covariate_digests = np.zeros((_MAX_COVARIATE_COUNT, 3), np.uint32)
    column_hashes = (
        hashes
        for hashes in map(_hash_elements, _iterate_columns(covariates, values.size))
        if (hashes != hashes[:1]).any() and (hashes != value_hashes).any()
    )
    for row, hashes in zip(covariate_digests, column_hashes, strict=False):
        row[:] = *_compute_digests(hashes, value_hashes), 2 * _count_distinct(np.sort(hashes)) > values.size
    has_index = index is not None and len(index) == values.size
    return Observations(
        np.int32(values.size),
        np.int32(discrete_count),
        np.int32(_count_distinct(sorted_values)),
        norm,
        weights @ sorted_values,
        weights @ values,
        np.uint32(0 if name is None else zlib.crc32(name.encode())),
        np.array(_compute_digests(_hash_elements(index), value_hashes) if has_index else (0, 0), np.uint32),
        covariate_digests,
    )


def summarize_batch(summarize: Callable[[int], Observations | None], count: int) -> Observations | None:
    """Summarise a batch of `count` data sets, given ``index -> observations`` for one.

    Only 32 evenly spaced data sets are read, and their covariates are dropped, so the cost stays small.
    """
    indices = np.unique(np.linspace(0, count - 1, min(count, _MAX_SUMMARIZED_DATA_SETS)).astype(int))
    summaries = [summarize(int(index)) for index in indices]
    if not summaries or any(summary is None for summary in summaries):
        return None
    fields = vars(jax.tree.map(lambda *leaves: np.stack(leaves), *summaries))
    fields["covariate_digests"] = fields["covariate_digests"][:, :0]
    batch = {
        name: np.full((count, *leaf.shape[1:]), -1 if name == "count" else 0, leaf.dtype)
        for name, leaf in fields.items()
    }
    for name, leaf in fields.items():
        batch[name][indices] = leaf
    return Observations(**batch)


def check_same_observations[Name](candidates: Mapping[Name, HasObservations]) -> None:
    """Raise ValueError if two models or results, given by name, are known to have different observations."""
    summaries = {name: candidate.observations for name, candidate in candidates.items()}
    concrete_summaries = {
        name: value for name, value in summaries.items() if value is not None and is_concrete(value)
    }
    items = list(concrete_summaries.items())
    # Rows are identified by what a pair has in common, so there are several references.
    pairs = (
        (first, second)
        for index, first in enumerate(items[:_MAX_REFERENCE_COUNT])
        for second in items[index + 1 :]
    )
    for (first_name, first), (second_name, second) in pairs:
        if difference := find_difference(first, second):
            raise ValueError(
                f"{first_name!r} and {second_name!r} describe different observations, so their evidences "
                f"cannot be compared: {difference}."
            )


def detect_different_observations(summaries: Iterable[Observations | None]) -> Boolean:
    """Traceable: whether any two summaries differ in their count, values or measure, for each data set."""
    is_different: Boolean = np.False_
    for first, second in itertools.pairwise(item for item in summaries if item is not None):
        is_known = (first.count >= 0) & (second.count >= 0)
        differences = _have_different_values(first, second) | _have_different_measures(first, second)
        is_different = is_different | (is_known & ((first.count != second.count) | differences))
    return is_different


def find_difference(first: Observations, second: Observations) -> str | None:
    """Describe how two summaries differ, or return None if they can be of the same observations."""
    first, second = jax.tree.map(np.asarray, (first, second))
    is_known = (first.count >= 0) & (second.count >= 0)
    for batch_index in np.argwhere(is_known):
        pair = (_select_data_set(summary, is_known.shape, tuple(batch_index)) for summary in (first, second))
        if difference := _find_data_set_difference(*pair):
            return (
                f"in data set {', '.join(map(str, batch_index))}, {difference}"
                if batch_index.size
                else difference
            )
    return None


def _select_data_set(
    batch: Observations, shape: tuple[int, ...], batch_index: tuple[int, ...]
) -> Observations:
    return jax.tree.map(
        lambda leaf: np.broadcast_to(leaf, shape + leaf.shape[batch.count.ndim :])[batch_index], batch
    )


def _find_data_set_difference(first: Observations, second: Observations) -> str | None:
    if first.count != second.count:
        return f"they have {first.count} and {second.count} observed values. Use the same rows in each"
    if _have_different_values(first, second):
        return (
            f"their {first.count} observed values differ. Use the same rows and the same response, on the "
            "same scale, in each"
        )
    if _have_different_measures(first, second):
        return (
            f"they give a probability mass to {first.discrete_count} and to {second.discrete_count} of the "
            f"{first.count} values, and a density to the rest. The ratio of a density to a probability mass "
            "depends on the unit of measurement"
        )
    if _have_different_rows(first, second):
        return (
            "the same values occur in each, but in different rows according to the index or the covariates. "
            "Use the same rows and the same response in each"
        )
    return None


def _have_different_values(first: Observations, second: Observations) -> Boolean:
    has_same_norm = cast(NumericArray, abs(first.norm - second.norm)) <= _PROJECTION_RTOL * second.norm
    return ~(has_same_norm & _are_projections_close(first.sorted_projections, second.sorted_projections))


def _have_different_measures(first: Observations, second: Observations) -> Boolean:
    is_known = (first.discrete_count >= 0) & (second.discrete_count >= 0)
    return is_known & (first.discrete_count != second.discrete_count)


def _have_different_rows(first: Observations, second: Observations) -> bool:
    """Whether two responses with the same multiset of values assign them to different rows."""
    has_indices = first.index_digests[0] and second.index_digests[0]
    if has_indices and (first.index_digests == second.index_digests).all():
        return False
    # Covariates are matched by content, because their names differ between front ends.
    columns, other_columns = (
        summary.covariate_digests[summary.covariate_digests[:, 0] > 0] for summary in (first, second)
    )
    matches = columns[:, None, :2] == other_columns[:, :2]
    is_shared, has_same_pairs = matches[..., 0].any(1), matches.all(2).any(1)
    if columns[has_same_pairs, 2].any():
        return False
    has_same_order = _are_projections_close(first.ordered_projections, second.ordered_projections)
    has_few_classes = first.distinct_count <= _MAX_CLASS_COUNT
    if has_few_classes and not has_same_order and 0 != first.name_digest != second.name_digest != 0:
        return True
    if is_shared.any() and has_same_pairs[is_shared].all():
        return False
    if has_few_classes and has_indices and first.index_digests[0] != second.index_digests[0]:
        return True
    has_covariates = len(columns) > 0 and len(other_columns) > 0
    return not has_same_order and bool(is_shared.any() or (has_few_classes and has_covariates))


def _are_projections_close(first: NumericArray, second: NumericArray) -> Boolean:
    return cast(NumericArray, abs(first - second)).max(-1) <= _PROJECTION_RTOL


def _iterate_columns(covariates: Iterable[ArrayLike], row_count: int) -> Iterator[np.ndarray]:
    for array in map(np.asarray, covariates):
        if array.dtype.kind in "biuf" and array.ndim in (1, 2) and len(array) == row_count:
            yield from np.atleast_2d(array.T)


def _count_distinct(sorted_values: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(sorted_values))) + 1


def _hash_elements(array: ArrayLike | Sequence[Hashable] | None) -> np.ndarray:
    """A uint64 hash of each element. Numbers are rounded to float32, so that their dtype has no effect."""
    array = np.asarray(array)
    if array.dtype.kind in "biuf" and array.ndim == 1:
        with np.errstate(over="ignore"):
            bits = (array.astype(np.float32) + np.float32(0)).view(np.uint32)  # Adding 0 turns -0 into 0.
    else:
        bits = np.array([zlib.crc32(str(label).encode()) for label in array.tolist()])
    return _mix_bits(bits.astype(np.uint64))


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    """One step of SplitMix64 (Steele, Lea and Flood 2014)."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def _compute_digests(column_hashes: np.ndarray, value_hashes: np.ndarray) -> tuple[int, int]:
    """Nonzero digests of a column and of its pairs with the observed values, invariant to row order."""
    pair_hashes = _mix_bits(_mix_bits(column_hashes) + value_hashes)
    return int(column_hashes.sum()) >> 32 | 1, int(pair_hashes.sum()) >> 32 | 1
