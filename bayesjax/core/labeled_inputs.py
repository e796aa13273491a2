"""Readers of labelled input: pandas, polars and xarray objects, and dicts by name.

Align first, then convert. `align_rows`, `align_arguments`, `align_axis`, `select_columns` and `align_leaves`
reorder by label and return the container that they were given; a value without labels passes through.
A dict of scalars, once aligned, becomes a list. `core.inputs.as_array` then converts the result with
`to_numpy`. No optional package is imported to recognise a value.
"""

import numbers
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesjax.core.extras import ExternalObject, import_optional
from bayesjax.numerics.control import is_concrete

type AxisLabels = Sequence[Hashable]
# An argument as a user gives it: a scalar, a list, an array, a dict, or a pandas, polars or xarray object.
type UserInput = Any

_MAX_SHOWN_LABELS = 5
_POSITIONAL_HINT = "To match by position, pass NumPy arrays"


def is_labeled(value: object) -> bool:
    """Whether `value` is a pandas or polars frame or series, or an xarray DataArray."""
    return is_frame(value) or any(
        _is_instance(value, *value_type)
        for value_type in (("pandas", "Series"), ("polars", "Series"), ("xarray", "DataArray"))
    )


def is_frame(value: object) -> bool:
    """Whether `value` is a pandas or polars DataFrame."""
    return _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "polars", "DataFrame")


def get_labels(value: UserInput) -> tuple[AxisLabels | None, ...]:
    """Return the labels along each axis, None for an axis without any; ``()`` for a plain array.

    A dict of scalars is a vector labelled by its keys, and a dict of columns is a frame.
    """
    if _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "pandas", "Series"):
        return tuple(value.axes)
    if _is_instance(value, "polars", "DataFrame"):
        return None, value.columns
    if _is_instance(value, "xarray", "DataArray"):
        return tuple(value.indexes.get(dim) for dim in value.dims)
    if not isinstance(value, Mapping):
        return ()
    if not _has_columns(value):
        return (list(value),)
    row_labels = (get_axis_labels(column, 0) for column in value.values())
    return next((labels for labels in row_labels if labels is not None), None), list(value)


def get_axis_labels(value: UserInput, axis: int) -> AxisLabels | None:
    """Return the labels along one axis, or None."""
    labels = get_labels(value)
    return labels[axis] if -len(labels) <= axis < len(labels) else None


def get_column_names(value: UserInput) -> tuple[Hashable, ...] | None:
    """Return the labels of the last axis of a frame or design, for `select_columns`; None without any."""
    labels = get_labels(value)
    return tuple(labels[-1]) if len(labels) > 1 and labels[-1] is not None else None


def align_axis(
    value: UserInput, axis: int, labels: AxisLabels | None, name: str, reference_name: str
) -> UserInput:
    """Return `value` with `axis` in the order of `labels`, which belong to the argument `reference_name`.

    Raises:
        ValueError: As `find_order` does.
    """
    indices = find_order(get_axis_labels(value, axis), labels, name, reference_name)
    value = value if indices is None else _take(value, indices, axis, name)
    return value if labels is None else _drop_keys(value)


def find_order(
    given: AxisLabels | None, expected: AxisLabels | None, name: str, reference_name: str
) -> np.ndarray | None:
    """Return the indices that put `given` in the order of `expected`; None if it needs no reordering.

    Labels 0, 1, ... are the default of pandas, and denote positions unless `expected` has the same set.

    Raises:
        ValueError: If the two sets of labels differ, or their order differs and they have duplicates.
    """
    if given is None or expected is None or _are_equal(given, expected):
        return None
    if _is_default(given) and set(given) != set(expected):
        return None
    return find_indices(given, expected, name, reference_name)


def align_rows(**arguments: UserInput) -> tuple[UserInput, ...]:
    """Return the arguments, with their rows in the order of the first one that has row labels.

    Examples:
        >>> import pandas as pd
        >>> X, y = align_rows(X=pd.DataFrame({"x": [1, 2]}, ["a", "b"]), y=pd.Series({"b": 20, "a": 10}))
        >>> y.tolist()
        [10, 20]
    """
    return align_arguments(arguments)


