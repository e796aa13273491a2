"""One run of tempered sequential Monte Carlo, on independent islands of particles."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.model import Model
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status, get_first_failure
from bayesjax.engine import progress
from bayesjax.engine.result import MethodResult, cast_dtypes
from bayesjax.numerics import sobol
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.control import copy_to_host, run_while
from bayesjax.numerics.types import Boolean, Integer, Real
from bayesjax.numerics.weights import (
    average_replicates,
    compute_ess,
    log_sum_exp,
    normalize,
    resample_systematic,
)
from bayesjax.proposals.moments import fit_gaussian
from bayesjax.samplers.population import Particles, Tuning, move_particles

ISLAND_COUNT = sobol.NUM_REPLICATES
# Past this the islands' estimates are so skewed that their variance understates the error.
_MAX_STDERR = 0.12


class _Population(NamedTuple):
    """Particles at one temperature."""

    points: Array
    """Shape ``(island, particle, dim)``."""
    log_z: Array
    """Each island's own unbiased estimate."""
    temperature: Array
    tuning: Tuning
    evaluations: Array


def temper(
    key: Array,
    model: Model,
    start: Proposal,
    run_index: Integer,
    target_log_weight_sd: Real,
    max_evaluations: Real,
    size: int,
) -> MethodResult:
    """Carry `size` particles along ``start^(1 - t) posterior^t`` from t = 0 to 1.

    Each step raises t until the log weights have a standard deviation of about `target_log_weight_sd`. The
    variance of the estimate is proportional to it, and the cost to its inverse.
    """
    seed, initial = _sample_population(key, run_index, start, size)

    def advance(old: _Population) -> _Population:
        new = copy_to_host(_advance(seed, model, start, old, target_log_weight_sd))
        progress.report_progress(new.evaluations - old.evaluations)
        return new

    def should_continue(population: _Population) -> Boolean:
        has_live_island = (population.log_z > -np.inf).any()
        return (population.temperature < 1) & (population.evaluations < max_evaluations) & has_live_island

    return copy_to_host(_summarize_population(model, run_while(should_continue, advance, initial)))


