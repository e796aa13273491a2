"""Conjugate evidence and posterior means against independently computed answers.

Usage: python -m benchmarks.sun_accuracy DIRECTORY, which holds problems.json, nodal.csv and lesion.csv.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

import bayesjax as bj
from benchmarks import sun_problems as problems
from benchmarks.harness import print_header, print_row, time_call

MAX_STDERR, MAX_DEVIATIONS = 0.005, 4
NUM_SEEDS = 20


def generate_cases(data_directory):
    """Problem, model, function that fits a prior to some rows, the prior, and the number of rows."""

    def build_case(problem, model, fit, X, y, mean, sd, **options):
        def fit_rows(prior, rows=slice(None)):
            return fit(X[rows], y[rows], prior=prior, **options)

        return problem, model, fit_rows, bj.sun.normal(mean, sd), len(y)

    designs, y = problems.nodal_models(data_directory)
    for name, X in designs.items():
        yield build_case("nodal_probit", name, bj.sun.probit, X, y, 0.75, 5.0)
    yield build_case("pima_probit", "all", bj.sun.probit, *problems.pima(), 0.0, 10.0)
    yield build_case("lesion_probit", "all", bj.sun.probit, *problems.lesion(data_directory), 0.0, 5.0)
    for name, data, sd, sigma, scale in (
        ("mroz_tobit", problems.mroz(), 5.0, 1.12, 1.0),
        ("tobin_tobit", problems.tobin(), 10.0, 5.5, 25.0),
    ):
        yield build_case(name, "known_sigma", bj.sun.tobit, *data, 0.0, sd, sigma=sigma)
        yield build_case(
            name, "unknown_sigma", bj.sun.tobit, *data, 0.0, sd, variance=dist.InverseGamma(2.0, scale)
        )
    fit, data = bj.sun.multinomial_probit, problems.travelmode()
    yield build_case(
        "travelmode_multinomial_probit", "discrete_choice", fit, *data, 0.0, 5.0, kind="discrete_choice"
    )


def compute_mean_error(posterior, reference):
    """The largest error of a posterior mean, in posterior sds."""
    if "posterior_mean" in reference:
        mean = posterior.mean(jax.random.key(0))
        return float(np.max(np.abs(mean - reference["posterior_mean"]) / reference["posterior_sd"]))
    if "posterior_mean_sigma" in reference:
        moments = posterior.moments(jax.random.key(0))
        error = moments.mean["sigma"] - reference["posterior_mean_sigma"]
        return float(abs(error) / np.sqrt(moments.variance["sigma"]))
    return "-"


def compute_batch_discrepancy(fit, prior, rows, combined):
    """Two updates against one, in standard errors."""
    first = fit(prior, slice(rows // 2))
    if not isinstance(first, bj.sun.SUN):
        return "-"
    a, b = (
        first.evidence(jax.random.key(100)),
        fit(first, slice(rows // 2, None)).evidence(jax.random.key(101)),
    )
    return float((a.log_z + b.log_z - combined.log_z) / np.linalg.norm([a.stderr, b.stderr, combined.stderr]))


def main(data_directory):
    listing = json.loads((Path(data_directory) / "problems.json").read_text())["problems"]
    references = {
        (problem["name"], model["name"]): model for problem in listing for model in problem["models"]
    }
    print_header(
        *("Problem", "log Z", "Largest stderr", "RMSE", "Largest error, stderrs", "Mean error, sds"),
        *("Two batches, stderrs", "First call, s", "Warm, s", "Target"),
    )
    for problem, model, fit, prior, rows in generate_cases(data_directory):
        reference = references[problem, model]

        def estimate(seed, fit=fit, prior=prior):
            return fit(prior).evidence(jax.random.key(seed))

        _, first_call = time_call(estimate, NUM_SEEDS)
        results, seconds = zip(*(time_call(estimate, seed) for seed in range(NUM_SEEDS)), strict=True)
        errors = np.array([result.log_z for result in results]) - reference["log_evidence"]
        stderrs = np.array([result.stderr for result in results])
        max_score = np.max(np.abs(errors) / np.hypot(stderrs, reference["se"]))
        print_row(
            f"{problem.split('_')[0]}, {model}",
            f"{results[0].log_z:.4f}",
            *(
                stderrs.max(),
                np.sqrt(np.mean(errors**2)),
                max_score,
                compute_mean_error(fit(prior), reference),
            ),
            *(compute_batch_discrepancy(fit, prior, rows, results[0]), first_call, np.median(seconds)),
            "met" if max_score <= MAX_DEVIATIONS and stderrs.max() <= MAX_STDERR else "MISSED",
        )


if __name__ == "__main__":
    main(sys.argv[1])
