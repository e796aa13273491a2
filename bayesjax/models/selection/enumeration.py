"""The exact posterior over all subsets, at a few operations per subset.

Subsets are the leaves of a binary tree with a level for each candidate. A node holds the triangular QR factor
of the remaining columns given the included ones, so the many deep nodes are small, and no cross-products
square the condition number. Summing from the leaves to the root is back-substitution for all subsets at once.
It is written in NumPy, which needs no compilation.
"""

from typing import NamedTuple

import numpy as np

from bayesjax.core.status import Status
from bayesjax.models.selection.g_prior import ReducedRegression
from bayesjax.models.selection.search_result import MAX_LISTED_COUNT, SearchResult

_LEVELS_PER_CHUNK = 15
_DRAW_COUNT = 4096


class _Nodes(NamedTuple):
    """One level of the tree, along the last axis. Bit j of a node's index is set if it has candidate j."""

    factor: np.ndarray
    """Of shape ``(row, column, version, node)``; see `_factorize_columns` for the versions."""
    size: np.ndarray
    width: np.ndarray
    """Infinite for collinear columns."""


class _Chunk(NamedTuple):
    """The sums over one subtree, with weights relative to its most probable model, and draws from it."""

    total_weight: float
    coefficient_sums: np.ndarray
    inclusion_sums: np.ndarray
    size_sums: np.ndarray
    sampled_codes: np.ndarray


def enumerate_models(
    generator: np.random.Generator, reduced: ReducedRegression, log_prior: np.ndarray, max_width: int
) -> tuple[SearchResult, float]:
    """Return the posterior, and the log Bayes factor of all models against the intercept-only model."""
    candidate_count = len(reduced.widths)
    prefix_length = max(candidate_count - _LEVELS_PER_CHUNK, 0)
    root = _Nodes(_factorize_columns(reduced)[..., None], np.zeros(1, int), np.zeros(1))
    subtrees, prefix_rows = _expand_levels(root, reduced.widths[:prefix_length])

    max_scores, chunks, prior_mass = np.empty(2**prefix_length), [], 0.0
    top_codes, top_scores, threshold = np.zeros(0, int), np.zeros(0), -np.inf
    for prefix in range(2**prefix_length):
        subtree = _Nodes(*(field[..., [prefix]] for field in subtrees))
        leaves, rows = _expand_levels(subtree, reduced.widths[prefix_length:])
        leaf_log_prior = np.where(leaves.width <= max_width, log_prior[leaves.size], -np.inf)
        scores = reduced.compute_log_bayes_factor(leaves.factor[0, 0, 0] ** 2, leaves.width) + leaf_log_prior
        max_scores[prefix] = max(scores.max(), np.finfo(float).min)
        weights = np.exp(scores - max_scores[prefix])
        prior_mass += np.exp(leaf_log_prior).sum()
        cumulative = np.cumsum(weights)
        sampled = np.searchsorted(cumulative, np.sort(1 - generator.random(_DRAW_COUNT)) * cumulative[-1])
        sums = _sum_levels(weights, np.zeros((0, len(weights))), rows)
        size_sums = np.bincount(leaves.size, weights, candidate_count + 1)
        chunks.append(_Chunk(*sums, size_sums, prefix + (sampled << prefix_length)))

        indices = np.flatnonzero(scores > threshold)
        top_codes = np.append(top_codes, prefix + (indices << prefix_length))
        top_scores = np.append(top_scores, scores[indices])
        if len(top_codes) > 2 * MAX_LISTED_COUNT:
            indices = np.argpartition(-top_scores, MAX_LISTED_COUNT)[:MAX_LISTED_COUNT]
            top_codes, top_scores = top_codes[indices], top_scores[indices]
            threshold = top_scores.min()

    totals, coefficient_sums, inclusion_sums, size_sums, codes = map(np.array, zip(*chunks, strict=True))
    scale = np.exp(max_scores - max_scores.max())
    log_total = max_scores.max() + np.log(scale @ totals)
    scale /= scale @ totals
    _, coefficients, prefix_inclusion = _sum_levels(scale * totals, coefficient_sums.T * scale, prefix_rows)
    chunk_indices = generator.choice(len(scale), _DRAW_COUNT, p=scale * totals)
    result = SearchResult(
        inclusion=np.minimum(np.append(prefix_inclusion, scale @ inclusion_sums), 1),
        stderr=np.zeros(candidate_count),
        size_probability=scale @ size_sums,
        coefficients=coefficients,
        models=_unpack_codes(top_codes, candidate_count),
        weights=np.exp(top_scores - log_total),
        sampled_models=_unpack_codes(
            codes[chunk_indices, generator.permutation(_DRAW_COUNT)], candidate_count
        ),
        max_width=max_width,
        status=Status.OK,
    )
    return result, log_total - np.log(prior_mass)


