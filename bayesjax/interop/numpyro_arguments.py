"""The splits of the arguments of a NumPyro function into traced data and fixed values."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesjax.core.inputs import MAX_COPIED_BYTES, as_data
from bayesjax.core.labeled_inputs import align_leaves, is_frame, is_labeled, read_column
from bayesjax.numerics.types import PyTree

type Argument = Any
"""An argument of the user's function, or a part of one."""
type Data = dict[str, PyTree]


class Split(NamedTuple):
    """Arguments by name: `data` is traced and `fixed` is passed unchanged.

    Attributes:
        key_orders: For each entry of `data`, the order of its dict keys.
        keeps_labels: Whether every frame and series keeps its original type.
    """

    data: Data
    fixed: dict[str, Argument]
    key_orders: dict[str, PyTree]
    keeps_labels: bool


def align_arguments(arguments: Mapping[str, Argument]) -> dict[str, Argument]:
    """Return the arguments with their frames and series aligned by label."""
    arrays = collect_arrays(arguments)
    if not any(map(is_labeled, arrays.values())):
        return dict(arguments)
    aligned = dict(zip(arrays, align_leaves(arrays), strict=True))
    return {
        name: _map_leaves(lambda path, leaf: aligned.get(path, leaf), value, name)
        for name, value in arguments.items()
    }


def collect_arrays(arguments: Mapping[str, Argument]) -> dict[str, Argument]:
    """Return the arrays, series and frames among the arguments and in their containers, by path."""
    leaves: dict[str, Argument] = {}
    for name, value in arguments.items():
        _map_leaves(leaves.setdefault, value, name)
    return {path: leaf for path, leaf in leaves.items() if _is_array(leaf) or is_labeled(leaf)}


def list_splits(arguments: Mapping[str, Argument]) -> list[Split]:
    """Return the splits to try, in order of preference. Traced data can change without a new compilation."""
    data = {}
    for name, value in arguments.items():
        try:
            if not is_static_argument(value):
                data[name] = as_data(value, name)
        except TypeError, ValueError:
            continue  # Text, NaN or an arbitrary object, which only the function can interpret.
    labeled_names = {
        name
        for name, value in arguments.items()
        if any(map(is_labeled, collect_arrays({name: value}).values()))
    }
    originals = {name: _map_leaves(_copy_leaf, value) for name, value in arguments.items()}
    converted = {name: _map_leaves(_convert_leaf, value) for name, value in originals.items()}

    def build_split(traced: Data, values: dict[str, Argument]) -> Split:
        fixed = {name: value for name, value in values.items() if name not in traced}
        key_orders = {name: _get_key_order(arguments[name]) for name in traced}
        return Split(traced, fixed, key_orders, values is originals or not labeled_names)

    unlabeled_data = {name: value for name, value in data.items() if name not in labeled_names}
    return [
        build_split(data, converted),
        build_split(unlabeled_data, originals),
        build_split({}, converted | {name: restore_key_order(data[name], arguments[name]) for name in data}),
        build_split({}, originals),
    ]


def is_static_argument(value: object) -> bool:
    """Whether an argument is a size, flag, name or function, which is never traced."""
    return (
        value is None
        or isinstance(value, int | str | np.integer)
        or (callable(value) and not hasattr(value, "log_prob"))
    )


def _get_key_order(value: Argument) -> PyTree:
    """Return the nested dicts of `value` without their arrays, for `restore_key_order`."""
    return _map_leaves(lambda path, leaf: None, value) if type(value) is dict else None


def restore_key_order(value: PyTree, original: Argument) -> PyTree:
    """Undo JAX's sorting of dict keys, on which a function that iterates over a dict would depend."""
    if type(value) is dict and type(original) is dict and value.keys() == original.keys():
        return {key: restore_key_order(value[key], item) for key, item in original.items()}
    return value


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) or (
        isinstance(leaf, jax.Array) and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    )


def _map_leaves(function: Callable[[str, Argument], Argument], value: Argument, path: str = "") -> Argument:
    """Like `jax.tree.map_with_path`, but it keeps the order of dicts and enters only built-in containers."""
    if type(value) is dict:
        return {key: _map_leaves(function, item, f"{path}[{key!r}]") for key, item in value.items()}
    if type(value) in (list, tuple) and not all(map(np.isscalar, value)):
        return type(value)(
            _map_leaves(function, item, f"{path}[{index}]") for index, item in enumerate(value)
        )
    return function(path, value)


def _copy_leaf(path: str, leaf: Argument) -> Argument:
    is_small_array = isinstance(leaf, np.ndarray) and leaf.nbytes <= MAX_COPIED_BYTES
    return copy.copy(leaf) if is_small_array or is_labeled(leaf) or type(leaf) is list else leaf


def _convert_leaf(path: str, leaf: Argument) -> Argument:
    """Convert a series or list of numbers to an array, keeping any NaN for the function to mask."""
    if (is_labeled(leaf) and not is_frame(leaf)) or (
        type(leaf) is list and any(isinstance(x, float) and math.isnan(x) for x in leaf)
    ):
        array = read_column(leaf)
        return array if array.dtype.kind in "biuf" else leaf
    return leaf
