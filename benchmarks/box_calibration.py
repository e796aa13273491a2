"""Coverage of the standard error of box probabilities near 1, against quadrature over one factor.

python -m benchmarks.box_calibration [RUNS]

Every run has a new box, with 1 - P between 0.1 and 1e-12.
"""

import sys
import time

import jax
import numpy as np
from scipy import optimize, special, stats

import bayesjax as bj
from benchmarks.harness import print_header, print_row

DIMENSIONS = (3, 10, 40)
# The range of the absolute loadings, whose products are the correlations.
LOADING_RANGES = {"weak": (0.0, 0.55), "mixed": (0.0, 0.99), "strong": (0.9, 0.999)}


def compute_log_probability(loadings, lower, upper):
    """``log P(lower < x < upper)`` for unit variances and correlations ``loadings[i] loadings[j]``."""
    sds = np.sqrt(1 - loadings**2)
    step = min(0.05, sds.min() / 4)
    factor = np.arange(-12, 12, step)[:, None]
    tails = special.ndtr((lower - loadings * factor) / sds) + special.ndtr((loadings * factor - upper) / sds)
    with np.errstate(divide="ignore"):
        outside = -np.expm1(np.log1p(-np.minimum(tails, 1)).sum(1))
    return np.log1p(-step * outside @ stats.norm.pdf(factor[:, 0]))


def build_covariance(loadings):
    return np.outer(loadings, loadings) + np.diag(1 - loadings**2)


def sample_box(generator, dimension, loading_range, is_two_sided):
    """Loadings and bounds whose tail probabilities sum to a log-uniform value."""
    loadings = generator.uniform(*loading_range, dimension) * generator.choice([1, 1, 1, -1], dimension)
    offsets = generator.choice([0, 0.3]) * generator.normal(size=(2, dimension))
    offsets[0] += 0 if is_two_sided else np.inf
    total = 10 ** generator.uniform(-12, -0.5)
    level = optimize.brentq(lambda level: special.ndtr(-level - offsets).sum() - total, -5, 12)
    return loadings, -level - offsets[0], level + offsets[1]


def run_box(generator, *settings):
    """The error in standard errors, the relative error of 1 - P, and the CPU seconds."""
    loadings, lower, upper = sample_box(generator, *settings)
    key, start = jax.random.key(generator.integers(2**31)), time.process_time()
    result = bj.gaussian.log_probability(key, 0.0, build_covariance(loadings), lower, upper)
    seconds, expected = time.process_time() - start, compute_log_probability(loadings, lower, upper)
    return (
        abs(result.log_z - expected) / result.stderr,
        np.expm1(result.log_z) / np.expm1(expected) - 1,
        seconds,
    )


def main(run_count=2000):
    generator, all_scores = np.random.default_rng(0), []
    print_header("Box near 1", "Runs", "CPU s", "Relative RMSE of 1 - P", "Covered", "Worst")
    row_run_count = -(-run_count // (2 * len(LOADING_RANGES)))
    for name, loading_range in LOADING_RANGES.items():
        for is_two_sided in (False, True):
            dimensions = np.resize(DIMENSIONS, row_run_count)
            runs = [run_box(generator, dimension, loading_range, is_two_sided) for dimension in dimensions]
            scores, errors, seconds = np.transpose(runs)
            all_scores.extend(scores)
            label = f"{'Two' if is_two_sided else 'One'}-sided, {name} correlations"
            rmse = np.sqrt(np.mean(errors**2))
            print_row(label, len(runs), np.median(seconds), rmse, np.mean(scores < 2), scores.max())
    print(
        f"\n{len(all_scores)} boxes: {np.mean(np.less(all_scores, 2)):.1%} covered by two errors "
        f"(target 93%), largest error {np.max(all_scores):.1f} standard errors (6)."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
