"""The detection of how a model's coordinates depend on each other, in near-linear time and memory."""

import contextlib
import dataclasses

import jax
import numpy as np
from jax import Array

from bayesjax.core.model import Model
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.structure import Effects, ModelStructure
from bayesjax.numerics.precision import full_precision
from bayesjax.search.structure_gradients import GradientEvaluator
from bayesjax.search.structure_graph import InteractionGraph, find_interactions, get_distinct_pairs
from bayesjax.search.structure_scales import find_scales
from bayesjax.search.symmetry_detection import detect_symmetries

_MAX_HYPERPARAMETER_COUNT = 32
# A longer array of scales, such as the local scales of a horseshoe, consists of effects.
_MAX_HYPERPARAMETER_SIZE = 10


def detect_structure(
    key: Array, model: Model, prior_scan: PriorScan, structure: ModelStructure
) -> tuple[ModelStructure, int]:
    """Complete the declared `structure`, outside a trace. Also return the calls of the user's likelihood.

    The dependence is that at one generic point. It guides proposals, and no estimate assumes it.
    """
    if structure.is_complete:
        return structure, 0
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    # In float32, the rounding error of finite differences would hide the interactions.
    precision = full_precision(float64=True) if model.gradient_call_count > 1 else contextlib.nullcontext()
    with precision, np.errstate(all="ignore"):
        evaluator = GradientEvaluator(rng, model, prior_scan)
        if model.differentiable:
            structure = _detect_dependence(rng, evaluator, structure)
        symmetries = structure.symmetries or detect_symmetries(rng, evaluator)
    return dataclasses.replace(structure, symmetries=symmetries, is_complete=True), evaluator.evaluations


def _detect_dependence(
    rng: np.random.Generator, evaluator: GradientEvaluator, structure: ModelStructure
) -> ModelStructure:
    model = evaluator.model
    graph = find_interactions(rng, evaluator.run_group_tests, model.dim)
    sizes = [support.size for support in model.params.values()]
    parameter_indices = np.repeat(np.arange(len(sizes)), sizes)
    scale_masks = find_scales(rng, evaluator, parameter_indices, graph.compute_degrees())

    is_candidate = np.array(model.is_constrained)
    if structure.candidate_hyperparameters is not None:
        is_candidate[np.asarray(structure.candidate_hyperparameters)] = True
    hyperparameters = _find_vertex_cover(graph, model.is_constrained)
    if hyperparameters is None:
        hyperparameters = _select_hyperparameters(graph, parameter_indices, is_candidate, scale_masks.any(0))
    return dataclasses.replace(
        structure,
        hyperparameters=hyperparameters,
        effects=_group_effects(rng, graph, hyperparameters),
        prior_scales=np.flatnonzero(scale_masks[0]),
        posterior_scales=np.flatnonzero(scale_masks[1]),
    )


def _find_vertex_cover(graph: InteractionGraph, is_constrained: np.ndarray) -> np.ndarray | None:
    """Remove the coordinate of highest degree until no edge is left. Return None if that takes too many."""
    dim, cover = len(is_constrained), np.zeros(0, int)
    max_count = max(1, min(dim - 2, max(4, dim // 4), _MAX_HYPERPARAMETER_COUNT))
    while (degrees := graph.compute_degrees()).any():
        if np.sort(degrees)[::-1][: max_count - len(cover)].sum() < degrees.sum() / 2:
            return None
        # A tie goes to a possible scale, since the search for conflict modes varies only hyperparameters.
        cover = np.append(cover, np.argmax(2 * degrees + is_constrained))
        graph = graph.remove_coordinates(cover)
    return cover


def _select_hyperparameters(
    graph: InteractionGraph, parameter_indices: np.ndarray, is_candidate: np.ndarray, is_scale: np.ndarray
) -> np.ndarray:
    """Return the scalar parameters, the short arrays of candidates or scales, and the hubs."""
    degrees, dim = graph.compute_degrees(), len(is_scale)
    sizes = np.bincount(parameter_indices)[parameter_indices]
    is_scale = (
        is_scale & (np.bincount(parameter_indices, is_scale) <= _MAX_HYPERPARAMETER_SIZE)[parameter_indices]
    )
    is_selected = (sizes == 1) | is_scale | (is_candidate & (sizes <= _MAX_HYPERPARAMETER_SIZE))

    # Hubs interact with an eighth of the coordinates, and with twice as many as any other coordinate does.
    ranked = np.sort(degrees)[::-1][: min(_MAX_HYPERPARAMETER_COUNT, dim // 2) + 1]
    thresholds = ranked[:-1][(ranked[:-1] >= 2 * ranked[1:]) & (8 * ranked[:-1] >= dim)]
    is_selected |= degrees >= thresholds.min(initial=dim)

    if is_selected.all():
        is_selected = is_scale
    order = np.lexsort((-degrees, ~is_scale))
    return np.sort(order[(is_selected & (degrees > 0))[order]][:_MAX_HYPERPARAMETER_COUNT])


def _group_effects(rng: np.random.Generator, graph: InteractionGraph, hyperparameters: np.ndarray) -> Effects:
    """Merge the effects that interact with each other and have the same neighbours into blocks."""
    edges, is_dense = graph.remove_coordinates(hyperparameters)
    indices = np.setdiff1d(np.arange(len(is_dense)), hyperparameters)
    # A sum of random words, modulo 2^64, is a hash of the set of a coordinate and its neighbours.
    words = rng.integers(1, 2**63, len(is_dense), np.uint64)
    hashes = words.copy()
    np.add.at(hashes, edges.ravel(), words[edges[:, ::-1].ravel()])
    _, first_offsets, labels, sizes = np.unique(
        np.where(is_dense, 0, hashes)[indices], return_index=True, return_inverse=True, return_counts=True
    )
    block_indices = np.zeros(len(is_dense), int)
    block_indices[indices] = np.argsort(np.lexsort((first_offsets, sizes)))[labels]
    order = np.argsort(block_indices[indices], kind="stable")
    blocks = tuple(
        indices[order][sizes[labels][order] == size].reshape(-1, size) for size in np.unique(sizes)
    )

    pairs = get_distinct_pairs(block_indices[edges])
    # Padding to a power of two lets similar groupings share compiled code.
    return Effects(blocks, np.resize(pairs, (len(pairs) and 1 << (len(pairs) - 1).bit_length(), 2)))
