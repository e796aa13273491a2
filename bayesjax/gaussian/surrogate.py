"""A derivative for a value that comes from a loop or a callback, neither of which is differentiated."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bayesjax.numerics.types import PyTree, Real

type Surrogate = Callable[..., Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_derivative(surrogate: Surrogate, value: Real, argument: PyTree, constants: PyTree) -> Array:
    """Return `value`, with the derivative of ``surrogate(argument, constants)`` in `argument`.

    `surrogate` is traced only if that derivative is taken.
    """
    return jnp.asarray(value)


@attach_derivative.defjvp
def _differentiate_surrogate(surrogate: Surrogate, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    (_, argument, constants), (_, argument_tangent, _) = primals, tangents
    _, tangent = jax.jvp(lambda x: surrogate(x, constants), (argument,), (argument_tangent,))
    return attach_derivative(surrogate, *primals), tangent
