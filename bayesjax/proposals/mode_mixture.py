"""Proposals from the Laplace approximations at a posterior's modes."""

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.core.modes import Modes
from bayesjax.proposals.mixture import Mixture
from bayesjax.proposals.warped import HEAVY_TAILS, Warped


@jax.jit
def build_mode_mixture(modes: Modes) -> Mixture:
    """Return heavy-tailed components at all modes. Each gets 0.02 more weight, in case its mass is wrong."""
    is_used = np.arange(len(modes.log_mass)) < modes.mode_count
    weights = jnp.exp(jnp.nan_to_num(modes.log_mass - modes.log_mass[0])) + 0.02
    components = Warped(modes.position, modes.scale, tails=jnp.full(len(is_used), HEAVY_TAILS, float))
    return Mixture(jnp.where(is_used, jnp.log(weights), -jnp.inf), components, jnp.asarray(modes.mode_count))


@jax.jit
def build_differentiable_mixture(modes: Modes) -> Mixture:
    """Return a mixture with a static component count, since a loop over a traced count has no gradient."""
    index = jnp.where(modes.has_mass, np.arange(len(modes.log_mass)), 0)
    tails = jnp.full(len(index), HEAVY_TAILS, float)
    components = Warped(modes.position[index], modes.scale[index], tails=tails)
    return Mixture(jnp.where(modes.has_mass, modes.log_mass - modes.log_mass[0], -jnp.inf), components)
