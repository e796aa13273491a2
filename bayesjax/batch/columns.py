"""The `data` argument of `evidence_batch`, in any container, as one column for each array of the model."""

import numbers
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from bayesjax.core import labeled_inputs
from bayesjax.core.inputs import ColumnsByPath, as_data, restore_column_order
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.types import PyTree

type Column = np.ndarray | list[np.ndarray]
"""An array with a leading axis for the data sets, or a list of arrays of different shapes."""
type _UserInput = Any
"""What a user gives for one or more arrays: numbers, sequences, arrays, frames or series."""


def read_columns(template: PyTree, data: _UserInput, column_labels: ColumnsByPath) -> dict[str, Column]:
    """Return, by name, the given `Column` or shared array for each array of `template`, or else that array.

    Frames take the column order of `column_labels`, which are those of the model's own frames.
    """
    paths, treedef = jax.tree.flatten_with_path(template)
    examples = {"data" + jax.tree_util.keystr(path): example for path, example in paths}
    if isinstance(template, tuple | list | dict) and _is_list_of_data_sets(template, data):
        by_array = zip(*(_flatten_like(template, treedef, item) for item in data), strict=True)
        given_values = [
            None if all(item is None for item in items) else [example if x is None else x for x in items]
            for items, example in zip(by_array, examples.values(), strict=True)
        ]
    else:
        given_values = _flatten_like(template, treedef, data)
    values = {
        name: example if value is None else value if _has_labels(value) else _convert_column(value, name)
        for (name, example), value in zip(examples.items(), given_values, strict=True)
    }
    if not any(map(_has_labels, values.values())):
        return values
    for name in values.keys() & column_labels.keys():
        model_labels, value = {"data": column_labels[name]}, values[name]
        if labeled_inputs.is_labeled(value):
            values[name] = restore_column_order(value, model_labels)[0]
        elif _has_labels(value):
            values[name] = [restore_column_order(item, model_labels)[0] for item in value]
    # The first frame, or else the first series, orders the data sets. JAX has sorted the caller's names.
    first_names = [f"data[{key!r}]" for key in data] if isinstance(data, Mapping) else []
    aligned = _align_columns(
        {name: values[name] for name in first_names if name in values} | values, examples
    )
    return {
        name: x if aligned[name] is x else _convert_column(aligned[name], name)
        for name, x in examples.items()
    }


def build_template(data: _UserInput) -> PyTree:
    """Return the first data set, for a model that was built without data."""
    if data is None:
        raise ValueError("data must hold the data sets; got None")

    def read_first_item(value: _UserInput) -> np.ndarray:
        column = _convert_column(value, "data")
        if not np.shape(column[0] if isinstance(column, list) else column) or not len(column):
            raise ValueError("model.data is None, so every array in data needs a leading axis of data sets")
        return np.nan_to_num(fill_masked(column[0])) if is_concrete(column) else column[0]

    if isinstance(data, list) and data and isinstance(data[0], tuple | Mapping):
        data = jax.tree.map(lambda array: [array], data[0], is_leaf=lambda node: isinstance(node, list))
    return as_data(jax.tree.map(read_first_item, data, is_leaf=lambda node: isinstance(node, list)))


def fill_masked(array: np.ndarray) -> np.ndarray:
    """Return `array` in memory, with NaN where it is masked."""
    return np.ma.filled(array.astype(float), np.nan) if np.ma.isMaskedArray(array) else np.asarray(array)


def _is_list_of_data_sets(template: PyTree, data: _UserInput) -> bool:
    if not isinstance(data, list) or not data:
        return False
    if isinstance(template, dict):
        return isinstance(data[0], Mapping) or labeled_inputs.is_frame(data[0])
    return isinstance(template, tuple) and isinstance(data[0], tuple | Mapping)


def _flatten_like(template: PyTree, treedef: PyTreeDef, node: _UserInput) -> list[_UserInput]:
    """Return what `node` gives for each array of `template`; None where it gives nothing."""
    if isinstance(template, dict) and labeled_inputs.is_frame(node):
        # Other columns may be misspelt names, unless every name has a column.
        has_all_names = set(template) <= set(node.columns)
        node = {name: node[name] for name in (template if has_all_names else node.columns)}
    if isinstance(template, dict) and isinstance(node, Mapping):
        if unknown := [name for name in node if name not in template]:
            raise ValueError(f"data has {unknown}, but the model's data has only {list(template)}")
        node = {
            name: node.get(name, jax.tree.map(lambda _: None, example)) for name, example in template.items()
        }
    elif type(template) in (tuple, list) and isinstance(node, tuple | list):
        node = type(template)(node)
    try:
        return treedef.flatten_up_to(node)
    except ValueError:
        raise ValueError(f"data must have the structure of the model's data, {treedef}") from None


