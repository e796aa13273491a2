"""`evidence`: the one call that needs no choices."""

import dataclasses
import warnings
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from bayesjax.core.boundary import EvidenceWarning, entry_point
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import check_choice, check_count, check_key
from bayesjax.core.model import Model
from bayesjax.core.modes import check_dense
from bayesjax.core.prior_scan import check_model
from bayesjax.core.status import Status
from bayesjax.engine.method import Plan
from bayesjax.engine.progress import show_progress
from bayesjax.engine.runner import PlanResult, compute_plan_result
from bayesjax.engine.state import DEFAULT_DRAW_COUNT, PlanState
from bayesjax.engine.stopping import make_criteria
from bayesjax.estimators.evidence_builder import build_evidence
from bayesjax.estimators.staging import run_methods
from bayesjax.numerics.control import call_without_gradient, is_tracing
from bayesjax.numerics.devices import shard_over_devices
from bayesjax.planning.method_selection import (
    METHOD_NAMES,
    get_named_methods,
    get_omitted_methods,
    get_plan_methods,
    select_methods,
)
from bayesjax.planning.plans import check_plan
lazy from bayesjax.estimators.cross_fit import split_into_folds

_SHORT_NAMES = {"importance": "importance_sampling", "bridge": "bridge_sampling"}
# From this footprint on, an iteration takes long enough to be worth dividing among devices.
_MIN_SHARDED_FOOTPRINT = 2**15
_MAX_DRAW_ELEMENTS = 2**25


@entry_point
def evidence(
    key: Array,
    model: Model,
    *,
    tol: float = 0.01,
    draws: object = None,
    method: str | None = "auto",
    plan: Plan | None = None,
    num_posterior_draws: int = DEFAULT_DRAW_COUNT,
    max_evaluations: float | None = None,
    progress: bool = True,
    devices: Sequence[jax.Device] | None = None,
) -> Evidence:
    """Estimate ``log Z = log integral of likelihood(theta) prior(theta) d theta``, with a standard error.

    A regular posterior is done by importance sampling on Sobol points from its modes. On any sign of trouble
    the call falls back to proposals for hierarchies, then to tempered SMC and a bridge, and compares the
    estimates with each other. `result.attempts` lists them, and `result.draws` has posterior draws.
    The gradient of `log_z` is the posterior mean of the gradient of the log joint density.

    Args:
        key: A PRNG key.
        model: The model.
        tol: The standard error to reach.
        draws: Posterior draws that you already have, to bridge from: a dict of constrained
            ``(chain, draw, ...)`` arrays, a NumPyro MCMC, an ArviZ object, a frame or blackjax states. If
            they do not fit this density, miss some of its mass or cannot reach `tol`, the call goes on
            without them.
        method: "importance_sampling", "hierarchical", "bridge_sampling" or "smc" runs that method alone.
        plan: From `build_plan`. Only its methods run, and a trace compiles them all. Without one, a trace
            compiles the first method that is needed, and the others run on the host when an input needs them.
        num_posterior_draws: The number of draws in `result.draws`.
        max_evaluations: The budget, in calls of the likelihood with or without its gradient, after which the
            status is IMPRECISE or a failure. The default falls from 2^28 for a cheap density to 2^21 for a
            costly one. A search or an iteration that has begun is completed.
        progress: Whether a long run shows a progress bar in a terminal or notebook.
        devices: The devices that share the draws, outside a trace. By default a large model takes all of this
            process's. With ``jax.devices()`` it takes every host's, and each must make the same call.

    Reference: Llorente, Martino, Delgado and Lopez-Santiago (2023), Marginal likelihood computation for
    model selection and hypothesis testing, SIAM Review 65.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> result = bj.evidence(jax.random.key(0), model)
        >>> round(float(result.log_z), 2), result.method, result.status
        (1.84, 'importance_sampling', <Status.OK: 0>)
    """
    method = _SHORT_NAMES.get(method, method) if method else "auto"
    check_choice(method, METHOD_NAMES, "method")
    if draws is not None and method not in ("auto", "bridge_sampling"):
        raise ValueError(f"draws requires method='auto' or method='bridge_sampling'; got method={method!r}")
    if plan is not None and method != "auto":
        raise ValueError(f"plan requires method='auto'; got method={method!r}")
    if devices is not None and is_tracing():
        raise ValueError(
            "devices applies outside a trace; for jit, set a mesh with an Auto axis named 'draws'"
        )
    state = _create_state(key, model, plan, tol, max_evaluations, num_posterior_draws)
    if draws is not None or method == "bridge_sampling":
        state = dataclasses.replace(state, folds=split_into_folds(key, model, draws))
    elif method not in ("auto", "smc") and not model.differentiable:
        raise ValueError(f"method={method!r} needs a gradient, which this model lacks; leave method out")
    if method not in ("auto", "hierarchical"):
        check_dense(model)
    if devices is None and not is_tracing() and jax.local_device_count() > 1:
        devices = jax.local_devices() if model.footprint >= _MIN_SHARDED_FOOTPRINT else None

    with show_progress(progress), shard_over_devices(devices):
        best, best_index, attempts, is_invalid_input = _run(state, method, plan)
    if method == "auto" and plan is None and not attempts:
        check_dense(model)
    result = build_evidence(
        key,
        model,
        best,
        method,
        is_invalid_input,
        tol=state.criteria.tol,
        given_draws=draws,
        draw_count=state.draw_count,
    )
    if (log_mass := result.diagnostics.get("log_prior_mass")) is not None:
        attempts = tuple(dataclasses.replace(a, raw_log_z=a.raw_log_z - log_mass) for a in attempts)
    if draws is not None and method == "auto" and not is_tracing():
        _warn_if_unused(Status(int(attempts[0].status)))
    names = tuple(attempt.method for attempt in attempts) or (method,)
    attempts = tuple(attempt for attempt in attempts if is_tracing() or attempt.tried)
    return dataclasses.replace(result, methods=names, method_index=best_index, attempts=attempts)


