"""Readers for the containers of users' draws, which return arrays by parameter name."""

import re
from collections.abc import Hashable, Mapping

import jax
import numpy as np

from bayesjax.core.draws import Draws
from bayesjax.core.inputs import as_floats
from bayesjax.core.labeled_inputs import (
    AxisLabels,
    UserInput,
    find_indices,
    get_axis_labels,
    get_labels,
    is_frame,
    is_labeled,
)
from bayesjax.core.labels import Labels
from bayesjax.core.model import Model
from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.types import NumericArray

_SAMPLE_AXES = ("chain", "draw", "sample")
# The columns that index chains and steps in ArviZ, Stan and R's posterior package.
_CHAIN_COLUMNS = ("chain", "chain__", ".chain")
_STEP_COLUMNS = ("draw", "iter__", ".iteration")


def get_draw_labels(model: Model, draws: UserInput) -> Labels:
    """Return the model's labels and, where it has none, those of draws held in xarray."""
    group: UserInput = getattr(draws, "posterior", draws)
    dims, coords = {}, dict[str, np.ndarray]()
    for name, support in model.params.items():
        if hasattr(group, "data_vars") and name in group:
            axes = [axis for axis in group[name].dims if axis not in _SAMPLE_AXES]
            model_axes = dict(model.labels.dims).get(name, ())
            axes = list(model_axes) if sorted(map(str, model_axes)) == sorted(map(str, axes)) else axes
            if tuple(group[name].sizes[axis] for axis in axes) == support.shape:
                dims[name] = axes
                coords |= {axis: group[name][axis].values for axis in axes}
    shapes = {name: support.shape for name, support in model.params.items()}
    model_dims = {
        name: axes
        for name, axes in (model.dims or {}).items()
        if name not in dims or set(axes) <= set(model.coords or {})
    }
    return Labels.from_mappings(dims | model_dims, coords | dict(model.coords or {}), shapes)


def read_draws_by_name(model: Model, draws: UserInput) -> UserInput:
    """Return a mapping from each name to its draws, whose shapes are not yet checked."""
    if isinstance(draws, Draws):
        draws = _read_draws(model, draws)
    elif hasattr(draws, "get_samples"):
        draws = draws.get_samples()
    elif hasattr(draws, "stan_variables"):
        draws = draws.stan_variables()
    elif hasattr(draws, "data_vars") or hasattr(draws, "posterior"):
        return _read_xarray(model, getattr(draws, "posterior", draws))
    elif hasattr(draws, "position") and not hasattr(draws, "columns"):
        return _read_positions(model, draws.position)

    if hasattr(draws, "columns"):
        return _read_frame(model, draws)
    if isinstance(draws, list | tuple) and draws and all(isinstance(chain, Mapping) for chain in draws):
        if all(np.shape(draws[0].get(name)) == support.shape for name, support in model.params.items()):
            # One position a step, as a loop over a kernel collects them.
            return {name: [position[name] for position in draws] for name in model.params}
        return {
            name: [chain[name] for chain in draws]
            for name in draws[0]
            if all(name in chain for chain in draws)
        }
    if list(model.params) == ["position"] and not (isinstance(draws, Mapping) and "position" in draws):
        return {"position": draws if isinstance(draws, list) else _flatten_positions(draws, model.dim)}
    if hasattr(draws, "keys") and not is_labeled(draws):
        return {name: _read_entry(model, name, draws[name]) for name in model.params if name in draws}
    if hasattr(draws, "_asdict"):
        return draws._asdict()
    if len(model.params) == 1:
        return {name: _read_entry(model, name, draws) for name in model.params}
    return _read_matrix(model, draws)


def _read_xarray(model: Model, group: UserInput) -> dict[str, UserInput]:
    return {name: _read_entry(model, name, group[name]) for name in model.params if name in group}


def _read_draws(model: Model, draws: Draws) -> UserInput:
    if not isinstance(draws.values, Mapping):
        return draws.values
    dims, coords = dict(draws.labels.dims), dict(draws.labels.coords)
    return {
        name: _align_axes(model, name, value, [(dim, coords.get(dim)) for dim in dims.get(name, ())])  # type: ignore[arg-type]
        for name, value in draws.values.items()
    }


def _read_entry(model: Model, name: str, value: UserInput) -> UserInput:
    """Return one parameter's draws. A DataArray or a frame is put in the model's order by its labels."""
    if is_frame(value):
        return _align_axes(model, name, as_floats(value, f"draws[{name!r}]"), [(None, get_labels(value)[1])])
    if not (is_labeled(value) and hasattr(value, "dims")):
        return value
    sample_axes = [axis for axis in _SAMPLE_AXES if axis in value.dims]
    value = value.transpose(*sample_axes, ...)
    axes = list(zip(value.dims, get_labels(value), strict=True))
    values = value.values
    if sample_axes == ["sample"] and {"chain", "draw"} <= set(value.coords):
        values = values[np.lexsort([value["draw"].values, value["chain"].values])]
    return _align_axes(model, name, values, axes[len(axes) - len(model.params[name].shape) :])


