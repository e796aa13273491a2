"""The runner of a plan, which is the same code eagerly and in a trace."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.core.evidence import Attempt, RequiredCheck
from bayesjax.core.prior_scan import check_model
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine import progress
from bayesjax.engine.method import Method, MethodOutput
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.engine.state import PlanState
from bayesjax.numerics.control import (
    copy_to_host,
    get_array_module,
    is_concrete,
    is_tracing,
    make_placeholder,
    run_if,
)
from bayesjax.numerics.types import Boolean, Integer


class PlanResult(NamedTuple):
    """The selected result, with the evaluations of all methods, and the attempts with reconciled statuses."""

    best: MethodResult
    best_index: Integer
    attempts: tuple[Attempt, ...]
    is_invalid_input: Boolean


def run_plan(methods: Sequence[Method], state: PlanState) -> PlanState:
    """Run each method that applies and whose `should_run` holds."""
    if not is_tracing():
        state = dataclasses.replace(state, model=jax.device_put(state.model))
    for method in methods:
        if not method.is_applicable(state.structure):
            continue
        condition = method.should_run(state)
        if is_concrete(condition) and not condition:
            continue
        if method.requires_prior_scan and state.prior_scan is None:
            state = dataclasses.replace(state, prior_scan=check_model(state.key, state.model))
        progress.set_method_name(method.name)
        state = _record_output(state, method, condition, _run_method(method, state, condition))
    return state


def summarize_run(state: PlanState, omitted_methods: Sequence[Method] = ()) -> PlanResult:
    """Select the result of a run. It is NOT_APPLICABLE if one of `omitted_methods` should have checked it."""
    xp, reconciliation = get_array_module(), state.reconciliation
    if state.attempts:
        status = xp.asarray(reconciliation.statuses)[reconciliation.best_index]
        best = state.get_result(reconciliation.best_index)._replace(status=status)
    else:
        best = MethodResult.make_placeholder(1, state.model.dim)
    needs_check = reconciliation.has_answer & ~reconciliation.is_final
    for method in omitted_methods:
        if method.requires_complete_structure and method.is_applicable(state.structure):
            best = best.fail_if(needs_check & method.should_run(state), Status.NOT_APPLICABLE)
    attempts = tuple(
        dataclasses.replace(attempt, status=reconciliation.statuses[index])
        for index, attempt in enumerate(state.attempts)
    )
    is_invalid_input = np.False_ if state.prior_scan is None else xp.any(state.prior_scan.improper)
    return PlanResult(
        best._replace(evaluations=state.evaluations), reconciliation.best_index, attempts, is_invalid_input
    )


def compute_plan_result(
    state: PlanState, *, methods: tuple[Method, ...], omitted_methods: tuple[Method, ...] = ()
) -> PlanResult:
    """`run_plan`, then `summarize_run`."""
    return summarize_run(run_plan(methods, state), omitted_methods)


def _run_method(method: Method, state: PlanState, condition: Boolean | bool) -> MethodOutput:
    # Under vmap an element that does not need the method still runs it, so it gets no budget.
    budget = get_array_module().where(condition, state.criteria.max_evaluations - state.evaluations, 0)
    state = dataclasses.replace(state, criteria=state.criteria._replace(max_evaluations=budget))
    if is_concrete(condition):
        return copy_to_host(_compute_output(method, state))
    # The jit shares one trace between the placeholder and the call.
    compute = jax.jit(functools.partial(_compute_output, method, state))
    return run_if(condition, lambda _: compute(), make_placeholder(compute))


def _compute_output(method: Method, state: PlanState) -> MethodOutput:
    output = method.run(state)
    if isinstance(output, MethodResult):
        output = MethodOutput((output,))
    if not isinstance(output, MethodOutput):
        raise ValueError(f"run of method {method.name!r} must return a MethodResult; got {output!r}")
    for result in output.results:
        shapes = jnp.shape(result.points), jnp.shape(result.log_weights)
        if shapes not in (((0, 0), (0,)), ((*shapes[1], state.model.dim), shapes[1][:1])):
            raise ValueError(
                f"method {method.name!r} must return points of shape (n, {state.model.dim}) and log_weights "
                f"of shape (n,); got {shapes[0]} and {shapes[1]}"
            )
    return output._replace(results=tuple(map(cast_dtypes, output.results)))


def _record_output(
    state: PlanState, method: Method, condition: Boolean | bool, output: MethodOutput
) -> PlanState:
    xp, attempts = get_array_module(), []
    for kind, result in zip(method.attempt_kinds, output.results, strict=True):
        tried = xp.not_equal(result.status, int(Status.NOT_APPLICABLE)) & condition
        status = get_first_failure(
            (~tried, Status.NOT_APPLICABLE),
            (~result.is_ok & (result.status != int(Status.IMPRECISE)), result.status),
            (~xp.less(result.log_z, np.inf) | xp.isnan(result.stderr), Status.NAN_DENSITY),
        )
        is_imprecise = xp.greater(result.stderr, state.criteria.tol) & (not method.runs_until_tolerance)
        check = xp.where(is_imprecise, np.int32(RequiredCheck.ANY_METHOD), result.required_check)
        log_z, stderr = (xp.where(tried, value, np.nan) for value in (result.log_z, result.stderr))
        attempts.append(Attempt(kind.method, tried, log_z, stderr, status, check, *kind[1:]))
    evaluations = output.evaluations + sum(result.evaluations for result in output.results)
    return dataclasses.replace(
        state,
        modes=output.modes or state.modes,
        proposal=output.proposal or state.proposal,
        structure=output.structure or state.structure,
        attempts=(*state.attempts, *attempts),
        results=(*state.results, *output.results),
        evaluations=state.evaluations + evaluations,
    )
