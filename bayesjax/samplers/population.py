"""Hamiltonian moves for a population of particles, tuned from the population itself."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
lazy from blackjax.mcmc import hmc

from bayesjax.numerics.chunking import chunked_map

_MAX_LEAPFROG_COUNT = 32


class Particles(NamedTuple):
    """Points with their log densities and gradients. The leading axes are ``(group, particle)``."""

    points: Array
    values: Array
    gradients: Array


class Tuning(NamedTuple):
    """The size of a step and the length of a trajectory, in the units of the metric."""

    step_size: Array
    length: Array


def move_particles(
    key: Array,
    differentiate: Callable[[Array], tuple[Array, Array]],
    particles: Particles,
    roots: Array,
    tuning: Tuning,
    max_length: Array | None,
    element_count: int,
) -> tuple[Array, Tuning, Array]:
    """Move each particle once by HMC, or several times by a random walk if `max_length` is None.

    Args:
        key: A PRNG key.
        differentiate: The log density and any finite gradient; the Metropolis test corrects a wrong one.
        particles: The particles.
        roots: For each group, a square root of the inverse mass matrix.
        tuning: The settings for this move.
        max_length: The width of the population, past which no trajectory need go.
        element_count: The footprint of one evaluation.

    Returns:
        The new points, the settings for the next move, and the number of calls of `differentiate`.
    """
    kernel, dim = hmc.build_kernel(), roots.shape[-1]
    step_size, length = tuning
    if max_length is None:
        move_count, leapfrog_count, target_acceptance = min(4 + 2 * dim, 64), jnp.array(1), 0.3
    else:
        move_count, target_acceptance, length = 1, 0.7, jnp.fmin(length, max_length)
        leapfrog_count = jnp.clip(
            jnp.ceil(jnp.nan_to_num(length / step_size)), 1, _MAX_LEAPFROG_COUNT
        ).astype(int)

    def move_group(group: tuple[Array, Array, Array, Particles]) -> tuple[Array, Array]:
        root, *members = group

        def move_particle(member: tuple[Array, Array, Particles]) -> tuple[Array, Array]:
            key, jitter, (origin, value, gradient) = member

            def log_density(offset: Array) -> Array:
                fixed = jax.lax.stop_gradient(offset)
                value, gradient = differentiate(origin + fixed @ root.T)
                return value + (gradient @ root) @ (offset - fixed)

            def take_step(state: hmc.HMCState, key: Array) -> tuple[hmc.HMCState, Array]:
                state, info = kernel(
                    key, state, log_density, step_size * jitter, jnp.ones(dim), leapfrog_count
                )
                end, momentum = info.proposal.position, -info.proposal.momentum
                cosine = end @ momentum / (jnp.linalg.norm(end) * jnp.linalg.norm(momentum))
                return state, info.acceptance_rate * jnp.stack([1, jnp.nan_to_num(cosine)])

            start = hmc.HMCState(jnp.zeros(dim), value, gradient @ root)
            keys = key[None] if move_count == 1 else jax.random.split(key, move_count)
            state, statistics = jax.lax.scan(take_step, start, keys)
            return origin + state.position @ root.T, jnp.mean(statistics, 0)

        return chunked_map(move_particle, members, max(element_count, 8 * dim))

    keys = jax.random.key_data(jax.random.split(key, particles.values.shape))
    # Varied steps break periodic orbits, and let some moves succeed where the density is narrow.
    jitter = 1.5 * (1 - 0.9 * (keys[..., 0] / 2.0**32) ** 1.5).astype(float)
    points, statistics = jax.lax.map(move_group, (roots, keys, jitter, particles))
    acceptance, cosine = jnp.nanmean(statistics, (0, 1))
    step_size = jnp.clip(step_size * jnp.exp(1.5 * (acceptance - target_acceptance)), 1e-8, 2.0)
    # A small cosine between displacement and momentum means that trajectories turn back and waste steps.
    length = jnp.fmax(length * jnp.exp(2 * (cosine / acceptance - 0.6)), step_size)
    return points, Tuning(step_size, length), jnp.asarray(move_count * leapfrog_count * jitter.size, float)
