"""The warm-up of Gibbs chains: windows that double in length until R-hat is small, with step adaptation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bayesjax.core.model import Model
from bayesjax.engine.chains import MAX_BETWEEN_CHAIN_VARIANCE, run_chain
from bayesjax.engine.stopping import Progress, StoppingCriteria, run_until_tolerance
from bayesjax.numerics import variates
from bayesjax.numerics.types import Real
from bayesjax.samplers.gibbs import GibbsKernel, GibbsState

_FIRST_WINDOW_LENGTH = 16


class Warmup(NamedTuple):
    """The result of a warm-up.

    Attributes:
        states: A state for each chain.
        centre: An unconstrained point of high density.
        window_length: The length of the last window, which exceeds the chains' autocorrelation time.
        sweep_count: The sweeps of all chains together.
    """

    states: GibbsState
    centre: Array
    window_length: Array
    sweep_count: Array
    has_converged: Array


class _Window(NamedTuple):
    """The chains within a window, with Welford's running moments of their positions.

    Attributes:
        squares: The summed squared deviations from `means`, for each chain.
        cross_products: For each Metropolis block, the summed products of deviations over all chains.
    """

    states: GibbsState
    length: Array
    means: Array
    squares: Array
    cross_products: dict[int, Array]


def choose_max_sweeps(model: Model) -> float:
    """Return the default limit on the sweeps of all chains together: some tens of seconds of work."""
    return max(1.5e9 / (model.footprint + 40 * model.dim + 100), 2e4)


def run_warmup(key: Array, kernel: GibbsKernel, num_chains: int, max_sweeps: Real) -> Warmup:
    """Run chains from random starts until R-hat is below `MAX_RHAT`, for at most `max_sweeps` in all."""

    def iterate(old: Warmup) -> tuple[Warmup, Progress]:
        length = 2 * old.window_length
        window = _run_window(variates.fold_in(key, old.window_length), kernel, old.states, length)
        within_variance = window.squares.mean(0) / length
        has_converged = jnp.all(
            jnp.var(window.means, 0, ddof=1) < MAX_BETWEEN_CHAIN_VARIANCE * within_variance
        )
        states, centre = _restart_outlying_chains(kernel, window)
        scales = {
            index: jnp.where(has_converged, scale, _match_covariance(scale, window.cross_products[index]))
            for index, scale in states.scales.items()
        }
        sweep_count = old.sweep_count + length * num_chains
        progress = Progress(
            0, sweep_count, 2 * length * num_chains, ~has_converged, ~jnp.isfinite(centre).all()
        )
        return Warmup(states._replace(scales=scales), centre, length, sweep_count, has_converged), progress

    states = jax.vmap(kernel.init)(variates.split(variates.fold_in(key, 0), num_chains))
    centre, length = jnp.zeros(kernel.model.dim), jnp.array(_FIRST_WINDOW_LENGTH // 2)
    initial = Warmup(states, centre, length, jnp.zeros(()), jnp.array(False))
    return run_until_tolerance(iterate, initial, StoppingCriteria(jnp.inf, max_sweeps))


def _run_window(key: Array, kernel: GibbsKernel, states: GibbsState, length: Array) -> _Window:
    chain_count, block_indices = len(jax.tree.leaves(states)[0]), kernel.metropolis_indices

    def run_sweep(key: Array, old: _Window) -> tuple[_Window, None]:
        states, info = jax.vmap(kernel.step)(variates.split(key, chain_count), old.states)
        count, scales, cross_products = old.length + 1, {}, {}
        deviations, weight = jax.vmap(kernel.position)(states.params) - old.means, old.length / count
        for index, columns in block_indices.items():
            excess = jnp.mean(jnp.nan_to_num(info.acceptance[index])) - (0.25 + 0.2 / len(columns))
            scales[index] = states.scales[index] * jnp.exp(2 * excess / jnp.sqrt(count))
            product = deviations[:, columns].T @ deviations[:, columns]
            cross_products[index] = old.cross_products[index] + weight * product
        means, squares = old.means + deviations / count, old.squares + weight * deviations**2
        return _Window(states._replace(scales=scales), count, means, squares, cross_products), None

    def run_segment(index: Array, window: _Window) -> _Window:
        return run_chain(
            variates.fold_in(key, index), run_sweep, window, _FIRST_WINDOW_LENGTH, lambda *_: ()
        )[0]

    zeros = jnp.zeros((chain_count, kernel.model.dim))
    cross_products = {index: jnp.zeros((len(columns),) * 2) for index, columns in block_indices.items()}
    # `length` is traced, so the window runs in segments of a static length.
    initial = _Window(states, jnp.zeros(()), zeros, zeros, cross_products)
    return lax.fori_loop(0, length // _FIRST_WINDOW_LENGTH, run_segment, initial)


def _restart_outlying_chains(kernel: GibbsKernel, window: _Window) -> tuple[GibbsState, Array]:
    """Copy the best chain over any of far lower density. Return the states and a point of high density."""
    model, jumps, chain_count = kernel.model, kernel.jumps, len(window.means)
    points = jnp.vstack([jax.vmap(kernel.position)(window.states.params), window.means, window.means.mean(0)])
    log_densities = jnp.nan_to_num(model.log_densities(points), nan=-jnp.inf, neginf=-jnp.inf)
    best_chain, centre = jnp.argmax(log_densities[:chain_count]), points[jnp.argmax(log_densities)]
    # A chain far below the best is in a mode of negligible mass, or has not reached the typical set.
    is_kept = log_densities[:chain_count] > log_densities[best_chain] - 12 - model.dim
    if jumps is not None:
        # The mode of highest density need not be the mode of largest mass.
        is_kept |= jumps.is_active
        centre = jnp.where(jumps.is_active, jumps.unwhiten(0, jnp.zeros(model.dim)), centre)
    sources = jnp.where(is_kept, jnp.arange(chain_count), best_chain)
    return jax.tree.map(lambda leaf: leaf[sources], window.states), centre


def _match_covariance(scales: Array, cross_products: Array) -> Array:
    """Return factors with the determinant of `scales` and a covariance proportional to `cross_products`."""
    root = jnp.linalg.cholesky(cross_products + 1e-6 * jnp.diag(jnp.diagonal(cross_products)))
    root *= jnp.exp(jnp.mean(jnp.log(jnp.diagonal(scales[0]) / jnp.diagonal(root))))
    return jnp.where(jnp.isfinite(root).all(), root, scales)
