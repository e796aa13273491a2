import jax
import numpy as np
import pytest

from bayesjax import Status
from bayesjax.core.evidence import Attempt, RequiredCheck
from bayesjax.engine.reconciliation import reconcile_attempts

OK, DISAGREEMENT = Status.OK, Status.DISAGREEMENT


def make_attempt(method, log_z, stderr=0.01, status=OK, tried=True, check=RequiredCheck.NONE, **kind):
    return Attempt(method, np.bool_(tried), log_z, stderr, np.int32(status), np.int32(check), **kind)


def make_bridge(log_z):
    return make_attempt("smc_bridge", log_z, 0.003, depends_on_previous=True)


def make_given_draws(log_z):
    return make_attempt("bridge_sampling", log_z, 0.001, check=RequiredCheck.ANY_METHOD, is_lower_bound=False)


# The attempts, their expected statuses, and the index of the answer.
CASES = {
    "agreement selects the most precise": ([make_attempt("smc", 0.02), make_bridge(0.0)], [OK, OK], 1),
    "later is lower": ([make_attempt("a", 1.0), make_attempt("b", 0.0)], [DISAGREEMENT] * 2, None),
    "later is higher": ([make_attempt("a", 0.0), make_attempt("b", 1.0)], [DISAGREEMENT] * 2, None),
    "a third confirms the higher": (
        [make_attempt("a", 0.0), make_attempt("b", 1.0, 0.005), make_attempt("c", 1.01)],
        [DISAGREEMENT, OK, OK],
        1,
    ),
    "a third cannot confirm the lower": (
        [make_attempt("a", 0.0), make_attempt("b", 1.0), make_attempt("c", 0.0)],
        [DISAGREEMENT] * 3,
        None,
    ),
    "an estimator cannot confirm itself": (
        [make_attempt("a", 1.0), make_attempt("b", 0.0), make_attempt("a", 1.0)],
        [DISAGREEMENT] * 3,
        None,
    ),
    "a failed estimate is a lower bound": (
        [make_attempt("a", 1.0, status=Status.HEAVY_TAILS), make_attempt("b", 0.0)],
        [Status.HEAVY_TAILS, DISAGREEMENT],
        None,
    ),
    "a failed lower estimate is no conflict": (
        [make_attempt("a", -9.0, status=Status.POOR_OVERLAP), make_attempt("b", 0.0)],
        [Status.POOR_OVERLAP, OK],
        1,
    ),
    "a lower estimate fails the check that it asked for": (
        [make_attempt("a", -1.0, check=RequiredCheck.STRUCTURED_METHOD), make_attempt("b", 0.0)],
        [DISAGREEMENT, OK],
        1,
    ),
    "a noisy or unfinished one is no bound": (
        [
            make_attempt("a", 9.0, 1.0, Status.POOR_OVERLAP),
            make_attempt("b", 9.0, status=Status.UNFINISHED),
            make_attempt("c", 0.0),
        ],
        [Status.POOR_OVERLAP, Status.UNFINISHED, OK],
        2,
    ),
    "a bridge far above failed particles": (
        [make_attempt("smc", 0.0, 0.15, Status.NOT_CONVERGED), make_bridge(4.5)],
        [Status.NOT_CONVERGED, DISAGREEMENT],
        None,
    ),
    "a restart resolves it": (
        [make_attempt("smc", 0.0), make_bridge(4.5), make_attempt("smc", 4.61), make_bridge(4.615)],
        [DISAGREEMENT, DISAGREEMENT, OK, OK],
        3,
    ),
    "given draws are outvoted": (
        [make_given_draws(1.0), make_attempt("a", 0.0, 0.005), make_attempt("b", 0.0)],
        [DISAGREEMENT, OK, OK],
        1,
    ),
    "an unconditional estimate is preferred": ([make_given_draws(0.0), make_attempt("a", 0.0)], [OK, OK], 1),
    "an attempt that did not run is ignored": (
        [make_attempt("a", 0.0), make_attempt("b", 5.0, tried=False)],
        [OK, OK],
        0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_reconcile_attempts(name):
    attempts, expected_statuses, expected_index = CASES[name]
    result = reconcile_attempts(attempts)
    assert result.statuses.tolist() == expected_statuses
    assert result.has_answer == (expected_index is not None)
    if expected_index is None:
        assert result.statuses[result.best_index] == DISAGREEMENT and result.has_conflict
    else:
        assert result.best_index == expected_index


def test_reconcile_attempts_gives_the_same_result_under_jit():
    attempts = CASES["a restart resolves it"][0]
    for traced, eager in zip(
        jax.jit(reconcile_attempts)(attempts), reconcile_attempts(attempts), strict=True
    ):
        assert np.array_equal(traced, eager)


def test_unchecked_estimate_is_reported_unless_another_method_met_nan():
    for status, expected_index in ((Status.NOT_CONVERGED, 0), (Status.NAN_DENSITY, 1)):
        result = reconcile_attempts([make_given_draws(0.0), make_attempt("smc", np.nan, np.nan, status)])
        assert result.best_index == expected_index and not result.has_answer
