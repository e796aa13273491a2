import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesjax as bj
from bayesjax.gaussian.box import build_box
from bayesjax.gaussian.box_ep import Sites
from bayesjax.gaussian.sequential import SequentialSampler

KEY = jax.random.key(0)
INF = np.inf
log_probability = bj.gaussian.log_probability


def build_equicorrelation(dim, rho):
    return (1 - rho) * np.eye(dim) + rho


def compute_log_mass(lower, upper):
    is_flipped = lower > -upper
    low, high = (
        special.log_ndtr(np.where(is_flipped, -upper, lower)),
        special.log_ndtr(np.where(is_flipped, -lower, upper)),
    )
    return high + np.log1p(-np.exp(low - high))


def integrate_one_factor(mean, loading, lower, upper):
    """The log probability for cov = I + loading loading', by quadrature over the factor."""
    t = np.linspace(-60, 60, 48_001)[:, None]
    centre = mean + loading * t
    log_densities = compute_log_mass(lower - centre, upper - centre).sum(1) + stats.norm.logpdf(t[:, 0])
    return special.logsumexp(log_densities) + np.log(t[1, 0] - t[0, 0])


def assert_covers(result, expected_log_z, max_stderr=0.003):
    assert result.status <= bj.Status.IMPRECISE and result.stderr <= max_stderr
    assert abs(result.log_z - expected_log_z) <= 4 * result.stderr


@pytest.mark.parametrize(
    ("cov", "lower", "upper", "expected_log_z"),
    [
        (1.0, 0, 1e-20, -46.970640),
        (1.0, 40, 41, special.log_ndtr(-40)),
        (np.eye(2), None, -10, -106.462570),
        (np.eye(2), None, [0, INF], np.log(0.5)),
        (np.eye(2), None, None, 0.0),
        (np.eye(2), [0, 1], [1e-20, INF], -46.970640 + special.log_ndtr(-1)),
        (np.eye(2), [1, 0], [INF, 1e-20], -46.970640 + special.log_ndtr(-1)),
    ],
)
def test_known_values_in_one_and_two_dimensions(cov, lower, upper, expected_log_z):
    result = log_probability(KEY, 0, cov, lower, upper)
    assert result.log_z == pytest.approx(expected_log_z, abs=1e-6)
    assert result.stderr < 1e-9
    assert log_probability(jax.random.key(1), 0, cov, lower, upper).log_z == result.log_z


@pytest.mark.parametrize("rho", [-0.999999, -0.9, 0.3, 0.99, 0.999999])
def test_quadrant_at_any_correlation(rho):
    result = log_probability(KEY, 0, build_equicorrelation(2, rho), 0)
    assert result.log_z == pytest.approx(np.log(np.arccos(-rho) / (2 * np.pi)), abs=1e-8)


def test_random_rectangles_far_into_the_tails():
    rng = np.random.default_rng(0)
    for _ in range(30):
        loading, lower = rng.normal(0, 3, 2), rng.normal(0, 8, 2)
        upper = lower + rng.choice([0.01, 1, 10, INF], 2)
        result = log_probability(KEY, 0, np.eye(2) + np.outer(loading, loading), lower, upper)
        assert result.log_z == pytest.approx(integrate_one_factor(0, loading, lower, upper), abs=1e-8)


def test_half_correlation_gives_one_over_d_plus_one(dim=8):
    assert_covers(log_probability(KEY, 0, build_equicorrelation(dim, 0.5), 0), -np.log(dim + 1))
    assert_covers(log_probability(KEY, 0, build_equicorrelation(dim, 0.5), None, 0), -np.log(dim + 1))


def test_stderr_is_calibrated_for_orthant(dim=8, rho=0.5, run_count=40):
    expected_log_z = integrate_one_factor(0, np.full(dim, np.sqrt(rho / (1 - rho))), 0, INF)
    results = [
        log_probability(jax.random.key(seed), 0, build_equicorrelation(dim, rho), 0)
        for seed in range(run_count)
    ]
    scores = np.array([(result.log_z - expected_log_z) / result.stderr for result in results])
    assert abs(scores.mean()) < 4 / np.sqrt(len(scores))
    assert abs(scores.std() - 1) < 4 / np.sqrt(2 * len(scores))


def test_draws_stop_at_tol_or_max_draws(tol=3e-4):
    cov = build_equicorrelation(8, 0.5)
    assert_covers(log_probability(KEY, 0, cov, 0, tol=tol), -np.log(9), tol)
    with pytest.warns(bj.EvidenceWarning, match="IMPRECISE"):
        result = log_probability(KEY, 0, cov, 0, tol=1e-9, max_draws=10_000)
    assert result.diagnostics["num_draws"] == 8192
    assert_covers(result, -np.log(9))


def test_empty_box_has_zero_probability():
    for dim in 1, 2:
        result = log_probability(KEY, 0, np.eye(dim), 1, np.r_[1, np.full(dim - 1, 2)])
        assert result.log_z == -INF
        assert result.reliable


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, [[1, 2], [2, 1]], 0, 1), "cov must be positive definite"),
        ((0, np.full((2, 2), 0.3), 0, 1), "cov must be positive definite"),
        ((0, [[1, 0.5], [0, 1]], 0, 1), "cov must be symmetric"),
        ((0, [1, 1], 0, 1), "cov must be a square matrix"),
        ((np.nan, np.eye(2), 0, 1), "mean has NaN"),
        ((INF, np.eye(2), 0, 1), "mean must be finite"),
        ((0, np.eye(2), [0, 0, 0], 1), "lower must be a scalar or have length 2"),
        ((0, np.eye(2), [0, 2], 1), "lower is above upper at index 1"),
        ((0, np.broadcast_to(1.0, (5001, 5001)), 0, 1), "the limit is 5000"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        log_probability(KEY, *arguments)


@pytest.mark.parametrize("shift", [0, 12])
def test_one_sided_bounds_with_mixed_sides_and_scales(shift):
    rng = np.random.default_rng(1)
    (loading, mean, bounds), side, scale = rng.normal(size=(3, 8)), np.arange(8) % 3, 10.0 ** np.arange(-4, 4)
    lower, upper = np.where(side == 0, bounds + shift, -INF), np.where(side == 1, bounds + shift, INF)
    cov = (np.eye(8) + np.outer(loading, loading)) * np.outer(scale, scale)
    result = log_probability(KEY, mean * scale, cov, lower * scale, upper * scale)
    assert_covers(result, integrate_one_factor(mean, loading, lower, upper))


def test_resampled_weights_are_unbiased_in_a_two_sided_box():
    # Two blocks of coordinates, with no sites, so the ESS falls and the second block is resampled.
    dim, loading = 18, np.full(18, 2.0)

    def draw(box, uniforms, seed):
        sampler = SequentialSampler.from_sites(box, Sites(jnp.zeros(dim), jnp.zeros(dim)), jnp.arange(dim))
        return sampler.draw(uniforms, seed)[1]

    rng, draw = np.random.default_rng(3), jax.jit(draw)
    with jax.enable_x64(True):
        box = build_box(0, np.eye(dim) + np.outer(loading, loading), 0, 9)[0]
        runs = [
            draw(box, rng.random((256, dim + 1)), rng.integers(2**32, size=2, dtype="uint32"))
            for _ in range(50)
        ]
    ratios = np.exp(np.array(runs) - integrate_one_factor(0, loading, 0, 9)).mean(1)
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.1