def align_arguments(
    arguments: Mapping[str, UserInput], axes: Mapping[str, tuple[int, ...]] | None = None
) -> tuple[UserInput, ...]:
    """Return the values of `arguments`, with one shared axis in the order of the first labels along it.

    Args:
        arguments: Values by argument name. Scalars and None pass through.
        axes: Which axes of an argument are the shared one: ``(0, 1)`` for a covariance. The default is 0.

    Raises:
        ValueError: As `find_indices` does; or if labelled arguments are in different orders and an unlabelled
            one could follow either.
    """
    labeled = _list_labeled_axes(arguments, axes or {})
    aligned = dict(arguments)
    for name, axis, given in labeled[1:]:
        reference_name, _, reference = labeled[0]
        if _are_equal(given, reference):
            continue
        indices = find_indices(given, reference, name, reference_name)
        aligned[name] = _take(aligned[name], indices, axis, name)
        for other in sorted(arguments.keys() - {entry[0] for entry in labeled}):
            other_axes = (axes or {}).get(other, (0,))
            _check_order_invariant(arguments[other], other_axes, indices, other, (reference_name, name))
    return tuple(map(_drop_keys, aligned.values()))


def get_shared_labels(
    arguments: Mapping[str, UserInput], axes: Mapping[str, tuple[int, ...]] | None = None
) -> tuple[Hashable, ...] | None:
    """Return the labels, in order, that `align_arguments` aligns to; None if no argument has any."""
    labeled = _list_labeled_axes(arguments, axes or {})
    return tuple(labeled[0][2]) if labeled else None


def select_columns(value: UserInput, names: Sequence[Hashable] | None, name: str) -> UserInput:
    """Return new data with the training columns `names`, in their order. Other columns are dropped.

    `value` passes through if it has no column labels, or if `names` is None.
    """
    given = get_column_names(value)
    if names is None or given is None or given == tuple(names):
        return value
    counts = Counter(given)
    if missing := [column for column in names if column not in counts]:
        raise ValueError(
            f"{name} lacks the columns {_format_labels(missing)}; it has {_format_labels(given)}"
        )
    if duplicates := [column for column, count in Counter(names).items() if count + counts[column] > 2]:
        raise ValueError(
            f"{name} cannot be matched by name: columns {_format_labels(duplicates)} are repeated"
        )
    index_by_label = {column: index for index, column in enumerate(given)}
    return _take(value, np.array([index_by_label[column] for column in names]), -1, name)


def align_leaves(
    leaves: Mapping[str, UserInput], coords: Mapping[str, AxisLabels] | None = None
) -> list[UserInput]:
    """Return the arrays of one pytree, with all axes that have the same set of labels in one order.

    That order is the one in `coords`, or else the first frame's, or else the first series'. Square DataArrays
    with the same dims are transposed to one order. Axes whose labels differ are unrelated, or lagged, and
    stay as they are.

    Raises:
        ValueError: If two arrays of one length share most row labels but not all, and neither is a lag of the
            other; or as `align_arguments` does.
    """
    leaves, first_dims = dict(leaves), dict[Hashable, tuple[Hashable, ...]]()
    for name, leaf in leaves.items():
        if _is_instance(leaf, "xarray", "DataArray"):
            leaves[name] = leaf.transpose(
                *first_dims.setdefault((frozenset(leaf.dims), leaf.shape), leaf.dims)
            )

    by_length: dict[int, list[tuple[str, int, AxisLabels]]] = {}
    for dim, values in (coords or {}).items():
        if not _is_default(values):
            by_length.setdefault(len(values), []).append((f"coords[{dim!r}]", -1, values))
    for name in sorted(leaves, key=lambda name: -len(get_labels(leaves[name]))):
        for axis, labels in enumerate(get_labels(leaves[name])):
            if labels is not None and not (axis and _is_square_with_default_columns(leaves[name])):
                by_length.setdefault(len(labels), []).append((name, axis, labels))

    aligned = dict(leaves)
    for entries in by_length.values():
        if all(_are_equal(labels, entries[0][2]) for *_, labels in entries):
            continue
        references: dict[frozenset[Hashable], tuple[str, AxisLabels]] = {}
        row_entries = [(name, labels) for name, axis, labels in entries if axis == 0]
        for name, labels in row_entries[1:]:
            _check_overlap(labels, row_entries[0][1], name, row_entries[0][0])
        for name, axis, labels in entries:
            reference_name, reference = references.setdefault(frozenset(labels), (name, labels))
            if _are_equal(labels, reference):
                continue
            indices = find_indices(labels, reference, name, reference_name)
            aligned[name] = _take(aligned[name], indices, axis, name)
            for other, value in leaves.items():
                unlabeled = [k for k in range(np.ndim(value)) if get_axis_labels(value, k) is None]
                _check_order_invariant(value, unlabeled, indices, other, (reference_name, name))
    return list(aligned.values())


