"""Tables of the log prior on a geometric grid along each unconstrained axis.

Evaluating each axis separately takes time quadratic in the dimension. In a large model, coordinates that are
independent given the others therefore move along the grid together, and the gradient separates them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core import prior_gradients
from bayesjax.core.model import Model
from bayesjax.core.prior_program import PriorProgram
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.compilation import quick_jit
from bayesjax.numerics.control import copy_to_host, get_array_module, is_tracing, run_while
from bayesjax.numerics.offsets import make_distinct_offsets
from bayesjax.numerics.types import Integer, NumericArray

_OCTAVES = 2.0 ** np.arange(-36, 41)
GRID = np.concatenate([-_OCTAVES, [0.0], _OCTAVES])
CELL_WIDTHS = np.maximum(np.abs(GRID), _OCTAVES[0]) * np.log(2)

# A group with fewer members costs more than their separate evaluation.
_MIN_GROUP_SIZE = 8
# Beyond this log scale, a sum of many terms may overflow in float32 where one term does not.
_MAX_COMPARED_LOG_SCALE = 16
_CHUNK_ELEMENTS = 2**20


class PriorTable(NamedTuple):
    """The log prior along some axes, one a row."""

    values: NumericArray
    """On `GRID`, up to a constant, then at pairs of tail points, each up to a constant. NaN is -inf."""
    is_linear: NumericArray
    """Whether the axis has a constant Jacobian. If not, it is treated as a logarithm."""

    def mark_improper(self) -> NumericArray:
        """Return a mask of the axes with a tail of infinite mass."""
        xp, real, (linear_tail, _) = get_array_module(), jnp.result_type(float), _get_tail_points()
        near, far = self.values[:, len(GRID) :: 2], self.values[:, len(GRID) + 1 :: 2]
        # On a linear axis the mass of an octave must decrease; on a logarithmic one, the density itself.
        log_width_ratios = np.repeat([np.log(linear_tail[1] / linear_tail[0]), 0.0], 2)
        tolerance = 1e-6 if real == np.float64 else 1e-3
        # Rounding makes a huge log density look constant.
        is_flat = (far + log_width_ratios >= near - tolerance) & (xp.abs(far) * np.finfo(real).eps < 0.1)
        return xp.any(is_flat & (self.is_linear[:, None] == (log_width_ratios > 0)), 1)


class _GroupState(NamedTuple):
    values: NumericArray
    is_pending: NumericArray
    is_separate: NumericArray
    """The axes that are left to be evaluated one at a time."""


type _TabulateAxes = Callable[[NumericArray], PriorTable]


def tabulate_prior(prior: Model | PriorProgram, origin: NumericArray) -> PriorTable:
    """Return the table of all axes through `origin`."""
    if isinstance(prior, PriorProgram):
        model, tabulate = prior.model, functools.partial(_tabulate_on_host, prior, origin)
    else:
        model, tabulate = prior, functools.partial(_tabulate_in_trace, prior, origin)
    if prior_gradients.should_use_gradients(model):
        return _tabulate_in_groups(model, origin, lambda axes: copy_to_host(tabulate(axes)))
    return copy_to_host(tabulate(np.arange(model.dim)))


def _tabulate_in_groups(model: Model, origin: NumericArray, tabulate_axes: _TabulateAxes) -> PriorTable:
    """Tabulate independent groups of each large parameter together, and the remaining axes separately.

    One member of a group is evaluated exactly, and stands for all members with the same derivatives. The rows
    of the others are integrals of their derivatives, which is exact if they are normal.
    """
    xp, grid, axes = get_array_module(), _build_grid(), np.arange(model.dim)
    sizes = [support.size for support in model.params.values()]
    parameter_indices = xp.asarray(np.repeat(np.arange(len(sizes)), sizes))
    is_linear = copy_to_host(_mark_linear_axes(model))

    def tabulate_group(state: _GroupState) -> _GroupState:
        is_candidate = state.is_pending & (
            parameter_indices == parameter_indices[xp.argmax(state.is_pending)]
        )
        is_member = prior_gradients.select_independent_coordinates(model, is_candidate)
        representative = xp.argmax(is_member)
        exact = tabulate_axes(representative[None]).values[0]
        points = xp.where(is_member, grid[:, None], origin)
        joint, derivatives = prior_gradients.differentiate_prior(model, points)
        reference = derivatives[:, representative, None]
        is_equal = prior_gradients.is_equal_up_to_rounding(derivatives, reference)
        is_identical = xp.all(is_equal | (xp.isnan(derivatives) & xp.isnan(reference)), 0)

        # A derivative shows no truncation, so the group must be finite wherever its representative is.
        is_in_grid = np.arange(len(grid)) < len(GRID)
        is_compared = is_in_grid & (is_linear[representative] | (np.abs(grid) <= _MAX_COMPARED_LOG_SCALE))
        has_same_support = ~xp.any(is_compared & xp.isfinite(exact) & ~xp.isfinite(joint))
        integrals = xp.where(is_in_grid & (exact == -np.inf), -np.inf, _integrate_derivatives(derivatives))
        # A derivative that underflows looks like a flat tail, so only exact values show an improper prior.
        is_usable = is_identical | ~PriorTable(integrals, is_linear).mark_improper()
        is_done = is_member & ((is_usable & has_same_support) | (axes == representative))

        rows = xp.where(is_identical[:, None], exact, integrals)
        is_abandoned = is_candidate & ~is_done & (is_done.sum() < _MIN_GROUP_SIZE)
        return _GroupState(
            xp.where(is_done[:, None], rows, state.values).astype(state.values.dtype),
            state.is_pending & ~is_done & ~is_abandoned,
            state.is_separate | is_abandoned,
        )

    def tabulate_next_axis(state: _GroupState) -> _GroupState:
        axis = xp.argmax(state.is_separate)
        values = _set_row(state.values, axis, tabulate_axes(axis[None]).values[0])
        return state._replace(values=values, is_separate=state.is_separate & (axes != axis))

    is_large = prior_gradients.mark_large_parameters(model)
    state = _GroupState(xp.zeros((model.dim, len(grid)), origin.dtype), is_large, ~is_large)
    state = run_while(lambda state: state.is_pending.any(), tabulate_group, state)
    state = run_while(lambda state: state.is_separate.any(), tabulate_next_axis, state)
    return PriorTable(state.values, is_linear)


def _integrate_derivatives(derivatives: NumericArray) -> NumericArray:
    """Return the rows of a table by the trapezoid rule, from derivatives of shape ``(node, axis)``."""
    xp, (linear_tail, log_tail) = get_array_module(), _get_tail_points()
    zeros, half_widths = xp.zeros_like(derivatives[:1]), np.diff(_OCTAVES, prepend=0)[:, None] / 2

    def integrate_outwards(side: NumericArray) -> NumericArray:
        return xp.cumsum(half_widths * (side + xp.vstack([side[:1], side[:-1]])), 0)

    negative, _, positive, tails = xp.split(derivatives, [len(_OCTAVES), len(_OCTAVES) + 1, len(GRID)])
    # A linear tail is integrated in the log of the coordinate, which is exact for a power law.
    linear_weights = linear_tail * np.log(linear_tail[1] / linear_tail[0]) / 2
    log_weights = np.full(2, (log_tail[1] - log_tail[0]) / 2)
    weights = np.array([linear_weights, -linear_weights, log_weights, -log_weights])
    increments = xp.sum(weights[:, :, None] * tails.reshape(4, 2, -1), 1)
    tails = xp.stack([xp.zeros_like(increments), increments], 1).reshape(8, -1)
    return _replace_nan(
        xp.vstack([-integrate_outwards(negative), zeros, integrate_outwards(positive), tails]).T
    )


def _set_row(array: NumericArray, index: Integer, row: NumericArray) -> NumericArray:
    if is_tracing():
        return jnp.asarray(array).at[index].set(row)
    array[index] = row
    return array


def _replace_nan(values: NumericArray) -> NumericArray:
    return get_array_module().where(values < np.inf, values, -np.inf)


@quick_jit
def _mark_linear_axes(model: Model) -> Array:
    point = make_distinct_offsets(model.dim) / 8 + 1
    return jax.grad(lambda point: model.constrain_with_jacobian(point)[1])(point) == 0


@quick_jit
def _tabulate_in_trace(model: Model, origin: NumericArray, axes: NumericArray) -> PriorTable:
    grid = _build_grid()

    def tabulate_axis(axis: Array) -> PriorTable:
        points = jnp.where(np.arange(model.dim) == axis, grid[:, None], origin)
        log_jacobians = jax.vmap(lambda point: model.constrain_with_jacobian(point)[1])(points[-4:])
        values = _replace_nan(jax.vmap(model.free_log_prior)(points))
        return PriorTable(values, jnp.all(log_jacobians == log_jacobians[0]))

    return chunked_map(tabulate_axis, axes, len(grid) * model.dim)


def _tabulate_on_host(program: PriorProgram, origin: NumericArray, axes: NumericArray) -> PriorTable:
    """Like `_tabulate_in_trace`, with the compiled program that the check of the mass uses too."""
    grid, dim = _build_grid(), len(origin)
    parts = []
    for chunk in np.array_split(axes, min(len(axes), 1 + len(axes) * len(grid) * dim // _CHUNK_ELEMENTS)):
        points = np.tile(origin, (len(chunk), len(grid), 1))
        points[np.arange(len(chunk)), :, chunk] = grid
        parts.append(np.reshape(program.evaluate(points.reshape(-1, dim)), (2, len(chunk), len(grid))))
    values, log_jacobians = np.concatenate(parts, 1)
    return PriorTable(_replace_nan(values), np.all(log_jacobians == log_jacobians[:, :1], 1))


def _build_grid() -> np.ndarray:
    linear_tail, log_tail = _get_tail_points()
    return np.concatenate([GRID, linear_tail, -linear_tail, log_tail, -log_tail])


def _get_tail_points() -> tuple[np.ndarray, np.ndarray]:
    """Return two distant points for a linear axis and two for a logarithmic one, in the current precision."""
    if jnp.result_type(float) == np.float64:
        return 2.0 ** np.array([80, 100]), np.array([128.0, 256.0])
    return 2.0 ** np.array([50, 60]), np.array([32.0, 40.0])
