"""The choice of which methods a trace compiles when no plan is given. The others run on the host."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from bayesjax.core.structure import ModelStructure
from bayesjax.engine.adaptive_sampling import choose_iteration_size
from bayesjax.engine.deferred import DeferredMethods
from bayesjax.engine.method import Method
from bayesjax.engine.runner import PlanResult, compute_plan_result, run_plan
from bayesjax.engine.state import PlanState
from bayesjax.engine.stopping import DEFAULT_TOL, make_criteria
from bayesjax.estimators.mode_importance import Fit, ModeImportanceSampling
from bayesjax.estimators.searches import ModeSearch
from bayesjax.numerics.control import call_without_gradient, is_concrete, is_only_differentiated, is_tracing
from bayesjax.search.mode_search import SearchOptions


def run_methods(state: PlanState, methods: tuple[Method, ...]) -> PlanResult:
    """Return what `methods` give in a plain call. A trace compiles only those that it is likely to need."""
    if not is_tracing() or is_only_differentiated(state):
        return call_without_gradient(compute_plan_result, state, methods=methods)
    point_count = max(choose_iteration_size(state.model, 2**15), state.min_point_count)
    host_methods, first_methods = _split_first_methods(methods, state.structure)
    if (pilot_state := get_concrete_state(state)) is None:
        compiled = (
            (DeferredMethods(host_methods, point_count), *first_methods) if host_methods else first_methods
        )
    else:
        with jax.core.eval_context():
            compiled, final = run_pilot(pilot_state, (*host_methods, *first_methods))
            if not final.reconciliation.is_final:
                compiled, final = run_pilot(pilot_state, methods)
        state = dataclasses.replace(state, structure=final.structure)
    staged = (*compiled, DeferredMethods(methods, point_count))
    return call_without_gradient(compute_plan_result, state, methods=staged)


def run_pilot(state: PlanState, methods: Sequence[Method]) -> tuple[tuple[Method, ...], PlanState]:
    """Run `methods` eagerly. Return those that ran, specialised, and the final state."""
    needed = []
    for method in methods:
        if method.is_applicable(state.structure) and method.should_run(state):
            needed.append(method)
            state = run_plan([method], state)
    return tuple(method.specialize(state) for method in needed if method.is_traceable), state


def _split_first_methods(
    methods: Sequence[Method], structure: ModelStructure
) -> tuple[tuple[Method, ...], tuple[Method, ...]]:
    """Split the methods up to the first estimator that can be traced without a pilot: for the host, and not.

    The traced ones leave out the steps that a regular posterior does not take, which halves compilation.
    """
    host_methods, traced_methods = [], []
    for method in methods:
        if not method.is_traceable or (method.requires_complete_structure and not structure.is_complete):
            host_methods.append(method)
            continue
        if isinstance(method, ModeSearch):
            method = ModeSearch(SearchOptions(resolves_conflicts=not structure.has_separate_prior))
        elif isinstance(method, ModeImportanceSampling):
            method = ModeImportanceSampling(assume_unimodal=True, last_fit=Fit.LAPLACE)
        traced_methods.append(method)
        if method.attempt_kinds:
            return tuple(host_methods), tuple(traced_methods)
    return (), ()


def get_concrete_state(state: PlanState) -> PlanState | None:
    """Return the state for a pilot run at trace time, or None if the model or the draws are traced."""
    inputs = (state.model, state.prior_scan, state.folds)
    inputs = inputs if is_concrete(inputs) else jax.lax.stop_gradient(inputs)
    model, prior_scan, folds = inputs
    if not is_concrete(inputs) or (prior_scan is not None and np.asarray(prior_scan.improper).any()):
        return None
    with jax.core.eval_context():
        key = state.key if is_concrete(state.key) else jax.random.key(0)
        criteria = state.criteria if is_concrete(state.criteria) else make_criteria(model, DEFAULT_TOL, None)
    structure = dataclasses.replace(state.structure, conjugacy=model.structure.conjugacy)
    return PlanState(key, model, structure, criteria, prior_scan, folds)
