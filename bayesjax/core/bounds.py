"""The range of unconstrained values whose constrained values do not round to their bounds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from numpyro.distributions import constraints

from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.types import Real

# A NumPyro constraint or bijection, whose attributes depend on its class.
type Constraint = Any
# A lower and an upper bound, each None if infinite.
type Bounds = tuple[Real | None, Real | None]

_MAX_RELATIVE_DISTANCE = 2.0**-10


def get_bounds(constraint: Constraint) -> Bounds | None:
    """Return the lower and upper bound of an elementwise constraint, each None if infinite.

    The result is None for a constraint without such bounds, such as the real line or a simplex.
    """
    if hasattr(constraint, "base_constraint"):
        return get_bounds(constraint.base_constraint)
    lower, upper = getattr(constraint, "lower_bound", None), getattr(constraint, "upper_bound", None)
    return None if lower is None and upper is None else (lower, upper)


def clip_free(free: Array, constraint: Constraint, *, keeps_digits: bool) -> Array:
    """Clip unconstrained values so that the constrained ones neither overflow nor round to a bound.

    Args:
        free: The unconstrained values.
        constraint: A NumPyro constraint, or a bijection.
        keeps_digits: Whether the distance to a bound must keep several digits, or need only be positive.
    """
    is_float64 = jnp.result_type(float) == np.float64
    epsilon = float(jnp.finfo(jnp.result_type(float)).eps)
    margin = (2.0**-36 if is_float64 else 2.0**-20) if keeps_digits else 2 * epsilon
    # In float64 the square of a value stays finite too.
    max_magnitude = float((480 if is_float64 else 120) * np.log(2))

    def compute_limit(bound: Real, width: Real) -> Real:
        xp = np if is_concrete(bound, width) else jnp
        ratio = xp.abs(bound) / width
        distance = xp.maximum(xp.minimum(margin * ratio, _MAX_RELATIVE_DISTANCE), 2 * epsilon * ratio)
        # A distance that is a power of two is subtracted from most bounds without rounding.
        with np.errstate(divide="ignore"):
            return xp.minimum(-xp.ceil(xp.log2(distance)) * np.log(2), max_magnitude)

    limits: tuple[Real, Real]
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    if hasattr(constraint, "log_abs_det_jacobian"):
        if jnp.shape(constraint(free)) != free.shape:
            return free
        start, start_half, end_half, end = jax.lax.stop_gradient(
            [constraint(jnp.full_like(free, max_magnitude * fraction)) for fraction in (-1, -0.5, 0.5, 1)]
        )
        has_start, has_end = jnp.abs(start - start_half) < 1e-15, jnp.abs(end - end_half) < 1e-15
        width = jnp.where(has_end, jnp.abs(end - start), 1)
        overflow_limit = jnp.where(jnp.abs(end) > 1e30, max_magnitude, np.inf)
        end_limit = jnp.where(has_end, compute_limit(jnp.maximum(jnp.abs(end), width), width), overflow_limit)
        is_bounded = has_start & (width > 0) & (width < np.inf)
        limits = (
            jnp.where(is_bounded, -compute_limit(start, width), -np.inf),
            jnp.where(is_bounded, end_limit, np.inf),
        )
    elif isinstance(constraint, type(constraints.simplex)):
        offset = np.log(np.arange(free.shape[-1], 0, -1))
        limits = offset - max_magnitude, offset + compute_limit(1.0, 1.0)
    elif isinstance(constraint, type(constraints.corr_matrix) | type(constraints.corr_cholesky)):
        limits = -compute_limit(1.0, 1.0) / 2, compute_limit(1.0, 1.0) / 2
    elif (bounds := get_bounds(constraint)) is None:
        return free
    else:
        lower, upper = bounds if is_concrete(bounds) else jax.lax.stop_gradient(bounds)
        if lower is not None and upper is not None:
            interval_width = upper - lower
            magnitude = (np if is_concrete(bounds) else jnp).maximum(abs(upper), interval_width)
            limits = -compute_limit(lower, interval_width), compute_limit(magnitude, interval_width)
        else:
            is_exponential = not isinstance(constraint, type(constraints.softplus_positive))
            bound = next(bound for bound in (lower, upper) if bound is not None)
            limits = -compute_limit(bound, 1.0), max_magnitude if is_exponential else np.inf
    dtype = jnp.result_type(free, float)
    return jnp.clip(free, *(jnp.asarray(limit, dtype) for limit in limits))
