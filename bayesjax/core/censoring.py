"""Which values of a censored response are at their limit, when either was rounded in storage."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np

from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.types import NumericArray, Real

# Each of these is a fraction of the response's robust standard deviation.
_MAX_ROUNDING_UNIT = 0.25
_MAX_NEGLIGIBLE_DISTANCE = 1e-3
_MAX_AMBIGUOUS_DISTANCE = 0.05
# With fewer distinct limits, their digits do not show the precision that they were stored in.
_MIN_DISTINCT_LIMITS = 8
_DIGIT_COUNTS = np.arange(13.0)[:, None]
_FLOAT32_EPS = float(np.finfo(np.float32).eps)


def snap_to_limits[Values: NumericArray](y: Values, lower: Real, upper: Real, name: str = "y") -> Values:
    """Set each censored value of `y` exactly to its limit, so that ``y == lower`` identifies those rows.

    A value is censored if it equals its limit up to storage: a narrow float, or the decimal places or
    significant digits that all of `y` is rounded to. So is a group of tied values at a negligible distance
    from the limit, since a continuous response has no ties elsewhere.

    Args:
        y: A float vector.
        lower: A scalar or one limit for each row; ``-inf`` is no limit.
        upper: Likewise, with ``inf``.
        name: The name of `y` in errors.

    Raises:
        ValueError: If a value is beyond its limit, or tied values are near a limit but too far for rounding
            to explain. In a trace those values become NaN.
    """
    xp: ModuleType = np if is_concrete(y, lower, upper) else jnp
    snapped = y = xp.asarray(y)
    for side, limit, sign in ("lower", lower, 1), ("upper", upper, -1):
        if np.shape(limit) not in ((), y.shape):
            raise ValueError(f"{side} must be a scalar or have one value for each of the {len(y)} rows")
        if not y.size or (is_concrete(limit) and np.isinf(limit).all()):
            continue
        with np.errstate(all="ignore"):
            is_censored, is_ambiguous = _classify_rows(y, xp.asarray(limit, y.dtype), xp)
        limit = xp.broadcast_to(limit, y.shape)
        is_beyond = ~is_censored & (sign * (y - limit) < 0)
        if xp is np and is_beyond.any():
            index = np.argmax(is_beyond)
            raise ValueError(
                f"{name}[{index}] = {y[index]:.10g} is beyond the censoring point: it must be at "
                f"{'least' if sign > 0 else 'most'} {side} = {limit[index]:.10g}. Check the limits, which "
                "are None where there is no censoring"
            )
        if xp is np and is_ambiguous.any():
            index = np.argmax(is_ambiguous)
            raise ValueError(
                f"{name} has {np.sum(y == y[index])} values tied at {y[index]:.10g}, next to {side} = "
                f"{limit[index]:.10g}. If they are censored, set {side} to their exact value; if they are "
                f"not, move {side} away from them"
            )
        snapped = xp.where(is_censored, limit, xp.where(is_beyond | is_ambiguous, xp.nan, snapped))
    return snapped


def _classify_rows(y: NumericArray, limit: NumericArray, xp: ModuleType) -> tuple[NumericArray, NumericArray]:
    """Return masks of the rows that are censored at `limit`, and of those that may or may not be."""
    distance, sorted_y = xp.abs(y - limit), xp.sort(y)
    finite_limit = xp.where(xp.isfinite(limit), limit, 0)
    # Ties count once, so that heavy censoring does not shrink response_sd to zero.
    distinct = xp.where(xp.diff(sorted_y, prepend=-xp.inf) > 0, sorted_y, xp.nan)
    response_sd = xp.diff(xp.nanquantile(distinct, xp.array([0.16, 0.84])))[0] / 2
    response_sd = xp.where(response_sd > 0, response_sd, xp.abs(sorted_y[0]))
    negligible_distance, has_exact_match = _MAX_NEGLIGIBLE_DISTANCE * response_sd, xp.any(distance == 0)

    # Storage in a narrow float type.
    is_censored = y == limit.astype("float32")
    is_censored |= (
        (y == limit.astype("float16")) & xp.all(y == y.astype("float16")) & (distance < 0.05 * response_sd)
    )
    is_censored |= distance <= xp.minimum(4 * _FLOAT32_EPS * xp.abs(finite_limit), negligible_distance)

    # The digits of y were rounded, or truncated towards zero.
    unit = _find_rounding_unit(y, xp)
    is_rounded = distance < 0.499 * unit
    is_censored |= is_rounded & (unit <= _MAX_ROUNDING_UNIT * response_sd)
    is_truncated = (distance < 0.999 * unit) & (xp.abs(y) < xp.abs(limit)) & (unit <= 5 * negligible_distance)
    is_censored |= is_truncated & (~xp.any(is_rounded) | (limit.ndim > 0))
    if limit.ndim:
        # The digits of the limits were rounded.
        has_many_limits = xp.sum(xp.diff(xp.sort(finite_limit)) > 0) + 1 >= _MIN_DISTINCT_LIMITS
        max_distance = xp.minimum(_find_rounding_unit(finite_limit, xp) / 2, 5 * negligible_distance)
        is_censored |= has_many_limits & ~has_exact_match & (distance <= max_distance)

    # A point mass next to the limit. If other values equal the limit exactly, storage has not moved it.
    tie_count = xp.searchsorted(sorted_y, y, "right") - xp.searchsorted(sorted_y, y, "left")
    is_near = distance <= xp.where(
        has_exact_match, 0.01 * negligible_distance, _MAX_AMBIGUOUS_DISTANCE * response_sd
    )
    is_point_mass = is_near & (tie_count >= 2 * xp.max(xp.where(is_near | is_censored, 1, tie_count)))
    is_censored |= is_point_mass & (distance <= negligible_distance)
    return is_censored, (is_point_mass | (is_rounded & (tie_count > 1))) & ~is_censored


def _find_rounding_unit(values: NumericArray, xp: ModuleType) -> NumericArray:
    """Return each value's unit in the last decimal place or significant digit that all were rounded to."""
    magnitude = xp.abs(values)
    eps = xp.where(xp.all(values == values.astype("float32")), _FLOAT32_EPS, 1e-15)
    leading_unit = 10 ** xp.floor(xp.log10(xp.where(magnitude > 0, magnitude, 1)))
    unit = xp.zeros_like(values)
    for first_unit in xp.ones_like(values), xp.where(magnitude > 0, leading_unit, 1e-20):
        units = first_unit * 10**-_DIGIT_COUNTS
        is_multiple = xp.all(xp.abs(values - units * xp.round(values / units)) <= 2 * eps * magnitude, axis=1)
        unit = xp.maximum(unit, xp.max(units * is_multiple[:, None], axis=0))
    return unit
