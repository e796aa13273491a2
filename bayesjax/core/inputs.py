"""Validation and conversion of users' input, with errors that name the invalid argument."""

import mmap
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from bayesjax.core.labeled_inputs import (
    AxisLabels,
    UserInput,
    align_leaves,
    get_column_names,
    is_labeled,
    read_column,
    select_columns,
    to_numpy,
)
from bayesjax.numerics.snapshots import MAX_COPIED_BYTES
from bayesjax.numerics.types import PyTree
from bayesjax.numerics.variates import is_typed_key

type ColumnsByPath = Mapping[str, AxisLabels]
# A validated argument: a NumPy array or, if the user's value was traced, a tracer. The caller knows which.
type CheckedArray = Any


def as_array(value: UserInput, name: str) -> CheckedArray:
    """Convert to a float64, int64 or boolean NumPy array with no NaN. A tracer passes through.

    Labels are dropped: align with `core.labeled_inputs` first. An array of at most `MAX_COPIED_BYTES` that
    is not a memory map is copied, so that the caller's later writes change nothing.
    """
    if isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, list | tuple) and any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)
    ):
        return jax.numpy.asarray(value)
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values; drop or impute them first")
    if isinstance(value, list | tuple) and value and is_labeled(value[0]):
        rows = {f"{name}[{index}]": row for index, row in enumerate(value)}
        value = [as_array(row, row_name) for row_name, row in zip(rows, align_leaves(rows), strict=True)]
    source = to_numpy(value, name) if is_labeled(value) or isinstance(value, Mapping) else value
    try:
        array = np.asarray(source)
        if array.dtype.kind in "USMmc":
            raise TypeError(f"its type is {array.dtype}")
        array = read_column(array)
        # Narrow integers would wrap around in expressions such as 2 * y - 1.
        dtype = {"b": bool, "i": np.int64, "u": np.int64}.get(array.dtype.kind, np.float64)
        if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
            dtype = np.float64
        array = array.astype(dtype, copy=_should_copy(array))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of numbers with none missing: {error}"
        ) from None
    if array.dtype.kind == "f" and np.isnan(array).any():
        location = f" at index {np.argwhere(np.isnan(array))[0].tolist()}" if array.ndim else ""
        raise ValueError(f"{name} has NaN{location}; drop or impute missing values first")
    return array


def as_floats(value: UserInput, name: str, ndim: int | None = None) -> CheckedArray:
    """Like `as_array`, as floats and, if `ndim` is given, with that many axes."""
    array = as_array(value, name)
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes; got shape {array.shape}")
    return array.astype(float, copy=False)


def as_data(tree: PyTree, name: str = "data", coords: Mapping[str, AxisLabels] | None = None) -> PyTree:
    """Apply `as_array` to a pytree. A list of numbers, or of such lists, counts as one array.

    Series and frames that have the same labels in different orders are aligned first, with each other and
    with a model's `coords`.
    """
    tree = jax.tree.map(_convert_mapping, tree, is_leaf=_is_list_of_numbers)
    paths, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_list_of_numbers)
    names, leaves = [name + jax.tree_util.keystr(path) for path, _ in paths], [leaf for _, leaf in paths]
    if any(map(is_labeled, leaves)):
        arrays = {name: leaf for name, leaf in zip(names, leaves, strict=True) if not is_typed_key(leaf)}
        aligned = dict(zip(arrays, align_leaves(arrays, coords), strict=True))
        leaves = [aligned.get(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
    return jax.tree.unflatten(
        structure,
        [
            leaf if is_typed_key(leaf) else as_array(leaf, name)
            for name, leaf in zip(names, leaves, strict=True)
        ],
    )


def restore_column_order(tree: PyTree, earlier: ColumnsByPath) -> tuple[PyTree, ColumnsByPath]:
    """Order each frame's columns in `tree` like those of the earlier frame at its path, if they are the same.

    Also returns the column labels by path, to pass as `earlier` for the next data.
    """
    columns = dict(earlier)

    def restore_order(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        if not is_labeled(leaf) or (names := get_column_names(leaf)) is None:
            return leaf
        name = "data" + jax.tree_util.keystr(path)
        if set(names) != set(columns.get(name, ())):
            columns[name] = names
        return select_columns(leaf, columns[name], name)

    return jax.tree.map_with_path(restore_order, tree, is_leaf=_is_list_of_numbers), columns


def copy_small_arrays(value: PyTree) -> PyTree:
    """Copy the NumPy arrays in `value`, an array or a dict of them, that `as_array` would copy."""
    if type(value) is dict:
        return {name: copy_small_arrays(item) for name, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) and _should_copy(value) else value


def as_scalar(value: UserInput, name: str) -> jax.Array:
    """Convert the return value of the user's function `name` to a float scalar, or raise."""
    if value is None or jax.numpy.shape(value) != ():
        actual = "None" if value is None else f"shape {jax.numpy.shape(value)}; sum over its terms"
        raise ValueError(f"{name} must return a scalar, but returned {actual}")
    return jax.numpy.asarray(value, float)


def check_key(key: object) -> None:
    """Raise `ValueError` unless `key` is one PRNG key."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    is_typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed else dtype == np.uint32 and shape == (2,)):
        raise ValueError(f"key must be one JAX key, such as jax.random.key(0); got {type(key).__name__}")


def check_choice(value: object, choices: Collection[str], name: str) -> None:
    """Raise `ValueError` unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_count(value: UserInput, name: str, minimum: int = 1) -> int:
    """Return `value` as an int, or raise unless it is an integer of at least `minimum`."""
    is_integer = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value).is_integer()
    if not is_integer or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}")
    return int(value)


def check_positive(value: UserInput, name: str) -> CheckedArray:
    """Return a finite positive scalar. A tracer passes through."""
    array = as_floats(value, name, ndim=0)
    if not isinstance(array, jax.core.Tracer) and not 0 < array < np.inf:
        raise ValueError(f"{name} must be positive and finite; got {value!r}")
    return array


def _is_list_of_numbers(node: object) -> bool:
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(item, list) for item in node):
        return all(_is_list_of_numbers(item) and len(item) == len(node[0]) for item in node)
    return all(item is None or isinstance(item, numbers.Number | np.bool_) for item in node)


def _convert_mapping(leaf: PyTree) -> PyTree:
    """Convert a mapping that is not a pytree, such as an xarray Dataset, to a dict."""
    return dict(leaf) if isinstance(leaf, Mapping) else leaf


def _should_copy(array: np.ndarray) -> bool:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return array.nbytes <= MAX_COPIED_BYTES and not isinstance(owner, mmap.mmap)
