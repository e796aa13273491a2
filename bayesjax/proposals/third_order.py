"""A proposal from a mode's Laplace approximation and the third derivatives there, at 2 d gradients."""

import jax.numpy as jnp
from jax import Array

from bayesjax.core.density import Density
from bayesjax.proposals.warped import HEAVY_TAILS, LIGHT_TAILS, MAX_SKEW, Warped


def fit_third_order(density: Density, mode: Array, scale: Array) -> Warped:
    """Match the mean, skew and tilt of a `Warped` to the whitened third derivatives ``T_iij`` at `mode`."""
    dim, laplace = density.dim, Warped(mode, scale, tails=1.0)
    scores = density.scores(mode + jnp.concatenate([scale.T, -scale.T]))[1]
    # Row i is the second difference of the gradient along axis i.
    third_derivatives = (scores[:dim] + scores[dim:]) @ scale
    third_derivatives = jnp.where(jnp.isfinite(third_derivatives), third_derivatives, 0)
    diagonal, mean_shift = jnp.diagonal(third_derivatives), jnp.sum(third_derivatives, 0) / 2

    # The lightest tails at which the skew stays within MAX_SKEW.
    tails = jnp.clip(
        laplace.tail_scale * jnp.max(jnp.abs(diagonal)) / (3 * MAX_SKEW), LIGHT_TAILS, HEAVY_TAILS
    )
    tail_scale = laplace.tail_scale / tails
    skew = jnp.clip(tail_scale * diagonal / 3, -MAX_SKEW, MAX_SKEW)
    tilt = (mean_shift - diagonal / 2) / max(dim - 1, 1)
    tilt /= jnp.maximum(1, jnp.linalg.norm(tilt))
    # The skew moves the mean by skew / (2 tail_scale), and `scale` is that at the mode, not at the mean.
    location = laplace.unwhiten(mean_shift - skew / (2 * tail_scale))
    return Warped(location, scale * jnp.exp(jnp.clip(tilt @ mean_shift, -1, 1)), skew, tilt, tails)
