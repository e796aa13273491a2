"""Why an estimate can or cannot be trusted."""

import enum

import numpy as np
from jax import Array

from bayesjax.numerics.control import get_array_module, is_tracing
from bayesjax.numerics.types import Boolean, Integer


class Status(enum.IntEnum):
    """The result of an estimate's checks. Only `OK` and `IMPRECISE` are reliable.

    Examples:
        >>> bj.Status.POOR_OVERLAP.advice[:48]
        'The proposal and the posterior hardly overlap. F'
    """

    OK = 0
    IMPRECISE = 1
    APPROXIMATION = 2
    NAN_DENSITY = 3
    NO_FINITE_START = 4
    HEAVY_TAILS = 5
    POOR_OVERLAP = 6
    NOT_CONVERGED = 7
    DRAWS_MISMATCH = 8
    MISSED_MASS = 9
    UNFINISHED = 10
    DISAGREEMENT = 11
    ROUNDING = 12
    NOT_APPLICABLE = 13
    INVALID_INPUT = 14

    @property
    def advice(self) -> str:
        """The cause, and what to do next."""
        return _ADVICE[self]


_ADVICE = {
    Status.OK: "The estimate passed every check.",
    Status.IMPRECISE: "The budget ran out before the standard error reached tol. The estimate and its error "
    "hold; raise the budget for more precision.",
    Status.APPROXIMATION: "This is an approximation whose error is unknown. Read it from raw_log_z, or call "
    "evidence for an estimate with an error.",
    Status.NAN_DENSITY: "The log density is NaN or plus infinity where the posterior may have mass. Check "
    "the declared supports and the data, and return -inf where the density is zero.",
    Status.NO_FINITE_START: "The log density was not finite at any starting point. Check the declared "
    "supports and the data, or supply sample_prior.",
    Status.HEAVY_TAILS: "The weights have so heavy a tail that their variance may be infinite. Use a "
    "proposal that is closer to the posterior, or call evidence.",
    Status.POOR_OVERLAP: "The proposal and the posterior hardly overlap. Fit the proposal better, supply "
    "more draws, or call evidence.",
    Status.NOT_CONVERGED: "The sampler or optimiser did not converge. Run it for longer, or reparametrise "
    "the model.",
    Status.DRAWS_MISMATCH: "The draws do not follow this model's posterior. Check that they come from the "
    "same model and data, are on the constrained scale, and exclude warm-up.",
    Status.MISSED_MASS: "The posterior has mass that the draws or the proposal may have missed, such as "
    "another mode or a funnel's neck. Call evidence without method or draws; if that fails too, supply "
    "sample_prior or non-centre the model.",
    Status.UNFINISHED: "Tempering did not reach the posterior within its limit. Raise the budget, and check "
    "that the posterior is proper.",
    Status.DISAGREEMENT: "Two estimates differ by more than their errors allow, so one has missed mass, "
    "and no further method confirmed the other. Check that sample_prior matches a normalised log_prior, or "
    "raise the budget.",
    Status.ROUNDING: "The log density is too large for this floating-point precision. Call outside jit, or "
    "enable float64.",
    Status.NOT_APPLICABLE: "The given method or plan does not suit this model and data. Call evidence "
    "without method and plan, or build the plan on this data.",
    Status.INVALID_INPUT: "An input is invalid. Make the same call outside jit to see which.",
}


def get_first_failure(*checks: tuple[Boolean | bool, Integer]) -> Array:
    """The status of the first ``(condition, status)`` pair whose condition holds, else `Status.OK`."""
    xp = get_array_module()
    code = xp.asarray(int(Status.OK), "int32")
    for has_failed, status in reversed(checks):
        code = xp.where(has_failed, xp.asarray(status, "int32"), code)
    return code


def check_finite_start(status: Integer) -> None:
    """Outside a trace, a model with no finite point is bad input rather than a failed estimate."""
    if not is_tracing() and status == Status.NO_FINITE_START:
        raise ValueError(f"model has no finite starting point. {Status.NO_FINITE_START.advice}")


def is_reliable(status: Integer) -> Boolean:
    """Whether a status code, or each of an array of them, is OK or IMPRECISE.

    The result is never a Python bool, whose negation with ``~`` is always true.
    """
    return (np.int32(status) if isinstance(status, int) else status) <= int(Status.IMPRECISE)
