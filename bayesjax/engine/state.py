"""The state that the methods of a plan share."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jax import Array

from bayesjax.core.evidence import Attempt
from bayesjax.core.model import Model
from bayesjax.core.modes import Modes
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status
from bayesjax.core.structure import ModelStructure
from bayesjax.engine.reconciliation import Reconciliation, reconcile_attempts
from bayesjax.engine.result import MethodResult, resize_points
from bayesjax.engine.stopping import StoppingCriteria
from bayesjax.numerics.control import is_concrete, is_tracing, select_tree
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import Integer, NumericArray, Real

DEFAULT_DRAW_COUNT = 2048


class Folds(NamedTuple):
    """Posterior points of shape ``(2, draw, dim)``, with the status and evaluations of their sampler."""

    points: NumericArray
    status: Integer = np.int32(Status.OK)
    evaluations: Real = 0.0


@frozen
class PlanState:
    """What a method reads: the inputs of the call, and whatever earlier methods found.

    Attributes:
        key: The call's PRNG key.
        model: The model.
        structure: Its `ModelStructure`.
        criteria: `tol`, and for a running method the rest of the budget, as `max_evaluations`.
        prior_scan: The location and scale of the prior along each axis.
        folds: The user's posterior draws, if any.
        draw_count: How many posterior draws the call returns.
        modes: The posterior's modes, once searched for.
        proposal: The last proposal that a method shared.
        attempts: The estimates so far, each with the status that its own method gave.
        results: The `MethodResult` of each attempt.
        evaluations: Calls of the user's likelihood so far.

    Examples:
        >>> class UnlessAnswered(bj.Method):
        ...     name = "unless_answered"
        ...     def should_run(self, state: bj.PlanState):
        ...         return ~state.reconciliation.has_answer
    """

    key: Array
    model: Model
    structure: ModelStructure
    criteria: StoppingCriteria
    prior_scan: PriorScan | None = None
    folds: Folds | None = None
    draw_count: int = static(default=DEFAULT_DRAW_COUNT)
    modes: Modes | None = None
    proposal: Proposal | None = None
    attempts: tuple[Attempt, ...] = ()
    results: tuple[MethodResult, ...] = ()
    evaluations: Real = 0.0

    @staticmethod
    def create(
        key: Array,
        model: Model,
        criteria: StoppingCriteria,
        prior_scan: PriorScan | None,
        structure: ModelStructure | None = None,
    ) -> PlanState:
        # The declarations are the model's own, whichever model `structure` was detected on.
        structure = dataclasses.replace(
            structure or model.structure,
            conjugacy=model.structure.conjugacy,
            dim=model.dim,
            cost=model.cost,
            is_differentiable=model.differentiable,
        )
        return PlanState(key, model, structure, criteria, prior_scan)

    @property
    def reconciliation(self) -> Reconciliation:
        """`reconcile_attempts` of the attempts so far: `has_answer`, `is_final`, `best_index` and more."""
        # A value that was computed in one trace must not be kept for another.
        return reconcile_attempts(self.attempts) if is_tracing() else self._concrete_reconciliation

    @functools.cached_property
    def _concrete_reconciliation(self) -> Reconciliation:
        return reconcile_attempts(self.attempts)

    @property
    def min_point_count(self) -> int:
        """How many weighted points a method should return so that `draw_count` draws are mostly distinct."""
        return 0 if self.draw_count <= DEFAULT_DRAW_COUNT else 2 << (self.draw_count - 1).bit_length()

    def get_modes(self) -> Modes:
        if self.modes is None:
            raise ValueError("plan has a method that needs the modes, but no mode_search before it")
        return self.modes

    def get_prior_scan(self) -> PriorScan:
        assert self.prior_scan is not None, "run_plan scans the prior for a method with requires_prior_scan"
        return self.prior_scan

    def get_result(self, index: Integer) -> MethodResult:
        """Return the result of the attempt at `index`, which may be traced."""
        if is_concrete(index):
            return self.results[int(index)]
        point_count = max(1, *(len(result.points) for result in self.results))
        selected, *others = (resize_points(result, point_count, self.model.dim) for result in self.results)
        for other_index, other in enumerate(others, 1):
            selected = select_tree(np.int32(other_index) == index, other, selected)
        return selected
