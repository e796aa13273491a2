"""Every public feature through each interface, on a small and a tenfold input, beside its floor and a peer.

python -m benchmarks.wide [REGEX]

Each row runs in a process of its own. Its floor is the minimum work of the method: for most, as many
evaluations of the density (or its gradient) as the result reports, in one compiled loop.
"""

import collections
import json
import re
import subprocess
import sys
import time
import warnings

START = time.perf_counter()
import jax  # noqa: E402

import bayesjax as bj  # noqa: E402

IMPORT_SECONDS = time.perf_counter() - START
from benchmarks.harness import measure_median_seconds, memory, print_header, print_row, time_call  # noqa: E402


def measure(name):
    """Print the cold times of the small input, then the warm time, its ratio and the memory of each."""
    from benchmarks.wide_rows import ROWS

    warnings.simplefilter("ignore", bj.EvidenceWarning)
    event_seconds, measurements = collections.Counter(), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: event_seconds.update({event: seconds})
    )
    for scale in (1, 10):
        call, floor = ROWS[name](scale)
        event_seconds.clear()
        _, cold = time_call(call)
        compiling = sum(seconds for event, seconds in event_seconds.items() if "backend_compile" in event)
        result, warm = time_call(call)
        warm = measure_median_seconds(call, 3) if warm < 0.3 else warm
        peak = memory() / 1e6
        measurements += [[IMPORT_SECONDS, max(cold - compiling - warm, 0.0), compiling]] if scale == 1 else []
        measurements += [[warm, float(warm / floor(result)), round(peak)]]
    print(json.dumps(measurements))


def run_in_subprocess(*arguments):
    command = [sys.executable, "-m", "benchmarks.wide", *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def main(pattern=""):
    from benchmarks.wide_peers import time_peer
    from benchmarks.wide_rows import ROWS

    rows = {}
    for name in filter(re.compile(pattern).search, ROWS):
        cold, *sizes = run_in_subprocess("--row", name)
        peer, times = time_peer(name)
        speedups = [peer_seconds / size[0] for peer_seconds, size in zip(times, sizes, strict=True)]
        shortfall = max(
            min(size[1] / 3, 2 / max(speedup, 1e-9)) for size, speedup in zip(sizes, speedups, strict=True)
        )
        peer_cell = f"{peer}: {speedups[0]:.2g}, {speedups[1]:.2g}" if peer else ""
        rows[name] = (
            shortfall,
            [*cold, *sizes[0], *sizes[1], peer_cell, "met" if shortfall <= 1 else "MISSED"],
        )
        print(name, rows[name], file=sys.stderr, flush=True)
    columns = (
        "Warm s",
        "Over floor",
        "MB",
        "Tenfold: warm s",
        "Over floor",
        "MB",
        "Peer's time over ours",
        "",
    )
    print_header("Feature", "Import s", "Trace s", "Compile s", *columns)
    for name, (_, cells) in sorted(rows.items(), key=lambda row: -row[1][0]):
        print_row(name, *(float(f"{x:.2g}") if isinstance(x, float) else x for x in cells))
    print("\nThe largest shortfall is first. The target is 3 times the floor, or half of the peer's time.")


if __name__ == "__main__":
    measure(sys.argv[2]) if sys.argv[1:2] == ["--row"] else main(*sys.argv[1:])
