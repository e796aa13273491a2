import jax
import numpy as np
import pytest

import bayesjax as bj
from bayesjax.engine.stopping import StoppingCriteria
from bayesjax.models.chain_convergence import Iteration, run_to_convergence

KEY = jax.random.key(0)


def run_bernoulli_chains(get_probability, tol=0.01, budget=20, kernel_change_index=None):
    """Sixteen chains of independent draws. An iteration takes one second, and records its index."""
    generator = np.random.default_rng(0)

    def run_iteration(key, index):
        sums = 100 * (generator.random((100, 16)) < get_probability(index)).mean(0)
        sums += 0 * get_probability(index)
        return index + 1, Iteration(sums[:, None], np.full(16, 100), index, index == kernel_change_index)

    return run_to_convergence(KEY, run_iteration, lambda _: 1.0, 0, StoppingCriteria(tol, budget))


def get_indices(estimate):
    return [iteration.record for iteration in estimate.iterations]


def test_run_discards_warmup_and_stops_at_tolerance():
    estimate = run_bernoulli_chains(lambda index: 0.3 if index else 1.0)
    assert estimate.status is bj.Status.OK and abs(estimate.mean - 0.3) < 4 * estimate.stderr <= 0.04
    assert get_indices(estimate) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("get_probability", "tol", "status", "iteration_count"),
    [
        pytest.param(lambda index: 0.3, 1e-4, bj.Status.IMPRECISE, 20, id="short"),
        pytest.param(lambda index: np.arange(16) % 2, 0.01, bj.Status.NOT_CONVERGED, 20, id="unmixed"),
        pytest.param(lambda index: index / 25, 0.01, bj.Status.NOT_CONVERGED, 20, id="drifting"),
        pytest.param(lambda index: np.nan, 0.01, bj.Status.NAN_DENSITY, 5, id="nan"),
    ],
)
def test_failed_run_has_status_and_stays_within_budget(get_probability, tol, status, iteration_count):
    estimate = run_bernoulli_chains(get_probability, tol)
    assert estimate.status is status and get_indices(estimate)[-1] + 1 == iteration_count


def test_kernel_change_discards_history_and_minimum_length_overrides_budget():
    estimate = run_bernoulli_chains(lambda index: 0.3, tol=1e-4, budget=2, kernel_change_index=2)
    assert get_indices(estimate) == [4, 5, 6, 7]


def test_run_far_above_budget_raises_before_first_iteration():
    with pytest.raises(ValueError, match=r"500 s exceeds the limit of 160 s for budget=40"):
        run_to_convergence(KEY, pytest.fail, lambda _: 100.0, None, StoppingCriteria(0.01, 40))
