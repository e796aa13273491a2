"""A damped fixed-point iteration, for expectation propagation with all sites updated at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bayesjax.numerics.types import PyTree, Real

_MAX_SWEEPS = 500
# From this sweep on the largest step size decreases, which ends cycles.
_DAMPING_START_SWEEP = 50


class FixedPoint[Sites, Output](NamedTuple):
    """The last sites, and the output of the sweep at them."""

    sites: Sites
    output: Output
    has_converged: Array


class _LoopState(NamedTuple):
    sites: PyTree
    proposed_sites: PyTree
    residual: Array
    output: PyTree
    step_size: Array
    sweep_count: Array


def find_fixed_point[Sites, Output](
    sweep: Callable[[Sites], tuple[Sites, Array, Output]], sites: Sites, tolerance: Real
) -> FixedPoint[Sites, Output]:
    """Find sites that `sweep` does not change.

    Args:
        sweep: Maps sites to proposed sites, residuals that vanish at the fixed point, and any further output.
        sites: The initial sites.
        tolerance: The norm of the residuals at which to stop.
    """

    def take_step(state: _LoopState) -> _LoopState:
        sites = jax.tree.map(lambda a, b: a + state.step_size * (b - a), state.sites, state.proposed_sites)
        proposed_sites, residual, output = sweep(sites)
        # Similar sites all make the same correction. The residual then changes sign, and the secant rule
        # gives the step size at which it would have been zero.
        overlap = residual @ state.residual / (state.residual @ state.residual)
        secant = state.step_size * jnp.clip(1 / (1 - jnp.minimum(overlap, 0.5)), 0.3, 1.25)
        max_step_size = _DAMPING_START_SWEEP / jnp.maximum(state.sweep_count, _DAMPING_START_SWEEP)
        step_size = jnp.where(state.sweep_count == 0, 0.7, jnp.clip(secant, 0.01, max_step_size))
        return _LoopState(sites, proposed_sites, residual, output, step_size, state.sweep_count + 1)

    def should_continue(state: _LoopState) -> Array:
        return (state.sweep_count < _MAX_SWEEPS) & (jnp.linalg.norm(state.residual) > tolerance)

    _, residual, output = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), jax.eval_shape(sweep, sites))
    initial = _LoopState(sites, sites, residual, output, jnp.zeros((), residual.dtype), jnp.zeros((), int))
    state = jax.lax.while_loop(should_continue, take_step, initial)
    return FixedPoint(state.sites, state.output, jnp.linalg.norm(state.residual) <= tolerance)
