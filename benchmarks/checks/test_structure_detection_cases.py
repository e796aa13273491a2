"""The prior scan and structure detection on the benchmark problems, and in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy

import bayesjax as bj
from bayesjax.core.prior_scan import scan_prior
from bayesjax.numerics.precision import full_precision
from bayesjax.search.structure_detection import detect_structure
from benchmarks import hard_problems, structure_problems
from benchmarks.prior_problems import build_model

KEY = jax.random.key(0)


def run_detection(model, float64=True):
    with full_precision(float64):
        return detect_structure(KEY, model, scan_prior(model), model.structure)[0]


def compute_funnel(x):
    return -(x[0] ** 2) / 18 - 9 * x[0] / 2 - x[1:] @ x[1:] / 2 * jnp.exp(-x[0])


@pytest.mark.parametrize(
    ("name", "hyperparameters", "prior_scales", "block_shape"),
    [
        ("eight schools, centred", [1, 0], [1], (8, 1)),
        ("eight schools, non-centred", [1, 0], [], (8, 1)),
        ("turtles, clutch effects", [0, 2, 1], [2], (31, 1)),
        ("random slopes", [0, 1], [0, 1], (20, 2)),
        ("shared shrinkage", [0], [0], (1, 12)),
    ],
)
@pytest.mark.parametrize("float64", [True, False])
def test_structure_of_benchmark_problem(name, hyperparameters, prior_scales, block_shape, float64):
    structure = run_detection(hard_problems.BUILDERS[name]().model, float64)
    assert structure.hyperparameters.tolist() == hyperparameters
    assert structure.prior_scales.tolist() == prior_scales
    assert [block.shape for block in structure.effects.blocks] == [block_shape]


def test_funnel_has_a_posterior_scale():
    structure = run_detection(bj.Model.from_log_density(compute_funnel, np.zeros(10)))
    assert structure.has_independent_effects
    assert structure.hyperparameters.tolist() == structure.posterior_scales.tolist() == [0]


def test_crossed_effects_have_an_edge_for_each_observed_pair():
    model = structure_problems.build_crossed(3000)
    effects = run_detection(model).effects
    pairs = np.sort(effects.blocks[0][effects.edges, 0])
    np.testing.assert_array_equal(
        np.unique(pairs, axis=0), np.unique(np.sort(model.data["levels"]) + 2, axis=0)
    )


def test_overflow_is_no_symmetry():
    assert run_detection(hard_problems.unscaled(True).model).symmetries == ()


def test_float32_scan_in_trace_accepts_heavy_tails_of_different_scales():
    scales = np.geomspace(1e-3, 1e3, 1000)
    model = build_model(lambda x: [cauchy.logpdf(x, 0, scales)], x=bj.real(len(scales)))
    scan = jax.jit(scan_prior)(model)
    assert not scan.improper.any()
    # The geometric mean of the absolute value of a Cauchy variable is its scale.
    np.testing.assert_allclose(np.log(scan.scale / (2 * scales)), 0, atol=np.log(2))


def test_detected_symmetry_gives_the_evidence_of_a_mixture(assert_right):
    model, log_z, *_ = hard_problems.BUILDERS["three labels, n=9"]()
    assert_right(bj.evidence(KEY, model), log_z)
