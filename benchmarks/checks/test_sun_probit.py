"""Further cases for tests/sun/test_probit.py that are too slow for the test suite."""

import jax
import numpy as np
import pytest
from scipy import special

import bayesjax as bj
from bayesjax.sun.hamiltonian import sample_by_hmc
from bayesjax.sun.importance import CoefficientSampler
from tests.sun import test_probit as cases
from tests.sun.references import Quadrature
from tests.sun.test_probit import (
    DRAW_COUNT,
    KEY,
    PRIOR,
    RNG,
    SMALL,
    X,
    Y,
    build_log_joint,
    with_degenerate_data,
)


def test_wide_designs_match_their_narrow_equivalent():
    # With orthonormal rows in `embedding`, only embedding @ b matters, and it has the same prior.
    embedding = np.linalg.qr(RNG.normal(size=(3000, 2)))[0].T
    posterior = bj.sun.probit(X[SMALL] @ embedding, Y[SMALL], prior=bj.sun.normal(0, 2))
    truth = Quadrature(build_log_joint(X[SMALL], Y[SMALL], 0))
    truth.check_evidence(posterior.evidence(KEY))
    draws = posterior.sample(KEY, 4000)
    truth.check_draws(bj.Draws(draws.values @ embedding.T, draws.ess))
    np.testing.assert_allclose(embedding @ posterior.mean(KEY, num_draws=4096), truth.mean, atol=0.01)
    expected = special.ndtr(X[:5] @ truth.points) @ truth.weights
    np.testing.assert_allclose(posterior.predict(KEY, X[:5] @ embedding), expected, atol=2e-3)


def test_vmap_over_data_sets_flags_only_bad_labels():
    labels = np.stack([Y, ~Y, Y + 1]).astype(float)
    results = jax.jit(jax.vmap(lambda y: bj.sun.probit(X, y, prior=PRIOR).evidence(KEY)))(labels)
    expected = [bj.sun.probit(X, y, prior=PRIOR).evidence(KEY).log_z for y in labels[:2]]
    assert results.reliable.tolist() == [True, True, False]
    np.testing.assert_allclose(results.log_z, [*expected, np.nan], atol=0.01)


def test_gradient_of_the_latent_parameterization():
    cases.test_gradient_in_the_prior_scale_in_float32(SMALL)


def test_no_square_matrix_of_the_rows():
    cases.test_no_square_matrix_of_the_long_side(40_000, 3)


@pytest.mark.parametrize("shape", [(100, 20), (200, 20)], ids=["latent first", "coefficients first"])
def test_fallbacks_under_jit_match_plain_call(shape):
    design = np.random.default_rng(0).normal(size=shape)

    def summarize(design):
        posterior = bj.sun.probit(design, design[:, 0] > 0, prior=bj.sun.normal(0.0, 100.0))
        return posterior.evidence(KEY, tol=0.02), posterior.moments(KEY), posterior.sample(KEY, 1000)

    evidence, moments, draws = summarize(design)
    with jax.enable_x64(True):
        traced_evidence, traced_moments, traced_draws = jax.device_get(jax.jit(summarize)(design))
    assert evidence.reliable and traced_evidence.method == evidence.method
    assert traced_evidence.log_z == pytest.approx(evidence.log_z, abs=4 * evidence.stderr)
    sd = np.sqrt(moments.variance)
    np.testing.assert_array_less(abs(traced_moments.mean - moments.mean), 6 * moments.compute_mean_stderr)
    for each in draws, traced_draws:
        assert each.reliable
        error = np.hypot(sd / np.sqrt(each.ess), moments.compute_mean_stderr)
        np.testing.assert_array_less(abs(each.values.mean(0) - moments.mean), 5 * error)


def test_evidence_is_accurate_for_large_column_scale():
    for rows in SMALL, slice(None):
        posterior = bj.sun.probit(X[rows] * [1, 1e7], Y[rows], prior=bj.sun.normal(0, 2))
        truth = Quadrature(build_log_joint(X[rows], Y[rows], 0, np.array([[2], [2e7]])))
        truth.check_evidence(posterior.evidence(KEY), 1e-3)


@with_degenerate_data
def test_tall_degenerate_data_match_quadrature(design, labels):
    cases.test_degenerate_data_match_quadrature(design, labels, slice(None))


def test_hamiltonian_chains_on_a_cone():
    posterior = bj.sun.probit(X, np.ones(200), prior=bj.sun.normal(0, 5))
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        draws = sample_by_hmc(
            KEY, CoefficientSampler.of(posterior.factor.whitened(posterior.base)), DRAW_COUNT
        )
    Quadrature(build_log_joint(X, np.ones(200), 0, 5), 30).check_draws(bj.Draws(5 * draws.values, draws.ess))
