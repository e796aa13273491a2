"""The limits from which every method derives its status."""

from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.types import Boolean, Real

MAX_RHAT = 1.05
# Weights have infinite variance above this Pareto shape.
STRICT_PARETO_K = 0.5
# Below this relative ESS, importance sampling from the modes may undersample a funnel's neck.
MIN_REGULAR_RELATIVE_ESS = 0.8
_CONFLICT_STDERR_COUNT = 5
# A quasi-Monte Carlo error can be smaller than the bias from an optimiser's tolerance.
_MIN_CONFLICT = 0.002


def exceeds_significantly(first: Real, first_stderr: Real, second: Real, second_stderr: Real) -> Boolean:
    """Whether the log estimate `first` is above `second` by more than their errors allow. False for NaN."""
    xp = get_array_module()
    return xp.greater(
        first, second + _CONFLICT_STDERR_COUNT * xp.hypot(first_stderr, second_stderr) + _MIN_CONFLICT
    )
