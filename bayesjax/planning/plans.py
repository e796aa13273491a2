"""`build_plan`: the methods that a model needs, from a pilot run."""

import dataclasses
import warnings

from jax import Array

from bayesjax.core.boundary import EvidenceWarning, entry_point
from bayesjax.core.model import Model
from bayesjax.core.modes import check_dense
from bayesjax.core.prior_scan import check_model
from bayesjax.core.status import Status, check_finite_start
from bayesjax.engine.method import Method, Plan
from bayesjax.engine.progress import show_progress
from bayesjax.engine.runner import summarize_run
from bayesjax.engine.state import PlanState
from bayesjax.engine.stopping import make_criteria
from bayesjax.estimators.searches import ModeSearch
from bayesjax.estimators.staging import run_pilot
from bayesjax.numerics.control import is_tracing
from bayesjax.planning.method_selection import select_methods
from bayesjax.search.structure_detection import detect_structure

# Below this relative ESS of the pilot, another key or similar data may well need a structured method.
_MIN_PILOT_RELATIVE_ESS = 0.9


@entry_point
def build_plan(
    key: Array,
    model: Model,
    *,
    tol: float = 0.01,
    max_evaluations: float | None = None,
    progress: bool = True,
) -> Plan:
    """Run `evidence` once, and return the methods that it needed, with the model's detected structure.

    ``evidence(key, model, plan=plan)`` then runs the same methods eagerly and under jit, vmap and grad, and
    compiles no others. The plan serves any data of the same shapes. On data that needs another method, the
    status is a failure.

    Args:
        key: A PRNG key.
        model: The model, with typical data.
        tol: As for `evidence`.
        max_evaluations: As for `evidence`.
        progress: As for `evidence`.

    Reference: Llorente, Martino, Delgado and Lopez-Santiago (2023), SIAM Review 65.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> plan = bj.build_plan(jax.random.key(0), model)
        >>> plan
        Plan(mode_search, importance_sampling)
        >>> round(float(bj.evidence(jax.random.key(1), model, plan=plan).log_z), 2)
        1.84
    """
    if is_tracing():
        raise ValueError("build_plan runs a pilot on concrete data; call it outside jit, vmap and grad")
    prior_scan = check_model(key, model)
    state = PlanState.create(key, model, make_criteria(model, tol, max_evaluations), prior_scan)
    with show_progress(progress):
        plan, status = build_plan_from_pilot(state, select_methods(state.structure))
    if status == Status.NOT_APPLICABLE:
        check_dense(model)
    check_finite_start(status)
    if status != Status.OK:
        message = f"build_plan: the pilot run ended with {status.name}. {status.advice}"
        warnings.warn(message, EvidenceWarning, stacklevel=3)
    return plan


def build_plan_from_pilot(state: PlanState, candidates: tuple[Method, ...]) -> tuple[Plan, Status]:
    """Return the plan of the `candidates` that a pilot run needed, and the status of that run."""
    methods, final = run_pilot(state, candidates)
    structure = detect_structure(state.key, state.model, state.get_prior_scan(), final.structure)[0]
    best, best_index, attempts, _ = summarize_run(final)
    if (
        best.is_ok
        and attempts[best_index].method == "importance_sampling"
        and best.relative_ess < _MIN_PILOT_RELATIVE_ESS
    ):
        structured = [m for m in candidates if m.requires_complete_structure and m.is_applicable(structure)]
        methods += tuple(method for method in structured[:1] if method not in methods)
    # The declarations come from the model of each call, so that a plan holds no data.
    structure = dataclasses.replace(structure, conjugacy=None)
    return Plan(methods or [ModeSearch()], structure), Status(int(best.status))


def check_plan(plan: object, model: Model) -> Plan:
    """Return `plan` if it is one that can serve `model`."""
    if not isinstance(plan, Plan):
        raise ValueError(f"plan must come from bj.build_plan or bj.Plan; got {type(plan).__name__}")
    if plan.structure is not None and plan.structure.dim != model.dim:
        raise ValueError(f"plan is for {plan.structure.dim} free coordinates, but the model has {model.dim}")
    return plan
