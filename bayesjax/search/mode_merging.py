"""The update of a record of modes with the maxima that an optimiser found."""

import numpy as np

from bayesjax.core.modes import MAX_MODE_COUNT, Modes
from bayesjax.numerics import linalg
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.newton import Maxima
from bayesjax.numerics.types import NumericArray, Real


def merge_maxima(modes: Modes, maxima: Maxima, hits_per_maximum: int = 1) -> tuple[Modes, NumericArray]:
    """Add `maxima` and their evaluations to `modes`. Also return which of them are proper maxima."""
    xp, dim = get_array_module(), modes.position.shape[1]
    root = linalg.cholesky(maxima.basis @ maxima.basis.mT)
    log_volume = xp.sum(xp.log(xp.diagonal(root, axis1=1, axis2=2)), 1)
    is_finite = xp.isfinite(log_volume)
    is_proper = maxima.converged & is_finite
    new_log_mass = xp.where(is_proper, maxima.value + log_volume + dim / 2 * np.log(2 * np.pi), -xp.inf)

    position = xp.concatenate([modes.position, maxima.position])
    scale = xp.concatenate([modes.scale, xp.where(is_finite[:, None, None], root, xp.eye(dim))])
    value = xp.concatenate([modes.value, maxima.value])
    hit_count = xp.concatenate([modes.hit_count, hits_per_maximum * is_proper.astype("int32")])

    # A point within one standard deviation of an earlier mode adds its hits to that mode.
    index = np.arange(len(hit_count))
    offsets = linalg.solve_lower(scale, (position - position[:, None]).mT)
    is_same = (xp.sum(offsets**2, 1) < 1) & (hit_count > 0)[:, None]
    representative = xp.min(xp.where(is_same, index[:, None], index), 0)
    hit_count = xp.sum(xp.where(representative == index[:, None], hit_count, 0), 1, dtype="int32")
    is_mode = hit_count > 0
    log_mass = xp.where(is_mode, xp.concatenate([modes.log_mass, new_log_mass]), -xp.inf)

    # Modes by mass, then other points by value. Counting ranks is quicker to compile than a sort.
    sort_key = xp.where(is_mode, log_mass, value)
    precedes = (sort_key > sort_key[:, None]) | ((sort_key == sort_key[:, None]) & (index < index[:, None]))
    rank = xp.sum(xp.where(is_mode == is_mode[:, None], precedes, is_mode), 1)
    kept = xp.sum(xp.where(rank == np.arange(MAX_MODE_COUNT)[:, None], index, 0), 1)
    merged = modes._replace(
        position=position[kept],
        scale=scale[kept],
        value=value[kept],
        log_mass=log_mass[kept],
        hit_count=hit_count[kept],
    )
    return add_evaluations(merged, maxima.evaluations), is_proper


def add_evaluations(modes: Modes, count: Real) -> Modes:
    """Return `modes` with `count` more evaluations."""
    return modes._replace(evaluations=modes.evaluations + count)


def drop_light_modes(modes: Modes, min_log_mass: Real) -> Modes:
    """Remove the modes, other than the heaviest, whose mass is below `min_log_mass`."""
    xp = get_array_module()
    is_kept = (modes.log_mass >= min_log_mass) | (modes.hit_count == 0) | (np.arange(MAX_MODE_COUNT) == 0)
    return modes._replace(
        value=xp.where(is_kept, modes.value, -xp.inf),
        log_mass=xp.where(is_kept, modes.log_mass, -xp.inf),
        hit_count=modes.hit_count * is_kept,
    )
