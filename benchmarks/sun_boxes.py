"""The cost of orthant probabilities: the twisted sampler, minimax tilting, SciPy and R's mvtnorm.

Usage: python -m benchmarks.sun_boxes DIRECTORY [tilting | peers], where DIRECTORY holds lesion.csv.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import bayesjax as bj
from bayesjax.gaussian.box import build_box
from bayesjax.gaussian.tilting import fit_minimax_tilting
from bayesjax.numerics import sobol
from bayesjax.numerics.weights import log_sum_exp
from benchmarks import sun_problems as problems
from benchmarks.harness import compute_score, print_header, print_row, run_r_on, score, time_call

TARGET = 50
NUM_SEEDS, NUM_PEER_SEEDS = 20, 5
TILTING_DRAWS, BATCH = 8192, 256


@jax.jit(static_argnums=2)
def _estimate_by_tilting(key, box, resample):
    """Reordered minimax tilting on one scrambled Sobol sequence, with the library's own inner loop.

    Antithetic pairs make it worse, so it has none. Resampling is no part of the published method.
    """
    sampler = fit_minimax_tilting(box).sampler
    points = sobol.uniform(key, TILTING_DRAWS, box.dim, num_replicates=1).reshape(-1, BATCH, box.dim)
    # The first number would choose a defensive component, and tilting has none.
    points = jnp.pad(points, [(0, 0), (0, 0), (1, 0)], constant_values=0.5)

    def draw_batch(inputs):
        return sampler.draw(inputs[0], sobol.derive_seed(key, inputs[1]) if resample else None)[1]

    return log_sum_exp(jax.lax.map(draw_batch, (points, jnp.arange(len(points))))) - np.log(TILTING_DRAWS)


def estimate_by_tilting(key, cov, resample):
    with jax.enable_x64(True):
        return float(_estimate_by_tilting(key, build_box(0.0, cov, 0.0, None)[0], resample))


def estimate_by_twisting(key, cov, **options):
    return bj.gaussian.log_probability(key, 0.0, cov, 0.0, **options).log_z


def compute_reference(cov):
    """The twisted sampler on another key, with 8 times the draws that it takes by default."""
    key = jax.random.key(1000)
    draws = int(bj.gaussian.log_probability(key, 0.0, cov, 0.0).diagnostics["num_draws"])
    with warnings.catch_warnings(action="ignore", category=bj.EvidenceWarning):
        return estimate_by_twisting(key, cov, tol=1e-12, max_draws=8 * draws)


def compare_with_tilting(data_directory):
    print_header(
        "n, p", "log P", "Twisted: RMSE", "s", "Tilting: RMSE", "s", "Cost ratio", "With resampling", "Target"
    )
    for name, cov in problems.orthants(data_directory):
        expected = compute_reference(cov)
        ours = score(lambda key, cov=cov: estimate_by_twisting(key, cov), expected, NUM_SEEDS)
        plain, resampled = (
            score(
                lambda key, cov=cov, resample=resample: estimate_by_tilting(key, cov, resample),
                expected,
                NUM_SEEDS,
            )
            for resample in (False, True)
        )
        ratio = plain.cost / ours.cost
        target_status = "met" if ratio >= TARGET else "MISSED"
        print_row(name, f"{expected:.4f}", *ours, *plain, ratio, resampled.cost / ours.cost, target_status)


def scipy_log_probability(seed, cov):
    # SciPy's default of a million points a dimension would take minutes.
    normal = stats.multivariate_normal(cov=cov, seed=seed, maxpts=25_000, abseps=0, releps=0)
    return normal.logcdf(np.zeros(len(cov)))


def compare_with_peers(data_directory):
    print_header("n, p", "Twisted: stderr", "s", "SciPy: RMSE", "s", "mvtnorm: RMSE", "s")
    for name, cov in problems.orthants(data_directory):
        expected = estimate_by_twisting(jax.random.key(1000), cov)
        ours, seconds = time_call(bj.gaussian.log_probability, jax.random.key(0), 0.0, cov, 0.0)
        runs = [time_call(scipy_log_probability, seed, cov) for seed in range(NUM_PEER_SEEDS)]
        r = run_r_on(cov, "pmvnorm.R", NUM_PEER_SEEDS)
        scores = (
            compute_score(*zip(*runs, strict=True), expected),
            compute_score(r["values"], r["seconds"], expected),
        )
        print_row(name, ours.stderr, seconds, *scores[0], *scores[1])


if __name__ == "__main__":
    parts = {"tilting": compare_with_tilting, "peers": compare_with_peers}
    for part in sys.argv[2:] or parts:
        parts[part](sys.argv[1])