def find_indices(given: AxisLabels, expected: AxisLabels, name: str, reference_name: str) -> np.ndarray:
    """Return the index in `given` of each label in `expected`. Both must hold the same labels, once each."""
    index_by_label, expected_set = {label: index for index, label in enumerate(given)}, set(expected)
    missing = [label for label in expected if label not in index_by_label]
    extra = [label for label in index_by_label if label not in expected_set]
    if missing or extra:
        differences = [
            f"only {owner} has {_format_labels(labels)}"
            for owner, labels in ((reference_name, missing), (name, extra))
            if labels
        ]
        raise ValueError(
            f"{name} and {reference_name} have different labels: {'; '.join(differences)}. {_POSITIONAL_HINT}"
        )
    if len(index_by_label) < max(len(given), len(expected)):
        repeated = [label for label, count in (Counter(given) | Counter(expected)).items() if count > 1]
        raise ValueError(
            f"{name} cannot be aligned with {reference_name}: their order differs and the labels "
            f"{_format_labels(repeated)} are repeated. {_POSITIONAL_HINT}"
        )
    return np.array([index_by_label[label] for label in expected], int)


def to_numpy(value: UserInput, name: str) -> np.ndarray:
    """Return the numbers of a labelled value or a dict of columns, in a numeric NumPy array.

    Nullable, categorical, object and Decimal columns give their values, and text is parsed if it holds
    numbers. Anything else, and any missing value, raises ValueError naming the column and the row.
    """
    if isinstance(value, Mapping) and not _has_columns(value):
        raise ValueError(f"{name} is a dict, but there are no labels to match its keys to; pass an array")
    if not (is_frame(value) or isinstance(value, Mapping)):
        column_name = getattr(value, "name", None)
        suffix = f" (column {column_name!r})" if isinstance(column_name, str) and column_name else ""
        return _read_numbers(value, name + suffix)
    if _is_instance(value, "pandas", "DataFrame") and all(
        isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in value.dtypes
    ):
        matrix = value.to_numpy()
        if not np.isnan(matrix).any():
            return matrix
    columns = [_read_numbers(column, f"{name} column {key!r}") for key, column in _split_columns(value, name)]
    if len({column.shape for column in columns}) > 1:
        raise ValueError(f"{name} must have columns of one shape; got {[c.shape for c in columns]}")
    return np.stack(columns, -1) if columns else np.empty((len(value), 0))


def read_column(column: UserInput) -> np.ndarray:
    """Return a series or array in a NumPy dtype, unchecked.

    Numbers and booleans get a numeric dtype however they were stored, with NaN where one is missing. Text
    and mixed values give an object array with None where one is missing. A categorical gives its values.
    """
    if _is_instance(column, "polars", "Series"):
        is_native = column.dtype.is_float() or column.dtype.is_temporal()
        values = column.to_numpy() if is_native else np.array(column.to_list(), object)
    else:
        values = np.asarray(list(column.values()) if isinstance(column, Mapping) else column)
    if values.dtype.kind != "O":
        return values
    if (pandas := sys.modules.get("pandas")) is not None:
        values = np.where(pandas.isna(values), np.array(None), values)
    types = set(map(type, values.flat))
    if not all(issubclass(value_type, numbers.Real | Decimal | np.bool_ | None) for value_type in types):
        return values
    if types <= {bool, np.bool_}:
        return values.astype(bool)
    if all(issubclass(value_type, numbers.Integral) for value_type in types) and np.abs(values).max() < 2**63:
        return values.astype(np.int64)
    return values.astype(float)


