"""Further cases for tests/gaussian/test_union.py that are too slow for the test suite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesjax as bj
from benchmarks.box_calibration import compute_log_probability
from tests.gaussian import test_union as cases
from tests.gaussian.test_union import KEY, log_probability


def test_value_and_gradient_in_float32_under_jit_and_vmap():
    def compute_log_z(point):
        correlation, bound = point
        return log_probability(KEY, 0, (1 - correlation) * jnp.eye(5) + correlation, upper=bound).log_z

    def compute_expected(point):
        return compute_log_probability(np.full(5, np.sqrt(point[0])), -np.inf, point[1])

    points = np.array([[0.9, 7.0], [0.6, 3.0], [0.5, 0.0]])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_log_z)))(points)
    for point, value, gradient in zip(points, values, gradients, strict=True):
        differences = [
            compute_expected(point + step) - compute_expected(point - step) for step in 1e-5 * np.eye(2)
        ]
        assert value == pytest.approx(compute_expected(point), rel=4 * 0.003, abs=0)
        np.testing.assert_array_less(np.abs(gradient * 2e-5 / np.array(differences) - 1), [0.1, 0.02])


@pytest.mark.parametrize("row_count", [5, 20], ids=["latent first", "coefficients first"])
def test_probit_evidence_near_one(row_count):
    design, prior_mean = np.linspace(1, 2, row_count)[:, None], 9.0
    loadings = design[:, 0] / np.hypot(1, design[:, 0])
    result = bj.sun.probit(design, np.ones(row_count), prior=bj.sun.normal(prior_mean, 1.0)).evidence(KEY)
    expected = compute_log_probability(loadings, -prior_mean * loadings, np.inf)
    assert abs(result.log_z - expected) < 4 * result.stderr < -0.02 * expected


def test_standard_error_of_two_sided_boxes():
    for is_two_sided in False, True:
        cases.test_standard_error_covers_the_complement(is_two_sided, dimension=5, repeat_count=30)
    cases.test_standard_error_counts_bounds_that_no_draw_reaches(remote_lower=-5)


def test_tall_probit_evidence_near_one_uses_the_complement_under_jit():
    def compute_evidence(design):
        return bj.sun.probit(design, np.ones(20), prior=bj.sun.normal(9.0, 1.0)).evidence(KEY)

    design = np.linspace(1, 2, 20)[:, None]
    expected, result = compute_evidence(design), jax.jit(compute_evidence)(design)
    assert result.method == expected.method == "union"
    assert result.log_z == pytest.approx(expected.log_z, rel=4 * 0.003, abs=0)
