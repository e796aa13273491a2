"""CPU seconds and evaluations of the prior scan, the check of the prior's mass, and structure detection.

Run as ``python -m benchmarks.structure_scaling [model ...]``. Times include compilation.
"""

import dataclasses
import resource
import sys
import time
from unittest import mock

import jax

from bayesjax.core import prior_gradients
from bayesjax.core.prior_program import PriorProgram
from bayesjax.core.prior_scan import compute_prior_mass, scan_prior
from bayesjax.numerics.precision import full_precision
from bayesjax.search.structure_detection import detect_structure
from benchmarks.structure_problems import BUILDERS

DIMS = (200, 2_000, 20_000)


@dataclasses.dataclass
class Measurement:
    seconds: float = 0.0
    prior_evaluations: int = 0


def measure_call(function, *args):
    """Return the result, with the CPU time and the points at which the prior alone was evaluated."""
    measurement = Measurement()

    def patch_counter(owner, name):
        original = getattr(owner, name)

        def count_points(prior, points):
            measurement.prior_evaluations += len(points)
            return original(prior, points)

        return mock.patch.object(owner, name, count_points)

    with patch_counter(PriorProgram, "evaluate"), patch_counter(prior_gradients, "differentiate_prior"):
        start = time.process_time()
        result = function(*args)
        measurement.seconds = time.process_time() - start
    return result, measurement


def main():
    print("| Model | dim | Scan s | evaluations | Mass s | evaluations | Detection s | gradients | Blocks |")
    print("|---" * 9 + "|")
    for name in sys.argv[1:] or BUILDERS:
        for dim in DIMS:
            # A prior that an earlier row has scanned would come from the cache.
            model = BUILDERS[name](dim + 2 * list(BUILDERS).index(name))
            with full_precision(float64=True):
                prior_scan, scan = measure_call(scan_prior, model)
                mass, check = measure_call(compute_prior_mass, model)
                (structure, gradient_count), detection = measure_call(
                    detect_structure, jax.random.key(0), model, prior_scan, model.structure
                )
            check_seconds = "too large" if mass.is_too_large else f"{check.seconds:.1f}"
            blocks = ", ".join("{} x {}".format(*block.shape) for block in structure.effects.blocks)
            print(
                f"| {name} | {model.dim} | {scan.seconds:.1f} | {scan.prior_evaluations} | {check_seconds} "
                f"| {check.prior_evaluations} | {detection.seconds:.1f} | {gradient_count} | {blocks} |",
                flush=True,
            )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10:.0f} MB")


if __name__ == "__main__":
    main()
