"""Building blocks for custom derivative rules."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


@jax.custom_jvp
def keep_derivative(value: Array) -> Array:
    """Return zeros with the derivatives of `value`, which compiled code then need not compute."""
    # Unlike zeros_like, this is batched whenever its tangent is, which vmap needs; the compiler drops it.
    return jnp.where(False, value, 0)


keep_derivative.defjvp(lambda primals, tangents: (keep_derivative(*primals), tangents[0]))


def invalidate_tangent(tangent: Array) -> Array:
    """Return NaN where `tangent` is not zero, as a linear map that reverse mode can transpose.

    Unlike a product with NaN, it leaves the other columns of a forward-mode Jacobian finite.
    """
    return _INVALIDATE.bind(tangent)


_INVALIDATE = Primitive("invalidate_tangent")
_INVALIDATE.def_impl(lambda tangent: jnp.where(tangent == 0, tangent, jnp.nan))
_INVALIDATE.def_abstract_eval(lambda tangent: tangent)
mlir.register_lowering(_INVALIDATE, mlir.lower_fun(_INVALIDATE.impl, multiple_results=False))
ad.deflinear2(_INVALIDATE, lambda cotangent, _: [invalidate_tangent(cotangent)])
batching.defvectorized(_INVALIDATE)
