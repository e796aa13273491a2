"""A formula's design matrix and response, with errors that name the invalid column."""

import dataclasses
import itertools
import math
import re
import warnings
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from bayesjax.core.extras import import_optional
from bayesjax.core.labeled_inputs import get_axis_labels, get_categories
from bayesjax.formula.columns import encode_levels, is_categorical_predictor, read_frame, read_numbers
from bayesjax.formula.expressions import Evaluation, Expression, bind_expression
from bayesjax.formula.new_rows import RowEvaluator
from bayesjax.formula.syntax import parse_formula
from bayesjax.formula.types import Column, Context, Factor, FactorValues, FormulaicObject, Frame, FrameLike

INTERCEPT = "Intercept"


class Component(NamedTuple):
    """One factor as a block encodes it.

    Attributes:
        name: Identifies the factor across blocks.
        values: For a categorical factor, its coding matrix, with a row per level. Otherwise its columns.
        is_categorical: Whether the coding, with a constant, can give each level any value.
    """

    name: str
    values: np.ndarray
    is_categorical: bool


class Block(NamedTuple):
    """`multiplier` times all products of the components' columns, the first component varying fastest."""

    indices: list[int]
    multiplier: float
    components: tuple[Component, ...]


class Design:
    """The design specification of a formula on a frame: its columns, levels and transforms.

    Attributes:
        response: The left side, as written.
        response_values: The response as numbers.
        response_levels: If it is categorical, the declared levels that those numbers index.
        columns: The name of each column of the matrix.
        terms: The column indices of each term.
        training_matrix: The matrix of the frame that it was built on.
        frame: A copy of that frame, with any context vectors as further columns.
        row_labels: Its index, if it was given one.
    """

    def __init__(self, formula: str, frame: FrameLike, context: Context | None) -> None:
        self.frame, context = read_frame(frame), context or {}
        self._frame_columns = set(self.frame)
        self.row_labels = None if get_axis_labels(frame, 0) is None else self.frame.index
        response, terms = parse_formula(formula, self.frame)
        self.response = response.expr
        factors = {
            factor.expr: factor
            for term in terms
            for factor in term.factors
            if factor.eval_method.value != "literal"
        }
        expressions = [
            bind_expression(factor, self.frame, context) for factor in (response, *factors.values())
        ]
        rows = self.frame.reset_index(drop=True)
        self.response_values, self.response_levels = _read_response(expressions[0], rows)

        self._evaluators, values = {}, {}
        for expression in expressions[1:]:
            result, label = expression.evaluate(rows), _get_label(expression)
            values[expression.name] = _prepare_training_values(result, label)
            self._evaluators[expression.name] = RowEvaluator(
                dataclasses.replace(expression, state=result.state),
                rows[list(expression.columns.values())],
                result.table,
            )
        matrix = _encode_factors(_make_lookup_formula(term.factors for term in terms), values, len(rows))
        self.spec, self.training_matrix = matrix.model_spec, _to_finite_array(matrix)
        self.columns = tuple(self.spec.column_names)
        if len(set(self.columns)) < len(self.columns):
            repeated = next(name for name in self.columns if self.columns.count(name) > 1)
            raise ValueError(
                f"formula {formula!r} names two coefficients {repeated!r}; rename that column or level"
            )
        if not self.columns:
            raise ValueError(f"formula {formula!r} has no coefficients")
        self.terms = dict(zip(map(str, terms), map(list, self.spec.term_indices.values()), strict=True))
        self.term_factors = {str(term): {factor.expr for factor in term.factors} - {"1"} for term in terms}
        self.blocks = self._find_blocks(values)

    @property
    def has_intercept(self) -> bool:
        """Whether the first column is the intercept."""
        return self.columns[0] == INTERCEPT and bool((self.training_matrix[:, 0] == 1).all())

    def build_matrix(self, frame: FrameLike) -> np.ndarray:
        """Return the design matrix of new rows."""
        table = read_frame(frame)
        if self._is_training_frame(table):
            return self.training_matrix.copy()
        rows, values = table.reset_index(drop=True), {}
        levels = {factor.expr: state.levels for factor, state in self.spec.factor_contrasts.items()}
        for name, evaluator in self._evaluators.items():
            label = _get_label(evaluator.expression)
            values[name] = _prepare_values(evaluator.evaluate(rows), label, levels.get(name))
        return _to_finite_array(_encode_factors(self.spec, values, len(rows)))

    def build_frame(self, frame: FrameLike) -> Frame:
        """`build_matrix` as a pandas frame with the index of `frame`."""
        return import_optional("pandas").DataFrame(
            self.build_matrix(frame), get_axis_labels(frame, 0), self.columns
        )

    def _is_training_frame(self, frame: Frame) -> bool:
        """Whether these are the training rows, on which even ranks and context vectors are defined."""
        names = {name for evaluator in self._evaluators.values() for name in evaluator.rows}
        compared = list(names & {*self._frame_columns, *frame} or self._frame_columns)
        return set(compared) <= set(frame) and frame[compared].equals(self.frame[compared])

    def _find_blocks(self, values: dict[str, FactorValues]) -> list[Block]:
        blocks, start = [], 0
        components: dict[tuple[str, bool], Component] = {}
        for scoped_term in itertools.chain.from_iterable(row.scoped_terms for row in self.spec.structure):
            keys = [(scoped.factor.expr, scoped.reduced) for scoped in scoped_term.factors]
            for key in keys:
                if key not in components:
                    components[key] = self._build_component(*key, values[key[0]])
            width = math.prod(components[key].values.shape[1] for key in keys)
            indices, start = list(range(start, start + width)), start + width
            blocks.append(Block(indices, scoped_term.scale, tuple(components[key] for key in keys)))
        return blocks

    def _build_component(self, name: str, is_reduced: bool, values: FactorValues) -> Component:
        metadata = values.__formulaic_metadata__
        if isinstance(values.__wrapped__, np.ndarray):
            return Component(name, values.__wrapped__[:, None], False)
        if metadata.spans_intercept and (state := self.spec.factor_contrasts.get(name)):
            level_count = len(state.levels)
            if level_count == 1:
                return Component(name, np.ones((1, 0 if is_reduced else 1)), True)
            coding = np.asarray(state.get_coding_matrix(is_reduced), float)
            basis = np.column_stack([np.ones((level_count, int(is_reduced))), coding])
            if basis.shape[1] == level_count == np.linalg.matrix_rank(basis):
                return Component(name, coding, True)
        types = import_optional("formulaic.parser.types")
        terms = [[types.Factor("1", eval_method="literal")]] * is_reduced + [[types.Factor(name)]]
        matrix = _encode_factors(_make_lookup_formula(terms), {name: values}, len(self.training_matrix))
        return Component(f"{name} ({is_reduced=})", matrix.to_numpy(float)[:, int(is_reduced) :], False)


