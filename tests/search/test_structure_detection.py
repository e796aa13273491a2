import jax
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.structure import ModelStructure
from bayesjax.numerics.precision import full_precision
from bayesjax.search import mode_search, structure_detection
from bayesjax.search.structure_detection import detect_structure
from bayesjax.search.structure_graph import InteractionGraph
from bayesjax.search.weighted_prior import compute_scores
from benchmarks import structure_problems

KEY = jax.random.key(0)


def build_unit_scan(model):
    return PriorScan(np.zeros(model.dim), np.ones(model.dim), np.zeros(model.dim, bool))


def run_detection(model, float64=True, **declarations):
    with full_precision(float64):
        return detect_structure(KEY, model, build_unit_scan(model), ModelStructure(**declarations))


def get_coordinate_pairs(effects):
    (block,) = effects.blocks
    return set(map(tuple, np.sort(block[effects.edges, 0]).tolist()))


def test_small_hierarchy_is_detected_with_the_program_of_the_mode_search(count_compilations, monkeypatch):
    model, block_sizes = structure_problems.build_grouped(10), []

    def record_block_size(density, centre, scale, is_constrained, block_size, *_):
        block_sizes.append(block_size)
        raise StopIteration

    monkeypatch.setattr(mode_search.conflict_search, "SearchSpace", record_block_size)
    with full_precision(float64=True):
        with pytest.raises(StopIteration):
            mode_search.find_model_modes(KEY, model, build_unit_scan(model))
        compute_scores(model, np.zeros((1, model.dim)), *block_sizes)
    assert count_compilations(lambda: run_detection(model)) == 0
    structure = run_detection(model)[0]
    assert structure.is_complete
    assert structure.has_independent_effects
    assert structure.hyperparameters.tolist() == [1, 0]
    assert structure.prior_scales.tolist() == structure.posterior_scales.tolist() == [1]
    assert structure.symmetries == ()


def test_series_is_a_path_in_float32():
    structure, gradient_count = run_detection(structure_problems.build_series(2000), float64=False)
    assert structure.hyperparameters.tolist() == [0, 1]
    assert structure.prior_scales.tolist() == [1]
    assert get_coordinate_pairs(structure.effects) == {(index, index + 1) for index in range(2, 1999)}
    assert not structure.has_independent_effects
    assert gradient_count < 1000


def test_effects_with_equal_neighbours_are_merged_into_blocks():
    # Coordinate 0 is a hyperparameter, and the vector effects (1, 4) and (2, 5) are nested in effect 3.
    edges = np.array([(0, 1), (0, 2), (1, 4), (2, 5), (1, 3), (2, 3), (3, 4), (3, 5)])
    graph = InteractionGraph(edges, np.zeros(6, bool))
    effects = structure_detection._group_effects(np.random.default_rng(0), graph, np.array([0]))
    assert [block.tolist() for block in effects.blocks] == [[[3]], [[1, 4], [2, 5]]]
    assert effects.edges.tolist() == [[0, 1], [0, 2]]


def test_dense_effects_are_one_block_without_the_declared_candidates():
    def compute_likelihood(params, _):
        return -((params["x"].sum() * params["mean"].sum()) ** 2)

    model = bj.Model({"mean": bj.real(2), "x": bj.real(300)}, lambda *_: 0.0, compute_likelihood)
    structure, gradient_count = run_detection(model, candidate_hyperparameters=np.arange(2))
    assert structure.hyperparameters.tolist() == [0, 1]
    np.testing.assert_array_equal(structure.effects.blocks, [[np.arange(2, 302)]])
    assert gradient_count < model.dim


def test_finite_differences_find_a_hierarchy_and_count_every_call():
    calls = []

    def compute_prior(params, _):
        x, log_scale = params["x"], params["log_scale"]
        return -(log_scale**2) / 2 - len(x) * log_scale - x @ x / 2 * np.exp(-2 * log_scale)

    def compute_likelihood(params, y):
        calls.append(1)
        return -1000 - np.sum((y - params["x"]) ** 2)

    params = {"log_scale": bj.real(), "x": bj.real(3)}
    model = bj.from_numpy(params, compute_prior, compute_likelihood, np.arange(3.0))
    calls.clear()
    structure, call_count = run_detection(model, float64=False)
    assert structure.has_independent_effects
    assert structure.hyperparameters.tolist() == structure.prior_scales.tolist() == [0]
    assert call_count == len(calls)


def test_complete_declaration_is_returned_without_evaluations():
    structure, call_count = run_detection(structure_problems.build_grouped(10), is_complete=True)
    assert (structure.hyperparameters, call_count) == (None, 0)
