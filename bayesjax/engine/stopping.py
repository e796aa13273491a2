"""The loop that runs until a tolerance is met or a budget is spent."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesjax.core.density import Density
from bayesjax.core.inputs import check_positive
from bayesjax.numerics.control import get_array_module, run_while
from bayesjax.numerics.types import Boolean, Real

DEFAULT_TOL = 0.01


class StoppingCriteria(NamedTuple):
    """The standard error to reach, and the budget."""

    tol: Real
    max_evaluations: Real


class Progress(NamedTuple):
    """The state of a run after an iteration.

    Attributes:
        stderr: The standard error so far.
        evaluations: The work so far, in the units of `StoppingCriteria.max_evaluations`.
        next_evaluations: The work of another iteration.
        needs_more_draws: Whether to continue even if `stderr` meets the tolerance.
        has_failed: Whether to stop, because more iterations cannot give a reliable result.
    """

    stderr: Real
    evaluations: Real
    next_evaluations: Real
    needs_more_draws: Boolean | bool = False
    has_failed: Boolean | bool = False


def make_criteria(density: Density, tol: Real, max_evaluations: Real | None) -> StoppingCriteria:
    """Check a user's settings. The default budget is a minute or two of a small CPU."""
    if max_evaluations is None:
        gradient_count = np.clip(2**35 / (density.cost + 8 * density.dim + 64), 2**21, 2**28)
        max_evaluations = gradient_count * density.gradient_call_count
    return StoppingCriteria(check_positive(tol, "tol"), check_positive(max_evaluations, "max_evaluations"))


def should_continue(progress: Progress, criteria: StoppingCriteria) -> Boolean:
    """Whether another iteration is both needed and within the budget."""
    xp = get_array_module()
    is_needed = xp.greater(progress.stderr, criteria.tol) | progress.needs_more_draws
    is_within_budget = progress.evaluations + progress.next_evaluations <= criteria.max_evaluations
    return is_needed & is_within_budget & xp.logical_not(progress.has_failed)


def run_until_tolerance[State](
    iterate: Callable[[State], tuple[State, Progress]], state: State, criteria: StoppingCriteria
) -> State:
    """Apply `iterate` once, and then while `should_continue` holds."""

    def run_iteration(pair: tuple[Boolean, State]) -> tuple[Boolean, State]:
        state, progress = iterate(pair[1])
        return should_continue(progress, criteria), state

    initial: tuple[Boolean, State] = (np.True_, state)
    return run_while(lambda pair: pair[0], run_iteration, initial)[1]
