"""Many data sets in the user's containers, read a few at a time and grouped by shape."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence
from itertools import islice, product

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial, PyTreeDef

from bayesjax.batch.columns import Column, build_template, fill_masked, read_columns
from bayesjax.core.inputs import as_array, as_data
from bayesjax.core.model import Model
from bayesjax.core.observations import Observations, summarize_batch
from bayesjax.core.prior_scan import scan_prior
from bayesjax.core.rows import Rows, is_sum_over_rows
from bayesjax.numerics.control import is_concrete
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import NumericArray, PyTree

# A data set is padded to at most this many times its length.
_MAX_PADDING_FACTOR = 4
_CHUNK_ELEMENT_COUNT = 2**20

type _Shapes = tuple[tuple[int, ...], ...]


@frozen
class Layout:
    """How the arrays of one data set make a model.

    Attributes:
        model: The model, without data.
        treedef: The pytree structure of the data.
        shared: The leaves of the data, with None for each array that a data set supplies.
        dtypes: For each array that a data set supplies, the dtype to cast it to, if any.
        is_row: If data sets are padded, which arrays are.
    """

    model: Model
    treedef: PyTreeDef = static()
    shared: tuple[NumericArray | None, ...]
    dtypes: tuple[np.dtype | None, ...] = static()
    is_row: tuple[bool, ...] | None = static(default=None)

    def build_model(self, arrays: Sequence[NumericArray]) -> Model:
        """Return the model of one data set. With padding, the last of `arrays` is the count of added rows."""
        # Unlike `with_data`, this keeps the values that the functions read when the model was built.
        model = dataclasses.replace(self.model, data=self.build_data(arrays))
        if self.is_row is None:
            return model
        rows = Rows(model.log_likelihood, self.is_row)
        return dataclasses.replace(
            model,
            log_likelihood=Partial(Rows.evaluate_without_padding, rows, arrays[-1]),
            # The conjugate method reads the data itself, and would count the added rows.
            structure=dataclasses.replace(model.structure, conjugacy=None),
        )

    def build_data(self, arrays: Sequence[NumericArray]) -> PyTree:
        """Return the data of the model, from the arrays that a data set supplies."""
        pairs = zip(arrays, self.dtypes, strict=False)
        varying = (array if dtype is None else array.astype(dtype) for array, dtype in pairs)
        return self.treedef.unflatten(next(varying) if array is None else array for array in self.shared)

    def build_traced_model(self, arrays: Sequence[NumericArray]) -> tuple[Model, Array]:
        """`build_model` for arrays of any dtype. Also return whether a value is missing."""
        arrays = [_promote_dtype(array) for array in arrays]
        has_missing = jnp.stack([jnp.isnan(array).any() for array in arrays]).any()
        # NaN would keep the loops of a whole block running to their limits.
        return self.build_model([jnp.where(jnp.isnan(x), jnp.ones_like(x), x) for x in arrays]), has_missing


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Data sets that share compiled code, and the length that they are padded to."""

    layout: Layout
    indices: np.ndarray
    length: int | None = None


