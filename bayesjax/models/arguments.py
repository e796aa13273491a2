"""Validation of the data and hyperparameters of the ready-made models."""

import jax
import numpy as np

from bayesjax.core.inputs import CheckedArray, as_floats, check_positive
from bayesjax.core.labeled_inputs import UserInput, align_axis, align_rows


def read_finite_array(value: UserInput, name: str, ndim: int) -> CheckedArray:
    """Return a finite float array with `ndim` axes, or a tracer. A vector may be given as one column."""
    array = as_floats(value, name)
    array = as_floats(array[:, 0] if ndim == 1 and array.shape[1:] == (1,) else array, name, ndim)
    if not isinstance(array, jax.core.Tracer) and np.isinf(array).any():
        raise ValueError(f"{name} has an infinite value at index {np.argwhere(np.isinf(array))[0].tolist()}")
    return array


def read_regression_data(
    X: UserInput, y: UserInput, *, binary: bool = False
) -> tuple[CheckedArray, CheckedArray]:
    """Return the validated design matrix and response, with labelled rows aligned."""
    X, y = align_rows(X=X, y=y)
    X, y = read_finite_array(X, "X", 2), read_finite_array(y, "y", 1)
    if len(X) != len(y):
        raise ValueError(f"X has {len(X)} rows but y has {len(y)}")
    if 0 in X.shape:
        raise ValueError(f"X must have at least one row and one column; got shape {X.shape}")
    if binary and not isinstance(y, jax.core.Tracer) and not np.isin(y, (0, 1)).all():
        raise ValueError(f"y must hold only 0 and 1; got {y[~np.isin(y, (0, 1))][0]}")
    return X, y


def read_gamma_prior(pair: UserInput, name: str, second_name: str = "rate") -> tuple[float, float]:
    """Return the shape and rate of a gamma prior or, with `second_name` "scale", of an inverse gamma."""
    values = as_floats(align_axis(pair, 0, ("shape", second_name), name, "the distribution"), name)
    if values.shape != (2,):
        raise ValueError(f"{name} must be two positive numbers; got {pair!r}")
    return check_positive(values[0], name), check_positive(values[1], name)
