import numpy as np
import pytest
from scipy import sparse

from bayesjax.search.structure_graph import find_interactions, get_distinct_pairs

DIM = 5000
EFFECTS = np.arange(3, DIM)
HUB_EDGES = np.stack(np.meshgrid(np.arange(3), EFFECTS), -1).reshape(-1, 2)


def run_detection(edges):
    """Return the graph that exact group tests give, and their number."""
    matrix = sparse.coo_array((np.ones(len(edges), np.float32), edges.T), (DIM, DIM))
    matrix, test_counts = (matrix + matrix.T + sparse.eye_array(DIM, dtype=np.float32)).tocsr(), []

    def run_tests(indices, masks):
        test_counts.append(len(masks))
        return (matrix[indices][:, indices] @ masks.T).T > 0

    return find_interactions(np.random.default_rng(0), run_tests, DIM), sum(test_counts)


@pytest.mark.parametrize(
    ("edges", "degree"),
    [
        (np.zeros((0, 2), int), 1),
        (np.stack([EFFECTS[1:], EFFECTS[:-1]], 1), 3),
        (np.stack([EFFECTS, 3 + EFFECTS // 20], 1), 2),
        (np.stack([EFFECTS.repeat(4), np.random.default_rng(0).integers(3, 500, 4 * len(EFFECTS))], 1), 5),
    ],
    ids=["independent", "series", "nested", "crossed"],
)
def test_sparse_graph_is_exact_after_logarithmic_test_count(edges, degree):
    edges = np.vstack([HUB_EDGES, edges])
    graph, test_count = run_detection(edges)
    np.testing.assert_array_equal(graph.edges, get_distinct_pairs(edges))
    assert not graph.is_dense.any()
    assert test_count < 30 * degree * np.log2(DIM) + 256


def test_dense_graph_is_reported_after_one_estimate_of_degrees():
    test_counts = []

    def run_tests(indices, masks):
        test_counts.append(len(masks))
        return np.broadcast_to(masks.any(1, keepdims=True), masks.shape)

    assert find_interactions(np.random.default_rng(0), run_tests, DIM).is_dense.all()
    assert sum(test_counts) < 5 * np.log2(DIM)
