"""A log density that is evaluated in batches, and the estimate of its integral."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_CHUNK_ELEMENTS = 2**18


class BudgetExceededError(Exception):
    """The next evaluations would cost more than the remaining budget."""


class DivergenceError(Exception):
    """The integral is infinite along a direction in the coordinates `indices`."""

    def __init__(self, indices: np.ndarray) -> None:
        super().__init__(indices)
        self.indices = indices


@dataclasses.dataclass
class Budget:
    """The remaining work, in array elements."""

    remaining: float

    def require(self, cost: float) -> None:
        """Raise `BudgetExceededError` if `cost` exceeds the remaining work."""
        if cost > self.remaining:
            raise BudgetExceededError


class LogIntegral(NamedTuple):
    """An estimate of the log of an integral, with conservative bounds."""

    value: float = np.nan
    stderr: float = np.inf
    lower: float = -np.inf
    upper: float = np.inf

    @staticmethod
    def from_error(value: float, error: float) -> LogIntegral:
        """Build the estimate for a deterministic rule with the relative error estimate `error`."""
        if not np.isfinite(value + error):
            return LogIntegral()
        return LogIntegral(value, error, value - 3 * error, value + 3 * error)

    def multiply(self, other: LogIntegral) -> LogIntegral:
        """Return the estimate for the product of two integrals."""
        stderr = float(np.hypot(self.stderr, other.stderr))
        return LogIntegral(
            self.value + other.value, stderr, self.lower + other.lower, self.upper + other.upper
        )


@dataclasses.dataclass(frozen=True)
class Integrand:
    """A log density of the rows of a matrix. It returns NaN where it cannot be computed.

    Attributes:
        function: Maps points of shape ``(count, dim)`` to log densities.
        indices: For each coordinate, its index in the original problem.
        cost: The array elements that one evaluation processes.
        budget: The remaining work, which the original function decreases.
        noise: The absolute error of a value, apart from rounding.
    """

    function: Callable[[np.ndarray], np.ndarray]
    indices: np.ndarray
    cost: float
    budget: Budget
    noise: float = 1e-9

    @property
    def dim(self) -> int:
        """The number of coordinates."""
        return len(self.indices)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the log density over the leading axes of `points`."""
        rows = points.reshape(-1, self.dim)
        return self.evaluate_chunks(len(rows), rows.__getitem__).reshape(points.shape[:-1])

    def evaluate_chunks(self, count: int, build_points: Callable[[slice], np.ndarray]) -> np.ndarray:
        """Evaluate `count` points in bounded memory. `build_points` builds a slice of them."""
        self.budget.require(count * self.cost)
        size = 2 ** int(np.log2(max(_CHUNK_ELEMENTS / max(self.dim, min(self.cost, 2**12)), 1)))
        chunks = [self.function(build_points(slice(start, start + size))) for start in range(0, count, size)]
        return np.concatenate([np.zeros(0), *chunks])

    def evaluate_changes(
        self, bases: np.ndarray, rows: np.ndarray, *changes: tuple[np.ndarray, np.ndarray]
    ) -> np.ndarray:
        """Evaluate ``bases[rows]`` with each ``(columns, values)`` of `changes` assigned. All broadcast."""
        arrays = np.broadcast_arrays(rows, *(array for change in changes for array in change))
        flat_rows, *flat = (array.ravel() for array in arrays)

        def build_points(chunk: slice) -> np.ndarray:
            points = bases[flat_rows[chunk]]
            for columns, values in zip(flat[::2], flat[1::2], strict=True):
                points[np.arange(len(points)), columns[chunk]] = values[chunk]
            return points

        return self.evaluate_chunks(len(flat_rows), build_points).reshape(arrays[0].shape)

    def restrict(self, base: np.ndarray, columns: np.ndarray) -> Integrand:
        """Return the function of the coordinates `columns`, with the others fixed at `base`."""
        if np.array_equal(columns, np.arange(self.dim)):
            return self

        def evaluate(points: np.ndarray) -> np.ndarray:
            full_points = np.tile(base, (len(points), 1))
            full_points[:, columns] = points
            return self(full_points)

        return dataclasses.replace(self, function=evaluate, indices=self.indices[columns])

    def tie(self, labels: np.ndarray, representatives: np.ndarray) -> Integrand:
        """Return the function of `representatives`; coordinate i equals ``representatives[labels[i]]``."""
        return dataclasses.replace(
            self, function=lambda points: self(points[:, labels]), indices=self.indices[representatives]
        )

    def is_different(self, first: np.ndarray, second: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
        """Compare two sums of log densities of size `magnitude`. NaN differs from nothing."""
        return np.abs(first - second) > 10 * self.noise + 1e-11 * np.where(
            np.isfinite(magnitude), magnitude, 0
        )
