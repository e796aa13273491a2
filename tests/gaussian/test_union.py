import jax
import numpy as np
import pytest

import bayesjax as bj
from benchmarks.box_calibration import build_covariance, compute_log_probability, run_box, sample_box

KEY = jax.random.key(0)
log_probability = bj.gaussian.log_probability


def test_standard_error_covers_the_complement(is_two_sided=False, dimension=8, repeat_count=15):
    generator = np.random.default_rng(1)
    ranges = [(0, 0.5), (0, 0.99), (0.9, 0.999)] * repeat_count
    scores, relative_errors, _ = np.transpose(
        [run_box(generator, dimension, loading_range, is_two_sided) for loading_range in ranges]
    )
    assert np.mean(scores < 2) > 0.95 - 4 * np.sqrt(0.05 * 0.95 / len(scores))
    assert np.abs(relative_errors).max() < 5 * 0.003


@pytest.mark.parametrize("dimension", [1, 2])
def test_deterministic_rules_keep_the_relative_accuracy_of_the_complement(dimension):
    generator = np.random.default_rng(2)
    for index in range(20):
        loadings, lower, upper = sample_box(generator, dimension, (0, 0.9999), index % 2)
        result = log_probability(KEY, 0, build_covariance(loadings), lower, upper)
        assert result.log_z == pytest.approx(compute_log_probability(loadings, lower, upper), rel=1e-9, abs=0)


def test_standard_error_counts_bounds_that_no_draw_reaches(remote_lower=-np.inf):
    loadings, lower = np.full(8, 0.95), np.array([0] + [remote_lower] * 7)
    upper = np.array([np.inf] + [4.5] * 7)
    expected = compute_log_probability(loadings, lower, upper)
    for seed in range(20):
        result = log_probability(jax.random.key(seed), 0, build_covariance(loadings), lower, upper)
        assert abs(result.log_z - expected) < 4 * result.stderr <= 4 * 0.003
