"""Block-diagonal matrices, and linear algebra on stacks of small ones."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.numerics.pytree import frozen

# Up to this size a block is factorised by unrolled array operations. LAPACK is slower on many small matrices.
MAX_SMALL_BLOCK_SIZE = 12


def cholesky(matrices: Array) -> Array:
    """Lower Cholesky factors. In a small semi-definite matrix, a zero pivot gives a zero column."""
    size = matrices.shape[-1]
    if size > MAX_SMALL_BLOCK_SIZE:
        return jnp.linalg.cholesky(matrices)
    min_pivot = 4 * jnp.finfo(matrices.dtype).eps * jnp.diagonal(matrices, axis1=-2, axis2=-1)
    columns = []
    for i in range(size):
        pivot = matrices[..., i, i, None]
        is_zero = pivot <= jnp.abs(min_pivot[..., i, None])
        column = matrices[..., i] / jnp.sqrt(jnp.where(is_zero, 1, pivot))
        columns.append(jnp.where(is_zero | (np.arange(size) < i), 0, column))
        matrices = matrices - columns[-1][..., None] * columns[-1][..., None, :]
    return jnp.stack(columns, -1)


def invert(matrices: Array) -> tuple[Array, Array]:
    """Inverses and log absolute determinants, by Gauss-Jordan elimination with row pivoting."""
    size = matrices.shape[-1]
    if size == 1:
        return 1 / matrices, jnp.log(jnp.abs(matrices[..., 0, 0]))
    if size > MAX_SMALL_BLOCK_SIZE:
        return jnp.linalg.inv(matrices), jnp.linalg.slogdet(matrices)[1]
    rows = jnp.arange(size)[:, None]

    def eliminate(augmented: Array, i: Array) -> tuple[Array, Array]:
        pivot_index = jnp.argmax(jnp.where(rows[:, 0] >= i, jnp.abs(augmented[..., i]), -1), -1)[
            ..., None, None
        ]
        pivot_row = jnp.sum(jnp.where(rows == pivot_index, augmented, 0), -2, keepdims=True)
        augmented = jnp.where(rows == pivot_index, augmented[..., i, None, :], augmented)
        pivot = pivot_row[..., i, None]
        augmented = jnp.where(
            rows == i, pivot_row / pivot, augmented - augmented[..., i, None] * (pivot_row / pivot)
        )
        return augmented, jnp.log(jnp.abs(pivot[..., 0, 0]))

    augmented = jnp.concatenate(
        [matrices, jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), matrices.shape)], -1
    )
    augmented, log_pivots = jax.lax.scan(eliminate, augmented, jnp.arange(size))
    return augmented[..., size:], jnp.sum(log_pivots, 0)


def multiply_vectors(matrices: Array, vectors: Array) -> Array:
    """Each matrix times its vector."""
    return jnp.sum(matrices * vectors[..., None, :], -1)


def join(parts: Iterable[Array]) -> Array:
    """The inverse of `Blocks.split`."""
    return jnp.concatenate([part.reshape(part.shape[0] * part.shape[1], *part.shape[2:]) for part in parts])


@frozen
class Blocks:
    """A block-diagonal matrix. Each group is a ``(count, k, k)`` array of consecutive blocks."""

    groups: tuple[Array, ...]

    @staticmethod
    def identity(size: int) -> Blocks:
        """The identity matrix."""
        return Blocks((np.ones((size, 1, 1)),))  # type: ignore[arg-type]

    @property
    def max_block_size(self) -> int:
        """The size of the largest block."""
        return max(group.shape[-1] for group in self.groups)

    def split(self, array: Array) -> list[Array]:
        """Cut the first axis into one ``(count, k, ...)`` array for each group."""
        parts, start = [], 0
        for count, size, _ in (group.shape for group in self.groups):
            parts.append(array[start : start + count * size].reshape(count, size, *array.shape[1:]))
            start += count * size
        return parts

    def map(self, function: Callable[..., Array], *others: Iterable[Array]) -> Blocks:
        """Apply a function to each group, and to the matching items of `others`."""
        return Blocks(tuple(function(*parts) for parts in zip(self.groups, *others, strict=True)))

    def __matmul__(self, array: Array) -> Array:
        def multiply_group(group: Array, part: Array) -> Array:
            if part.ndim == 2:
                return multiply_vectors(group, part)
            return group * part if group.shape[-1] == 1 else jnp.matmul(group, part)

        return join(multiply_group(*parts) for parts in zip(self.groups, self.split(array), strict=True))

    def transpose(self) -> Blocks:
        """The transpose."""
        return self.map(lambda group: group.mT)

    def cholesky(self) -> Blocks:
        """The lower Cholesky factor."""
        return self.map(cholesky)

    def inverse(self) -> Blocks:
        """The inverse."""
        return self.map(lambda group: invert(group)[0])

    def log_det(self) -> Array:
        """The log absolute determinant."""
        return jnp.stack([jnp.sum(invert(group)[1]) for group in self.groups]).sum()

    def diagonal(self) -> Array:
        """The diagonal, as a vector."""
        return join(jnp.diagonal(group, axis1=1, axis2=2) for group in self.groups)

    def add_diagonal(self, diagonal: Array) -> Blocks:
        """This matrix plus a diagonal one."""
        return self.map(
            lambda group, part: group + part[..., None] * jnp.eye(group.shape[-1]), self.split(diagonal)
        )

    def diagonal_like(self, diagonal: Array) -> Blocks:
        """A diagonal matrix with this block structure."""
        return self.map(jnp.zeros_like).add_diagonal(diagonal)

    def to_dense(self) -> Array:
        """The whole matrix."""
        return self @ jnp.eye(sum(group.shape[0] * group.shape[1] for group in self.groups))
