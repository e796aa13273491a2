"""What the benchmarks share: the cost measure, R, reference data and tables."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np


class Score(NamedTuple):
    """Accuracy and warm time over seeds. Cost is RMSE squared times seconds; lower is better."""

    rmse: float
    seconds: float

    @property
    def cost(self):
        return self.rmse**2 * self.seconds


def time_call(function, *args):
    """A call's result and its wall time."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return result, time.perf_counter() - start


def measure_median_seconds(function, repeats=21):
    """The median warm time of a call."""
    jax.block_until_ready(function())
    return float(np.median([time_call(function)[1] for _ in range(repeats)]))


def score(estimate, truth, num_seeds=20):
    """Score ``estimate(key) -> log Z``, after one call that compiles."""
    estimate(jax.random.key(num_seeds))
    values, seconds = zip(
        *(time_call(estimate, jax.random.key(seed)) for seed in range(num_seeds)), strict=True
    )
    return compute_score(values, seconds, truth)


def compute_score(values, seconds, truth):
    return Score(float(np.sqrt(np.mean((np.array(values, float) - truth) ** 2))), float(np.median(seconds)))


def memory(field="VmHWM"):
    """Bytes by Linux's account of this process: its peak by default. `getrusage` inherits the parent's."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def run_r(script, *args):
    """Run a script of peers/, and parse the JSON on the last line that it prints."""
    command = ["Rscript", str(Path(__file__).parent / "peers" / script), *map(str, args)]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1]
    )


def run_r_on(matrix, script, *args):
    """`run_r`, with the name of a CSV file of `matrix` as the first argument."""
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        np.savetxt(file.name, matrix, delimiter=",")
        return run_r(script, file.name, *args)


def read_csv(directory, name):
    """A dict of numeric columns from a data set that is not bundled."""
    table = np.genfromtxt(Path(directory) / f"{name}.csv", delimiter=",", names=True)
    return {column: table[column] for column in table.dtype.names}


def standardize(*columns):
    """A design matrix: an intercept, then each column centred and scaled."""
    return np.column_stack([np.ones(len(columns[0])), *((c - c.mean()) / c.std(ddof=1) for c in columns)])


def print_row(*cells):
    """One row of a Markdown table."""
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
        flush=True,
    )


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
