"""The evidence by tempered sequential Monte Carlo alone."""

from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.evidence import Evidence
from bayesjax.core.inputs import check_count
from bayesjax.core.model import Model
from bayesjax.core.modes import check_dense
from bayesjax.core.prior_scan import check_model
from bayesjax.core.proposal import Proposal, check_proposal
from bayesjax.engine.progress import set_method_name, show_progress
from bayesjax.engine.result import MethodResult
from bayesjax.engine.runner import run_plan
from bayesjax.engine.state import PlanState
from bayesjax.engine.stopping import make_criteria
from bayesjax.estimators.evidence_builder import build_evidence
from bayesjax.estimators.searches import ModeSearch
from bayesjax.estimators.tempered_smc import temper_from_prior, temper_to_tolerance
from bayesjax.estimators.tempering import ISLAND_COUNT
from bayesjax.numerics.control import call_without_gradient
from bayesjax.proposals.prior import Prior


@entry_point
def smc(
    key: Array,
    model: Model,
    *,
    start: Proposal | None = None,
    tol: float = 0.01,
    num_particles: int | None = None,
    max_evaluations: float | None = None,
    progress: bool = True,
) -> Evidence:
    """Adaptive tempering: ``Z = prod_t E_t[(p(y, theta) / q(theta))^(b[t+1] - b[t])]``.

    The particles form 32 islands, each an unbiased estimate, whose variance gives the error. They move by
    blackjax's HMC, with metric, step size and length tuned as they go, or by a random walk if the model has
    no gradient. The run is repeated with finer temperature steps until it reaches `tol`.

    Args:
        key: A PRNG key.
        model: The model.
        start: Where tempering starts. By default the prior, or without `sample_prior`, a heavy-tailed density
            on the prior's scale. It must have mass wherever the posterior does.
        tol: The standard error to reach.
        num_particles: Rounded up to a multiple of 32. By default from 1,024 to 8,192, by the density's cost.
        max_evaluations: The budget, in evaluations of the density or its gradient; see `evidence`.
        progress: Whether a long run shows a progress bar in a terminal or notebook.

    Reference: Del Moral, Doucet and Jasra (2006), Sequential Monte Carlo samplers, JRSS B 68.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> result = bj.smc(jax.random.key(0), model, tol=0.05)
        >>> bool(abs(result.log_z - np.log(2 * np.pi)) < 4 * result.stderr)
        True
    """
    prior_scan = check_model(key, model)
    check_dense(model)
    state = PlanState.create(key, model, make_criteria(model, tol, max_evaluations), prior_scan)
    start, size = None if start is None else check_proposal(start, model.dim, "start"), None
    if num_particles is not None:
        size = (
            -(-check_count(num_particles, "num_particles", 8 * ISLAND_COUNT) // ISLAND_COUNT) * ISLAND_COUNT
        )
    with show_progress(progress):
        result = call_without_gradient(_run_smc, state, start, size=size)
    return build_evidence(key, model, result, "smc", prior_scan.improper.any(), tol=state.criteria.tol)


def _run_smc(state: PlanState, start: Proposal | None, *, size: int | None) -> MethodResult:
    state = run_plan([ModeSearch()], state)
    set_method_name("smc")
    if start is None:
        results = temper_from_prior(state, uses_bridge=False, size=size)
    else:
        results = temper_to_tolerance(state, start, checks_funnel=not isinstance(start, Prior), size=size)
    return results.smc.add_evaluations(state.evaluations)
