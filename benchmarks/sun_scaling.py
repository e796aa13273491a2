"""Time and memory of a conjugate probit as rows or columns grow, and the approximations against X X'.

Usage: python -m benchmarks.sun_scaling. Each size runs in its own process, so that its peak memory is its
own.
"""

import json
import subprocess
import sys

import jax

import bayesjax as bj
from benchmarks import sun_problems as problems
from benchmarks.harness import measure_median_seconds, memory, print_header, print_row, time_call

MAX_GIGABYTES, MAX_EP_RATIO = 4, 5
SIZES = (10_000, 20), (100_000, 20), (1000, 5000), (1000, 50_000), (100, 50_000)


def build_posterior(X, y):
    return bj.sun.probit(X, y, prior=bj.sun.normal(0.0, 5.0))


def measure(n, p):
    X, y = problems.simulated(n, p)
    key = jax.random.key(0)

    def run():
        evidence, evidence_seconds = time_call(lambda: build_posterior(X, y).evidence(key))
        draws, draw_seconds = time_call(lambda: build_posterior(X, y).sample(key, 1000))
        kind = "exact" if draws.exact else "chains"
        return float(evidence.stderr), evidence_seconds, draw_seconds, kind, round(draws.ess)

    _, first_call = time_call(run)
    row = run()
    gigabytes = memory() / 1e9
    print(json.dumps([*row, first_call, gigabytes, "met" if gigabytes < MAX_GIGABYTES else "MISSED"]))


def time_approximations():
    X, y = problems.simulated(300, 9000)
    print_header("300, 9000", "s", "Over the faster X X'", "Error in log Z")
    with jax.enable_x64(True):
        on_device, product = jax.numpy.asarray(X), jax.jit(lambda X: X @ X.T)
        general, symmetric = (
            measure_median_seconds(lambda: product(on_device)),
            measure_median_seconds(lambda: X @ X.T),
        )
    unit = min(general, symmetric)
    print_row("X X' in JAX", general, general / unit, "-")
    print_row("X X' in NumPy, which computes one triangle", symmetric, symmetric / unit, "-")
    log_z = build_posterior(X, y).evidence(jax.random.key(0)).log_z
    for name in "expectation_propagation", "partially_factorized", "mean_field":

        def fit(name=name):
            return getattr(build_posterior(X, y), name)()

        seconds = measure_median_seconds(fit)
        print_row(name, seconds, seconds / unit, fit().evidence.raw_log_z - log_z)
    print(f"\nThe target for EP is a ratio of at most {MAX_EP_RATIO}.")


def main():
    time_approximations()
    print_header(
        "n, p",
        "stderr",
        "Evidence, s",
        "1,000 draws, s",
        "Draws",
        "Effective",
        "Both, first call, s",
        "Peak GB",
        "Target",
    )
    for n, p in SIZES:
        output = subprocess.run(
            [sys.executable, "-m", "benchmarks.sun_scaling", str(n), str(p)],
            check=True,
            stdout=subprocess.PIPE,
        )
        print_row(f"{n}, {p}", *json.loads(output.stdout))


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*map(int, sys.argv[1:]))
    else:
        main()
