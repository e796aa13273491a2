"""Hamiltonian Monte Carlo on the coefficients, for posteriors so far from Gaussian that no proposal fits.

The Gaussian part of the flow is a rotation and is taken exactly (Beskos, Pinski, Sanz-Serna and Stuart 2011).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bayesjax.core.draws import Draws
from bayesjax.gaussian.chain import Chains, sample_by_chains
from bayesjax.numerics.chunking import chunked_map
from bayesjax.sun.importance import CoefficientSampler

_TARGET_ACCEPTANCE = 0.75
_MAX_LEAPFROG_STEPS, _MAX_THINNING = 200, 8


class _Trajectory(NamedTuple):
    position: Array
    momentum: Array
    log_weight: Array
    gradient: Array
    initial_log_weight: Array


def take_hmc_step(key: Array, sampler: CoefficientSampler, chains: Chains, adaptation_rate: Array) -> Chains:
    """The `Transition` of `sample_by_hmc`: a trajectory of about a quarter period, and a Metropolis test."""

    def compute_log_weight(position: Array) -> Array:
        point = sampler.mean + position @ sampler.root
        return sampler.factor.log_value(point) + (position @ position - point @ point) / 2

    def take_leapfrog_step(index: Array, state: _Trajectory) -> _Trajectory:
        # The first step has length zero, and only evaluates the initial position.
        angle = jnp.where(index > 0, step_size, 0)
        momentum = state.momentum + angle / 2 * state.gradient
        position = state.position * jnp.cos(angle) + momentum * jnp.sin(angle)
        momentum = momentum * jnp.cos(angle) - state.position * jnp.sin(angle)
        value, gradient = chunked_map(
            jax.value_and_grad(compute_log_weight), position, sampler.chunk_element_count
        )
        initial_value = jnp.where(index > 0, state.initial_log_weight, value)
        return _Trajectory(position, momentum + angle / 2 * gradient, value, gradient, initial_value)

    momentum_key, uniform_key = jax.random.split(key)
    position, zeros = chains.noise[:, 1:], jnp.zeros(len(chains.noise))
    momentum = jax.random.normal(momentum_key, position.shape, position.dtype)
    jitter, uniform = jax.random.uniform(uniform_key, (2, len(position)), position.dtype)
    step_size = chains.step_size * (0.6 + 0.6 * jitter[:, None])
    step_count = jnp.minimum(jnp.ceil(jnp.pi / 2 / chains.step_size), _MAX_LEAPFROG_STEPS).astype(int)
    initial = _Trajectory(position, momentum, zeros, jnp.zeros_like(position), zeros)
    end = lax.fori_loop(0, step_count + 1, take_leapfrog_step, initial)

    energy_change = jnp.sum(end.position**2 + end.momentum**2 - position**2 - momentum**2, 1) / 2
    is_accepted = jnp.log(uniform) < end.log_weight - end.initial_log_weight - energy_change
    acceptance = jnp.mean(is_accepted, dtype=position.dtype)
    position = jnp.where(is_accepted[:, None], end.position, position)
    return Chains(
        chains.noise.at[:, 1:].set(position),
        sampler.mean + position @ sampler.root,
        jnp.where(is_accepted, end.log_weight, end.initial_log_weight),
        jnp.minimum(chains.step_size * jnp.exp(adaptation_rate * (acceptance - _TARGET_ACCEPTANCE)), 1),
        jnp.maximum(acceptance, 0.7),
    )


def sample_by_hmc(key: Array, sampler: CoefficientSampler, num_draws: int) -> Draws:
    """Run chains in the coordinates that whiten the Gaussian of `sampler`."""
    return sample_by_chains(key, sampler, num_draws, _MAX_THINNING, take_hmc_step)
