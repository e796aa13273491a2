"""The comparison of a run's estimates with each other, which selects its result."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesjax.core.evidence import Attempt, RequiredCheck
from bayesjax.core.status import Status
from bayesjax.engine.thresholds import exceeds_significantly
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.types import Boolean, Integer, NumericArray

# Above this standard error, an estimate that failed its checks is too skewed to serve as a lower bound.
_MAX_BOUND_STDERR = 0.3


class Reconciliation(NamedTuple):
    """What a sequence of attempts establishes.

    Attributes:
        statuses: Each attempt's status, with DISAGREEMENT for an estimate that a conflict puts in doubt.
        best_index: The attempt to report: the most precise that stands, or else the most informative failure.
        highest_index: The attempt that gives the highest lower bound.
        has_answer: Whether some estimate stands, or rounding rules out every method.
        is_final: Whether, in addition, that estimate asks for no further check.
        has_conflict: Whether some estimate is in doubt.
    """

    statuses: NumericArray
    best_index: Integer
    highest_index: Integer
    has_answer: Boolean
    is_final: Boolean
    has_conflict: Boolean


def reconcile_attempts(attempts: Sequence[Attempt]) -> Reconciliation:
    """Compare every pair of estimates. Missed mass makes an estimate too low, so:

    - An estimate significantly below a lower bound has missed mass, whichever of the two came first.
    - An estimate that was fitted to the output of such an attempt is in doubt too.
    - If two estimates conflict although both passed their own checks, each stands only if another estimator
      agrees with it. A lower one that asked for a further check has not passed: it failed that check.
    """
    if not attempts:
        return Reconciliation(np.zeros(0, np.int32), 0, 0, np.False_, np.False_, np.False_)
    xp, indices = get_array_module(), np.arange(len(attempts))
    tried, log_z, stderr, status, check = (
        xp.stack([getattr(attempt, field) for attempt in attempts])
        for field in ("tried", "raw_log_z", "stderr", "status", "required_check")
    )
    names = np.array([attempt.method for attempt in attempts])
    is_unbiased = np.array([attempt.is_lower_bound for attempt in attempts])
    is_dependent = np.array([attempt.depends_on_previous for attempt in attempts]) & (indices > 0)

    def has_status(code: Status) -> NumericArray:
        return tried & (status == int(code))

    is_ok = has_status(Status.OK)
    is_bound = is_unbiased & (is_ok | (tried & (stderr < _MAX_BOUND_STDERR) & ~has_status(Status.UNFINISHED)))
    # Row i, column j: attempt i is significantly above attempt j.
    is_above = exceeds_significantly(log_z[:, None], stderr[:, None], log_z, stderr) & tried
    conflicts = is_above | is_above.T
    has_missed_mass = xp.any(is_above & is_bound[:, None], 0)
    is_candidate = is_ok & ~has_missed_mass & ~(is_dependent & xp.roll(has_missed_mass, 1))
    is_confirmed = xp.any(~conflicts & (names[:, None] != names) & is_candidate, 1)
    is_contested = xp.any(is_ok & (is_above.T | (is_above & (check == int(RequiredCheck.NONE)))), 1)
    is_accepted = is_candidate & (~is_contested | is_confirmed)
    is_doubted = is_ok & ~is_accepted
    # An unconfirmed estimate does not outweigh a NaN that another method met near the posterior.
    is_accepted &= (check != int(RequiredCheck.ANY_METHOD)) | ~xp.any(has_status(Status.NAN_DENSITY))

    min_check = xp.min(xp.where(is_accepted, check, len(RequiredCheck)))
    most_precise = xp.argmin(xp.where(is_accepted & (check == min_check), xp.nan_to_num(stderr), np.inf))
    failure_rank = xp.where(tried & (is_doubted | ~is_ok), indices + len(indices) * is_doubted, -1)
    is_rounded = xp.any(has_status(Status.ROUNDING))
    return Reconciliation(
        statuses=xp.where(is_doubted, np.int32(Status.DISAGREEMENT), status),
        best_index=xp.where(xp.any(is_accepted), most_precise, xp.argmax(failure_rank)).astype(np.int32),
        highest_index=xp.argmax(xp.where(is_bound, xp.nan_to_num(log_z, nan=-np.inf), -np.inf)),
        has_answer=(min_check <= int(RequiredCheck.STRUCTURED_METHOD)) | is_rounded,
        is_final=(min_check == int(RequiredCheck.NONE)) | is_rounded,
        has_conflict=xp.any(is_doubted),
    )
