"""Many-chain NUTS with window adaptation and optional jumps between modes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
lazy import blackjax

from bayesjax.core.draws import Draws
from bayesjax.core.model import Model
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine.chains import Kernel, run_chain
from bayesjax.engine.thresholds import MAX_RHAT
from bayesjax.numerics import newton, sobol
from bayesjax.numerics.types import PyTree, Real
from bayesjax.samplers import diagnostics
from bayesjax.samplers.mode_jumps import ModeJumps

_MAX_PRECONDITIONED_DIM = 512
_CANDIDATE_START_COUNT = 64
_MAX_DIVERGENCE_RATE = 0.005


class _Transition(NamedTuple):
    point: Array
    log_density: Array
    is_divergent: Array
    gradient_count: Array


@jax.jit(static_argnums=(5, 6, 7))
def run_nuts(
    key: Array,
    model: Model,
    prior_scan: PriorScan,
    jumps: ModeJumps | None,
    target_acceptance: Real,
    num_chains: int,
    num_draws: int,
    num_warmup: int,
) -> tuple[Draws, Real]:
    """Return the draws, and the calls of the user's likelihood."""
    centres, bases, evaluations = _initialize_chains(key, model, prior_scan, num_chains)
    if jumps is not None:
        noise = sobol.normal(sobol.derive_seed(key, 3), num_chains, model.dim, num_replicates=1)[0]
        centres = jnp.where(jumps.is_active, jax.vmap(jumps.unwhiten, (None, 0))(0, noise), centres)
        bases = jnp.where(jumps.is_active, jumps.scales[0], bases)
        evaluations += 2 * num_chains * num_draws

    def sample_chain(key: Array, centre: Array, basis: Array) -> tuple[_Transition, Array]:
        def unwhiten(standard: Array) -> Array:
            return centre + (basis * standard if basis.ndim == 1 else basis @ standard)

        def compute_log_density(standard: Array) -> Array:
            return model.log_density(unwhiten(standard))

        def record(state: PyTree, info: PyTree) -> _Transition:
            point = unwhiten(state.position)
            return _Transition(point, state.logdensity, info.is_divergent, info.num_integration_steps)

        warmup_key, key = jax.random.split(key)
        warmup = blackjax.window_adaptation(
            blackjax.nuts,
            compute_log_density,
            target_acceptance_rate=target_acceptance,
            adaptation_info_fn=lambda state, info, adaptation_state: info.num_integration_steps,
        )
        (state, parameters), warmup_counts = warmup.run(warmup_key, jnp.zeros(model.dim), num_warmup)
        if jumps is None:
            kernel = blackjax.nuts(compute_log_density, **parameters).step
            return run_chain(key, kernel, state, num_draws, record)[1], warmup_counts
        kernel = _build_jump_kernel(model, jumps, basis, parameters)
        return run_chain(key, kernel, unwhiten(state.position), num_draws, lambda _, x: x)[1], warmup_counts

    transitions, warmup_counts = jax.vmap(sample_chain)(jax.random.split(key, num_chains), centres, bases)
    points, log_densities, is_divergent, gradient_counts = transitions
    # The chains are vectorised, so in each transition all of them run for as long as the longest trajectory.
    gradient_count = 1.0 + jnp.hstack([warmup_counts, gradient_counts]).max(0).sum()
    evaluations += num_chains * gradient_count * model.gradient_call_count

    rhat = jnp.max(diagnostics.rhat(jnp.concatenate([points, log_densities[..., None]], -1)))
    status = get_first_failure(
        (~jnp.all(jnp.isfinite(log_densities)), Status.NO_FINITE_START),
        (~(rhat < MAX_RHAT) | (jnp.mean(is_divergent) > _MAX_DIVERGENCE_RATE), Status.NOT_CONVERGED),
    )
    values = jax.vmap(jax.vmap(model.constrain))(points)
    ess = jnp.min(diagnostics.effective_sample_size(points))
    return Draws(values, ess, rhat, jnp.sum(is_divergent), status=status), evaluations


def _build_jump_kernel(
    model: Model, jumps: ModeJumps, default_basis: Array, parameters: dict[str, Array]
) -> Kernel:
    """Return a kernel that makes a jump, then a transition in the nearest mode's whitened coordinates."""

    def run_step(key: Array, point: Array) -> tuple[Array, _Transition]:
        jump_key, transition_key = jax.random.split(key)
        proposed, is_accepted = jumps.propose(jump_key, model, point)
        point = jnp.where(is_accepted, proposed, point)
        index = jumps.find_nearest_mode(point)
        basis = jnp.where(jumps.is_active, jumps.scales[index], default_basis)
        sampler = blackjax.nuts(lambda offset: model.log_density(point + basis @ offset), **parameters)
        old = sampler.init(jnp.zeros(model.dim))
        new, info = sampler.step(transition_key, old)
        # A transition that ends nearer to another mode is not reversible: its reverse uses another basis.
        is_valid = ~jumps.is_active | (jumps.find_nearest_mode(point + basis @ new.position) == index)
        point = jnp.where(is_valid, point + basis @ new.position, point)
        log_density = jnp.where(is_valid, new.logdensity, old.logdensity)
        return point, _Transition(point, log_density, info.is_divergent, info.num_integration_steps + 1)

    return run_step


def _initialize_chains(
    key: Array, model: Model, prior_scan: PriorScan, num_chains: int
) -> tuple[Array, Array, Real]:
    """Return for each chain a point of finite density and the basis to sample in, and the evaluations."""
    candidates = prior_scan.sample_initial_points(key, model, num_chains * _CANDIDATE_START_COUNT)
    log_densities, evaluations = model.evaluate_and_count(candidates)
    log_densities = jnp.nan_to_num(log_densities, nan=-jnp.inf, posinf=-jnp.inf).reshape(num_chains, -1)
    starts = candidates.reshape(num_chains, -1, model.dim)[jnp.arange(num_chains), log_densities.argmax(1)]
    scale = jnp.minimum(prior_scan.scale, 1.0)
    if model.dim > _MAX_PRECONDITIONED_DIM:
        return starts, jnp.broadcast_to(scale, starts.shape), evaluations
    maxima = newton.maximize(
        model.evaluate_and_count,
        lambda points: model.differentiate_and_count(points)[1:],
        lambda _: starts,
        *prior_scan[:2],
    )
    noise = sobol.normal(sobol.derive_seed(key, 2), num_chains, model.dim, num_replicates=1)[0]
    # The mode itself is atypical in high dimensions, and equal starts would bias R-hat towards 1.
    perturbed = maxima.position + jnp.einsum("cij,cj->ci", maxima.basis, noise)
    centres = jnp.where(jnp.isfinite(model.log_densities(perturbed))[:, None], perturbed, maxima.position)
    return (
        jnp.where(maxima.converged[:, None], centres, starts),
        jnp.where(maxima.converged[:, None, None], maxima.basis, jnp.diag(scale)),
        evaluations + maxima.evaluations + num_chains,
    )