def _get_label(expression: Expression) -> str:
    """Return a factor's name for errors: a column if it is one, possibly in C(), and otherwise a term."""
    match = re.fullmatch(r"(\w+)|C\((\w+)[,)].*", expression.source)
    column = match and expression.columns.get(match[1] or match[2])
    return f"column {column!r}" if column else f"term {expression.name!r}"


def _read_response(expression: Expression, rows: Frame) -> tuple[np.ndarray, tuple[Hashable, ...]]:
    result, label = expression.evaluate(rows), f"the response {expression.name!r}"
    if result.table.shape[1] != 1:
        raise ValueError(f"{label} must be one column; it has {result.table.shape[1]}")
    column = result.table.iloc[:, 0]
    if result.metadata.kind.value == "categorical":
        values = {expression.name: _prepare_training_values(result, label)}
        factor = import_optional("formulaic.parser.types").Factor(expression.name)
        spec = _encode_factors(_make_lookup_formula([[factor]]), values, len(rows)).model_spec
        levels = spec.factor_contrasts[factor].levels
    elif column.dtype.kind == "O" and not hasattr(column.iloc[0], "strftime"):
        levels = get_categories(_to_categorical(column, label))
    else:
        return read_numbers(column, label), (False, True) * (expression.is_column and column.dtype == bool)
    return encode_levels(column, levels, label).astype(float), tuple(levels)


def _to_categorical(column: Column, label: str) -> Column:
    if (missing := np.flatnonzero(column.isna())).size:
        raise ValueError(f"{label} has {missing.size} missing values, the first in row {missing[0]}")
    return column.astype("category")


def _prepare_training_values(result: Evaluation, label: str) -> FactorValues:
    """Decide whether a factor is categorical, and drop its unused levels."""
    column = result.table.iloc[:, 0]
    if result.metadata.kind.value == "categorical" or (
        not result.is_matrix and is_categorical_predictor(column, label)
    ):
        levels = get_categories(_to_categorical(column, label).cat.remove_unused_categories())
        return _prepare_values(result, label, levels)
    return _prepare_values(result, label, None)


def _prepare_values(result: Evaluation, label: str, levels: list[Hashable] | None) -> FactorValues:
    """Return a factor's values for formulaic to encode: categorical with `levels`, or else floats."""
    pandas, wrap = import_optional("pandas"), import_optional("formulaic").FactorValues
    if levels is not None:
        codes = encode_levels(_to_categorical(result.table.iloc[:, 0], label), levels, label)
        overrides = {} if result.metadata.encoder else {"kind": "categorical", "spans_intercept": True}
        return wrap(pandas.Series(pandas.Categorical.from_codes(codes, levels)), result.metadata, **overrides)
    columns = {key: read_numbers(column, label) for key, column in result.table.items()}
    return wrap(columns if result.is_matrix else columns.popitem()[1], result.metadata)


def _make_lookup_formula(terms: Iterable[Iterable[Factor]]) -> FormulaicObject:
    """Return a formula that looks up each factor's values by name, so that formulaic only encodes them."""
    types = import_optional("formulaic.parser.types")
    return import_optional("formulaic").SimpleFormula(
        [
            types.Term(
                factor if factor.eval_method.value == "literal" else types.Factor(factor.expr)
                for factor in factors
            )
            for factors in terms
        ]
    )


def _encode_factors(source: FormulaicObject, values: dict[str, FactorValues], row_count: int) -> Frame:
    errors, empty_frame = (
        import_optional("formulaic").errors,
        import_optional("pandas").DataFrame(index=range(row_count)),
    )
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", errors.DataMismatchWarning)
            return source.get_model_matrix(empty_frame, context=values, na_action="ignore")
    except (errors.FormulaicError, errors.DataMismatchWarning, ValueError) as error:
        raise ValueError(f"the factors {list(values)} cannot be encoded: {error}") from None


def _to_finite_array(matrix: Frame) -> np.ndarray:
    values = matrix.to_numpy(float)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(
            f"{matrix.columns[column]!r} is {values[row, column]} in row {row}; it must be finite"
        )
    return values