def is_categorical(column: object) -> bool:
    """Whether a column has a pandas or polars categorical dtype."""
    value_types = (("pandas", "CategoricalDtype"), ("polars", "Categorical"), ("polars", "Enum"))
    return any(_is_instance(getattr(column, "dtype", None), *value_type) for value_type in value_types)


def get_categories(column: UserInput) -> list[Hashable] | None:
    """Return the declared levels of a pandas categorical or a polars Enum, in order, unused ones included."""
    dtype: UserInput = getattr(column, "dtype", None)
    is_declared = _is_instance(dtype, "pandas", "CategoricalDtype") or _is_instance(dtype, "polars", "Enum")
    return dtype.categories.to_list() if is_declared else None


def to_pandas_frame(frame: UserInput, name: str = "frame") -> ExternalObject:
    """Return a pandas frame from a pandas or polars frame, an xarray Dataset or a dict of columns.

    Series in a dict are aligned by index. Numbers and booleans in nullable, object or Decimal columns get
    NumPy dtypes, with NaN where missing; categoricals, text and dates keep their kind. Nothing is checked
    for missing values, since a formula may not use the column. polars needs no pyarrow.
    """
    pandas = import_optional("pandas")
    if _is_instance(frame, "polars", "LazyFrame"):
        frame = frame.collect()
    if not (is_frame(frame) or isinstance(frame, Mapping)):
        raise ValueError(
            f"{name} must be a pandas or polars DataFrame, or a dict of columns; got {type(frame).__name__}"
        )
    if _is_instance(frame, "xarray", "Dataset"):
        frame = frame.to_dataframe().reset_index()
    columns = {}
    for key, column in _split_columns(frame, name):
        if key in columns:
            raise ValueError(f"{name} has two columns named {key!r}")
        if is_categorical(column):
            is_polars = _is_instance(column, "polars", "Series")
            values = column.to_list() if is_polars else column
            columns[key] = pandas.Categorical(values, get_categories(column) if is_polars else None)
        elif _is_instance(column, "pandas", "Series") and column.dtype.kind in "Mm":
            columns[key] = column.array
        else:
            values = read_column(np.array(column, object) if isinstance(column, list | tuple) else column)
            columns[key] = np.fromiter(values, object) if values.ndim > 1 else values[()]
    lengths = {key: len(values) for key, values in columns.items() if np.ndim(values)}
    if len(set(lengths.values())) != 1 and not is_frame(frame):
        raise ValueError(f"{name} must have columns of one length; got {lengths}")
    return pandas.DataFrame(columns, get_axis_labels(frame, 0))


def _is_instance(value: object, module: str, class_name: str) -> bool:
    # An object cannot come from a package that has not been imported.
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _list_labeled_axes(
    arguments: Mapping[str, UserInput], axes: Mapping[str, tuple[int, ...]]
) -> list[tuple[str, int, AxisLabels]]:
    entries = []
    for name, value in arguments.items():
        labels = {axis: get_axis_labels(value, axis) for axis in axes.get(name, (0,))}
        if len(labels) == len(get_labels(value)) == 2:
            # In a covariance with names along one axis only, the other axis follows those names.
            for axis, other in (0, 1), (1, 0):
                given, names = labels[axis], labels[other]
                if names is not None and (given is None or (_is_default(given) and set(given) != set(names))):
                    labels[axis] = names
        entries += [(name, axis, given) for axis, given in labels.items() if given is not None]
    return entries


def _is_default(labels: AxisLabels) -> bool:
    return all(label == index for index, label in enumerate(labels))


def _drop_keys(value: UserInput) -> UserInput:
    return list(value.values()) if isinstance(value, Mapping) and not _has_columns(value) else value


def _has_columns(mapping: Mapping[Hashable, UserInput]) -> bool:
    return any(isinstance(item, Mapping | list | tuple) or np.ndim(item) for item in mapping.values())


def _is_square_with_default_columns(value: UserInput) -> bool:
    """Whether the columns are 0, 1, ..., which match the row labels only by coincidence."""
    shape = np.shape(value)
    return shape == (shape[0],) * 2 and get_column_names(value) == tuple(range(shape[0]))


