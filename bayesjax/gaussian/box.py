"""A Gaussian and a box, checked and reduced to a standard form."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bayesjax.core.inputs import as_floats
from bayesjax.core.labeled_inputs import align_arguments
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Real

MAX_DIMENSION = 5000
# Stands for an infinite bound, so that derivatives stay finite.
MAX_BOUND = 1e12
COV_AXES = frozendict(cov=(0, 1))

# An argument as a user gives it: a number, a list, an array, a dict, or a labelled object of another library.
type UserArray = Any
# The lower bound, upper bound and width of intervals. The last two are None if all are one-sided.
type Bounds = tuple[Array, Array | None, Array | None]


@frozen
class Box:
    """The event ``lower < z < upper`` for ``z ~ N(0, correlation)``, where ``x = mean + scale z``.

    If every coordinate is bounded on one side at most, `scale` takes the signs that put that side below, and
    `upper` and `width` are None.
    """

    correlation: Array
    lower: Array
    upper: Array | None
    width: Array | None
    mean: Array
    scale: Array

    @staticmethod
    @jax.jit
    def from_moments(
        mean: Array, cov: Array, lower: Array, upper: Array | None, sign: ArrayLike = 1.0
    ) -> "Box":  # noqa: UP037
        """The box ``lower < sign x < upper`` for ``x ~ N(mean, cov)``."""
        sd = jnp.sqrt(jnp.diagonal(cov))
        scale = sd * sign

        def standardize_bound(value: Array, centre: Real) -> Array:
            is_finite = jnp.isfinite(value)
            scaled = (jnp.where(is_finite, value, 0) - centre) / sd
            return jnp.clip(jnp.where(is_finite, scaled, value), -MAX_BOUND, MAX_BOUND)

        correlation = (cov + cov.T) / (2 * scale[:, None] * scale)
        low = standardize_bound(lower, mean * sign)
        if upper is None:
            return Box(correlation, low, None, None, mean, scale)
        high = standardize_bound(upper, mean * sign)
        width = jnp.where(
            jnp.maximum(-low, high) < MAX_BOUND, standardize_bound(upper - lower, 0), high - low
        )
        return Box(correlation, low, high, width, mean, scale)

    @property
    def dim(self) -> int:
        """The number of coordinates."""
        return self.lower.shape[0]

    def standardize_bounds(self, centre: Real, sd: Real) -> Bounds:
        """Lower bound, upper bound and width in units of a normal with this centre and sd."""
        return standardize((self.lower, self.upper, self.width), centre, sd)

    def permute(self, order: Array) -> Box:
        """The same box with its coordinates in another order."""
        permuted = jax.tree.map(lambda leaf: leaf[order], self)
        return dataclasses.replace(permuted, correlation=permuted.correlation[:, order])


def standardize(bounds: Bounds, centre: Real, sd: Real) -> Bounds:
    """Subtract `centre` from the bounds, and divide them by `sd`."""
    lower, upper, width = bounds
    if upper is None or width is None:
        return (lower - centre) / sd, None, None
    return (lower - centre) / sd, (upper - centre) / sd, width / sd


def as_finite(value: UserArray, name: str, ndim: int | None = None) -> Array:
    """A float array with no NaN and no infinity."""
    array = as_floats(value, name, ndim)
    if is_concrete(array) and not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite")
    return array


def as_vector(array: UserArray, name: str, size: int) -> Array:
    """A scalar or a vector as a vector of this size."""
    if array.shape not in ((), (1,), (size,)):
        raise ValueError(f"{name} must be a scalar or have length {size}; got shape {array.shape}")
    return (np if is_concrete(array) else jnp).broadcast_to(array, (size,))


def as_covariance(
    value: UserArray, name: str, size: int | None = None, *, allow_stack: bool = False
) -> Array:
    """A symmetric positive definite matrix; with `allow_stack`, or an array of them. A scalar is 1 x 1."""
    cov = as_finite(align_arguments({name: value}, {name: (0, 1)})[0], name)
    cov = cov.reshape(1, 1) if cov.size == 1 and cov.ndim < 2 else cov
    is_square = cov.ndim in (2, 2 + allow_stack) and cov.shape[-1] == cov.shape[-2]
    if not is_square or cov.shape[-1] == 0 or size not in (None, cov.shape[-1]):
        expected = "square" if size is None else f"{size} x {size}"
        raise ValueError(f"{name} must be a {expected} matrix; got shape {cov.shape}")
    if not is_concrete(cov):
        return cov
    sd = np.sqrt(np.abs(np.diagonal(cov, axis1=-2, axis2=-1)))
    if (np.abs(cov - cov.mT) > 1e-5 * sd[..., None] * sd[..., None, :]).any():
        raise ValueError(f"{name} must be symmetric")
    try:
        pivots = np.diagonal(np.linalg.cholesky(cov), axis1=-2, axis2=-1)
    except np.linalg.LinAlgError:
        pivots = 0 * sd
    # Rounding can leave a singular matrix with a pivot just above zero.
    if (pivots**2 <= 4 * cov.shape[-1] * np.finfo(float).eps * sd**2).any():
        raise ValueError(f"{name} must be positive definite")
    return cov


def check_dimension(size: int, name: str) -> None:
    """Raise if `size` exceeds `MAX_DIMENSION`, above which a factorisation takes too long."""
    if size > MAX_DIMENSION:
        raise ValueError(
            f"{name} has {size} dimensions; the limit is {MAX_DIMENSION}. Split it into independent blocks "
            "or, for a covariance of low rank plus noise, use bj.sun.conjugate"
        )


def build_box(
    mean: UserArray, cov: UserArray, lower: UserArray, upper: UserArray
) -> tuple[Box, Array, Array]:
    """The `Box` of a user's arguments, and the bounds as vectors. None is an infinite bound."""
    check_dimension(len(cov) if isinstance(cov, list) else max(getattr(cov, "shape", ()), default=1), "cov")
    arguments = {"cov": cov, "mean": mean, "lower": lower, "upper": upper}
    cov, mean, lower, upper = align_arguments(arguments, COV_AXES)
    cov = as_covariance(cov, "cov")
    size = len(cov)
    mean = as_vector(as_finite(mean, "mean"), "mean", size)
    lower = as_vector(as_floats(-np.inf if lower is None else lower, "lower"), "lower", size)
    upper = as_vector(as_floats(np.inf if upper is None else upper, "upper"), "upper", size)
    if is_concrete(lower, upper) and (lower > upper).any():
        raise ValueError(f"lower is above upper at index {np.argmax(lower > upper)}")

    lacks_lower, lacks_upper = (
        bound == infinity if is_concrete(bound) else np.zeros(size, bool)
        for bound, infinity in ((lower, -np.inf), (upper, np.inf))
    )
    if not (lacks_lower | lacks_upper).all():
        return Box.from_moments(mean, cov, lower, upper, np.ones(size)), lower, upper
    bound = (np if is_concrete(lower, upper) else jnp).where(lacks_upper, lower, -upper)
    return Box.from_moments(mean, cov, bound, None, np.where(lacks_upper, 1.0, -1.0)), lower, upper
