import jax
import numpy as np
from scipy import stats

from bayesjax.numerics import variates

KEY = jax.random.key(0)
DRAW_COUNT = 50_000


def test_uniforms_are_independent_within_and_across_keys():
    draws = np.asarray(
        jax.jit(lambda: jax.vmap(lambda key: variates.uniform(key, 512))(variates.split(KEY, 512)))()
    )
    for first, second in [
        (draws[::2], draws[1::2]),
        (draws[:, ::2], draws[:, 1::2]),
        (draws[:256], draws.T[256:]),
    ]:
        counts = np.histogram2d(first.ravel(), second.ravel(), 32, [(0, 1)] * 2)[0]
        assert stats.chisquare(counts.ravel()).pvalue > 1e-4


def test_gamma_matches_cdf_at_small_and_large_shapes():
    shapes = np.array([0.05, 0.9, 1.0, 3.5, 1e4])
    with jax.enable_x64(True):
        draws = np.asarray(jax.jit(variates.gamma)(KEY, np.repeat(shapes[:, None], DRAW_COUNT, 1)))
    for shape, row in zip(shapes, draws, strict=True):
        assert stats.kstest(row, stats.gamma(shape).cdf).pvalue > 1e-4


def test_normal_above_inverts_survival_function_in_both_tails():
    bounds = np.array([-1e4, -2.0, 0.0, 5.5, 9.99, 10.01, 40.0, 1e3])
    with jax.enable_x64(True):
        draws = np.asarray(jax.jit(variates.normal_above)(KEY, np.repeat(bounds[:, None], DRAW_COUNT, 1)))
        points = np.asarray(
            jax.jit(lambda: variates.uniform(KEY, len(bounds), DRAW_COUNT, dtype="float32"))()
        )
    survival = np.exp(stats.norm.logsf(draws) - stats.norm.logsf(bounds)[:, None])
    np.testing.assert_allclose(survival, points, atol=3e-5)


def test_categorical_over_many_blocks_never_selects_zero_weight():
    weights = np.zeros(1000, "float32")
    weights[[0, 63, 64, 700, 999]] = [1, 2, 3, 4, 10]
    indices = jax.jit(jax.vmap(variates.categorical, (0, None)))((np.arange(200) + 0.5) / 200, weights)
    np.testing.assert_array_equal(np.bincount(indices), 10 * weights)
