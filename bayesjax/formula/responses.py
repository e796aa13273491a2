"""The response of each family, with its censoring limits and exposure."""

import itertools
from collections.abc import Hashable

import numpy as np

from bayesjax.core.censoring import snap_to_limits
from bayesjax.core.inputs import as_floats
from bayesjax.core.observations import Observations, summarize_observations
from bayesjax.formula.columns import check_columns, read_frame, read_numbers
from bayesjax.formula.design import Design
from bayesjax.formula.families import FAMILIES, LIMIT_NAMES
from bayesjax.formula.types import FrameLike, RegressionData
from bayesjax.sun.regressions import MAX_CLASSES

# Hashing every column of a long frame would cost more than its conjugate evidence.
_MAX_COVARIATE_ELEMENTS = 2**16


def encode_response(design: Design, family: str) -> tuple[np.ndarray, tuple[Hashable, ...]]:
    """Return the response as numbers and, for a family of classes, the levels that they index."""
    y, levels, label = design.response_values, design.response_levels, f"the response {design.response!r}"
    is_integer = not (y % 1).any()
    if family in ("logit", "probit", "multinomial_probit"):
        values, codes = np.unique(y, return_inverse=True)
        used_levels = tuple(levels[int(value)] if levels else value for value in values.tolist())
        if is_integer and not levels:
            used_levels = tuple(map(int, values))
        if family == "multinomial_probit":
            if not is_integer or not 2 <= len(values) <= MAX_CLASSES:
                raise ValueError(
                    f"{label} must have from 2 to {MAX_CLASSES} classes; it has {len(values)} distinct values"
                )
        elif len(levels) == 2 or (not levels and np.isin(values, (0, 1)).all()):
            return y, levels or (0, 1)
        elif not is_integer or len(values) != 2:
            raise ValueError(
                f"{label} must hold 0 and 1, booleans or two categories; it has {list(used_levels[:6])}"
            )
        return codes * 1.0, used_levels
    if levels and not isinstance(levels[0], bool):
        raise ValueError(
            f"{label} holds categories such as {list(levels[:3])}, but family={family!r} needs numbers"
        )
    if family == "poisson" and not (is_integer and y.min() >= 0):
        raise ValueError(f"{label} must hold counts; it has {y[(y % 1 != 0) | (y < 0)][0]:g}")
    return np.array(levels, float)[y.astype(int)] if levels else y, ()


def apply_censoring(response: str, y: np.ndarray, lower: float | None, upper: float | None) -> RegressionData:
    """Return a tobit's finite limits, each also as `y` rounds it, and `y` with censored values exact."""
    given = {"lower": -np.inf if lower is None else lower, "upper": np.inf if upper is None else upper}
    limits = {name: as_floats(limit, name) for name, limit in given.items()}
    lower_limit, upper_limit = limits.values()
    if lower_limit.ndim or upper_limit.ndim:
        raise ValueError("lower and upper must be scalars; bj.sun.tobit takes one limit for each row")
    if not lower_limit < upper_limit or (np.isinf(lower_limit) and np.isinf(upper_limit)):
        raise ValueError(f"a tobit needs lower < upper, and one of them finite; got {lower=} and {upper=}")
    try:
        snapped = snap_to_limits(y, lower_limit, upper_limit, response)
    except ValueError as error:
        raise ValueError(
            f"the response {response!r} ranges from {y.min():g} to {y.max():g}: {error}"
        ) from None
    data = {"y": snapped}
    for name, limit in limits.items():
        if np.isfinite(limit):
            rounded = y[(snapped == limit) & (y != limit)]
            data |= {name: limit, f"rounded_{name}": rounded[0] if rounded.size else limit}
    return data


def compute_offset(frame: FrameLike, exposure: str | None) -> dict[str, np.ndarray]:
    """Return the log of the column `exposure` as "offset", if there is one."""
    if exposure is None:
        return {}
    if not isinstance(exposure, str):
        raise ValueError(f"exposure must be the name of a column; got {type(exposure).__name__}")
    table = read_frame(frame)
    check_columns(table, [exposure])
    values = read_numbers(table[exposure], f"column {exposure!r}")
    if values.min() <= 0:
        raise ValueError(
            f"column {exposure!r} is the exposure, so it must be positive; it has {values.min():g}"
        )
    return {"offset": np.log(values)}


def describe_response(design: Design, family: str, data: RegressionData) -> Observations:
    """Summarise the response for `compare`. A class, a count or a censored value has a probability mass."""
    y = np.asarray(data["y"])
    is_censored = np.isin(y, [data[name] for name in LIMIT_NAMES if name in data])
    # `with_data` can replace the rows, which the frame then no longer describes.
    has_training_rows = data["X"] is design.training_matrix or np.array_equal(
        data["X"], design.training_matrix
    )
    covariates = (
        column
        for name, column in design.frame.items()
        if has_training_rows and column.dtype.kind in "bif" and name != design.response
    )
    return summarize_observations(
        y,
        is_censored | (not FAMILIES[family].has_sigma),
        covariates=itertools.islice(covariates, max(1, _MAX_COVARIATE_ELEMENTS // len(y))),
        index=design.row_labels if has_training_rows else None,
        name=design.response,
    )