def _align_axes(
    model: Model, name: str, values: UserInput, axes: list[tuple[Hashable, AxisLabels | None]]
) -> UserInput:
    """Reorder `values`, whose last axes have the names and labels `axes`, by the model's dims and coords."""
    dims, coords = dict(model.labels.dims).get(name, ()), dict(model.labels.coords)
    if not dims or len(axes) != len(dims):
        return values
    given_dims, offset = [dim for dim, _ in axes], np.ndim(values) - len(dims)
    if len(set(dims)) == len(dims) and set(given_dims) == set(dims) and given_dims != list(dims):
        order = [given_dims.index(dim) for dim in dims]
        values = values.transpose(*range(offset), *(offset + k for k in order))
        axes = [axes[k] for k in order]
    for axis, (dim, (_, labels)) in enumerate(zip(dims, axes, strict=True), offset):
        expected: AxisLabels | None = coords.get(dim)  # type: ignore[arg-type]
        if labels is None or expected is None or list(labels) == list(expected):
            continue
        if set(labels) != set(expected) and sorted(map(str, labels)) != sorted(map(str, expected)):
            # A library that was given no coords counts from 0 or from 1.
            ranges = (range(first, first + len(labels)) for first in (0, 1))
            expected = next((numbers for numbers in ranges if set(numbers) == set(labels)), expected)
        if set(labels) != set(expected):
            labels, expected = list(map(str, labels)), list(map(str, expected))
        values = values.take(find_indices(labels, expected, f"draws[{name!r}]", f"coords[{dim!r}]"), axis)
    return values


def _read_positions(model: Model, position: UserInput) -> UserInput:
    """Read blackjax states. A flat position is a point of `Model.log_density`, so it is unconstrained."""
    if not hasattr(position, "shape") or all(support.is_real for support in model.params.values()):
        return read_draws_by_name(model, position)
    if position.shape[-1:] != (model.dim,):
        raise ValueError(
            f"draws.position must end in the model's {model.dim} coordinates; got {position.shape}"
        )
    return jax.vmap(model.constrain)(as_floats(position, "draws.position").reshape(-1, model.dim))


def _flatten_positions(position: UserInput, dim: int) -> NumericArray:
    """Flatten draws of a pytree as `Model.from_log_density` flattens its position."""
    leaves = [as_floats(leaf, "draws") for leaf in jax.tree.leaves(position)]
    count = sum(leaf.size for leaf in leaves) // dim
    if len(leaves) == 1:
        return leaves[0]
    return get_array_module().hstack([leaf.reshape(count, -1) for leaf in leaves])


def _read_frame(model: Model, frame: UserInput) -> dict[str, UserInput]:
    """Read columns such as ``sigma``, ``beta[0]``, ``beta[age]``, ``beta[1,2]`` or ``beta.1.2``."""
    rows, by_parameter = _find_row_order(frame, model), {}
    for name, support in model.params.items():
        columns = [c for c in frame.columns if re.fullmatch(rf"{re.escape(name)}(\[.*\]|(\.\d+)*)", str(c))]
        if not columns:
            continue
        if len(columns) != np.prod(support.shape):
            raise ValueError(f"draws has {len(columns)} columns for {name!r}, whose shape is {support.shape}")
        values = [
            as_floats(frame[column], f"draws[{name!r}]") for column in _sort_columns(model, name, columns)
        ]
        by_parameter[name] = np.column_stack(values)[rows].reshape(-1, *support.shape)
    return by_parameter


def _sort_columns(model: Model, name: str, columns: list[str]) -> list[str]:
    """Return one parameter's columns in row-major order."""
    shape, by_entry = model.params[name].shape, {str(column).replace(", ", ","): column for column in columns}
    entries = [entry.replace(", ", ",") for entry in model.labels.entries(name, shape)]
    if set(entries) == set(by_entry):
        return [by_entry[entry] for entry in entries]
    indices = [entry[len(name) + 1 :].rstrip("]").split("," if "[" in entry else ".") for entry in by_entry]
    if all(part.isdigit() for index in indices for part in index):
        return [
            column for _, column in sorted(zip([list(map(int, i)) for i in indices], columns, strict=True))
        ]
    dims = dict(model.labels.dims).get(name, ())
    if len(columns) > 1 and dims and set(dims) <= set(model.coords or ()):
        return [columns[i] for i in find_indices(list(by_entry), entries, "draws", "the model")]
    # Without coords, the labels along each axis count in order of first appearance.
    ranks = [
        {label: rank for rank, label in enumerate(dict.fromkeys(axis))}
        for axis in zip(*indices, strict=False)
    ]
    if tuple(map(len, ranks)) != shape:
        return columns
    keys = [[rank[label] for rank, label in zip(ranks, index, strict=False)] for index in indices]
    return [column for _, column in sorted(zip(keys, columns, strict=True))]


def _find_row_order(frame: UserInput, model: Model) -> np.ndarray | slice:
    """Return the indices that sort rows by chain and step, if both are in the columns or the index."""
    index, keys = get_axis_labels(frame, 0), []
    for aliases in _STEP_COLUMNS, _CHAIN_COLUMNS:
        if names := [name for name in aliases if name in frame.columns and name not in model.params]:
            keys.append(np.asarray(frame[names[0]]))
        elif aliases[0] in getattr(index, "names", ()):
            keys.append(np.asarray(index.get_level_values(aliases[0])))  # type: ignore[union-attr]
    return np.lexsort(keys) if len(keys) == 2 else slice(None)


def _read_matrix(model: Model, draws: UserInput) -> dict[str, UserInput]:
    """Read a matrix with a column for each constrained entry, in the order declared."""
    matrix = as_floats(draws, "draws")
    ends = np.cumsum([np.prod(support.shape, dtype=int) for support in model.params.values()])
    if matrix.ndim not in (2, 3) or matrix.shape[-1] != ends[-1]:
        raise ValueError(
            f"draws must be a dict of arrays with the names {list(model.params)}, or one array whose last "
            f"axis holds their {ends[-1]} entries; got shape {matrix.shape}"
        )
    parts = get_array_module().split(matrix.reshape(-1, ends[-1]), ends[:-1], 1)
    return {
        name: part.reshape(-1, *s.shape) for (name, s), part in zip(model.params.items(), parts, strict=True)
    }
