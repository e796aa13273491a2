"""The gradient of a log prior, which describes many conditionally independent coordinates at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.model import Model
from bayesjax.core.prior_program import remove_likelihood
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.compilation import quick_jit
from bayesjax.numerics.control import copy_to_host, get_array_module, is_tracing, run_while
from bayesjax.numerics.offsets import make_distinct_offsets
from bayesjax.numerics.types import Integer, NumericArray

# Up to this dimension, evaluating each axis separately takes less time than compiling the gradient.
MAX_AXISWISE_DIM = 768
_MAX_SMALL_PARAMETER_SIZE = 16
# The points of one step of `select_independent_coordinates`.
_BLOCK_SIZE = 5


class _Selection(NamedTuple):
    bit_index: Integer
    is_member: NumericArray


def should_use_gradients(model: Model) -> bool:
    """Whether the prior is large, and its gradient costs about one evaluation."""
    is_large = model.dim > MAX_AXISWISE_DIM
    return is_large and model.gradient_call_count == 1 and remove_likelihood(model).differentiable


def mark_large_parameters(model: Model) -> np.ndarray:
    """Return a mask of the coordinates of the parameters that may be arrays of effects."""
    sizes = np.array([support.size for support in model.params.values()])
    return np.repeat(sizes > _MAX_SMALL_PARAMETER_SIZE, sizes)


def differentiate_prior(model: Model, points: NumericArray) -> tuple[NumericArray, NumericArray]:
    """Return the log prior and its gradient at each row of `points`."""
    points = points.astype(jnp.result_type(float), copy=False)
    if is_tracing():
        return _differentiate_block(model, points)
    rows = np.resize(np.arange(len(points)), (-(-len(points) // _BLOCK_SIZE), _BLOCK_SIZE))
    blocks = copy_to_host([_differentiate_block(model, points[block]) for block in rows])
    values, gradients = (np.concatenate(parts)[: len(points)] for parts in zip(*blocks, strict=True))
    return values, gradients


def select_independent_coordinates(model: Model, is_candidate: NumericArray) -> NumericArray:
    """Return a mask of candidates that are independent in the prior, given all other coordinates.

    Any two indices differ in some bit. For each bit, the members are split by it, and the members of one half
    whose derivative depends on the other half are dropped. This takes O(log dim) gradients.
    """
    xp, offsets = get_array_module(), make_distinct_offsets(model.dim)
    # The steps are long enough to cross the kink of an absolute difference.
    base, steps = offsets / 8, 1 + offsets[::-1] / 2

    def split_members(state: _Selection) -> _Selection:
        bits = (np.arange(model.dim) >> state.bit_index) & 1
        halves = (bits == np.arange(2)[:, None]) & state.is_member
        moves = xp.vstack([0 * base, halves * steps, halves * -steps])
        gradients = differentiate_prior(model, base + moves)[1]
        has_changed = ~is_equal_up_to_rounding(gradients[1:], gradients[0]).reshape(2, 2, -1).all(0)
        is_affected = has_changed[::-1] & halves
        # Rounding or a kink can hide an interaction from one half, so an empty set is the last choice.
        counts = is_affected.sum(1)
        is_dropped = is_affected[xp.argmin(xp.where(counts > 0, counts, model.dim))]
        return _Selection(state.bit_index - 1, state.is_member & ~is_dropped)

    initial = _Selection((model.dim - 1).bit_length() - 1, is_candidate)
    return run_while(lambda state: state.bit_index >= 0, split_members, initial).is_member


def is_equal_up_to_rounding(values: NumericArray, references: NumericArray) -> NumericArray:
    """Compare elementwise. NaN equals nothing."""
    return get_array_module().isclose(values, references, rtol=64 * np.finfo(values.dtype).eps, atol=0)


@quick_jit
def _differentiate_block(model: Model, points: NumericArray) -> tuple[Array, Array]:
    return chunked_map(jax.value_and_grad(model.free_log_prior), points, model.dim)
