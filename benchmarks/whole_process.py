"""Wall time and peak memory of a whole process: Pima beside R and under jit, and a million rows.

JAX stays at float32.

python -m benchmarks.whole_process
"""

import compileall
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.harness import print_header, print_row

ROOT = Path(__file__).parents[1]
PIMA = """
import jax, numpy as np, bayesjax as bj
from bayesjax.__main__ import logistic_regression
key, model = jax.random.key(0), logistic_regression(["npreg", "glu", "bmi", "ped"])
def compute_log_z(scale):
    return bj.evidence(key, model.with_data((scale * model.data[0], model.data[1]))).log_z
assert np.isfinite({}).all()
"""
# Each call, and its target as a multiple of the plain call's time.
TRACED_CALLS = {
    "jit, concrete data": ("jax.jit(lambda key: bj.evidence(key, model).log_z)(key)", 3),
    "jit, traced data": ("jax.jit(compute_log_z)(1.0)", 3),
    "jit(vmap(grad)), 8 data sets": ("jax.jit(jax.vmap(jax.grad(compute_log_z)))(np.linspace(0.5, 2, 8))", 4),
}
MILLION_ROWS = """
import jax, bayesjax as bj
from benchmarks.problems import linear_regression
model, truth, _ = linear_regression(6, 1_000_000)
result = bj.evidence(jax.random.key(0), model)
print(f"error {result.log_z - truth:.4f}, stderr {result.stderr:.4f}")
"""


def run_process(*command):
    """Seconds, peak megabytes and output."""
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output.strip()


def main():
    # An installed package has its bytecode ready.
    compileall.compile_dir(ROOT / "bayesjax", quiet=1)
    calls = ["bj.evidence(key, model).log_z", *(call for call, _ in TRACED_CALLS.values())]
    commands = [(sys.executable, "-c", PIMA.format(call)) for call in calls]
    commands.append(("Rscript", "benchmarks/peers/mcmclogit.R", "bayesjax/data/pima.csv", "1"))
    plain, *traced, peer = np.median(
        [[run_process(*command)[:2] for command in commands] for _ in range(5)], 0
    )
    print_header("Process", "Seconds", "Peak MB", "Note")
    print_row(
        f"Pima, JAX {jax.__version__}", plain[0], round(plain[1]), f"{plain[0] / peer[0]:.2f} x R (target 1)"
    )
    print_row("Pima, R MCMClogit + bridge", peer[0], round(peer[1]), "")
    for (name, (_, target)), (seconds, memory) in zip(TRACED_CALLS.items(), traced, strict=True):
        print_row(
            f"Pima, {name}", seconds, round(memory), f"{seconds / plain[0]:.2f} x plain (target {target})"
        )
    seconds, memory, output = run_process(sys.executable, "-c", MILLION_ROWS)
    print_row("Linear regression, a million rows", seconds, round(memory), f"{output} (target 2,000 MB)")


if __name__ == "__main__":
    main()
