"""Damped Newton ascent from one start, for a caller that can compute the Newton step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bayesjax.numerics.control import select_tree
from bayesjax.numerics.types import Real

# Below this decrement the gain in value can be smaller than the value's rounding error.
_SMALL_DECREMENT = 0.01


class NewtonStep(NamedTuple):
    """The objective at a point, the step from there, and ``step @ gradient``, the squared decrement."""

    value: Array
    step: Array
    decrement: Array


class Ascent(NamedTuple):
    """The best point so far, with the Newton step from it."""

    point: Array
    newton_step: NewtonStep
    step_size: Array
    iteration_count: Array
    has_converged: Array


def ascend(
    compute_step: Callable[[Array], NewtonStep], start: Array, *, tolerance: Real, max_iterations: int
) -> Ascent:
    """Take steps until the squared decrement is at most `tolerance`. A rejected step is divided by 4."""

    def try_step(state: Ascent) -> Ascent:
        old, point = state.newton_step, state.point + state.step_size * state.newton_step.step
        new = compute_step(point)
        is_closer = (new.decrement < old.decrement) & (old.decrement < _SMALL_DECREMENT)
        is_accepted = (new.value >= old.value) | is_closer
        point, new = select_tree(is_accepted, (point, new), (state.point, old))
        step_size = jnp.where(is_accepted, jnp.minimum(4 * state.step_size, 1), state.step_size / 4)
        return Ascent(point, new, step_size, state.iteration_count + 1, new.decrement <= tolerance)

    one = jnp.ones((), start.dtype)
    no_step = NewtonStep(-jnp.inf * one, jnp.zeros_like(start), jnp.inf * one)
    initial = Ascent(start, no_step, one, jnp.zeros((), int), jnp.array(False))
    return jax.lax.while_loop(
        lambda state: ~state.has_converged & (state.iteration_count < max_iterations), try_step, initial
    )
