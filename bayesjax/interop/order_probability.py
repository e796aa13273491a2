"""The probability that independent variables are in increasing order, by quadrature."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_NODE_COUNT = 2048
_MIN_NODES_PER_VARIABLE = 128
_MAX_STANDARDIZED_DISTANCE = 1e6
# Halving the step divides the error of an extrapolation by 16, so this bounds the final error near 1e-3.
_MAX_DIFFERENCE = 0.015


def compute_log_order_probability(log_density: Callable[[Array], Array], centers: Array) -> Array:
    """Return ``log P(x_1 < ... < x_k)`` summed over leading axes, or NaN if the quadrature is inaccurate.

    With ``G_0 = 1``, ``G_j(t)`` is the integral of ``p_j(s) G_(j-1)(s)`` up to t, and the probability is
    ``G_k(inf)``. The midpoint rule runs on the union of one sinh-spaced grid for each variable, and
    Richardson extrapolation removes its leading error.

    Args:
        log_density: The elementwise log density of an array shaped like `centers`.
        centers: A typical value of each variable, with the k variables along the last axis.
    """
    variable_count = centers.shape[-1]
    limit = np.arcsinh(_MAX_STANDARDIZED_DISTANCE)
    grid, step = np.linspace(
        -limit, limit, max(_NODE_COUNT // variable_count, _MIN_NODES_PER_VARIABLE), retstep=True
    )
    # Staggered, so that variables with similar distributions do not repeat the same nodes.
    offsets = np.sinh(grid + step * np.arange(variable_count)[:, None] / variable_count)
    nodes = centers[..., None] + jnp.exp(-log_density(centers))[..., None] * offsets
    nodes = jnp.sort(jax.lax.stop_gradient(nodes).reshape(*centers.shape[:-1], -1))

    def integrate_midpoints(subdivision_count: int) -> Array:
        widths = jnp.diff(nodes)[..., None] / subdivision_count
        midpoints = nodes[..., :-1, None] + widths * (np.arange(subdivision_count) + 0.5)
        midpoints, widths = (
            jnp.moveaxis(array.reshape(*centers.shape[:-1], -1), -1, 0)[..., None]
            for array in jnp.broadcast_arrays(midpoints, widths)
        )
        log_densities = jax.vmap(log_density)(jnp.broadcast_to(midpoints, (len(midpoints), *centers.shape)))
        masses = jnp.exp(jnp.where(jnp.isnan(log_densities), -jnp.inf, log_densities)) * widths
        totals = masses.sum(0)
        masses = jnp.where(jnp.abs(totals - 1) < _MAX_DIFFERENCE, masses / totals, jnp.nan)

        def add_variable(cell_means: Array, cell_masses: Array) -> tuple[Array, Array]:
            increments = cell_means * cell_masses
            total = increments.sum(0)
            return (jnp.cumsum(increments, 0) - increments / 2) / total, jnp.log(total)

        _, log_totals = jax.lax.scan(add_variable, jnp.ones_like(masses[..., 0]), jnp.moveaxis(masses, -1, 0))
        return log_totals.sum(0)

    estimates = jnp.stack([integrate_midpoints(subdivision_count) for subdivision_count in (1, 2, 4)])
    coarse, fine = (4 * estimates[1:] - estimates[:-1]) / 3
    return jnp.where(jnp.abs(fine - coarse) < _MAX_DIFFERENCE, fine, jnp.nan).sum()
