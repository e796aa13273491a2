"""Newton's method from many starts at once, using first derivatives only.

Each start has a basis in which the curvature is close to the identity. Gradient differences along that basis
give the next one, so the method is affine invariant and tolerates kinks. A start whose value is far below
the best, as under an exponential link where rounding destroys the gradient, is restarted near the best point.
Outside a trace the algebra runs in NumPy, so only the function is compiled.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesjax.numerics.control import get_array_module, is_concrete, run_while
from bayesjax.numerics.types import Boolean, Integer, NumericArray, Real

type BatchFunction = Callable[[NumericArray], tuple[NumericArray, Real]]
"""Maps the rows of a matrix to a result for each, and the number of evaluations that they took."""

_STEP_SIZES = np.array([0.0, 1.0, 4.0, 32.0, 1 / 4, 1 / 16, 1 / 256, 2.0**-14])
_MIN_CURVATURE = 1 / 64
# The allowed deficit of a start's value from the best decays geometrically from the first to the second.
_INITIAL_DEFICIT, _FINAL_DEFICIT, _DEFICIT_DECAY = 1e12, 1e3, 0.3
# A start with a non-finite value is replaced by a new one during this many iterations.
_REPLACEMENT_ITERATIONS = 4


class Maxima(NamedTuple):
    """Where each start ended. The inverse of minus the Hessian there is ``basis @ basis.T``."""

    position: NumericArray
    value: NumericArray
    basis: NumericArray
    converged: NumericArray
    evaluations: Real
    """The total over all starts."""

    @staticmethod
    def make_placeholder(start_count: int, dim: int) -> Maxima:
        """Return starts that have no finite value yet."""
        xp, real = get_array_module(), jnp.result_type(float)
        return Maxima(
            xp.zeros((start_count, dim), real),
            xp.full(start_count, -xp.inf, real),
            xp.zeros((start_count, dim, dim), real),
            xp.zeros(start_count, bool),
            xp.zeros((), real),
        )


class _LoopState(NamedTuple):
    iteration: Integer
    maxima: Maxima


def get_difference_spacing() -> float:
    """Return the step of a gradient difference in standard deviations, which is larger in float32."""
    return 0.01 if jnp.result_type(float) == np.float64 else 0.1


def maximize(
    compute_values: BatchFunction,
    compute_gradients: BatchFunction,
    draw_starts: Callable[[Integer], NumericArray],
    centre: NumericArray,
    scale: NumericArray,
    *,
    max_iterations: int = 60,
    tolerance: float = 1e-3,
    independent: bool = False,
) -> Maxima:
    """Maximise a scalar function of a vector from several starts.

    Args:
        compute_values: The function: a log density, so that 1 is a natural unit.
        compute_gradients: Its gradient.
        draw_starts: Maps an iteration index to ``(start_count, dim)`` points. A start where the function
            is not finite is replaced from the next iteration's.
        centre: The middle of the region to search.
        scale: A rough scale for each coordinate.
        max_iterations: The limit on Newton steps.
        tolerance: A start has converged if its squared Newton decrement is below this, and its basis
            whitens the curvature.
        independent: Whether each start has its own function, so that none is restarted near the best.
            The rows passed to both functions are always grouped by start.
    """
    xp, real = get_array_module(), jnp.result_type(float)
    start_count, dim = draw_starts(np.array(0)).shape
    epsilon, spacing = float(jnp.finfo(real).eps), get_difference_spacing()
    offsets = np.vstack([np.zeros(dim), spacing * np.eye(dim)])
    initial_basis, large_deficit = xp.diag(scale) / 16, _FINAL_DEFICIT + 10 * dim
    # Most densities are finite at the origin, however vague the prior or large the covariates.
    fallback_point = xp.clip(0, centre - 3 * scale, centre + 3 * scale)

    def apply_by_start(function: BatchFunction, points: NumericArray) -> tuple[NumericArray, Real]:
        results, evaluations = function(points.reshape(-1, dim))
        return xp.asarray(results).reshape(points.shape[:2] + results.shape[1:]), xp.asarray(evaluations)

    def take_step(state: _LoopState) -> _LoopState:
        iteration, old = state
        is_finite = xp.isfinite(old.value)
        position = xp.where(is_finite[:, None], old.position, draw_starts(iteration))
        basis = xp.where(is_finite[:, None, None], old.basis, initial_basis)

        gradients, gradient_count = apply_by_start(compute_gradients, position[:, None] + offsets @ basis.mT)
        gradients = gradients @ basis
        curvature = (gradients[:, :1] - gradients[:, 1:]) / spacing
        curvature = (curvature + curvature.mT) / 2
        is_measured = xp.all(xp.abs(curvature) < 1 / epsilon**3, (1, 2))
        # Where a difference left the support or overflowed, try again on a smaller basis.
        eigenvalues, axes = xp.linalg.eigh(xp.where(is_measured[:, None, None], curvature, 1e4 * np.eye(dim)))
        floor = xp.maximum(_MIN_CURVATURE, 1e3 * epsilon * xp.abs(eigenvalues[:, -1:]))
        rescale = axes / xp.sqrt(xp.maximum(xp.abs(eigenvalues), floor))[:, None]
        gradient = xp.where(is_measured[:, None], xp.einsum("si,sij->sj", gradients[:, 0], rescale), 0)
        basis = basis @ rescale

        direction = xp.einsum("sij,sj->si", basis, gradient)
        trials = position[:, None] + _STEP_SIZES[:, None] * direction[:, None]
        trials = xp.concatenate([trials, xp.broadcast_to(fallback_point, (start_count, 1, dim))], 1)
        values, value_count = apply_by_start(compute_values, trials)
        values, fallback_value = values[:, :-1], values[0, -1]
        decrement = xp.sum(gradient**2, 1)
        # An increase far above the linear prediction is usually cancellation in the density.
        is_credible = values <= values[:, :1] + 2 * _STEP_SIZES * decrement[:, None] + 10
        values = xp.where(is_credible & (values < xp.inf), values, -xp.inf)
        value = xp.max(values, 1)
        step_size = xp.max(xp.where(values == value[:, None], _STEP_SIZES, 0), 1)
        is_stationary = decrement < tolerance + 8 * epsilon * xp.abs(value)
        converged = is_stationary & xp.all(xp.abs(eigenvalues - 1.25) < 0.75, 1) & xp.isfinite(value)
        position += xp.where(is_stationary, xp.minimum(step_size, 1), step_size)[:, None] * direction
        # Near-zero curvature enlarges `basis` until every trial step overshoots, so shrink it again.
        overshoots = (step_size < 1 / 16) & (decrement > large_deficit) & ~is_stationary
        basis *= xp.where(overshoots, xp.sqrt(xp.maximum(step_size, 2.0**-20)), 1)[:, None, None]
        new = Maxima(position, value, basis, converged, old.evaluations + gradient_count + value_count)
        return _LoopState(
            iteration + 1, new if independent else restart_near_best(iteration, new, fallback_value)
        )

    def restart_near_best(iteration: Integer, new: Maxima, fallback_value: NumericArray) -> Maxima:
        values = xp.append(new.value, xp.where(fallback_value < xp.inf, fallback_value, -xp.inf))
        max_deficit = _INITIAL_DEFICIT * _DEFICIT_DECAY**iteration + large_deficit
        # A local maximum stays, however low, as a sign that there may be others.
        is_maximum = new.converged & (epsilon * xp.abs(new.value) < 1)
        is_replaced = ~xp.isfinite(new.value) & (iteration < _REPLACEMENT_ITERATIONS)
        is_moved = (new.value < values.max() - max_deficit) & ~is_maximum & ~is_replaced
        if is_concrete(is_moved) and not is_moved.any():
            return new
        best = xp.vstack([new.position, fallback_point])[values.argmax()]
        return new._replace(
            position=xp.where(is_moved[:, None], best + (new.position - best) / 8, new.position),
            value=xp.where(is_moved, jnp.finfo(real).min, new.value),
            basis=xp.where(is_moved[:, None, None], initial_basis, new.basis),
            converged=new.converged & ~is_moved,
        )

    def should_continue(state: _LoopState) -> Boolean:
        return ~xp.all(state.maxima.converged) & (state.iteration < max_iterations)

    with np.errstate(all="ignore"):
        initial = _LoopState(xp.asarray(0), Maxima.make_placeholder(start_count, dim))
        return run_while(should_continue, take_step, initial).maxima
