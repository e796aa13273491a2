"""The arrays of a conjugate regression, which is what a `Conjugacy` describes."""

from typing import NamedTuple

import numpy as np
lazy from numpyro.distributions import Distribution

from bayesjax.numerics.types import NumericArray, Real


class ConjugateRegression(NamedTuple):
    """A regression on ``design @ b``, for a model with the parameters "beta" and, if it is unknown, "sigma".

    For a multinomial probit, b has one row for each class but the first, whose utility is 0.

    Attributes:
        design: Shape ``(row, column)``.
        response: One value for each row. Classes count from 0, and a censored value equals its limit.
        response_name: For error messages.
        prior_mean: The mean of the normal prior of b.
        prior_sd: Its standard deviations. Columns are independent.
        class_correlation: For each column, the prior correlation between any two classes.
        sigma: The standard deviation of the errors, if it is known.
        sigma_prior: Otherwise its distribution.
        lower: The lower censoring limit.
        upper: The upper censoring limit.
        basis: If given, ``beta = b @ basis.T``.
        column_means: Otherwise beta is b with ``b @ column_means`` subtracted from its first column.
    """

    design: NumericArray
    response: NumericArray
    response_name: str
    prior_mean: NumericArray
    prior_sd: NumericArray
    class_correlation: NumericArray | None
    sigma: Real | None
    sigma_prior: "Distribution | None"  # noqa: UP037
    lower: Real | None
    upper: Real | None
    basis: NumericArray | None
    column_means: NumericArray

    def compute_beta(self, coefficients: NumericArray) -> NumericArray:
        """Return the model's "beta" for each b in `coefficients`."""
        if self.basis is not None:
            return coefficients @ self.basis.T
        is_first = np.arange(len(self.column_means)) == 0
        return coefficients - (coefficients @ self.column_means)[..., None] * is_first