def _create_state(
    key: Array, model: Model, plan: Plan | None, tol: float, max_evaluations: float | None, draw_count: int
) -> PlanState:
    # A conjugate method needs no scan of the prior. Eagerly, `run_plan` makes it if another method runs.
    is_conjugate = isinstance(model, Model) and model.structure.conjugacy is not None
    prior_scan = None if is_conjugate and not is_tracing() else check_model(key, model)
    check_key(key)
    draw_count = check_count(draw_count, "num_posterior_draws")
    if draw_count > (limit := int(np.clip(_MAX_DRAW_ELEMENTS // model.dim, DEFAULT_DRAW_COUNT, 2**20))):
        raise ValueError(f"num_posterior_draws must be at most {limit} for this model; got {draw_count}")
    structure = None if plan is None else check_plan(plan, model).structure
    state = PlanState.create(key, model, make_criteria(model, tol, max_evaluations), prior_scan, structure)
    return dataclasses.replace(state, draw_count=draw_count)


def _run(state: PlanState, method: str, plan: Plan | None) -> PlanResult:
    has_draws = state.folds is not None
    if plan is None and method == "auto":
        return run_methods(state, select_methods(state.structure, has_draws=has_draws))
    methods = get_named_methods(method) if plan is None else get_plan_methods(plan, has_draws=has_draws)
    if not all(m.is_traceable for m in methods if m.is_applicable(state.structure)):
        return run_methods(state, methods)
    omitted = () if plan is None else get_omitted_methods(plan, state.structure)
    return call_without_gradient(compute_plan_result, state, methods=methods, omitted_methods=omitted)


def _warn_if_unused(cause: Status) -> None:
    if cause in (Status.DRAWS_MISMATCH, Status.MISSED_MASS):
        message = f"evidence did not use the draws ({cause.name}). {cause.advice.partition('Call')[0]}"
        warnings.warn(message, EvidenceWarning, stacklevel=4)
