"""Users' posterior draws, in any container, converted to unconstrained points."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.chain_order import order_by_chain
from bayesjax.core.containers import read_draws_by_name
from bayesjax.core.inputs import as_floats
from bayesjax.core.labeled_inputs import UserInput
from bayesjax.core.model import Model
from bayesjax.numerics.control import get_array_module, is_tracing
from bayesjax.numerics.types import NumericArray

_MIN_DRAW_COUNT = 64
# Rounding a saved simplex or matrix can push a few draws just outside its support.
_MAX_OUTSIDE_FRACTION = 0.02


def read_points(model: Model, draws: UserInput) -> NumericArray:
    """Return points of shape ``(draw, dim)``, ordered by chain. Names that the model lacks are ignored."""
    draws_by_name = read_draws_by_name(model, draws)
    columns = {
        name: _concatenate_chains(draws_by_name, name, support.shape)
        for name, support in model.params.items()
    }
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"draws must have the same number for each parameter; got {counts}")
    if min(counts.values()) < _MIN_DRAW_COUNT:
        raise ValueError(f"draws must number at least {_MIN_DRAW_COUNT}; got {min(counts.values())}")
    points, outside_fractions = _unconstrain_draws(
        jax.lax.stop_gradient(model), jax.lax.stop_gradient(columns)
    )
    if is_tracing():
        return order_by_chain(points)

    points, outside_fractions = np.asarray(points), np.asarray(outside_fractions)
    for name, indices in model.slices.items():
        if outside_fractions[indices].max() > _MAX_OUTSIDE_FRACTION:
            raise ValueError(
                f"draws[{name!r}] has values outside its support; pass them on the constrained scale"
            )
        if not np.all(np.ptp(points[:, indices], axis=0) > 0):
            raise ValueError(f"draws[{name!r}] is constant; a fixed quantity belongs in data, not in params")
        if np.all(columns[name] % 1 == 0) and len(np.unique(columns[name])) <= 30:
            raise ValueError(f"draws[{name!r}] is discrete; sum it out in the likelihood")
    return order_by_chain(points)


def _concatenate_chains(draws: Mapping[str, UserInput], name: str, shape: tuple[int, ...]) -> Array:
    if name not in draws:
        raise ValueError(f"draws has no values for the parameter {name!r}")
    values, label = draws[name], f"draws[{name!r}]"
    is_chain_list = isinstance(values, list | tuple) and len(values) and np.ndim(values[0]) > len(shape)
    chains = [as_floats(chain, label) for chain in (values if is_chain_list else [values])]
    for chain in chains:
        leading_ndim = chain.ndim - len(shape)
        if np.prod(shape) > 1 and (leading_ndim not in (1, 2) or chain.shape[leading_ndim:] != shape):
            raise ValueError(
                f"{label} must have shape (chain, draw, *{shape}) or (draw, *{shape}); got {chain.shape}"
            )
    return get_array_module().concatenate([chain.reshape(-1, *shape) for chain in chains])


@jax.jit
def _unconstrain_draws(model: Model, columns: dict[str, Array]) -> tuple[Array, Array]:
    """Return the points, and for each coordinate the fraction of draws outside the support."""
    points = jax.vmap(model.unconstrain)(columns)
    round_trip = jax.vmap(model.constrain)(points)
    mismatch_fractions = []
    for name, support in model.params.items():
        # Some inverse bijections clip instead of giving NaN.
        is_mismatch = jnp.abs(round_trip[name] - columns[name]) > 0.1 * jnp.std(columns[name], 0) + 1e-6
        mismatch_fractions.append(
            jnp.full(support.size, jnp.mean(is_mismatch.reshape(len(points), -1).any(1)))
        )
    # A draw on a bound maps to infinity or to the limit of precision, so clip it to the range of the others.
    finite_mean = jnp.mean(points, 0, where=jnp.isfinite(points))
    is_interior = jnp.isfinite(points) & ~(
        model.is_constrained & (jnp.abs(points) > 30) & (jnp.abs(points - finite_mean) > 25)
    )
    low = jnp.min(points, 0, where=is_interior, initial=jnp.inf)
    high = jnp.max(points, 0, where=is_interior, initial=-jnp.inf)
    clipped = jnp.where(
        jnp.isnan(points), jnp.mean(points, 0, where=is_interior), jnp.clip(points, low, high)
    )
    return clipped, jnp.maximum(jnp.mean(jnp.isnan(points), 0), jnp.concatenate(mismatch_fractions))
