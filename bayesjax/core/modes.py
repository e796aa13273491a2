"""The modes of a posterior, as a search reports them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from bayesjax.core.density import Density
from bayesjax.core.status import Status
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.types import Boolean, Integer, NumericArray, Real

MAX_MODE_COUNT = 5
MAX_DENSE_DIM = 2048


class Modes(NamedTuple):
    """The distinct modes found, heaviest first, each with its Laplace approximation.

    The arrays are padded to `MAX_MODE_COUNT` rows. If no start converged, row 0 has the best point seen.
    """

    position: NumericArray
    scale: NumericArray
    """Cholesky factors of the inverse curvature."""
    value: NumericArray
    log_mass: NumericArray
    """Minus infinity in padding."""
    hit_count: NumericArray
    """How many starts ended at each."""
    status: Integer
    """OK if there is no sign of a mode that was not found."""
    has_conflict: Boolean
    """Whether a relaxed problem led to a second mode. Modes of negligible mass were then dropped."""
    evaluations: Real
    """Calls of the user's likelihood by the search."""

    @staticmethod
    def make_placeholder(dim: int) -> Modes:
        """Return a record of no modes."""
        real = jnp.result_type(float)
        return Modes(
            position=np.zeros((MAX_MODE_COUNT, dim), real),
            scale=np.broadcast_to(np.eye(dim, dtype=real), (MAX_MODE_COUNT, dim, dim)),
            value=np.full(MAX_MODE_COUNT, -np.inf, real),
            log_mass=np.full(MAX_MODE_COUNT, -np.inf, real),
            hit_count=np.zeros(MAX_MODE_COUNT, np.int32),
            status=np.int32(Status.NO_FINITE_START),
            has_conflict=np.False_,
            evaluations=np.zeros((), real),
        )

    @property
    def mode_count(self) -> Integer:
        """The number of rows in use, at least one."""
        return (self.log_mass[1:] > -np.inf).sum() + 1

    @property
    def has_mass(self) -> NumericArray:
        """Whether each row holds a mode with at least 0.01% of the heaviest one's Laplace mass."""
        return self.log_mass > self.log_mass[0] + np.log(1e-4)

    def cast_dtypes(self) -> Modes:
        """Return the modes with the dtypes of the placeholder, which NumPy's algebra does not keep."""
        xp, placeholder = get_array_module(), Modes.make_placeholder(self.position.shape[1])
        return jax.tree.map(lambda value, like: xp.asarray(value, like.dtype), self, placeholder)

    def is_unbounded_above(self, log_densities: Array) -> Array:
        """Whether an unconverged start lies far above these posterior densities, as in a funnel."""
        threshold = log_densities.max() + 20 + self.position.shape[1]
        return jnp.any((self.hit_count == 0) & (self.value > threshold))

    def is_missed_by(self, points: NumericArray, log_densities: Array, log_z: Real) -> Array:
        """Whether posterior points avoid a mode with appreciable mass, or a funnel's neck."""

        def compute_min_distance(mode: tuple[Array, Array]) -> Array:
            position, scale = mode
            return jnp.min(jnp.sum(solve_triangular(scale, (points - position).T, lower=True) ** 2, 0))

        distances = jax.lax.map(compute_min_distance, (self.position, self.scale))
        is_unvisited = (distances > 2 * points.shape[1] + 12) & (self.log_mass > log_z + np.log(0.002))
        # A single mode may lie far from the typical set, as in a hierarchy, without holding mass of its own.
        is_unvisited &= (self.mode_count > 1) | (self.log_mass > log_z + 1)
        return jnp.any(is_unvisited) | self.is_unbounded_above(jnp.nan_to_num(log_densities, nan=-jnp.inf))


def check_dense(density: Density) -> None:
    """Raise ValueError if dense matrices of this dimension would take too long."""
    if density.dim > MAX_DENSE_DIM:
        raise ValueError(
            f"model has {density.dim} free coordinates, and this method takes at most {MAX_DENSE_DIM}. "
            "bj.evidence takes larger hierarchical models, and importance_sampling a low-rank fit."
        )
