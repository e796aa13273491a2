"""The support of a parameter, and the bijection onto it from the real line."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from numpyro.distributions import biject_to, constraints

from bayesjax.core.bounds import Constraint, clip_free
from bayesjax.core.inputs import as_floats, check_count
from bayesjax.core.labeled_inputs import UserInput
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import PyTree


@frozen
class Support:
    """The set of a parameter's values. Build one with `real`, `positive`, `simplex` or the like.

    Attributes:
        shape: The shape of the parameter.
        free_shape: The shape of its unconstrained form.
        constraint: A NumPyro constraint or a bijection onto the set; None is the real line.
        depends: For a support that depends on other parameters, a pytree callable
            ``(earlier parameters, data) -> constraint`` that replaces `constraint`.

    Examples:
        >>> from numpyro.distributions import constraints
        >>> bj.Support.of(constraints.corr_cholesky, (3, 3)).size
        3
    """

    shape: tuple[int, ...] = static()
    free_shape: tuple[int, ...] = static()
    constraint: Constraint = None
    depends: Callable[[dict[str, Array], PyTree], Constraint] | None = None

    @staticmethod
    def of(constraint: Constraint, shape: tuple[int, ...] = ()) -> Support:
        """The support for any continuous NumPyro constraint."""
        base = constraint
        while hasattr(base, "base_constraint"):
            base = base.base_constraint
        if isinstance(base, type(constraints.real)):
            return Support(shape, shape)
        return Support(shape, tuple(_get_bijection(constraint).inverse_shape(shape)), constraint)

    @property
    def is_real(self) -> bool:
        """Whether the parameter is its own unconstrained form."""
        return self.constraint is None and self.depends is None

    @property
    def size(self) -> int:
        """The number of free coordinates."""
        return math.prod(self.free_shape)

    def constrain(self, free: Array, earlier: dict[str, Array], data: PyTree) -> tuple[Array, Array | float]:
        """The parameter for a flat unconstrained vector, strictly inside its bounds, and the log Jacobian."""
        free = free.reshape(self.free_shape)
        constraint = self.depends(earlier, data) if self.depends else self.constraint
        if constraint is None:
            return free, 0.0
        bijection = _get_bijection(constraint)
        value = bijection(clip_free(free, constraint, keeps_digits=False))
        return value, jnp.sum(bijection.log_abs_det_jacobian(free, value))

    def constrain_clipped(
        self, free: Array, earlier: dict[str, Array], data: PyTree
    ) -> tuple[Array, Array | float, Array]:
        """Like `constrain` at the nearest vector that keeps its distance to the bounds. Also returns that."""
        constraint = self.depends(earlier, data) if self.depends else self.constraint
        if constraint is None:
            return free.reshape(self.free_shape), 0.0, free
        free = clip_free(free.reshape(self.free_shape), constraint, keeps_digits=True)
        bijection = _get_bijection(constraint)
        value = bijection(free)
        return value, jnp.sum(bijection.log_abs_det_jacobian(free, value)), free.ravel()

    def unconstrain(self, value: Array, earlier: dict[str, Array], data: PyTree) -> Array:
        """The inverse of `constrain`."""
        constraint = self.depends(earlier, data) if self.depends else self.constraint
        if constraint is not None and constraint is constraints.simplex:
            # NumPyro subtracts the earlier entries from 1, which loses all digits near a corner.
            remainder = jnp.cumsum(value[..., :0:-1], -1)[..., ::-1]
            return jnp.ravel(jnp.log(value[..., :-1] / remainder * np.arange(value.shape[-1] - 1, 0, -1)))
        return jnp.ravel(value if constraint is None else _get_bijection(constraint).inv(value))


def real(*shape: int) -> Support:
    """Real numbers.

    Examples:
        >>> bj.real(2, 3).size
        6
    """
    return Support(_check_shape(shape), _check_shape(shape))


def positive(*shape: int) -> Support:
    """Positive numbers, as ``exp(u)``.

    Examples:
        >>> bj.positive().shape
        ()
    """
    return Support.of(constraints.positive, _check_shape(shape))


def interval(low: UserInput, high: UserInput, *shape: int) -> Support:
    """Numbers between two bounds, as ``low + (high - low) sigmoid(u)``. One bound may be infinite.

    Examples:
        >>> bj.interval(0, 1, 4).size
        4
    """
    low, high = as_floats(low, "low"), as_floats(high, "high")
    try:
        full_shape = np.broadcast_shapes(low.shape, high.shape, _check_shape(shape))
    except ValueError:
        raise ValueError(f"low {low.shape} and high {high.shape} do not broadcast to shape {shape}") from None
    if not isinstance(low, jax.core.Tracer) and not isinstance(high, jax.core.Tracer):
        if np.any(low >= high):
            raise ValueError(f"low must be below high; got {low} and {high}")
        is_low_infinite, is_high_infinite = np.isinf(low), np.isinf(high)
        if is_low_infinite.any() != is_low_infinite.all() or is_high_infinite.any() != is_high_infinite.all():
            raise ValueError("low and high must each be finite everywhere or infinite everywhere")
        if is_low_infinite.all():
            return (
                real(*full_shape)
                if is_high_infinite.all()
                else Support.of(constraints.less_than(high), full_shape)
            )
        if is_high_infinite.all():
            return Support.of(constraints.greater_than(low), full_shape)
    return Support.of(constraints.interval(low, high), full_shape)


def simplex(*shape: int) -> Support:
    """Positive vectors (the last axis) that sum to one. Densities are on all entries but the last.

    Examples:
        >>> bj.simplex(3).size
        2
    """
    return Support.of(constraints.simplex, _check_shape(shape, min_last_size=2))


def ordered(*shape: int) -> Support:
    """Increasing vectors (the last axis). A prior of k independent entries needs ``log k!`` added.

    Examples:
        >>> bj.ordered(3).size
        3
    """
    return Support.of(constraints.ordered_vector, _check_shape(shape, min_last_size=1))


def correlation(size: int) -> Support:
    """Correlation matrices. Densities are on the entries below the diagonal.

    Examples:
        >>> bj.correlation(3).size
        3
    """
    return Support.of(constraints.corr_matrix, _check_shape((size, size), min_last_size=2))


def covariance(size: int) -> Support:
    """Positive definite matrices. Densities are on the lower triangle.

    Examples:
        >>> bj.covariance(3).size
        6
    """
    return Support.of(constraints.positive_definite, _check_shape((size, size)))


def _check_shape(shape: tuple[UserInput, ...], min_last_size: int = 0) -> tuple[int, ...]:
    if len(shape) == 1 and isinstance(shape[0], tuple | list):
        shape = tuple(shape[0])
    if min_last_size:
        check_count(shape[-1] if shape else None, "the last size in shape", min_last_size)
    return tuple(check_count(size, "each size in shape") for size in shape)


def _get_bijection(constraint: Constraint) -> Constraint:
    if hasattr(constraint, "log_abs_det_jacobian"):
        return constraint
    return biject_to(constraint)
