import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from bayesjax.numerics.normal import compute_tail_moments, log_ndtr, ndtri_exp

# 9.3 and 26.6 times sqrt(2) lie in bands where some JAX releases have an inaccurate erfcx.
POINTS = np.concatenate([-np.logspace(-3, 5, 40), np.linspace(-9, 9, 73), [-100, -37.6, -13.15, 1e-30, 12]])


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param is np.float64), mp.workdps(80):
        yield request.param


def evaluate_exactly(function, points):
    return np.array([float(function(mp.mpf(float(x)))) for x in points])


def compute_hazard(x):
    return mp.npdf(x) / mp.ncdf(x)


def assert_rounding_error(actual, expected, x):
    # Right of zero the results hold exp(-x^2 / 2), whose condition number is x^2.
    rtol = 16 * np.finfo(x.dtype).eps * (1 + np.maximum(x, 0) ** 2)
    assert actual.dtype == x.dtype
    assert np.all(np.abs(np.asarray(actual) / expected - 1) < rtol)


def test_log_ndtr_and_two_derivatives_match_mpmath(dtype):
    x = POINTS.astype(dtype)
    first_derivative = jax.grad(log_ndtr)
    assert_rounding_error(log_ndtr(x), evaluate_exactly(lambda t: mp.log(mp.ncdf(t)), x), x)
    assert_rounding_error(jax.jit(jax.vmap(first_derivative))(x), evaluate_exactly(compute_hazard, x), x)
    assert_rounding_error(
        jax.jit(jax.vmap(jax.grad(first_derivative)))(x),
        evaluate_exactly(lambda t: -compute_hazard(t) * (compute_hazard(t) + t), x),
        x,
    )


def test_tail_variance_matches_mpmath(dtype):
    x = POINTS.astype(dtype)
    assert_rounding_error(
        compute_tail_moments(x)[2],
        evaluate_exactly(lambda t: 1 - compute_hazard(t) * (compute_hazard(t) + t), x),
        x,
    )


def test_ndtri_exp_inverts_the_exact_cdf(dtype):
    x = POINTS.astype(dtype)
    log_p = evaluate_exactly(lambda t: mp.log(mp.ncdf(t)), x).astype(dtype)
    tolerance = 8 * np.finfo(dtype).eps
    np.testing.assert_allclose(ndtri_exp(log_p), x, rtol=tolerance, atol=tolerance)
    derivative = jax.jit(jax.vmap(jax.grad(ndtri_exp)))(log_p)
    np.testing.assert_allclose(derivative, 1 / evaluate_exactly(compute_hazard, x), rtol=200 * tolerance)


def test_infinite_and_nan_arguments_give_limits_and_nan():
    x = jnp.array([-jnp.inf, jnp.inf, jnp.nan])
    np.testing.assert_array_equal(log_ndtr(x), [-np.inf, 0, np.nan])
    np.testing.assert_array_equal(ndtri_exp(log_ndtr(x)), x)
    assert jax.grad(log_ndtr)(jnp.inf) == 0
    assert jax.grad(jax.grad(log_ndtr))(jnp.inf) == 0
    assert np.isnan(ndtri_exp(0.1))
    assert log_ndtr(0) == pytest.approx(np.log(0.5))
