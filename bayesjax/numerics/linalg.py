"""Linear algebra on stacks of small matrices that behaves identically in NumPy and in a trace."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.types import NumericArray


def cholesky(matrices: NumericArray) -> NumericArray:
    """Return the lower Cholesky factors, with NaN for a matrix that is not positive definite."""
    if is_tracing():
        return jnp.linalg.cholesky(matrices)
    factors = np.full_like(matrices, np.nan)
    for factor, matrix in zip(factors, matrices, strict=True):
        with contextlib.suppress(np.linalg.LinAlgError):
            factor[:] = np.linalg.cholesky(matrix)
    return factors


def solve_lower(factors: NumericArray, right_sides: NumericArray) -> NumericArray:
    """Return ``inverse(factors) @ right_sides``, for lower-triangular matrices with positive diagonals."""
    if is_tracing():
        return jax.scipy.linalg.solve_triangular(factors, right_sides, lower=True)
    solution = np.zeros_like(right_sides)
    for row in range(right_sides.shape[1]):
        solution[:, row] = (right_sides[:, row] - (factors[:, row, None] @ solution)[:, 0]) / factors[
            :, row, row, None
        ]
    return solution
