"""Chib's method, reversible jump, selection and averaged prediction, against known answers and peers.

    python -m benchmarks.model_uncertainty DIRECTORY [PART ...]

DIRECTORY contains problems.json, nodal.csv and radiata_williams.csv.
Run one part per process to measure cold times.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.scipy.stats import cauchy, norm

import bayesjax as bj
from benchmarks.harness import (
    compute_score,
    print_header,
    print_row,
    read_csv,
    run_r_on,
    score,
    standardize,
    time_call,
)

NODAL_COLUMNS = [
    [],
    ["age"],
    ["log_acid"],
    ["xray"],
    ["size"],
    ["grade"],
    ["log_acid", "size"],
    ["log_acid", "xray", "size"],
    ["log_acid", "xray", "size", "grade"],
]


def read_reference(directory, name):
    problems = json.loads((Path(directory) / "problems.json").read_text())["problems"]
    return next(problem for problem in problems if problem["name"] == name)


def format_target_status(is_met):
    return "met" if is_met else "MISSED"


def time_cold_and_warm(function):
    """Return the results and times of two calls with different keys."""
    return zip(*(time_call(function, jax.random.key(seed)) for seed in range(2)), strict=True)


def run_peer(script, response, design, *args):
    return run_r_on(np.column_stack([response, design]), script, *args)


def build_nodal_samplers(directory):
    data = read_csv(directory, "nodal")
    data["log_acid"] = np.log(data["acid"])
    designs = (np.column_stack([np.ones(53), *(data[name] for name in names)]) for names in NODAL_COLUMNS)
    return {f"m{i + 1}": bj.gibbs.probit(X, data["nodal"], prior=(0.75, 5.0)) for i, X in enumerate(designs)}


def run_chib_accuracy(directory):
    samplers = {f"nodal {name}": sampler for name, sampler in build_nodal_samplers(directory).items()}
    for k, equal in [(2, True), (3, True), (3, False)]:
        samplers[f"galaxy, k = {k}, {'one variance' if equal else 'own variances'}"] = bj.gibbs.mixture(
            bj.datasets.load("galaxy")["velocity"],
            k,
            mean_prior=(20, 10),
            variance_prior=(3, 20),
            equal_variance=equal,
        )
    references = (
        read_reference(directory, "nodal_probit")["models"]
        + read_reference(directory, "galaxy_chib")["models"]
    )
    print_header(
        "Model", "Truth", "Estimate", "stderr", "Largest error of 20 seeds, in stderr", "Warm s", "Within 4"
    )
    for (name, sampler), expected in zip(samplers.items(), references, strict=True):
        results, seconds = zip(
            *(time_call(bj.chib, jax.random.key(seed), sampler) for seed in range(20)), strict=True
        )
        max_z_score = np.max(
            [
                abs(result.log_z - expected["log_evidence"]) / np.hypot(result.stderr, expected["se"])
                for result in results
            ]
        )
        estimates = (f"{expected['log_evidence']:.3f}", f"{results[0].log_z:.3f}", f"{results[0].stderr:.4f}")
        print_row(name, *estimates, max_z_score, np.median(seconds), format_target_status(max_z_score < 4))


def run_chib_cost(directory):
    data = bj.datasets.load("pima")
    y, X = data.pop("diabetes"), standardize(*data.values())
    expected = read_reference(directory, "pima_probit")["models"][0]["log_evidence"]

    def estimate_log_z(key):
        return bj.chib(key, bj.gibbs.probit(X, y, prior=bj.sun.normal(0.0, 10.0))).log_z

    cold = time_call(estimate_log_z, jax.random.key(0))[1]
    chib_score, peer = score(estimate_log_z, expected, 60), run_peer("mcmcpack_chib.R", y, X, 60)
    peer = compute_score(peer["values"], peer["seconds"], expected)
    print_header("Pima probit, 60 seeds", "RMSE", "Warm s", "Cost", "Cold s")
    print_row("bj.chib", *chib_score, chib_score.cost, cold)
    print_row("MCMCpack", *peer, peer.cost, "")
    ratio = chib_score.cost / peer.cost
    print(f"\nCost ratio {ratio:.3f}; at most 0.25: {format_target_status(ratio < 0.25)}")


def report_probabilities(name, function, expected):
    results, seconds = time_cold_and_warm(function)
    error = np.max([np.abs(np.array(list(result.probability.values())) - expected) for result in results])
    print_header("Problem", "Largest error", "Largest stderr", "Switches", "Cold s", "Warm s", "0.01 in 60 s")
    row = (error, max(results[0].stderr.values()), results[0].switches, *seconds)
    print_row(name, *row, format_target_status(error < 0.01 and max(seconds) < 60))


def run_radiata(directory):
    data, models = read_csv(directory, "radiata_williams"), {}
    for name in ("density", "adjusted_density"):
        X = np.column_stack([np.ones(42), data[name] - data[name].mean()])
        prior = bj.sun.normal([3000, 185], [1000, 100])
        models[name] = bj.gibbs.linear(X, data["strength"], prior=prior, variance_prior=(3, 180_000)).model
    expected = read_reference(directory, "radiata_independent_prior")["bayes_factors"][0]["bayes_factor"]
    results, seconds = time_cold_and_warm(lambda key: bj.reversible_jump(key, models))
    factors = [result.log_bayes_factor("adjusted_density", "density") for result in results]
    error = np.max([abs(np.exp(factor.value) / expected - 1) for factor in factors])
    print_header(
        "Problem",
        "Bayes factor",
        "Relative stderr",
        "Largest relative error",
        "Cold s",
        "Warm s",
        "3% in 60 s",
    )
    row = (f"{np.exp(factors[0].value):.0f}", factors[0].stderr, error, *seconds)
    print_row("Radiata", *row, format_target_status(error < 0.03 and max(seconds) < 60))


def run_nodal(directory):
    models = {name: sampler.model for name, sampler in build_nodal_samplers(directory).items()}
    expected = read_reference(directory, "nodal_probit")["posterior_model_probability_equal_prior"]
    report_probabilities("Nine nodal models", lambda key: bj.reversible_jump(key, models), expected)


def run_funnel(directory):
    """Eight schools, centred: a fit that misses the funnel's neck would bias the chains."""

    def hierarchical_log_prior(params, data):
        log_tau_prior = np.log(2) + cauchy.logpdf(params["tau"], 0, 5)
        return (
            norm.logpdf(params["mu"], 0, 5)
            + log_tau_prior
            + norm.logpdf(params["theta"], params["mu"], params["tau"]).sum()
        )

    def log_likelihood(params, data):
        return norm.logpdf(data[0], params.get("theta", params["mu"]), data[1]).sum()

    data = tuple(bj.datasets.load("eight_schools").values())[-2:]
    params = {"mu": bj.real(), "tau": bj.positive(), "theta": bj.real(8)}
    models = {
        "hierarchical": bj.Model(params, hierarchical_log_prior, log_likelihood, data),
        "common": bj.Model(
            {"mu": bj.real()}, lambda params, _: norm.logpdf(params["mu"], 0, 5), log_likelihood, data
        ),
    }
    odds = read_reference(directory, "eight_schools")["bayes_factors"][0]["bayes_factor"]
    report_probabilities(
        "Eight schools", lambda key: bj.reversible_jump(key, models), np.array([1, odds]) / (1 + odds)
    )


