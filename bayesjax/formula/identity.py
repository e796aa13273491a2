"""Recognise whether a result belongs to a given regression."""

import zlib

import jax
import numpy as np

from bayesjax.core.labels import Labels
from bayesjax.core.observations import Observations, find_difference
from bayesjax.formula.types import RegressionData
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Integer


@frozen
class RegressionObservations(Observations):
    """`Observations` with a digest of the family, design and priors, which `compare` ignores."""

    model_digest: Integer


def identify_model(summary: Observations, family: str, data: RegressionData) -> RegressionObservations:
    """Add the digest of a regression to the summary of its response."""
    digest = zlib.crc32(family.encode())
    for name in sorted(data.keys() - {"standardizer"}):
        for leaf in jax.tree.leaves(data[name]):
            # float32 drops the last bits, in which two platforms may differ.
            with np.errstate(over="ignore"):
                digest = zlib.crc32(np.ascontiguousarray(leaf, np.float32), digest)
    digest = zlib.crc32(type(data.get("prior_sigma")).__name__.encode(), digest)
    return RegressionObservations(**vars(summary), model_digest=np.uint32(digest))


def find_result_difference(result: object, labels: Labels, observations: Observations | None) -> str | None:
    """Describe how an `Evidence` or `Draws` differs from that of a regression, or return None."""
    draws = getattr(result, "draws", result)
    result_coords = dict(getattr(draws, "labels", Labels()).coords)
    for axis, expected in labels.coords:
        if (actual := result_coords.get(axis, expected)) != expected:
            return f"its draws have the {axis}s {list(actual)}, not {list(expected)}"
    values, shape = getattr(draws, "values", None), tuple(len(items) for _, items in labels.coords)[::-1]
    if isinstance(values, dict) and np.shape(values.get("beta", ()))[-len(shape) :] != shape:
        return f"its draws have no 'beta' of shape {shape}"
    result_observations = getattr(result, "observations", None)
    if observations is None or result_observations is None or not is_concrete(result_observations):
        return None
    if difference := find_difference(result_observations, observations):
        return difference
    expected_digest = getattr(observations, "model_digest", None)
    if np.any(getattr(result_observations, "model_digest", expected_digest) != expected_digest):
        return "its family, priors or rows differ"
    return None
