"""Check the mass of normalised priors: the exit status is 1 if any is rejected.

Run as ``python -m benchmarks.prior_mass [part of a name ...]``.
"""

import sys
import time

import jax

from bayesjax.core.prior_scan import check_prior, compute_prior_mass, scan_prior
from benchmarks import hard_problems, prior_problems, problems


def main():
    builders = prior_problems.BUILDERS | problems.regular() | hard_problems.BUILDERS
    rejected_count = 0
    print(f"{'prior':32} {'dim':>5} {'log mass':>9} {'lower':>9} {'upper':>9} {'CPU s':>6}")
    for name, build in builders.items():
        if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
            continue
        model = getattr(built := build(), "model", built)
        with jax.enable_x64(True):
            scan_prior(model)
            start = time.process_time()
            is_rejected = check_prior(model).improper.any()
            seconds = time.process_time() - start
            value, _, lower, upper = compute_prior_mass(model).log_mass
        rejected_count += is_rejected
        note = "REJECTED" if is_rejected else ""
        print(
            f"{name:32} {model.dim:5} {value:9.5f} {lower:9.5f} {upper:9.5f} {seconds:6.2f} {note}",
            flush=True,
        )
    return int(rejected_count > 0)


if __name__ == "__main__":
    sys.exit(main())