def run_galaxy(directory):
    y, expected = bj.datasets.load("galaxy")["velocity"], read_reference(directory, "galaxy_richardson_green")
    report_probabilities(
        "Galaxy", lambda key: bj.mixture.gaussian(key, y), expected["posterior_of_k"]["probability"]
    )


def run_coal(directory):
    days, expected = bj.datasets.load("coal")["day"], read_reference(directory, "coal_change_points")

    def fit(key):
        return bj.change_points.poisson(key, days, (0, 40907), rate_prior=(1, 200))

    report_probabilities("Coal", fit, expected["posterior_of_k"]["probability"])


def run_crime(directory):
    data = bj.datasets.load("uscrime")
    y = np.log(data.pop("y"))
    X = np.column_stack([column if name == "So" else np.log(column) for name, column in data.items()])
    expected = list(
        read_reference(directory, "uscrime_selection")["selection"]["beta_binomial"][
            "inclusion_probability"
        ].values()
    )
    runs = [time_call(lambda key: bj.selection.linear(key, X, y), jax.random.key(0)) for _ in range(21)]
    inclusion, warm = runs[0][0].inclusion_probability, np.median([seconds for _, seconds in runs[1:]])
    peer = run_peer("bms_enumeration.R", y, X, 5)
    error, ratio = np.abs(inclusion - expected).max(), np.median(peer["seconds"]) / warm
    is_met = error < 1e-6 and ratio >= 10
    print_header("US crime", "Largest error", "Cold s", "Warm s")
    print_row("bj.selection.linear", error, runs[0][1], warm)
    print_row("BMS", np.abs(np.array(peer["inclusion"]) - expected).max(), "", np.median(peer["seconds"]))
    print(f"\n{ratio:.0f} times as fast; 1e-6 and 10 times: {format_target_status(is_met)}")


