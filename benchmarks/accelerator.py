"""The checks and benchmarks of a GPU or TPU, in one command. The tests need the `all` and `test` extras.

python -m benchmarks.accelerator [tests | batch | single]
"""

import os
import subprocess
import sys

import jax

import bayesjax as bj
from benchmarks import hard_problems, problems, sun_problems
from benchmarks.harness import measure_median_seconds, print_header, print_row, time_call

# Taken as needed, the memory is enough for this process and the tests together.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
KEY = jax.random.key(0)


def tests():
    workers = str(min(os.cpu_count(), 12))
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", workers], check=True)


def batches():
    """The aim on an H100 is 100,000 data sets a second."""
    from benchmarks import batch

    batch.rate(100_000)


def single():
    print_header("Problem", "First call, s", "Warm s", "Error", "stderr")
    for name, (model, truth, _) in {
        "Pima": problems.pima(),
        "Linear, a million rows": problems.linear_regression(6, 1_000_000),
        "500 groups": hard_problems.BUILDERS["500 groups, normal"](),
    }.items():
        result, cold = time_call(bj.evidence, KEY, model)
        warm = measure_median_seconds(lambda model=model: bj.evidence(KEY, model), 3)
        print_row(name, cold, warm, result.log_z - truth, result.stderr)
    X, y = sun_problems.simulated(1000, 50_000)

    def probit():
        return bj.sun.probit(X, y, prior=bj.sun.normal(0.0, 5.0)).evidence(KEY)

    result, cold = time_call(probit)
    print_row("Probit, 1,000 by 50,000", cold, measure_median_seconds(probit, 3), "-", result.stderr)


if __name__ == "__main__":
    parts = {"tests": tests, "batch": batches, "single": single}
    if jax.default_backend() == "cpu":
        sys.exit("JAX has found no accelerator")
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)
    for part in sys.argv[1:] or parts:
        parts[part]()
