import jax
import numpy as np
from scipy import stats
from scipy.stats import qmc

from bayesjax.numerics import sobol

sample_uniform = jax.jit(sobol.uniform, static_argnums=(1, 2), static_argnames="num_replicates")


def test_coordinates_beyond_the_sobol_dimension_are_stratified():
    points = np.asarray(sample_uniform(jax.random.key(0), 64, 100, num_replicates=2))
    assert (np.sort((points * 64).astype(int), 1) == np.arange(64)[:, None]).all()
    assert points.min() > 0 and points.max() < 1


def test_discrepancy_matches_scipy_and_start_selects_a_block():
    points = np.asarray(sample_uniform(jax.random.key(1), 256, 6), float)
    discrepancy = np.mean([qmc.discrepancy(replicate) for replicate in points])
    scipy_discrepancy = np.mean([qmc.discrepancy(qmc.Sobol(6, seed=seed).random(256)) for seed in range(32)])
    assert discrepancy < 1.1 * scipy_discrepancy
    np.testing.assert_array_equal(sample_uniform(jax.random.key(1), 128, 6, start=128), points[:, 128:])


def test_first_point_is_uniform_and_independent_across_consecutive_keys():
    keys = jax.vmap(jax.random.key)(np.arange(2000))
    points = np.asarray(jax.vmap(lambda key: sample_uniform(key, 1, 2, num_replicates=2))(keys)).reshape(
        2000, 4
    )
    assert all(stats.kstest(column, "uniform").pvalue > 1e-4 for column in points.T)
    correlations = np.corrcoef(np.hstack([points[1:], points[:-1]]).T) - np.eye(8)
    assert np.abs(correlations).max() < 4.5 / np.sqrt(2000)