def _are_equal(first: AxisLabels, second: AxisLabels) -> bool:
    if _is_instance(first, "pandas", "Index") and _is_instance(second, "pandas", "Index"):
        return first.equals(second)  # type: ignore[attr-defined]
    return list(first) == list(second)


def _split_columns(frame: UserInput, name: str) -> list[tuple[Hashable, UserInput]]:
    """Return the name and the values of each column, with rows aligned."""
    if _is_instance(frame, "polars", "DataFrame"):
        return list(frame.to_dict().items())
    if not isinstance(frame, Mapping):
        return list(frame.items())
    aligned = align_arguments({f"{name}[{key!r}]": column for key, column in frame.items()})
    return list(zip(frame, aligned, strict=True))


def _take(value: UserInput, indices: np.ndarray, axis: int, name: str) -> UserInput:
    """Return the entries at `indices` along `axis`, in the same kind of container."""
    if isinstance(value, Mapping):
        if axis == 0 and _has_columns(value):
            return {key: _take(column, indices, 0, name) for key, column in _split_columns(value, name)}
        keys = list(value)
        return {keys[index]: value[keys[index]] for index in indices}
    if _is_instance(value, "polars", "DataFrame"):
        return value[indices] if axis == 0 else value.select([value.columns[index] for index in indices])
    if _is_instance(value, "xarray", "DataArray"):
        return value.isel({value.dims[axis]: indices})
    if _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "pandas", "Series"):
        return value.take(indices, axis=axis % value.ndim)
    return np.take(np.asarray(value), indices, axis) if np.ndim(value) else value


def _check_overlap(given: AxisLabels, expected: AxisLabels, name: str, reference_name: str) -> None:
    """Raise if two axes look like different subsets of the same rows, as separate calls of `dropna` leave."""
    index_by_label = {label: index for index, label in enumerate(given)}
    offsets = [index_by_label[key] - index for index, key in enumerate(expected) if key in index_by_label]
    is_lag = len(set(offsets)) == 1 and offsets[0] != 0
    if 2 * len(offsets) > len(expected) and not is_lag and index_by_label.keys() != set(expected):
        find_indices(given, expected, name, reference_name)


def _check_order_invariant(
    value: UserInput, axes: Iterable[int], indices: np.ndarray, name: str, labeled_names: tuple[str, str]
) -> None:
    """Raise if it matters which of two orders the unlabelled `axes` of `value` follow."""
    is_traced = not (isinstance(value, Mapping) or is_concrete(value))
    values = jnp.asarray(value) if is_traced else np.asarray(_get_plain_values(value))
    permuted = values
    for axis in axes:
        if -values.ndim <= axis < values.ndim and values.shape[axis] == len(indices):
            permuted = permuted.take(indices, axis)
    if permuted is not values and (is_traced or (permuted != values).any()):
        raise ValueError(
            f"{labeled_names[0]} and {labeled_names[1]} have their labels in different orders, and {name} "
            f"has no labels to identify its order; label {name}, or put all three in one order"
        )


def _get_plain_values(value: UserInput) -> UserInput:
    if isinstance(value, Mapping):
        return np.array([np.asarray(item) for item in value.values()], object).T
    return value


def _read_numbers(column: UserInput, name: str) -> np.ndarray:
    """`read_column`, for a column that must hold numbers with none missing."""
    values = read_column(column)
    if values.dtype.kind in "OUT" and not is_categorical(column):
        try:
            values = values.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers; encode or drop it ({error})") from None
    if values.dtype.kind in "OUTSMmc":
        raise ValueError(f"{name} must hold numbers; its type is {getattr(column, 'dtype', values.dtype)}")
    if values.dtype.kind == "f" and np.isnan(values).any():
        index, labels = np.argwhere(np.isnan(values))[0].tolist(), get_axis_labels(column, 0)
        label = f" (label {list(labels)[index[0]]!r})" if labels is not None else ""
        raise ValueError(f"{name} has NaN at index {index}{label}; drop or impute missing values first")
    return values


def _format_labels(labels: Sequence[Hashable]) -> str:
    hidden_count = len(labels) - _MAX_SHOWN_LABELS
    return repr(list(labels[:_MAX_SHOWN_LABELS])) + (f" and {hidden_count} more" if hidden_count > 0 else "")
