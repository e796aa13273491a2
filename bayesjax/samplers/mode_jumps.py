"""Metropolis moves between well-separated modes, which a local kernel does not cross."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from bayesjax.core.model import Model
from bayesjax.core.modes import Modes
from bayesjax.core.status import Status
from bayesjax.numerics import variates
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import Boolean, Integer


@frozen
class ModeJumps:
    """Affine maps between the Laplace approximations at the modes.

    Attributes:
        means: The modes, in decreasing order of mass, with their coordinates permuted by `order`.
        scales: The Cholesky factor of each approximation's covariance, in the same coordinates.
        inverse_scales: The inverse of each factor.
        mode_count: The number of modes with appreciable mass.
        is_active: Whether the posterior needs jumps. It can be False only where it is traced.
        order: A permutation of the model's coordinates, which begins with any that a sampler fixes.

    Reference: Tjelmeland and Hegstad (2001), Mode jumping proposals in MCMC, Scandinavian Journal of
    Statistics 28.
    """

    means: Array
    scales: Array
    inverse_scales: Array
    mode_count: Integer
    is_active: Boolean
    order: tuple[int, ...] = static()

    @staticmethod
    def from_modes(modes: Modes | None, order: np.ndarray | None = None) -> ModeJumps | None:
        """Return None unless the search succeeded and found several modes, even of negligible mass."""
        if modes is None:
            return None
        is_active = (modes.status == int(Status.OK)) & (modes.has_conflict | (modes.mode_count > 1))
        if is_concrete(is_active) and not is_active:
            return None
        order = np.arange(modes.position.shape[1]) if order is None else order
        return _build_jumps(modes, is_active, tuple(order.tolist()))

    def unwhiten(self, index: Integer, standard: Array) -> Array:
        """Return the model's point that has the whitened coordinates `standard` at mode `index`."""
        return (self.means[index] + self.scales[index] @ standard)[np.argsort(self.order)]

    def find_nearest_mode(self, point: Array) -> Array:
        """Return the index of the mode whose approximation has the highest density at `point`."""
        indices = jnp.arange(len(self.means))
        distances = jnp.sum(jax.vmap(self._whiten, (0, None))(indices, point) ** 2, 1)
        log_probs = -distances / 2 - jnp.log(jnp.diagonal(self.scales, 0, 1, 2)).sum(1)
        return jnp.argmax(jnp.where(indices < self.mode_count, log_probs, -jnp.inf))

    def propose(
        self, key: Array, model: Model, point: Array, fixed_count: Integer = 0
    ) -> tuple[Array, Array]:
        """Return the image of `point` under the map between two random modes, and whether it is accepted.

        The first `fixed_count` coordinates of `order` are unchanged, and the map is between the conditionals
        given them.
        """
        uniforms, is_free = variates.uniform(key, 3), np.arange(len(point)) >= fixed_count
        source = (uniforms[0] * self.mode_count).astype(int)
        target = (source + 1 + (uniforms[1] * (self.mode_count - 1)).astype(int)) % self.mode_count
        standard = jnp.where(is_free, self._whiten(source, point), self._whiten(target, point))
        proposed = self.unwhiten(target, standard)
        scale_ratios = jnp.diagonal(self.scales[target]) / jnp.diagonal(self.scales[source])
        old, new = jax.vmap(model.log_density)(jnp.stack([point, proposed]))
        log_ratio = new - old + jnp.sum(is_free * jnp.log(scale_ratios))
        is_accepted = (jnp.log(uniforms[2]) < log_ratio) & (new < jnp.inf)
        return proposed, is_accepted & self.is_active & (self.mode_count > 1)

    def _whiten(self, index: Integer, point: Array) -> Array:
        return self.inverse_scales[index] @ (point[np.array(self.order)] - self.means[index])


@jax.jit(static_argnums=2)
def _build_jumps(modes: Modes, is_active: Boolean, order: tuple[int, ...]) -> ModeJumps:
    means, rows = jnp.asarray(modes.position)[:, order], modes.scale[:, order]
    scales = jnp.linalg.cholesky(rows @ rows.mT)
    inverse_scales = solve_triangular(scales, jnp.broadcast_to(jnp.eye(len(order)), scales.shape), lower=True)
    return ModeJumps(means, scales, inverse_scales, jnp.maximum(modes.has_mass.sum(), 1), is_active, order)
