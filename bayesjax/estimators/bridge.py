"""Bridge sampling between posterior draws and a proposal."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.evidence import Evidence, LogRatios, RequiredCheck
from bayesjax.core.inputs import check_count
from bayesjax.core.model import Model
from bayesjax.core.modes import Modes, check_dense
from bayesjax.core.prior_scan import check_model
from bayesjax.core.proposal import Proposal, check_proposal
from bayesjax.core.status import Status
from bayesjax.engine.adaptive_sampling import choose_iteration_size
from bayesjax.engine.method import AttemptKind, Method
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.engine.state import Folds, PlanState
from bayesjax.estimators.arrays import solve_bridge
from bayesjax.estimators.cross_fit import (
    DrawTerms,
    fit_to_other_fold,
    propagate_status,
    split_into_folds,
    validate_draws,
)
from bayesjax.estimators.evidence_builder import build_evidence
from bayesjax.numerics import sobol
from bayesjax.numerics.control import copy_to_host, get_array_module, run_if
from bayesjax.numerics.weights import compute_ess
from bayesjax.proposals.gaussian import Gaussian
from bayesjax.proposals.mode_mixture import build_mode_mixture
from bayesjax.proposals.warped import LIGHT_TAILS, Warped
from bayesjax.search.mode_search import find_modes_if_possible

# With a lower relative ESS of the proposal, the posterior is not regular and the draws may have missed mass.
_MIN_RELATIVE_ESS = 0.5
# The two folds' errors are positively correlated, each being fitted to the other's draws.
_CROSS_FIT_DEPENDENCE = 1.5


@entry_point
def bridge_sampling(
    key: Array,
    model: Model,
    draws: object = None,
    proposal: Proposal | None = None,
    *,
    warp: bool = False,
    num_proposals: int | None = None,
) -> Evidence:
    """Estimate the evidence by the optimal bridge: ``Z = E_q[h p(y, theta)] / E_posterior[h q]``.

    The error allows for the draws' autocorrelation. The status reports poor overlap, draws that do not follow
    this density, and modes that they missed.

    Args:
        key: A PRNG key.
        model: The model.
        draws: Posterior draws, as for `evidence`. By default NUTS makes them.
        proposal: One that was not fitted to these draws. By default a score-matched Gaussian with slightly
            heavy tails is fitted to each half of the draws and bridged to the other half.
        warp: Warp-III, which averages each density with its reflection in the posterior mean. That removes
            skew, at twice the evaluations.
        num_proposals: Sobol points from the proposal, rounded up to a multiple of 64.

    References: Meng and Wong (1996), Simulating ratios of normalizing constants via a simple identity,
    Statistica Sinica 6; Meng and Schilling (2002), Warp bridge sampling, JCGS 11.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> draws = {"position": np.random.default_rng(0).normal(size=(4, 500, 2))}
        >>> round(float(bj.bridge_sampling(jax.random.key(0), model, draws).log_z), 2)
        1.84
    """
    prior_scan = check_model(key, model)
    proposal = None if proposal is None else check_proposal(proposal, model.dim)
    size = None if num_proposals is None else -(-check_count(num_proposals, "num_proposals") // 64) * 64
    folds, modes = split_into_folds(key, model, draws), find_modes_if_possible(key, model, prior_scan)
    result = run_bridge(key, model, folds, modes, proposal, warp, size or choose_iteration_size(model))
    result = result.add_evaluations(folds.evaluations + (0 if modes is None else modes.evaluations))
    return build_evidence(key, model, result, "bridge_sampling", prior_scan.improper.any(), given_draws=draws)


@dataclasses.dataclass(frozen=True)
class BridgeSampling(Method):
    """The bridge from the user's draws. They cannot show what they missed, so it may ask for another method.

    Attributes:
        retries_with_mixture: Whether a mixture at the modes replaces a Gaussian that overlaps too little.
    """

    name = "bridge_sampling"

    retries_with_mixture: bool = False

    @property
    def attempt_kinds(self) -> tuple[AttemptKind, ...]:
        # Draws from another distribution can make the estimate too high.
        return (AttemptKind(self.name, is_lower_bound=False),)

    def run(self, state: PlanState) -> MethodResult:
        key, model, folds, modes = state.key, state.model, state.folds, state.modes
        assert folds is not None
        size = max(choose_iteration_size(model), state.min_point_count)
        result = run_bridge(key, model, folds, modes, None, False, size)
        if self.retries_with_mixture and modes is not None:

            def retry(old: MethodResult) -> MethodResult:
                new = run_bridge(key, model, folds, modes, build_mode_mixture(modes), False, size)
                return new.add_evaluations(old.evaluations)

            result = run_if(result.status == int(Status.POOR_OVERLAP), retry, result)
        is_regular = modes is not None and (modes.status == int(Status.OK)) & (
            result.relative_ess > _MIN_RELATIVE_ESS
        )
        check = get_array_module().where(is_regular, int(RequiredCheck.NONE), int(RequiredCheck.ANY_METHOD))
        return result._replace(required_check=check).add_evaluations(folds.evaluations)


def run_bridge(
    key: Array,
    model: Model,
    folds: Folds,
    modes: Modes | None,
    proposal: Proposal | None,
    warp: bool,
    size: int,
) -> MethodResult:
    """Bridge between `folds` and `size` draws from `proposal`, or by default from a fit to the other fold."""
    if proposal is None:
        check_dense(model)
    model, proposal = jax.lax.stop_gradient((model, proposal))
    return propagate_status(
        folds, copy_to_host(_bridge_folds(key, model, folds.points, modes, proposal, warp, size))
    )


@jax.jit(static_argnums=(5, 6))
def _bridge_folds(
    key: Array, model: Model, folds: Array, modes: Modes | None, given: Proposal | None, warp: bool, size: int
) -> MethodResult:
    fits, fit_evaluations = fit_to_other_fold(model, folds) if given is None else (None, 0)
    noise_dim, count = model.dim if given is None else given.noise_dim, folds.shape[1]
    # Reflections do the work of antithetic pairs.
    make_noise = sobol.normal if warp else sobol.antithetic_normal
    noise = make_noise(sobol.derive_seed(key, 70), size // sobol.NUM_REPLICATES, noise_dim)

    def evaluate_fold(fold: tuple[Array, Array, Array, Gaussian]) -> tuple[Array, Array, Array, Array]:
        draws, noise, other_mean, fit = fold
        proposal = given or Warped(fit.mean, fit.scale, tails=LIGHT_TAILS)
        points = jnp.concatenate([draws, jax.vmap(proposal.transform)(noise)[0]])
        centre = other_mean if given else fit.mean
        images = jnp.stack([points, 2 * centre - points] if warp else [points])
        log_densities, log_probs = model.log_densities(images), jax.vmap(jax.vmap(proposal.log_prob))(images)
        plain = log_densities[0] - log_probs[0]
        warped = jnp.logaddexp(*log_densities) - jnp.logaddexp(*log_probs) if warp else plain
        return points, log_densities[0], plain, warped

    inputs = (folds, noise.reshape(2, -1, noise_dim), jnp.mean(folds, 1)[::-1], fits)
    points, log_densities, plain, warped = jax.lax.map(evaluate_fold, inputs)
    dependence = _CROSS_FIT_DEPENDENCE if given is None else 1.0
    bridge = solve_bridge(warped[:, :count], warped[:, count:].reshape(sobol.NUM_REPLICATES, -1), dependence)

    proposal_points, log_weights = points[:, count:].reshape(size, -1), plain[:, count:].ravel()
    at_draws = DrawTerms(folds, plain[:, :count], log_densities[:, :count])
    draw_status = validate_draws(modes, bridge.log_z, at_draws, proposal_points, log_weights)
    # Together the two samples are from a mixture of posterior and proposal, weighted by their sizes.
    pooled = jax.nn.log_sigmoid(plain.ravel() - bridge.log_z + np.log(2 * count / size))
    result = MethodResult(
        bridge.log_z,
        bridge.stderr,
        bridge.fail_if(True, draw_status).status,
        relative_ess=compute_ess(log_weights) / size,
        evaluations=plain.size * (1 + warp) + fit_evaluations,
        points=points.reshape(-1, model.dim),
        log_weights=pooled,
        log_ratios=LogRatios(warped[:, count:].ravel(), warped[:, :count].ravel()),
    )
    return cast_dtypes(result)