def simulate_regression(generator, row_count, column_count, correlation):
    """Columns that form an AR(1) series, with ten effects from 0.15 to 0.6."""
    X = generator.normal(size=(row_count, column_count))
    for j in range(1, column_count):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    signal = X[:, generator.choice(column_count, 10, replace=False)] @ (
        np.linspace(0.15, 0.6, 10) * np.resize([1, -1], 10)
    )
    return X, signal + generator.normal(size=row_count)


def run_wide(directory):
    print_header(
        "n = 500, p = 5,000", "Gap between two runs", "Largest stderr", "First s", "Second s", "0.02 in 60 s"
    )
    for correlation in (0.0, 0.6, 0.95):
        X, y = simulate_regression(np.random.default_rng(0), 500, 5000, correlation)
        (first, second), seconds = time_cold_and_warm(lambda key, X=X, y=y: bj.selection.linear(key, X, y))
        difference = np.abs(first.inclusion_probability - second.inclusion_probability).max()
        print_row(
            f"Correlation {correlation}",
            difference,
            first.stderr.max(),
            *seconds,
            format_target_status(difference < 0.02 and max(seconds) < 60),
        )


def run_other_sizes(directory):
    print_header("Selection", "Method", "Largest stderr", "Cold s", "Warm s")
    for fit, row_count, column_count in [
        ("linear", 200, 25),
        ("linear", 200, 100),
        ("probit", 500, 10),
        ("logit", 500, 200),
    ]:
        X, y = simulate_regression(np.random.default_rng(0), row_count, column_count, 0.6)
        y = y if fit == "linear" else y > 0
        results, seconds = time_cold_and_warm(
            lambda key, X=X, y=y, fit=fit: getattr(bj.selection, fit)(key, X, y)
        )
        print_row(
            f"{fit}, n = {row_count}, p = {column_count}",
            results[0].method,
            results[0].stderr.max(),
            *seconds,
        )


def run_coverage(directory):
    """Data from the prior. Coverage does not depend on the true intercept and sigma, so any will do."""
    generator, row_count, column_count, coverages = np.random.default_rng(0), 30, 10, []
    for seed in range(1000):
        X = generator.normal(size=(row_count + 20, column_count))
        X -= X[:row_count].mean(0)
        included_columns = X[:, generator.random(column_count) < generator.random()]
        root = np.linalg.cholesky(
            np.linalg.inv(included_columns[:row_count].T @ included_columns[:row_count]) * row_count
        )
        y = included_columns @ root @ generator.normal(size=len(root)) + generator.normal(size=len(X))
        key = jax.random.key(seed)
        lower, upper = (
            bj.selection.linear(key, X[:row_count], y[:row_count]).predict(key, X[row_count:]).interval(0.9)
        )
        coverages.append(np.mean((lower < y[row_count:]) & (y[row_count:] < upper)))
    mean, stderr = np.mean(coverages), np.std(coverages) / np.sqrt(len(coverages))
    print_header("90% intervals", "Coverage", "stderr", "Within 3 stderr")
    print_row(
        "1,000 data sets, 20 new rows each",
        f"{mean:.4f}",
        stderr,
        format_target_status(abs(mean - 0.9) < 3 * stderr),
    )


PARTS = {
    "chib_accuracy": run_chib_accuracy,
    "chib_cost": run_chib_cost,
    "radiata": run_radiata,
    "nodal": run_nodal,
    "funnel": run_funnel,
    "galaxy": run_galaxy,
    "coal": run_coal,
    "crime": run_crime,
    "wide": run_wide,
    "other_sizes": run_other_sizes,
    "coverage": run_coverage,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(PARTS):
        sys.exit(f"{__doc__}\nParts: {' '.join(PARTS)}")
    for name in sys.argv[2:] or PARTS:
        PARTS[name](sys.argv[1])
