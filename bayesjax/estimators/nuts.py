"""Posterior draws by NUTS, after a search for modes between which the chains must jump."""

import dataclasses

import jax
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.draws import Draws
from bayesjax.core.inputs import check_count
from bayesjax.core.model import Model
from bayesjax.core.prior_scan import check_model
from bayesjax.numerics.control import copy_to_host, is_concrete
from bayesjax.numerics.types import Real
from bayesjax.samplers.mode_jumps import ModeJumps
from bayesjax.samplers.nuts import run_nuts
from bayesjax.search.mode_search import find_modes_if_affordable

_CHAIN_COUNT, _DRAW_COUNT, _WARMUP_COUNT, _TARGET_ACCEPTANCE = 4, 1000, 500, 0.85


@entry_point
def nuts(
    key: Array,
    model: Model,
    *,
    num_chains: int = _CHAIN_COUNT,
    num_draws: int = _DRAW_COUNT,
    num_warmup: int = _WARMUP_COUNT,
    target_acceptance: float = _TARGET_ACCEPTANCE,
) -> Draws:
    """Draw from a posterior with the no-U-turn sampler, which integrates Hamilton's equations for -log p.

    Each chain optimises from a separate start and, if that finds a mode, samples in the coordinates that
    whiten it, with Stan's window adaptation. If the posterior has a few separate modes, the chains start in
    the one of largest mass and jump between them. The status is NOT_CONVERGED if R-hat exceeds 1.05 or more
    than 1 in 200 transitions diverged.

    Reference: Hoffman and Gelman (2014), The No-U-Turn Sampler, JMLR 15.

    Examples:
        >>> model = bj.Model.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
        >>> draws = bj.nuts(jax.random.key(0), model)
        >>> draws["position"].shape, bool(draws.rhat < 1.01)
        ((4, 1000, 2), True)
    """
    return sample_with_nuts(key, model, num_chains, num_draws, num_warmup, target_acceptance)[0]


def sample_with_nuts(
    key: Array,
    model: Model,
    num_chains: int = _CHAIN_COUNT,
    num_draws: int = _DRAW_COUNT,
    num_warmup: int = _WARMUP_COUNT,
    target_acceptance: float = _TARGET_ACCEPTANCE,
) -> tuple[Draws, Real]:
    """Return the draws of `nuts`, and its calls of the user's likelihood, searches included."""
    prior_scan = check_model(key, model, requires_unit_mass=False)
    if not model.differentiable:
        raise ValueError("model has no gradient, which NUTS requires; bj.smc and bj.evidence need none")
    if is_concrete(target_acceptance) and not 0 < target_acceptance < 1:
        raise ValueError(f"target_acceptance must lie between 0 and 1; got {target_acceptance}")
    sizes = (
        check_count(num_chains, "num_chains"),
        check_count(num_draws, "num_draws", 8),
        check_count(num_warmup, "num_warmup", 20),
    )
    modes = find_modes_if_affordable(key, model, prior_scan)
    jumps = ModeJumps.from_modes(modes)
    draws, evaluations = run_nuts(
        key, jax.lax.stop_gradient(model), prior_scan, jumps, target_acceptance, *sizes
    )
    values = {name: draws[name] for name in model.params}
    evaluations = copy_to_host(evaluations) + (0 if modes is None else modes.evaluations)
    return dataclasses.replace(draws, values=values, labels=model.labels), evaluations
