"""Further cases for tests/gaussian/test_probability.py that are too slow for the test suite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import bayesjax as bj
from bayesjax.gaussian.box import build_box
from bayesjax.gaussian.box_ep import Sites
from bayesjax.gaussian.integration import integrate
from bayesjax.gaussian.sequential import SequentialSampler
from tests.gaussian import test_probability as cases
from tests.gaussian.test_probability import (
    INF,
    KEY,
    assert_covers,
    build_equicorrelation,
    integrate_one_factor,
    log_probability,
)


def test_stderr_is_calibrated_for_nearly_equal_weights():
    """The trivariate orthant has a closed form."""
    expected_log_z = np.log(1 / 8 + 3 * np.arcsin(0.1) / (4 * np.pi))
    results = [
        log_probability(jax.random.key(seed), 0, build_equicorrelation(3, 0.1), 0) for seed in range(200)
    ]
    scores = np.array([(result.log_z - expected_log_z) / result.stderr for result in results])
    assert np.mean(np.abs(scores) < 2) > 0.95 - 4 * np.sqrt(0.05 * 0.95 / len(scores))
    assert 0.5 < scores.std() < 1 + 4 / np.sqrt(2 * len(scores))


def test_tilting_is_selected_under_one_strong_factor():
    result = log_probability(KEY, 0, build_equicorrelation(70, 0.9999), 0)
    assert result.method == "tilting"
    assert_covers(result, integrate_one_factor(0, np.full(70, np.sqrt(9999)), 0, INF))


@pytest.mark.parametrize("dim", [2, 5])
def test_gradient_in_mean_covariance_and_bounds(dim):
    rng = np.random.default_rng(2)
    lower, upper = np.array([-1, 0.5, -INF, -2, 1])[:dim], np.array([1.5, INF, 0, -1, 3])[:dim]
    point = np.stack([rng.normal(size=dim), rng.normal(size=dim), lower, upper])

    def log_z(point):
        mean, loading, lower, upper = point
        return log_probability(KEY, mean, jnp.eye(dim) + jnp.outer(loading, loading), lower, upper).log_z

    with jax.enable_x64(True):
        actual = np.asarray(jax.jit(jax.grad(log_z))(point))
    steps = 1e-5 * np.eye(point.size).reshape(-1, *point.shape)
    expected = [
        (integrate_one_factor(*(point + step)) - integrate_one_factor(*(point - step))) / 2e-5
        for step in steps
    ]
    np.testing.assert_allclose(actual.ravel(), expected, atol=3e-3 if dim > 2 else 1e-7)


def test_float32_under_jit_and_vmap_flags_only_the_bad_element():
    covs = np.stack([build_equicorrelation(5, rho) for rho in (0.5, 0.0, -0.5, 1 - 2e-7)])
    result = jax.jit(jax.vmap(lambda cov: log_probability(KEY, 0, cov, 0)))(covs)
    assert result.log_z.dtype == np.float32
    np.testing.assert_array_less(abs(result.log_z[:2] + np.log([6, 32])), 4 * result.stderr[:2])
    assert result.status[2] == bj.Status.INVALID_INPUT
    assert np.isnan(result.log_z[2:]).all()


def test_orthants_in_70_dimensions():
    cases.test_half_correlation_gives_one_over_d_plus_one(70)
    cov = np.minimum.outer(np.arange(1, 71), np.arange(1, 71))
    assert_covers(log_probability(KEY, 0, cov, 0), np.log(special.comb(140, 70) / 4.0**70))


@pytest.mark.parametrize(("dim", "rho"), [(5, 0.5), (5, 0.99), (70, 0.5)])
def test_stderr_is_calibrated_for_orthant(dim, rho):
    cases.test_stderr_is_calibrated_for_orthant(dim, rho, run_count=80)


def test_tilting_is_selected_under_jit():
    cov = build_equicorrelation(70, 0.9999)
    expected = log_probability(KEY, 0, cov, 0)
    with jax.enable_x64(True):
        result = jax.device_get(jax.jit(lambda cov: log_probability(KEY, 0, cov, 0))(cov))
    assert result.method == expected.method == "tilting"
    assert result.log_z == pytest.approx(expected.log_z, abs=1e-6)


@pytest.mark.parametrize("shift", [0, 12])
@pytest.mark.parametrize("loading_sd", [0.5, 10])
def test_mixed_bounds_and_scales(shift, loading_sd):
    rng = np.random.default_rng(1)
    loading, mean = rng.normal(0, loading_sd, 5), rng.normal(size=5)
    lower, upper = np.array([-INF, -1, 0.5, -INF, 2]) + shift, np.array([1, 2, 0.501, INF, INF]) + shift
    scale = 10.0 ** np.arange(-4, 6, 2)
    cov = (np.eye(5) + np.outer(loading, loading)) * np.outer(scale, scale)
    result = log_probability(KEY, mean * scale, cov, lower * scale, upper * scale)
    assert_covers(result, integrate_one_factor(mean, loading, lower, upper))


def test_draws_stop_at_small_tol():
    cases.test_draws_stop_at_tol_or_max_draws(2e-5)


def test_resampling_is_unbiased_at_low_ess(dim=70, tol=0.003):
    cov = np.minimum.outer(np.arange(1, dim + 1), np.arange(1, dim + 1))
    # Sparre Andersen: the probability that a symmetric random walk stays positive.
    expected_log_z = np.log(special.comb(2 * dim, dim) / 4.0**dim)
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        box, no_sites = build_box(0, cov, 0, 1e3)[0], Sites(np.zeros(dim), np.zeros(dim))
        untwisted = jax.jit(SequentialSampler.from_sites)(box, no_sites, np.arange(dim))
        assert_covers(integrate(KEY, untwisted, np.float64(tol), None).result, expected_log_z, tol)
