"""Dtype rules for the columns that a formula uses, with errors that name the column."""

import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from bayesjax.core.extras import import_optional
from bayesjax.core.labeled_inputs import get_categories, read_column, to_pandas_frame
from bayesjax.formula.types import Column, Frame, FrameLike

# Digits with signs, separators, an exponent, a currency or a percent sign. Dates and times match too.
_NUMBER_PATTERN = re.compile(r"[-+\u2212<>($€£¥\s.,]*\d[\d\s.,'/:-]*([eE][-+]?\d+)?[%)$€£¥\s]*")
_CODE_PATTERN = re.compile(r"0\d+")
_MISSING_MARKERS = frozenset(("", "?", ".", "-", "--", "na", "n/a", "#n/a", "<na>", "nan", "null"))
# Month numbers are the longest common list of integer labels.
_MAX_INTEGER_LABEL_COUNT = 12
_MAX_LEVELS_PER_ROW = 0.75


def read_frame(frame: FrameLike) -> Frame:
    """Return a pandas frame with string column names, at least one row, and 64-bit numbers."""
    if isinstance(frame, dict) and frame and all(map(np.isscalar, frame.values())):
        raise ValueError(f"frame must be a dict of columns; put each value of {frame} in a list")
    table = to_pandas_frame(frame)
    if not len(table):
        raise ValueError("frame has no rows")
    table.columns = [str(name) for name in table.columns]
    if table.columns.has_duplicates:
        raise ValueError(f"frame has two columns named {table.columns[table.columns.duplicated()][0]!r}")
    dtypes = {}
    for name, dtype in table.dtypes.items():
        if dtype.kind in "iuf" and dtype not in (np.int64, np.float64):
            dtypes[name] = np.int64 if dtype.kind != "f" and table[name].max() < 2**63 else float
    return table.astype(dtypes) if dtypes else table


def check_columns(frame: Frame, names: Iterable[str]) -> None:
    """Raise ValueError if a named column is absent or has a missing value."""
    for name in names:
        if name not in frame:
            raise ValueError(f"frame has no column {name!r}; it has {list(frame.columns)}")
        if (missing := np.flatnonzero(frame[name].isna())).size:
            raise ValueError(
                f"column {name!r} has {missing.size} missing values, the first in row {missing[0]}. "
                "Drop or impute them first, so that every model is fitted to the same rows."
            )


def read_numbers(column: Column, label: str) -> np.ndarray:
    """Return a column as finite floats. `label` names it in errors."""
    values = read_column(column)
    if values.dtype.kind in "Mm" or hasattr(values[0], "strftime"):
        raise ValueError(
            f"{label} holds dates or durations; convert them to numbers, as in I(date.dt.year), or use C() "
            "for one level per date"
        )
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{label} must hold numbers; it has values such as {values[:3].tolist()}")
    if (invalid := np.flatnonzero(~np.isfinite(values))).size:
        raise ValueError(f"{label} is {values[invalid[0]]} in row {invalid[0]}; it must be finite")
    return values.astype(float)


def is_categorical_predictor(column: Column, label: str) -> bool:
    """Whether a predictor outside C() is categorical. Raises ValueError if text could be meant as numbers."""
    if get_categories(column) is not None:
        return True
    if column.dtype.kind != "O" or hasattr(column.iloc[0], "strftime"):
        return False
    if not isinstance(column.iloc[0], Hashable):
        raise ValueError(f"{label} must hold one number or label per row; got {column.iloc[0]!r}")
    levels = column.unique().tolist()
    text = [level.strip() for level in levels if isinstance(level, str)]
    numbers = [level for level in text if _NUMBER_PATTERN.fullmatch(level)]
    markers = [level for level in text if level.lower() in _MISSING_MARKERS]
    is_mostly_distinct = len(levels) > max(2, _MAX_LEVELS_PER_ROW * len(column))
    if 0 < len(text) < len(levels):
        cause = f"mixes text such as {text[0]!r} with other types"
    elif markers and numbers and len(markers) + len(numbers) == len(levels):
        cause = f"holds numbers as text, and the missing-value marker {markers[0]!r}"
    elif 2 * len(numbers) > len(levels) and (is_mostly_distinct or not _are_integer_labels(numbers)):
        cause = f"holds numbers or dates as text, such as {numbers[:3]}"
    elif is_mostly_distinct and len(levels) > _MAX_INTEGER_LABEL_COUNT:
        cause = f"has {len(levels)} distinct labels in {len(column)} rows, such as {levels[:3]}"
    else:
        return True
    raise ValueError(f"{label} {cause}. Convert it to numbers, or put it in C() for one level per value")


def encode_levels(column: Column, levels: Sequence[Hashable], label: str) -> np.ndarray:
    """Return the index of each value in `levels`."""
    codes, values = import_optional("pandas").factorize(column.astype(object), use_na_sentinel=False)
    index_of = {level: index for index, level in enumerate(levels)}
    if unknown_levels := [value for value in values if value not in index_of]:
        raise ValueError(
            f"{label} has the levels {unknown_levels[:5]}, which are not among the training levels "
            f"{list(levels)}"
        )
    return np.array([index_of[value] for value in values], int)[codes]


def match_dtype(column: Column, training: Column) -> Column:
    """Return the values of a new column in a dtype that an expression treats as it does `training`."""
    label = f"column {training.name!r}"
    if (categories := get_categories(training)) is not None:
        codes = encode_levels(column, categories, label)
        return import_optional("pandas").Categorical.from_codes(codes, dtype=training.dtype)
    if training.dtype.kind not in "biuf":
        return column.array if get_categories(column) is None else np.asarray(column)
    numbers = read_numbers(column, label)
    with np.errstate(invalid="ignore"):
        converted = read_column(column).astype(training.dtype)
    return converted if (converted == numbers).all() else numbers


def _are_integer_labels(numbers: list[str]) -> bool:
    """Whether strings of digits are names of levels: zero-padded codes, two values, or a few integers."""
    if len(numbers) <= 2:
        return True
    are_integers = all(number.lstrip("+-").isdecimal() for number in numbers)
    # Ranges such as "18-24" are names too.
    are_fractions = any(re.fullmatch(r"\D*\d*[.,]\d+\D*", number) for number in numbers)
    if are_integers and any(map(_CODE_PATTERN.fullmatch, numbers)):
        return True
    return not are_fractions and len(numbers) <= _MAX_INTEGER_LABEL_COUNT
