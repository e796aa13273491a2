import jax
import numpy as np
import pytest

from bayesjax.engine.stopping import Progress, StoppingCriteria, run_until_tolerance


def count_iterations(tol, max_evaluations, min_count, failure_count):
    def iterate(count):
        count += 1
        return count, Progress(1 / count, 10 * count, 10, count < min_count, count >= failure_count)

    return run_until_tolerance(iterate, 0, StoppingCriteria(tol, max_evaluations))


@pytest.mark.parametrize("run", [count_iterations, jax.jit(count_iterations)], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0.21, 1e3, 0, 99), 5),
        ((0.01, 35.0, 0, 99), 3),
        ((0.01, 0.0, 0, 99), 1),
        ((np.inf, 1e3, 7, 99), 7),
        ((0.01, 1e3, 7, 2), 2),
    ],
)
def test_run_until_tolerance_stops_at_tolerance_budget_or_failure(run, arguments, expected):
    assert run(*arguments) == expected
