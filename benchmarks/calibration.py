"""The coverage of the default call's error bars: 100 seeds a problem, or 10 where a run takes over 5 s.

python -m benchmarks.calibration [DIRECTORY] [--only REGEX] [--seeds N] [--log FILE]

DIRECTORY holds nodal.csv, radiata_friel_wyse.csv and radiata_williams.csv, which are not bundled. With --log,
finished problems are kept in FILE and are not run again. Without --only, the tables of
`benchmarks.batch_calibration` and `benchmarks.box_calibration` follow; each module also runs alone.
"""

import argparse
import collections
import json
import re
import time
import warnings
from pathlib import Path

import jax
import numpy as np

import bayesjax as bj
from benchmarks import batch_calibration, box_calibration, hard_problems, numpyro_problems, problems
from benchmarks.harness import print_header, print_row

Run = collections.namedtuple("Run", "error stderr score reliable seconds method")


def run(problem, seed):
    start, used = time.perf_counter(), time.process_time()
    result = bj.evidence(jax.random.key(seed), problem.model, progress=False)
    # On a busy machine the wall clock would cost a problem its seeds.
    seconds = min(time.perf_counter() - start, time.process_time() - used)
    error = result.log_z - problem.truth
    score = abs(error) / np.hypot(result.stderr, problem.truth_error)
    return Run(error, result.stderr, score, bool(result.reliable), seconds, result.method)


def run_seeds(problem, num_seeds):
    runs = [run(problem, seed) for seed in range(min(3, num_seeds))]
    count = num_seeds if min(run.seconds for run in runs) <= 5 else max(num_seeds // 10, len(runs))
    return runs + [run(problem, seed) for seed in range(len(runs), count)]


def load_or_compute(path, name, compute):
    """The runs that the log holds under this name, or else new ones, which are added to it."""
    known = dict(map(json.loads, path.read_text().splitlines())) if path and path.exists() else {}
    if name in known:
        return [Run(*fields) for fields in known[name]]
    runs = compute()
    if path:
        with path.open("a") as log:
            log.write(json.dumps([name, runs]) + "\n")
    return runs


def summarize_runs(runs):
    """The fraction flagged; of the reliable runs, coverage by two errors and the worst miss in errors."""
    scores = np.array([run.score for run in runs if run.reliable])
    return 1 - len(scores) / len(runs), float(np.mean(scores < 2)), float(scores.max(initial=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?")
    parser.add_argument("--only", default="")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--log", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bj.EvidenceWarning)

    print_header(
        "Problem",
        "Method",
        "Seeds",
        "Warm s",
        "RMSE",
        "Largest stderr",
        "Stderr / RMSE",
        "Flagged",
        "Covered",
        "Worst",
    )
    everything, ratios = [], []
    for name, build in (
        problems.regular(options.directory) | hard_problems.BUILDERS | numpyro_problems.BUILDERS
    ).items():
        if not re.search(options.only, name):
            continue
        runs = load_or_compute(options.log, name, lambda build=build: run_seeds(build(), options.seeds))
        everything += runs
        errors, stderrs, _, _, seconds, methods = map(np.array, zip(*runs, strict=True))
        rmse = np.sqrt(np.nanmean(errors**2))
        ratios.append(np.sqrt(np.mean(stderrs[np.isfinite(errors)] ** 2)) / rmse)
        method = collections.Counter(methods).most_common(1)[0][0]
        print_row(
            name,
            method,
            len(runs),
            np.median(seconds),
            rmse,
            stderrs.max(),
            ratios[-1],
            *summarize_runs(runs),
        )
        jax.clear_caches()

    flagged, covered, worst = summarize_runs(everything)
    print(
        f"\n{len(everything)} runs: {flagged:.2%} flagged (target under 2%), "
        f"{covered:.1%} covered by two errors (92%), worst miss {worst:.1f} errors (5). "
        f"Reported over real error (under 2): median {np.median(ratios):.2f}, largest {max(ratios):.2f}."
    )
    if not options.only:
        batch_calibration.main()
        box_calibration.main()


if __name__ == "__main__":
    main()
