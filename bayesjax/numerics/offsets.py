"""A deterministic point in general position, for checks that take no key."""

import numpy as np


def make_distinct_offsets(dim: int) -> np.ndarray:
    """Return `dim` distinct numbers in (-1, 1)."""
    return np.sin(2.4 * np.arange(1, dim + 1))
