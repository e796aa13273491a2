"""Stochastic optimisation of any proposal, in one compiled loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
lazy import optax

from bayesjax.core.density import Density
from bayesjax.core.proposal import Proposal
from bayesjax.numerics import sobol
from bayesjax.numerics.types import PyTree
from bayesjax.numerics.weights import normalize, resample_systematic
from bayesjax.proposals.mixture import Mixture

type Loss = Callable[[Proposal, Array], Array]
type Optimizer = optax.GradientTransformation


class _TrainingState(NamedTuple):
    parameters: PyTree
    optimizer_state: PyTree


def train_proposal[Parameters](
    key: Array,
    compute_loss: Loss,
    build_proposal: Callable[[Parameters], Proposal],
    initial_parameters: Parameters,
    optimizer: Optimizer | None,
    num_steps: int,
) -> Proposal:
    """Minimise ``compute_loss(build_proposal(parameters), seed)``. A non-finite gradient skips its step."""
    if optimizer is None:
        schedule = optax.cosine_decay_schedule(0.03, num_steps, alpha=0.01)
        optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(schedule))
    optimizer = optax.apply_if_finite(optimizer, num_steps)

    def take_step(index: Array, state: _TrainingState) -> _TrainingState:
        seed = sobol.derive_seed(key, index)
        gradient = jax.grad(lambda values: compute_loss(build_proposal(values), seed))(state.parameters)
        updates, optimizer_state = optimizer.update(gradient, state.optimizer_state, state.parameters)
        return _TrainingState(optax.apply_updates(state.parameters, updates), optimizer_state)

    initial = _TrainingState(initial_parameters, optimizer.init(initial_parameters))
    return build_proposal(jax.lax.fori_loop(0, num_steps, take_step, initial).parameters)


def make_elbo_loss(density: Density, batch_size: int) -> Loss:
    """``E_q[log q - log p]``, with the path gradient alone, whose noise vanishes as the fit becomes exact."""

    def compute_loss(proposal: Proposal, seed: Array) -> Array:
        def compute_mean_log_weight(component: Proposal) -> Array:
            points = _sample_points(component, seed, batch_size)
            return jnp.mean(
                density.log_densities(points) - jax.vmap(jax.lax.stop_gradient(proposal).log_prob)(points)
            )

        if isinstance(proposal, Mixture):
            # The choice of a component has no path gradient, so sum over them instead.
            return -normalize(proposal.log_weights) @ jax.vmap(compute_mean_log_weight)(proposal.components)
        return -compute_mean_log_weight(proposal)

    return compute_loss


def make_cross_entropy_loss(density: Density, batch_size: int) -> Loss:
    """``-E_p[log q]`` by self-normalised importance sampling from q, which penalises missed mass."""

    def compute_loss(proposal: Proposal, seed: Array) -> Array:
        points = jax.lax.stop_gradient(_sample_points(proposal, seed, batch_size))
        log_probs = jax.vmap(proposal.log_prob)(points)
        weights = normalize(jax.lax.stop_gradient(density.log_densities(points) - log_probs))
        # The score has mean zero under q, so subtracting it removes noise and adds no bias.
        return -(weights - 1 / batch_size) @ log_probs

    return compute_loss


def make_likelihood_loss(points: Array, log_weights: Array, batch_size: int) -> Loss:
    """``-E[log q]`` over minibatches of weighted points."""

    def compute_loss(proposal: Proposal, seed: Array) -> Array:
        indices = resample_systematic(seed[0] / 2.0**32, log_weights, batch_size)
        return -jnp.mean(jax.vmap(proposal.log_prob)(points[indices]))

    return compute_loss


def _sample_points(proposal: Proposal, seed: Array, count: int) -> Array:
    return jax.vmap(proposal.transform)(
        sobol.antithetic_normal(seed, count, proposal.noise_dim, num_replicates=1)[0]
    )[0]
