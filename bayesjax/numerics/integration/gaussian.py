"""The exact integral over coordinates in which a log density is quadratic, from finite differences."""

from typing import NamedTuple

import numpy as np
lazy from scipy import linalg

from bayesjax.numerics.integration.integrand import Integrand

_MAX_NEWTON_STEPS = 6
_RELATIVE_ROUNDING = 1e-15


class GaussianBlock(NamedTuple):
    """The coordinates to integrate, their multiplicities, and the interacting pairs ``first < second``."""

    columns: np.ndarray
    counts: np.ndarray
    first: np.ndarray
    second: np.ndarray

    @property
    def evaluation_count(self) -> int:
        """The evaluations for one gradient and Hessian."""
        return 1 + 2 * len(self.columns) + len(self.first)


class _Differences(NamedTuple):
    """Derivatives in units of the steps, for one member of each group of tied coordinates."""

    value: np.ndarray
    gradient: np.ndarray
    diagonal: np.ndarray
    off_diagonal: np.ndarray
    """With `diagonal`, the negative Hessian."""
    rounding: np.ndarray


def integrate_gaussian(
    integrand: Integrand, block: GaussianBlock, points: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Return the log integral over `block` at each row of `points`, or NaN where rounding prevents it.

    One Newton step is exact but for rounding. Further steps adapt the location and the step sizes.
    """
    results, rows = np.full(len(points), np.nan), np.arange(len(points))
    # Long steps reduce the relative rounding error, which an ill-conditioned Hessian amplifies.
    step_ratio = 16 if len(block.first) else 1
    points, steps = points.copy(), np.tile(step_ratio * scale, (len(points), 1))
    for iteration in range(_MAX_NEWTON_STEPS):
        location = points[:, block.columns]
        steps = (location + np.maximum(steps, 1e-9 * np.abs(location))) - location
        differences = _compute_differences(integrand, block, points, steps)
        if iteration == 0:
            results[differences.value == -np.inf] = -np.inf
        rounding = differences.rounding[:, None]
        is_resolved = differences.diagonal > 1e3 * rounding
        newton_step, pivots = _solve_newton_system(block, differences)
        log_widths = np.log(steps * np.sqrt(2 * np.pi / pivots))
        value = differences.value + (differences.gradient * newton_step / 2 + log_widths) @ block.counts

        width = steps / np.sqrt(differences.diagonal)
        is_precise = np.all((pivots > 3e5 * rounding) & (width > 1e-7 * np.abs(location)), 1)
        is_precise &= differences.rounding < 1e-9 * np.maximum(np.abs(value), 1)
        results[rows[is_precise]] = value[is_precise]

        points[:, block.columns] += np.where(is_resolved, np.nan_to_num(newton_step) * steps, 0)
        magnification = step_ratio * np.sqrt(np.fmax(np.abs(value), 1))[:, None]
        steps = np.where(is_resolved, width * magnification, 1e6 * steps)
        is_active = ~is_precise & np.isfinite(differences.rounding)
        if not is_active.any():
            break
        rows, points, steps = rows[is_active], points[is_active], steps[is_active]
    return results


def find_flat_direction(
    integrand: Integrand, block: GaussianBlock, base: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Return the columns of `block` in a direction of infinite mass. The result is empty if there is none.

    A small eigenvalue may belong to a diffuse proper prior, so the density is followed along its eigenvector
    to 1e13 conditional standard deviations.
    """
    differences = _compute_differences(integrand, block, base[None], scale[None])
    precision = np.diag(differences.diagonal[0])
    precision[block.second, block.first] = differences.off_diagonal[0]
    if not np.isfinite(precision).all():
        return block.columns[:0]
    eigenvalues, eigenvectors = np.linalg.eigh(precision)
    is_null = eigenvalues < 1e5 * differences.rounding[0]
    direction, basis = eigenvectors[:, 0], eigenvectors[:, ~is_null]
    columns = block.columns[np.abs(direction) > 1e-3 * np.abs(direction).max()]
    if not is_null[0]:
        return columns[:0]

    diagonal_block = block._replace(first=block.first[:0], second=block.second[:0])
    for distance in 10.0 ** np.arange(1, 14):
        distances = distance * np.array([1, -1, 1.37, -1.37])[:, None]
        points = np.tile(base, (4, 1))
        points[:, block.columns] += distances * direction * scale
        gradient = _compute_differences(integrand, diagonal_block, points[:1], scale[None]).gradient[0]
        # Removing the change of the gradient corrects the rounding error of the eigenvector.
        correction = basis @ ((gradient - differences.gradient[0]) @ basis / eigenvalues[~is_null])
        direction = direction + correction / distance
        points[:, block.columns] = base[block.columns] + distances * direction * scale
        near_decrement, far_decrement = differences.value[0] - integrand(points).reshape(2, 2).mean(1)
        if not np.isfinite(near_decrement + far_decrement):
            return columns[:0]
        if max(abs(near_decrement), abs(far_decrement)) > 1:
            # A decrement that is not quadratic in the distance is the rounding error of the log density.
            is_proper = near_decrement > 0 and abs(far_decrement / near_decrement / 1.37**2 - 1) < 0.01
            return columns[:0] if is_proper else columns
    return columns


def _compute_differences(
    integrand: Integrand, block: GaussianBlock, points: np.ndarray, steps: np.ndarray
) -> _Differences:
    rows, location = np.arange(len(points))[:, None], points[:, block.columns]
    value, shifted = integrand(points)[:, None], location + steps
    above, below = integrand.evaluate_changes(
        points, rows, (block.columns, np.stack([shifted, location - steps]))
    )
    changes = ((block.columns[side], shifted[:, side]) for side in (block.first, block.second))
    both = integrand.evaluate_changes(points, rows, *changes)
    return _Differences(
        value[:, 0],
        (above - below) / 2 / block.counts,
        (2 * value - above - below) / block.counts,
        above[:, block.first] + above[:, block.second] - both - value,
        _RELATIVE_ROUNDING * (1 + np.abs(np.hstack([value, above, below])).max(1)),
    )


def _solve_newton_system(block: GaussianBlock, differences: _Differences) -> tuple[np.ndarray, np.ndarray]:
    """Return the Newton steps and the squared Cholesky pivots, NaN where the Hessian is not definite."""
    if not len(block.first):
        return differences.gradient / differences.diagonal, differences.diagonal
    newton_steps, pivots = np.full((2, *differences.gradient.shape), np.nan)
    offsets = block.second - block.first
    band = np.zeros((offsets.max() + 1, len(block.columns)))
    for row, gradient in enumerate(differences.gradient):
        band[0], band[offsets, block.first] = differences.diagonal[row], differences.off_diagonal[row]
        try:
            factor = linalg.cholesky_banded(band, lower=True)
            newton_steps[row], pivots[row] = linalg.cho_solve_banded((factor, True), gradient), factor[0] ** 2
        except ValueError, np.linalg.LinAlgError:
            continue
    return newton_steps, pivots