@jax.jit(static_argnums=3)
def _sample_population(
    key: Array, run_index: Integer, start: Proposal, size: int
) -> tuple[Array, _Population]:
    seed = sobol.derive_seed(key, 1000 + run_index)
    noise = sobol.normal(seed, size // ISLAND_COUNT, start.noise_dim)
    points = jax.vmap(jax.vmap(start.transform))(noise)[0]
    zero = jnp.zeros((), float)
    tuning = Tuning(zero + 0.5 * start.dim**-0.25, zero + 1.5)
    return seed, _Population(points, jnp.zeros(ISLAND_COUNT), zero, tuning, zero)


@jax.jit
def _advance(seed: Array, model: Model, start: Proposal, old: _Population, target_sd: Real) -> _Population:
    _, island_size, dim = old.points.shape
    seed = sobol.derive_seed(seed, jax.lax.bitcast_convert_type(old.evaluations.astype("float32"), "uint32"))

    def differentiate(log_density: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
        """Without a gradient it is zero, which makes HMC a random walk."""
        value, gradient = (
            jax.value_and_grad(log_density)(point)
            if model.differentiable
            else (log_density(point), 0 * point)
        )
        return jnp.where(value < jnp.inf, value, -jnp.inf), jnp.where(jnp.isfinite(gradient), gradient, 0)

    def differentiate_both_ends(point: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        return differentiate(start.log_prob, point), differentiate(model.log_density, point)

    points = old.points.reshape(-1, dim)
    (start_value, start_gradient), (end_value, end_gradient) = chunked_map(
        differentiate_both_ends, points, model.footprint
    )
    log_ratio = jnp.where(jnp.isfinite(end_value - start_value), end_value - start_value, -jnp.inf)
    increment = _find_temperature_increment(log_ratio, 1 - old.temperature, target_sd)
    temperature = jnp.where(increment < 1 - old.temperature, old.temperature + increment, 1.0)
    log_weights = (increment * log_ratio).reshape(ISLAND_COUNT, -1)
    log_z_increment = log_sum_exp(log_weights, 1) - np.log(island_size)

    # An island with zero weight keeps that estimate, and copies another's particles for the tuning.
    source = jnp.where(log_z_increment > -jnp.inf, np.arange(ISLAND_COUNT), jnp.argmax(log_z_increment))
    offsets = sobol.uniform(seed, 1, 1).ravel()
    indices = jax.vmap(resample_systematic, (0, 0, None))(offsets, log_weights[source], island_size)
    indices = (source[:, None] * island_size + indices).reshape(2, -1)

    def interpolate(start_part: Array, end_part: Array) -> Array:
        return (1 - temperature) * start_part + temperature * end_part

    def differentiate_tempered(point: Array) -> tuple[Array, Array]:
        return differentiate(
            lambda point: interpolate(start.log_prob(point), model.log_density(point)), point
        )

    values, gradients = interpolate(start_value, end_value), interpolate(start_gradient, end_gradient)
    particles = Particles(points[indices], values[indices], gradients[indices])
    roots, max_length = _fit_metrics(particles.points, particles.gradients if model.differentiable else None)
    # Each half of the islands moves with the other's metric: its own would bias the estimate.
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    points, tuning, gradient_count = move_particles(
        key, differentiate_tempered, particles, roots[::-1], old.tuning, max_length, model.footprint
    )
    evaluations = old.evaluations + (gradient_count + values.size) * model.gradient_call_count
    return _Population(
        points.reshape(old.points.shape), old.log_z + log_z_increment, temperature, tuning, evaluations
    )


def _find_temperature_increment(log_ratio: Array, limit: Array, target_sd: Real) -> Array:
    """Bisect on the logarithm, since a vague prior needs first steps of 1e-20 or less."""
    target_ess = jnp.sum(log_ratio > -jnp.inf) / (1 + target_sd**2)

    def bisect(index: Array, log_increment: Array) -> Array:
        is_too_small = compute_ess(jnp.exp(log_increment) * log_ratio) >= target_ess
        return log_increment + jnp.where(is_too_small, 20.0, -20.0) * 0.5**index

    return jnp.minimum(jnp.exp(jax.lax.fori_loop(0, 12, bisect, jnp.zeros((), float) - 39.9)), limit)


def _fit_metrics(points: Array, gradients: Array | None) -> tuple[Array, Array | None]:
    """Return a metric for each half, and the trajectory length that crosses the population."""

    def fit_metric(half: tuple[Array, Array | None]) -> tuple[Array, Array]:
        points, gradients = half
        # A few particles far out in a heavy-tailed prior must not set the scale for all.
        centre = jnp.mean(points, 0)
        limit = 8 * jnp.exp(jnp.mean(jnp.log(jnp.abs(points - centre) + 1e-30), 0) + 0.7)
        weights = normalize(-jnp.log1p(jnp.sum(((points - centre) / limit) ** 4, 1)))
        if gradients is not None:
            typical = 8 * jnp.exp(jnp.mean(jnp.log(jnp.abs(gradients) + 1e-30), 0) + 0.7)
            gradients = jnp.clip(gradients, -4 * typical, 4 * typical)
        gaussian = fit_gaussian(points, weights, gradients)
        variance = weights @ jnp.mean(jax.vmap(gaussian.whiten)(points) ** 2, 1)
        is_finite = jnp.isfinite(variance)
        return jnp.where(is_finite, gaussian.scale, jnp.diag(limit / 8)), jnp.where(is_finite, variance, 1)

    roots, variances = jax.lax.map(fit_metric, (points, gradients))
    return roots, None if gradients is None else 1.3 * jnp.sqrt(jnp.mean(variances))


@jax.jit
def _summarize_population(model: Model, population: _Population) -> MethodResult:
    log_z, stderr = average_replicates(population.log_z)
    points = population.points.reshape(-1, model.dim)
    # Moves treat NaN as zero density, which is valid only if there is none close to the posterior.
    nearby = points + 0.25 * (jnp.roll(points, len(points) // 2, 0) - jnp.roll(points, len(points) // 4, 0))
    status = get_first_failure(
        (log_z == -jnp.inf, Status.NO_FINITE_START),
        (population.temperature < 1, Status.UNFINISHED),
        (~jnp.all(model.log_densities(nearby) < jnp.inf), Status.NAN_DENSITY),
        (~(stderr < _MAX_STDERR), Status.NOT_CONVERGED),
    )
    result = MethodResult(
        log_z,
        stderr,
        status,
        relative_ess=compute_ess(population.log_z) / ISLAND_COUNT,
        evaluations=population.evaluations + len(nearby),
        points=points,
        log_weights=jnp.repeat(population.log_z, len(points) // ISLAND_COUNT),
    )
    return cast_dtypes(result)
