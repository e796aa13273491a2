import jax
import mpmath as mp
import numpy as np
import pytest

from bayesjax.numerics import truncated_normal

INF = np.inf
INTERVALS = np.array(
    [
        (-INF, INF),
        (-INF, -30),
        (5.5, INF),
        (-3, INF),
        (-1, 2),
        (-8, 9),
        (10, 11),
        (-41, -40),
        (40, 40.005),
        (3, 3.07),
        (-0.1, 0.1),
        (-0.13, 0.14),
        (0, 1e-15),
        (1, 1.001),
    ]
)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param is np.float64), mp.workdps(100):
        yield request.param


def compute_mass(a, b):
    a, b = mp.mpf(float(a)), mp.mpf(float(b))
    return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)


def compute_summary(a, b):
    total = compute_mass(a, b)
    ends = [(mp.mpf(float(x)), sign) for x, sign in ((a, 1), (b, -1)) if np.isfinite(x)]
    mean = sum(sign * mp.npdf(x) for x, sign in ends) / total
    second_moment = 1 + sum(sign * x * mp.npdf(x) for x, sign in ends) / total
    return float(mp.log(total)), float(mean), float(second_moment - mean**2)


def test_log_mass_and_moments_match_mpmath(dtype):
    bounds = INTERVALS.astype(dtype)
    log_mass, mean, variance = np.array([compute_summary(*pair) for pair in bounds]).T
    eps = np.finfo(dtype).eps
    actual = truncated_normal.log_mass(*bounds.T)
    np.testing.assert_allclose(actual, log_mass, rtol=20 * eps, atol=eps)
    actual_mean, actual_variance = truncated_normal.moments(*bounds.T)
    np.testing.assert_allclose(actual_mean, mean, rtol=200 * eps, atol=20 * eps)
    np.testing.assert_allclose(actual_variance, variance, rtol=2e4 * eps)


@pytest.mark.parametrize("u", [1e-4, 0.3, 0.95])
def test_quantile_is_accurate_to_rounding_error(dtype, u):
    bounds = INTERVALS.astype(dtype)
    actual = np.asarray(truncated_normal.quantile(dtype(u), *bounds.T))
    for x, (a, b) in zip(actual, bounds, strict=True):
        tolerance = 16 * np.finfo(dtype).eps * (abs(x) + min(1, 1e3 * (b - a)))
        assert a <= x <= b
        assert (
            compute_mass(x + tolerance, b)
            <= float(dtype(u)) * compute_mass(a, b)
            <= compute_mass(x - tolerance, b)
        )


def test_log_mass_gradient_matches_mpmath_in_both_bounds(dtype):
    bounds = INTERVALS.astype(dtype)
    actual = jax.jit(jax.vmap(jax.grad(truncated_normal.log_mass, (0, 1))))(*bounds.T)
    expected = [
        [float(sign * mp.npdf(float(x)) / compute_mass(a, b)) for x, sign in ((a, -1), (b, 1))]
        for a, b in bounds
    ]
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(np.transpose(actual), expected, rtol=4e3 * eps, atol=10 * eps)


@pytest.mark.parametrize("upper", [None, INF])
def test_sample_has_correct_mean_in_far_tail(dtype, upper):
    lower = np.array([5.5, 10, 40], dtype)
    draws = truncated_normal.sample(jax.random.key(0), lower, upper, (20_000, 3))
    draws = np.asarray(draws, float)
    stderr = draws.std(0) / np.sqrt(len(draws))
    assert np.all(abs(draws.mean(0) - [5.671410, 10.098093, 40.024969]) < 4 * stderr)
    assert stderr.max() < 0.002
    assert (draws >= lower).all()
    assert len(np.unique(draws[:, 2])) > 5_000


def test_empty_intervals_have_no_mass():
    ends = np.array([1.0, INF, -INF], np.float32)
    np.testing.assert_array_equal(truncated_normal.log_mass(ends, ends), -INF)
