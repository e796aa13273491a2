"""The classes of a multinomial response, from the labels that the user has."""

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from bayesjax.core.inputs import as_array
from bayesjax.core.labeled_inputs import AxisLabels, get_categories, is_categorical, is_frame, read_column
from bayesjax.gaussian.box import UserArray
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.types import NumericArray

type Classes = tuple[Hashable, ...]
# One of a user's class labels: text or a number.
type Label = Any

MAX_CLASSES = 30


def find_classes(
    y: UserArray, class_count: int | None, declared: AxisLabels | None, needs_order: bool
) -> Classes:
    """The label of each class, in the order of the coefficients and of the columns of a prediction.

    Args:
        y: The user's response.
        class_count: The number of classes, if another argument implies it.
        declared: The labels along the class axis of `X` or `cov`, if they have any.
        needs_order: Whether the model gives the order of the classes a meaning that sorting cannot supply.
    """
    if not is_concrete(y):
        if class_count is None:
            raise ValueError("num_classes is needed when y is traced")
        return tuple(range(class_count))
    column = _get_column(y)
    observed_labels, categories = set(_read_labels(column)), get_categories(column)
    is_numeric = not any(isinstance(label, str) for label in observed_labels)
    classes = sorted(observed_labels, key=str)
    if categories is not None:
        classes = (
            categories if len(categories) == class_count else [c for c in categories if c in observed_labels]
        )
    classes = sorted(classes) if is_numeric else classes
    if declared is not None and (observed_labels <= set(declared) or not is_numeric):
        if set(classes) == set(declared):
            return tuple(classes)
        if unknown := observed_labels - set(declared):
            raise ValueError(f"y has the labels {sorted(unknown, key=str)[:5]}, which X or cov does not name")
        return tuple(sorted(declared) if is_numeric else declared)  # type: ignore[type-var]
    if is_numeric and (categories is None or len(classes) != (class_count or max(len(classes), 2))):
        return _find_numeric_classes(sorted(observed_labels), class_count)  # type: ignore[type-var, arg-type]
    if needs_order and categories is None:
        raise ValueError(
            f"the order of the classes matters in this model, but y holds text ({classes[:5]}); pass y as a "
            "categorical whose categories are in that order, or as whole numbers"
        )
    if len(classes) != (class_count or max(len(classes), 2)):
        raise ValueError(
            f"y has the {len(classes)} labels {classes[:5]}, but the model has {class_count or 'at least 2'} "
            "classes; pass y as a categorical that lists every class, with num_classes"
        )
    return tuple(classes)


def encode_classes(y: UserArray, classes: Classes) -> NumericArray:
    """The index in `classes` of each label. A traced `y` must hold those indices already."""
    if not is_concrete(y):
        if classes != tuple(range(len(classes))):
            raise ValueError(f"y cannot be traced, because its classes are labelled {list(classes)}")
        return y
    labels, index_of = _read_labels(_get_column(y)), {label: index for index, label in enumerate(classes)}
    if unknown := [label for label in labels if label not in index_of]:
        raise ValueError(f"y must hold the labels {list(classes)}; found {unknown[0]!r}")
    return np.array([index_of[label] for label in labels], float)


def _find_numeric_classes(labels: list[float], class_count: int | None) -> Classes:
    # A negative label is rejected because -1 is the code of a missing category in pandas.
    if invalid := [label for label in labels if label < 0 or not float(label).is_integer()]:
        raise ValueError(f"y must hold labels that are text or whole numbers from 0 up; found {invalid[0]:g}")
    codes = tuple(map(int, labels))
    for first in 0, 1:
        if set(codes) <= set(consecutive := range(first, first + (class_count or max(len(codes), 2)))):
            return tuple(consecutive)
    if class_count is None and codes[0] in (0, 1):
        raise ValueError(
            f"y has {len(codes)} labels from {codes[0]} to {codes[-1]}, so some classes are empty; "
            f"pass num_classes={len(codes)} to leave those out, or num_classes={codes[-1] + 1 - codes[0]} "
            f"to keep them (the limit is {MAX_CLASSES})"
        )
    if len(codes) == (class_count or max(len(codes), 2)):
        return codes
    raise ValueError(
        f"y must hold labels that are whole numbers from 0 to {(class_count or 2) - 1} or from 1 to "
        f"{class_count or 2}, or else set num_classes; found {list(codes[:8])}"
    )


def _get_column(y: UserArray) -> UserArray:
    if isinstance(y, Mapping) and len(y) == 1:
        return next(iter(y.values()))
    return y[y.columns[0]] if is_frame(y) and y.shape[1] == 1 else y


def _read_labels(column: UserArray) -> list[Label]:
    values = read_column(np.array(column, object) if isinstance(column, list | tuple) else column)
    if values.shape[1:] not in ((), (1,)) or not values.ndim:
        raise ValueError(f"y must have one label for each row; got shape {values.shape}")
    if values.dtype.kind in "OUT" and not is_categorical(column):
        with contextlib.suppress(TypeError, ValueError):
            column = values = values.astype(float)
    labels = (values if values.dtype.kind in "OUT" else as_array(column, "y")).ravel().tolist()
    if missing := [index for index, label in enumerate(labels) if label is None or label != label]:
        raise ValueError(f"y has a missing value at index {missing[0]}; drop or impute it first")
    return labels
