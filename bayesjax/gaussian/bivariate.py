"""The log probability of a box in two dimensions, by quadrature, with relative accuracy in every tail."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.gaussian.box import MAX_BOUND, Box, standardize
from bayesjax.gaussian.union import MAX_THRESHOLD, has_rare_exits, list_thresholds
from bayesjax.numerics import truncated_normal
from bayesjax.numerics.normal import log_ndtr, log_pdf
from bayesjax.numerics.weights import log_sum_exp

_GRID_SIZE = 33
_MAX_LOG_DENSITY_DEFICIT = 40.0
# Panel edges: distances of the second coordinate's bounds from its conditional mean, in conditional sds.
_STEP_EDGES = (-8.0, -2.0, 2.0, 8.0)


def log_probability(box: Box) -> tuple[Array, Array]:
    """The log probability and its error. Near 1, the complement is integrated, to relative accuracy."""
    is_near_one = has_rare_exits(box)
    # The complement is the first coordinate's tails, and a strip beyond each bound of the second.
    thresholds = jnp.where(is_near_one, jnp.minimum(jnp.stack(list_thresholds(box)), MAX_THRESHOLD), 1)

    def integrate_strip(sign: Array, threshold: Array) -> tuple[Array, Array]:
        signs = jnp.stack([1, sign])
        strip = dataclasses.replace(
            box,
            correlation=box.correlation * jnp.outer(signs, signs),
            lower=box.lower.at[1].set(threshold),
            upper=None if box.upper is None else box.upper.at[1].set(MAX_BOUND),
            width=None if box.width is None else box.width.at[1].set(MAX_BOUND),
        )
        return _integrate_rectangle(jax.tree.map(functools.partial(jnp.where, is_near_one), strip, box))

    log_values, errors = jax.vmap(integrate_strip)(jnp.array([-1, 1])[: len(thresholds)], thresholds[:, 1])
    strips = jnp.exp(jnp.where(is_near_one, log_values, -jnp.inf))
    complement = jnp.sum(jnp.exp(log_ndtr(-thresholds[:, 0])) + strips)
    return (
        jnp.where(is_near_one, jnp.log1p(-complement), log_values[0]),
        jnp.where(is_near_one, strips @ errors / (1 - complement), errors[0]),
    )


def _integrate_rectangle(box: Box) -> tuple[Array, Array]:
    """Integrate the first coordinate's density times the second's conditional mass; also return the error."""
    rho = box.correlation[0, 1]
    sd = jnp.sqrt((1 - rho) * (1 + rho))
    upper = jnp.full_like(box.lower, MAX_BOUND) if box.upper is None else box.upper
    width = upper - box.lower if box.width is None else box.width
    second_bounds = (box.lower[1], None, None) if box.upper is None else (box.lower[1], upper[1], width[1])

    fractions = np.linspace(0, 1, _GRID_SIZE)

    def log_integrand(x: Array) -> Array:
        return log_pdf(x) + truncated_normal.log_mass(*standardize(second_bounds, rho * x, sd))

    def shrink_window(window: Array, _: None) -> tuple[Array, None]:
        grid = window[0] * (1 - fractions) + window[1] * fractions
        log_densities = log_integrand(grid)
        is_retained = log_densities >= jnp.max(log_densities) - _MAX_LOG_DENSITY_DEFICIT
        first, last = jnp.argmax(is_retained), _GRID_SIZE - 1 - jnp.argmax(is_retained[::-1])
        return grid[jnp.clip(jnp.stack([first - 1, last + 1]), 0, _GRID_SIZE - 1)], None

    # The integrand is log-concave, so its mass is within 10 of the Mahalanobis radius of any box point.
    box_point = jnp.clip(0, box.lower, upper)
    radius = jnp.hypot(box_point[0], (box_point[1] - rho * box_point[0]) / sd) + 10
    window = jnp.clip(jnp.stack([-radius, radius]), box.lower[0], upper[0])
    left, right = lax.stop_gradient(lax.scan(shrink_window, window, length=16)[0])

    # Panels are laid out as fractions of the window, whose ends follow the bounds that they touch.
    is_at_lower, is_at_upper = left <= box.lower[0], right >= upper[0]
    left, right = jnp.where(is_at_lower, box.lower[0], left), jnp.where(is_at_upper, upper[0], right)
    length = jnp.where(is_at_lower & is_at_upper, width[0], right - left)
    steps = (jnp.stack([box.lower[1], upper[1]])[:, None] + sd * np.array(_STEP_EDGES)).ravel() / rho
    edges = jnp.concatenate([jnp.nan_to_num((steps - left) / length), fractions[::8]])
    edges = lax.stop_gradient(jnp.sort(jnp.clip(edges, 0, 1)))

    def apply_rule(node_count: int) -> Array:
        nodes, weights = np.polynomial.legendre.leggauss(node_count)
        half_widths = jnp.diff(edges)[:, None] / 2
        points = left + length * (edges[:-1, None] + half_widths * (1 + nodes))
        return log_sum_exp(log_integrand(points) + jnp.log(half_widths * weights)) + jnp.log(length)

    value = apply_rule(24)
    return value, jnp.abs(value - apply_rule(16))
