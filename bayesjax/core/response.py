"""The response of a built-in model, stored with its likelihood so that `compare` can check it."""

from typing import NamedTuple

import numpy as np

from bayesjax.core.observations import Observations, summarize_observations
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.types import Boolean, NumericArray

# `summarize_observations` reads 16 columns, and skips an intercept.
_MAX_COVARIATE_COUNT = 17


class Response(NamedTuple):
    """Observed values. Every leaf is a float, so the object that holds them stays differentiable.

    Attributes:
        values: The response.
        is_discrete: 1 where the likelihood is a probability mass and 0 where it is a density.
        covariates: The first columns of the design, which identify the rows, or None.
    """

    values: NumericArray
    is_discrete: NumericArray
    covariates: NumericArray | None

    def summarize(self) -> Observations | None:
        """Return the summary that `Evidence.observations` holds; None if the response is traced."""
        if not is_concrete(self.values, self.is_discrete) or not np.size(self.values):
            return None
        covariates = [self.covariates] if self.covariates is not None and is_concrete(self.covariates) else []
        return summarize_observations(self.values, np.asarray(self.is_discrete) > 0, covariates=covariates)


def build_response(
    values: NumericArray, is_discrete: Boolean | bool, design: NumericArray | None = None
) -> Response:
    """Build a `Response` from a checked response, a boolean or one for each value, and a checked design."""
    covariates = design[:, :_MAX_COVARIATE_COUNT] if design is not None and design.ndim == 2 else None
    return Response(values, is_discrete * np.ones(()), covariates)
