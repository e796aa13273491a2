"""Methods that a trace does not compile, and that run on the host for the inputs that need them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.core.model import Model
from bayesjax.engine.method import AttemptKind, Method, MethodOutput
from bayesjax.engine.result import MethodResult, resize_points
from bayesjax.engine.runner import run_plan
from bayesjax.engine.state import PlanState
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.host_callback import call_on_host
from bayesjax.numerics.types import Boolean, NumericArray, Real


class _HostOutput(NamedTuple):
    """A result without points for each attempt, and the points of the best."""

    results: tuple[MethodResult, ...]
    points: NumericArray
    log_weights: NumericArray
    evaluations: Real


@dataclasses.dataclass(frozen=True)
class DeferredMethods(Method):
    """Runs `methods` from the start, as a plain call does, so only those that are needed get compiled.

    Attributes:
        methods: The methods.
        point_count: The number of weighted points to return.
    """

    name = "deferred_methods"
    runs_until_tolerance = True

    methods: tuple[Method, ...]
    point_count: int

    @property
    def attempt_kinds(self) -> tuple[AttemptKind, ...]:
        return tuple(kind for method in self.methods for kind in method.attempt_kinds)

    def should_run(self, state: PlanState) -> Boolean:
        xp = get_array_module()
        is_invalid_input = xp.any(state.get_prior_scan().improper)
        return _is_any_needed(self.methods, state) & ~is_invalid_input

    def run(self, state: PlanState) -> MethodOutput:
        initial = dataclasses.replace(
            state, modes=None, proposal=None, attempts=(), results=(), evaluations=0.0
        )
        placeholder = self._summarize(initial, [])
        output = call_on_host(
            functools.partial(self._run_eagerly, placeholder), placeholder, self.should_run(state), initial
        )
        results = (
            result._replace(points=output.points, log_weights=output.log_weights) for result in output.results
        )
        return MethodOutput(tuple(results), evaluations=output.evaluations)

    def _run_eagerly(self, placeholder: _HostOutput, is_needed: Boolean, state: PlanState) -> _HostOutput:
        # Under vmap, the elements that need no further method get here too.
        if not is_needed or _is_bound_to_another_device(state.model):
            return placeholder
        attempt_indices: list[int | None] = []
        for method in self.methods:
            start, state = len(state.attempts), run_plan([method], state)
            has_run = len(state.attempts) > start
            attempt_indices += [start + i if has_run else None for i in range(len(method.attempt_kinds))]
        return self._summarize(state, attempt_indices)

    def _summarize(self, state: PlanState, attempt_indices: Sequence[int | None]) -> _HostOutput:
        with jax.core.eval_context():
            empty = MethodResult.make_placeholder(0, 0)
            results = [empty] * len(self.attempt_kinds)
            for position, index in enumerate(attempt_indices):
                if index is not None:
                    results[position] = state.results[index]._replace(
                        points=empty.points,
                        log_weights=empty.log_weights,
                        log_ratios=None,
                        evaluations=empty.evaluations,
                        required_check=state.attempts[index].required_check,
                    )
            best = state.get_result(state.reconciliation.best_index) if state.attempts else empty
            best = resize_points(best, self.point_count, state.model.dim)
            return _HostOutput(
                tuple(results),
                best.points,
                best.log_weights,
                np.float64(state.evaluations + bool(attempt_indices)),
            )


def _is_bound_to_another_device(model: Model) -> bool:
    """Whether a committed constant would run the density on the caller's device, which can deadlock."""
    point = jnp.zeros(model.dim)
    return _evaluate_density(model, point).devices() != point.devices()


@jax.jit
def _evaluate_density(model: Model, point: jax.Array) -> jax.Array:
    return model.log_density(point)


def _is_any_needed(methods: Sequence[Method], state: PlanState) -> Boolean:
    """Whether there is no answer, or one that asks for a check which one of `methods` can make."""
    reconciliation = state.reconciliation
    can_check = any(m.requires_complete_structure and m.is_applicable(state.structure) for m in methods)
    return ~(reconciliation.is_final if can_check else reconciliation.has_answer)