def _factorize_columns(reduced: ReducedRegression) -> np.ndarray:
    """Return the triangular factor of the basis and response, in one or two versions along the last axis.

    The second, needed only if some columns are collinear, has their rounding errors as a ridge penalty. That
    adds to each squared pivot the error of the whole combination of columns, so the test for collinearity
    does not depend on their order.
    """
    factor = np.linalg.qr(np.column_stack([reduced.basis, reduced.residual]), mode="r")
    factor = np.pad(factor, [(0, factor.shape[1] - len(factor)), (0, 0)])
    if np.linalg.svdvals(factor[:-1, :-1] / reduced.tolerances).min() > 1:
        return factor[..., None]
    penalized = np.linalg.qr(np.vstack([factor, np.diag(np.append(reduced.tolerances, 0))]), mode="r")
    return np.stack([factor, penalized], -1)


def _expand_levels(nodes: _Nodes, widths: np.ndarray) -> tuple[_Nodes, list[list[np.ndarray]]]:
    """Branch on each candidate in turn. Also return each column's regression on the later ones."""
    rows: list[list[np.ndarray]] = []
    for width in widths:
        excluded_factor, new_width = nodes.factor, nodes.width + width
        rows.append([])
        for column in range(width):
            row, pivots = nodes.factor[column, column:, 0], np.abs(nodes.factor[column, column])
            is_collinear = np.sqrt(2) * pivots[0] < pivots[-1]
            new_width[is_collinear] = np.inf
            rows[-1].append(row[1:] / np.where(is_collinear, np.inf, row[0]))
            excluded_factor = _drop_first_column(excluded_factor)
        factor = np.concatenate([excluded_factor, nodes.factor[width:, width:]], axis=-1)
        nodes = _Nodes(factor, np.append(nodes.size, nodes.size + 1), np.append(nodes.width, new_width))
    return nodes, rows


def _drop_first_column(factor: np.ndarray) -> np.ndarray:
    """Return the triangular factor of the other columns, by Givens rotations that absorb the first row."""
    row, remaining = factor[0, 1:], factor[1:, 1:].copy()
    for index in range(len(remaining)):
        target_row = remaining[index, index:]
        # The offset makes the rotation the identity where both entries are zero.
        diagonal = target_row[0] + 1e-150
        length = np.sqrt(diagonal**2 + row[0] ** 2)
        cosine, sine = diagonal / length, row[0] / length
        target_row[1:], row = (
            cosine * target_row[1:] + sine * row[1:],
            cosine * row[1:] - sine * target_row[1:],
        )
        target_row[0] = length
    return remaining


def _sum_levels(
    weights: np.ndarray, sums: np.ndarray, rows: list[list[np.ndarray]]
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the total weight, the weighted least-squares coefficients, and each candidate's weight."""
    inclusion = []
    for level in reversed(rows):
        half = len(weights) // 2
        included_sums = sums[:, half:]
        for row in reversed(level):
            included_sums = np.vstack(
                [weights[half:] * row[-1] - np.sum(row[:-1] * included_sums, 0), included_sums]
            )
        included_sums[len(level) :] += sums[:, :half]
        inclusion.append(weights[half:].sum())
        weights, sums = weights[:half] + weights[half:], included_sums
    return weights[0], sums[:, 0], np.array(inclusion[::-1])


def _unpack_codes(codes: np.ndarray, candidate_count: int) -> np.ndarray:
    octets = codes.astype("<u4").view(np.uint8).reshape(-1, 4)
    return np.unpackbits(octets, axis=1, count=candidate_count, bitorder="little").view(bool)