def _align_columns(values: dict[str, _UserInput], examples: dict[str, np.ndarray]) -> dict[str, _UserInput]:
    """Match the data sets by their labels, and then the rows and columns within them."""
    lists = {name: value for name, value in values.items() if _is_array_sequence(value)}
    arrays = {name: value for name, value in values.items() if name not in lists}
    stacked = {name: value for name, value in arrays.items() if np.ndim(value) > np.ndim(examples[name])}
    stacked = dict(sorted(stacked.items(), key=lambda item: not labeled_inputs.is_frame(item[1])))
    lists = {name: items for name, items in lists.items() if np.ndim(items[0]) == np.ndim(examples[name])}
    # A list has no labels for its data sets, so it is ambiguous if the labelled arrays differ in order.
    list_indices = {name: np.arange(len(items)) for name, items in lists.items()}
    arrays.update(zip(stacked, labeled_inputs.align_arguments(stacked | list_indices), strict=False))
    values = values | dict(zip(arrays, labeled_inputs.align_leaves(arrays), strict=True))
    if not any(map(_has_labels, lists.values())):
        return values
    varying = {name: _split_data_sets(values[name]) for name in (*stacked, *lists)}
    if len({len(items) for items in varying.values()}) > 1:
        return values  # `DataSets` reports the counts.
    return values | _align_each_data_set(varying, {k: x for k, x in values.items() if k not in varying})


def _align_each_data_set(
    varying: dict[str, list[_UserInput]], shared: dict[str, _UserInput]
) -> dict[str, list[_UserInput]]:
    """Return the arrays that vary after alignment, which include a shared one that some data set reorders."""
    references: dict[tuple[str, frozenset[Hashable]], _UserInput] = {}
    aligned: dict[str, list[_UserInput]] = {name: [] for name in (*shared, *varying)}
    for index, items in enumerate(zip(*varying.values(), strict=True)):
        arrays = dict(zip(varying, items, strict=True))
        for name, item in arrays.items():
            labels = labeled_inputs.get_axis_labels(item, -1)
            if labels is None or len(label_set := frozenset(labels)) < len(labels):
                continue
            reference = references.setdefault((name, label_set), item)
            # Integer labels may come from sorting the rows, whose order may matter.
            is_row_index = np.ndim(item) == 1 and all(isinstance(x, numbers.Integral) for x in labels)
            others = shared if is_row_index else arrays
            arguments = {f"the first {name}": reference, f"{name} of data set {index}": item}
            axes: dict[str, tuple[int, ...]] = dict.fromkeys(arguments, (np.ndim(item) - 1,))
            unlabeled = {key: x for key, x in others.items() if not labeled_inputs.get_labels(x)}
            axes |= {key: tuple(range(np.ndim(x))) for key, x in unlabeled.items()}
            reordered = labeled_inputs.align_arguments(arguments | unlabeled, axes)[1]
            arrays[name] = item if is_row_index else reordered
        for name, value in zip(aligned, labeled_inputs.align_leaves(shared | arrays), strict=True):
            aligned[name].append(value)
    return {
        name: items
        for name, items in aligned.items()
        if name in varying or any(item is not shared[name] for item in items)
    }


def _has_labels(value: _UserInput) -> bool:
    return any(map(labeled_inputs.is_labeled, value if _is_array_sequence(value) else [value]))


def _is_array_sequence(value: _UserInput) -> bool:
    """Whether `value` is a sequence of arrays rather than of numbers."""
    is_sequence = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    )
    return is_sequence and any(isinstance(item, list | tuple) or getattr(item, "shape", ()) for item in value)


def _split_data_sets(value: _UserInput) -> list[_UserInput]:
    if labeled_inputs.is_frame(value):
        return [row for _, row in labeled_inputs.to_pandas_frame(value).iterrows()]
    return list(value)


def _convert_column(value: _UserInput, name: str) -> _UserInput:
    """Return a numeric `Column`, with NaN where a value is missing. A memory map stays on disk."""
    if isinstance(value, jax.core.Tracer):
        return value
    if labeled_inputs.is_labeled(value):
        array = labeled_inputs.read_column(value)
        # This parses numbers stored as text, or raises an error that names the column.
        is_numeric = array.dtype.kind in "biuf" or _is_array_sequence(array)
        value = array if is_numeric else labeled_inputs.to_numpy(value, name)
    if _is_array_sequence(value):
        items = [_convert_column(item, name) for item in value]
        if any(isinstance(item, list) for item in items) or len({item.ndim for item in items}) > 1:
            raise ValueError(f"{name} must hold rectangular arrays with the same number of axes")
        is_ragged = len({item.shape for item in items}) > 1
        return items if is_ragged else np.array([fill_masked(item) for item in items])
    array = np.asanyarray(value)
    if array.dtype.kind in "biuf":
        return array.astype(float) if array.dtype == np.uint64 and array.max(initial=0) >= 2**63 else array
    try:
        if array.dtype.kind in "USMmc":
            raise TypeError(f"its type is {array.dtype}")
        array = labeled_inputs.read_column(array)
        return array if array.dtype.kind in "biuf" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
