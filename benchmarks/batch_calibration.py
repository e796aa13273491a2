"""Coverage of `evidence_batch`'s standard errors on small, skewed problems with closed forms.

python -m benchmarks.batch_calibration [REGEX]
"""

import functools
import re
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats as jax_stats
from scipy import special, stats

import bayesjax as bj
from bayesjax.estimators.third_order import ITERATION_SIZE
from benchmarks.harness import print_header, print_row

DATA_SET_COUNT = 2000


class BatchProblem(NamedTuple):
    model: bj.Model
    data: np.ndarray
    expected_log_z: np.ndarray


def build_regression(row_count, column_count, rng, count=DATA_SET_COUNT):
    """variance ~ InverseGamma(3, 2) and beta ~ N(0, variance). One column is an unknown mean."""
    design = np.column_stack([np.ones(row_count), rng.normal(size=(row_count, column_count - 1))])
    marginal = stats.multivariate_t(shape=2 / 3 * (np.eye(row_count) + design @ design.T), df=6)
    responses = marginal.rvs(count, random_state=rng)

    def compute_log_prior(params, y):
        variance = params["variance"]
        log_density = jax_stats.gamma.logpdf(1 / variance, 3, scale=0.5) - 2 * jnp.log(variance)
        return log_density + jax_stats.norm.logpdf(params["beta"], 0, jnp.sqrt(variance)).sum()

    def compute_log_likelihood(params, y):
        return jax_stats.norm.logpdf(y, design @ params["beta"], jnp.sqrt(params["variance"])).sum()

    params = {"beta": bj.real(column_count), "variance": bj.positive()}
    model = bj.Model(params, compute_log_prior, compute_log_likelihood, responses[0])
    return BatchProblem(model, responses, marginal.logpdf(responses))


def build_gamma_poisson(shape, rate_count, rng, count=DATA_SET_COUNT):
    """Three counts for each Gamma(shape, 1) rate."""
    counts = rng.poisson(rng.gamma(shape, size=(count, 1, rate_count)), (count, 3, rate_count))
    model = bj.Model(
        {"rate": bj.positive(rate_count)},
        lambda params, y: jax_stats.gamma.logpdf(params["rate"], shape).sum(),
        lambda params, y: jax_stats.poisson.logpmf(y, params["rate"]).sum(),
        counts[0],
    )
    posterior_shape = shape + counts.sum(1)
    terms = special.gammaln(posterior_shape) - special.gammaln(shape) - posterior_shape * np.log(4)
    return BatchProblem(model, counts, terms.sum(1) - special.gammaln(counts + 1).sum((1, 2)))


def build_beta_binomial(trial_count, group_count, rng, count=DATA_SET_COUNT):
    """One count for each Beta(1, 3) probability."""
    marginal = stats.betabinom(trial_count, 1, 3)
    successes = marginal.rvs((count, group_count), random_state=rng)
    model = bj.Model(
        {"probability": bj.interval(0, 1, group_count)},
        lambda params, y: jax_stats.beta.logpdf(params["probability"], 1, 3).sum(),
        lambda params, y: jax_stats.binom.logpmf(y, trial_count, params["probability"]).sum(),
        successes[0],
    )
    return BatchProblem(model, successes, marginal.logpmf(successes).sum(1))


def build_student_mean(row_count, rng, count=DATA_SET_COUNT):
    """An unknown mean with the variance integrated out, so that the posterior has polynomial tails."""
    _, responses, expected_log_z = build_regression(row_count, 1, rng, count)

    def compute_log_likelihood(params, y):
        shape, rate = 3.5 + row_count / 2, 2 + params["mean"] ** 2 / 2
        constant = special.gammaln(shape) - special.gammaln(3.5) - row_count / 2 * np.log(2 * np.pi)
        return constant + 3.5 * jnp.log(rate) - shape * jnp.log(rate + jnp.sum((y - params["mean"]) ** 2) / 2)

    def compute_log_prior(params, y):
        return jax_stats.t.logpdf(params["mean"], 6, scale=np.sqrt(2 / 3))

    model = bj.Model({"mean": bj.real()}, compute_log_prior, compute_log_likelihood, responses[0])
    return BatchProblem(model, responses, expected_log_z)


BUILDERS = {
    "Regression, n = 20, d = 2": functools.partial(build_regression, 20, 2),
    "Regression, n = 15, d = 6": functools.partial(build_regression, 15, 6),
    "Regression, n = 60, d = 15": functools.partial(build_regression, 60, 15),
    "Mean and variance, n = 4": functools.partial(build_regression, 4, 1),
    "Student t posterior, n = 4": functools.partial(build_student_mean, 4),
    "Gamma-Poisson, 1 rate": functools.partial(build_gamma_poisson, 0.5, 1),
    "Gamma-Poisson, 4 rates": functools.partial(build_gamma_poisson, 1.0, 4),
    "Beta-binomial, 1 group": functools.partial(build_beta_binomial, 8, 1),
    "Beta-binomial, 5 groups": functools.partial(build_beta_binomial, 10, 5),
}


def main(pattern=""):
    """Print a row for each problem whose name matches. The earliest runs are those of one iteration."""
    columns = ("Flagged", "Evaluations", "RMSE", "Covered (0.93)", "Mean z", "Worst (6)")
    print_header("Batch of 2,000", *columns, "Earliest", "Their coverage (0.93)", "Their mean z")
    for seed, (name, build) in enumerate(BUILDERS.items()):
        if not re.search(pattern, name):
            continue
        problem = build(np.random.default_rng(seed))
        results = bj.evidence_batch(jax.random.key(seed), problem.model, problem.data, progress=False)
        errors = (results.log_z - problem.expected_log_z)[results.reliable]
        z_scores = errors / results.stderr[results.reliable]
        evaluations = results.diagnostics["evaluations"][results.reliable]
        earliest = z_scores[evaluations < evaluations.min() + ITERATION_SIZE]
        print_row(
            name,
            int(np.sum(~results.reliable)),
            round(evaluations.mean()),
            np.sqrt(np.mean(errors**2)),
            np.mean(np.abs(z_scores) < 2),
            z_scores.mean(),
            np.abs(z_scores).max(),
            len(earliest),
            np.mean(np.abs(earliest) < 2),
            earliest.mean(),
        )
        jax.clear_caches()


if __name__ == "__main__":
    main(*sys.argv[1:2])