class DataSets:
    """The `data` argument of `evidence_batch`. Arrays are not read until a chunk needs them."""

    def __init__(self, model: Model, data: object, *, allows_padding: bool = True) -> None:
        self.allows_padding = allows_padding
        self.template = model.data if model.data is not None else build_template(data)
        examples, treedef = jax.tree.flatten(self.template)
        self.columns: dict[str, Column] = {}
        shared: list[NumericArray | None] = []
        dtypes = []
        given = read_columns(self.template, data, model.data_columns or {})
        for (name, column), example in zip(given.items(), examples, strict=True):
            item_shape = column[0].shape if isinstance(column, list) else column.shape[1:]
            if not isinstance(column, list) and column.shape == example.shape:
                shared.append(as_array(column, name))
            elif len(item_shape) == example.ndim and (isinstance(column, list) or column.ndim):
                shared.append(None)
                self.columns[name] = column
                dtypes.append(_find_restored_dtype(column, example))
            else:
                shape = (len(column), *item_shape) if isinstance(column, list) else column.shape
                raise ValueError(
                    f"{name} must have the model's shape {example.shape} to be shared, or one more leading "
                    f"axis to vary; got {shape}"
                )
        counts = {name: len(column) for name, column in self.columns.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise ValueError(
                f"data must hold the same, positive number of data sets in each array; got {counts}"
            )
        self.count = max(counts.values())
        self.layout = Layout(model.with_data(None), treedef, tuple(shared), tuple(dtypes))
        self.pilot = dataclasses.replace(self.layout.model, data=self.template)

    @property
    def ragged_names(self) -> list[str]:
        """The arrays whose shapes differ among the data sets."""
        return [name for name, column in self.columns.items() if isinstance(column, list)]

    def read_data_set(self, index: int) -> list[np.ndarray]:
        """Return one data set's arrays, unpadded."""
        return [fill_masked(column[index]) for column in self.columns.values()]

    def load_model(self, index: int) -> Model | None:
        """Return one data set's model, or None if it has missing values."""
        arrays = self.read_data_set(index)
        return None if has_missing_value(arrays) else self.layout.build_model(arrays)

    @functools.cached_property
    def groups(self) -> list[Group]:
        """Data sets of different lengths share a group if a test shows that padding changes nothing."""
        if not self.ragged_names:
            return [Group(self.layout, np.arange(self.count))]
        shapes = [
            tuple(self.columns[name][index].shape for name in self.ragged_names)
            for index in range(self.count)
        ]
        lengths = np.array([item_shapes[0][0] for item_shapes in shapes])
        is_row = self._find_paddable_arrays(shapes, lengths) if self.allows_padding else None
        is_ungrouped = (lengths > 0) & (is_row is not None)
        indices_by_shape: dict[_Shapes, list[int]] = {}
        for index in np.flatnonzero(~is_ungrouped).tolist():
            indices_by_shape.setdefault(shapes[index], []).append(index)
        groups, padded_layout = [], dataclasses.replace(self.layout, is_row=is_row)
        while is_ungrouped.any():
            max_length = int(lengths[is_ungrouped].max())
            is_member = is_ungrouped & (lengths * _MAX_PADDING_FACTOR >= max_length)
            groups.append(Group(padded_layout, np.flatnonzero(is_member), max_length))
            is_ungrouped &= ~is_member
        return groups + [Group(self.layout, np.array(indices)) for indices in indices_by_shape.values()]

    def split_by_group(self, indices: np.ndarray) -> Iterator[tuple[Group, np.ndarray]]:
        """Yield each group that has some of these data sets, with their offsets in `indices`."""
        group_indices = self._group_indices[indices]
        for group_index in np.unique(group_indices):
            yield self.groups[group_index], np.flatnonzero(group_indices == group_index)

    @functools.cached_property
    def _group_indices(self) -> np.ndarray:
        group_indices = np.empty(self.count, int)
        for group_index, group in enumerate(self.groups):
            group_indices[group.indices] = group_index
        return group_indices

    def summarize_observations(self) -> Observations | None:
        """Return what each data set observes, if the model's front end knows."""
        describe = self.pilot.describe_observations
        if describe is None or not is_concrete(self.columns, self.layout.shared):
            return None

        def summarize_data_set(index: int) -> Observations | None:
            arrays = self.read_data_set(index)
            if not has_missing_value(arrays):
                return describe(as_data(self.layout.build_data(arrays)))
            example = describe(self.template)
            return example and dataclasses.replace(example, count=np.int32(-1))

        return summarize_batch(summarize_data_set, self.count)

    def read_block(self, group: Group, indices: np.ndarray) -> list[np.ndarray]:
        """Return the stacked arrays of the data sets at `indices`, as `Layout.build_model` takes them."""
        arrays, first = [], int(indices[0])
        is_contiguous = np.array_equal(indices, np.arange(first, first + len(indices)))
        for column in self.columns.values():
            if isinstance(column, list):
                arrays.append(
                    np.stack([_pad_rows(fill_masked(column[index]), group.length) for index in indices])
                )
            else:
                arrays.append(
                    fill_masked(column[first : first + len(indices)] if is_contiguous else column[indices])
                )
        if group.length is not None:
            arrays.append(
                np.array([group.length - len(self.columns[self.ragged_names[0]][i]) for i in indices], float)
            )
        return arrays

    def build_example(self, group: Group) -> Model:
        """Return a model with the shapes of `group`."""
        return group.layout.build_model(
            [np.nan_to_num(x[0]) for x in self.read_block(group, group.indices[:1])]
        )

    def find_extremes(self, indices: np.ndarray) -> list[int]:
        """Return, among `indices`, the data sets with the smallest and the largest value of each array."""
        extremes = []
        for column, sign in product(self.columns.values(), (-1.0, 1.0)):
            maxima = [
                np.fmax.reduce(sign * chunk.reshape(len(chunk), -1), 1, initial=-np.inf)
                for chunk in _read_in_chunks(column)
            ]
            extremes.append(indices[np.concatenate(maxima)[indices].argmax()])
        return extremes

    def compute_digest(self) -> str:
        """Return a hash of the values, whatever their dtypes and containers. Checkpoints store it."""
        digest = hashlib.sha256()
        for array in self._iterate_hashed_arrays():
            digest.update(np.ascontiguousarray(array, "<f8").data if array.size else b"")
        return digest.hexdigest()

    def _iterate_hashed_arrays(self) -> Iterator[np.ndarray]:
        columns = iter(self.columns.values())
        for shared in self.layout.shared:
            column = next(columns) if shared is None else [np.asarray(shared)]
            if isinstance(column, list):
                for array in column:
                    yield from (np.array(array.shape), fill_masked(array))
                continue
            yield np.array(column.shape)
            yield from _read_in_chunks(column)

    def _find_paddable_arrays(self, shapes: list[_Shapes], lengths: np.ndarray) -> tuple[bool, ...] | None:
        """Return `Layout.is_row`, or None if padding could change a density."""
        trailing_shapes = [shape[1:] for shape in shapes[0]]
        for item_shapes, length in zip(shapes, lengths, strict=True):
            if item_shapes != tuple((length, *shape) for shape in trailing_shapes):
                return None
        names = iter(self.columns)
        is_row = tuple(x is None and next(names) in self.ragged_names for x in self.layout.shared)
        # The test has the most power on the longest data sets.
        models = (model for index in np.argsort(-lengths) if (model := self.load_model(index)) is not None)
        checks = [
            is_sum_over_rows(model, is_row, scan_prior(model).get_test_points())
            for model in islice(models, 2)
        ]
        return is_row if checks and all(checks) else None


def has_missing_value(arrays: Sequence[np.ndarray]) -> bool:
    """Whether any of a data set's arrays holds NaN."""
    return any(np.isnan(array).any() for array in arrays)


def _promote_dtype(array: NumericArray) -> NumericArray:
    """Cast as `as_array` does, but on the device, so that only the narrow dtype is transferred."""
    if array.dtype == bool:
        return array
    return array.astype(int if jnp.issubdtype(array.dtype, jnp.integer) else float)


def _find_restored_dtype(column: Column, example: np.ndarray) -> np.dtype | None:
    """Return the integer or boolean dtype of `example`, if `column` holds such values as floats, for NaN."""
    arrays = column if isinstance(column, list) else [column]
    is_float = any(np.ma.isMaskedArray(array) or array.dtype.kind == "f" for array in arrays)
    if example.dtype.kind not in "bi" or not is_float or not is_concrete(column):
        return None
    with np.errstate(invalid="ignore"):
        is_exact = all(np.all((x.astype(example.dtype) == x) | np.isnan(x)) for x in _read_in_chunks(column))
    return example.dtype if is_exact else None


def _read_in_chunks(column: Column) -> Iterator[np.ndarray]:
    """Yield consecutive data sets of `column`, stacked, in bounded memory."""
    if isinstance(column, list):
        return (fill_masked(array)[None] for array in column)
    step = max(1, _CHUNK_ELEMENT_COUNT * len(column) // max(column.size, 1))
    return (fill_masked(column[start : start + step]) for start in range(0, len(column), step))


def _pad_rows(array: np.ndarray, length: int | None) -> np.ndarray:
    return array if length is None else np.concatenate([array, np.repeat(array[:1], length - len(array), 0)])
