"""The log prior of an unconstrained vector, continued to where the constrained values round to a bound.

A Beta(0.01, 0.01) prior has 35% of its mass within 1e-16 of 1. Near a bound a density is a power of the
distance, so its log is linear in the unconstrained coordinate and can be extrapolated.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.inputs import as_scalar
lazy from bayesjax.core.model import Model

_SECANT_LENGTH = float(3 * np.log(2))


class ClippedPrior(NamedTuple):
    """The nearest representable unconstrained vector, and the log prior and its Jacobian term there."""

    point: Array
    log_prior: Array
    log_jacobian: Array


@jax.jit
def evaluate_clipped_prior(model: "Model", point: Array) -> ClippedPrior:  # noqa: UP037
    """Evaluate the log prior at the representable point nearest to `point`."""
    params: dict[str, Array] = {}
    parts, log_jacobian = [], jnp.zeros(())
    for name, columns in model.slices.items():
        params[name], term, clipped = model.params[name].constrain_clipped(point[columns], params, model.data)
        parts.append(clipped)
        log_jacobian += term
    log_prior = as_scalar(model.log_prior(params, model.data), "log_prior") + log_jacobian
    return ClippedPrior(jnp.concatenate(parts), log_prior, log_jacobian)


def compute_free_log_prior(model: Model, point: Array) -> Array:
    """Return the log prior of one unconstrained vector, Jacobian included."""
    clipped = evaluate_clipped_prior(model, point)
    if all(support.is_real for support in model.params.values()):
        return clipped.log_prior
    is_clipped = jnp.any(jax.lax.stop_gradient(clipped.point) != jax.lax.stop_gradient(point))

    def extrapolate_excess() -> Array:
        excess = point - clipped.point
        step_count = jnp.where(is_clipped, jax.lax.stop_gradient(jnp.abs(excess).max()) / _SECANT_LENGTH, 1)
        increment = (
            clipped.log_prior - evaluate_clipped_prior(model, clipped.point - excess / step_count).log_prior
        )
        return jnp.where(is_clipped & jnp.isfinite(increment), increment, 0) * step_count

    return clipped.log_prior + jax.lax.cond(
        _reduce_over_batch(is_clipped), extrapolate_excess, lambda: jnp.zeros_like(clipped.log_prior)
    )


def redraw_clipped_coordinates(key: Array, model: Model, point: Array) -> Array:
    """Draw the coordinates that a prior sampler rounded to a bound from the prior's exponential tail."""
    if all(support.is_real for support in model.params.values()) or not model.differentiable:
        return point
    clipped = evaluate_clipped_prior(model, point).point
    direction = jax.lax.stop_gradient(jnp.sign(point - clipped))

    def redraw_point() -> Array:
        compute_gradient = jax.grad(lambda inner: evaluate_clipped_prior(model, inner).log_prior)
        rate = jax.lax.stop_gradient(-direction * compute_gradient(clipped - direction * _SECANT_LENGTH))
        is_redrawn = (rate > 0) & (rate < np.inf)
        excess = jax.random.exponential(key, point.shape, point.dtype) / jnp.where(is_redrawn, rate, 1)
        return jnp.where(is_redrawn, clipped + direction * excess, point)

    return jax.lax.cond(_reduce_over_batch(jnp.any(jnp.abs(direction) > 0)), redraw_point, lambda: point)


@jax.custom_batching.custom_vmap
def _reduce_over_batch(condition: Array) -> Array:
    """Return whether `condition` holds for any element under `vmap`, so that `cond` runs one branch."""
    return condition


_reduce_over_batch.def_vmap(
    lambda _size, _is_batched, condition: (_reduce_over_batch(condition.any(0)), False)
)
