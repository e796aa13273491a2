"""Evaluate a factor on new rows, so that the value of a row does not depend on the other new rows."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from bayesjax.core.extras import import_optional
from bayesjax.formula.columns import check_columns, match_dtype
from bayesjax.formula.expressions import Evaluation, Expression, are_tables_close, is_table_finite
from bayesjax.formula.types import Frame


class RowEvaluator:
    """Extends an expression from its training rows to new ones.

    Summaries such as ``x.mean()`` keep their training values. An opaque function of them, such as a user's
    z-score, is extended if its values on different sets of rows are related by an affine map. Both cases are
    verified on subsets of the training rows and on their union with the new rows.
    """

    def __init__(self, expression: Expression, rows: Frame, expected: Frame) -> None:
        """`expected` is the table that `expression` gave on `rows`."""
        self.expression, self.rows, self.expected = expression, rows, expected

    def evaluate(self, frame: Frame) -> Evaluation:
        """Return the value on `frame`, which has a default index."""
        if self.expression.is_column:
            return self.expression.evaluate(self._read_rows(frame, self.expression))
        for expression in self._rowwise_expressions:
            rows = self._read_rows(frame, expression)
            result, joint = expression.evaluate(rows), self._evaluate_with_training(expression, rows)
            # The caller reports a value that is not finite.
            if not is_table_finite(result.table):
                return result
            if (
                joint
                and are_tables_close(self.expected, joint.table[: len(self.rows)])
                and are_tables_close(result.table, joint.table[len(self.rows) :], joint.table)
            ):
                return result
        if self._is_affine and (extended := self._extend_affinely(self._read_rows(frame, self.expression))):
            return extended
        raise ValueError(
            f"term {self.expression.name!r} depends on the other rows of its frame, or on values outside it, "
            "so it is undefined for new rows. Use center(), scale() or poly(), which keep their training "
            "statistics, or compute the term as a column of both frames"
        )

    @functools.cached_property
    def _rowwise_expressions(self) -> list[Expression]:
        """The forms of the expression that give each training row its value in any subset."""
        with_constants, candidates = self.expression.freeze_aggregates(self.rows), [self.expression]
        if with_constants.source != self.expression.source and (
            result := _try_evaluate(with_constants, self.rows)
        ):
            candidates.insert(0, dataclasses.replace(with_constants, state=result.state))
        values = self.expected.iloc[:, 0]
        ranks = values.to_numpy() if values.dtype.kind in "biuf" else values.factorize()[0]
        subsets = [
            *np.array([[ranks.argmin()], [ranks.argmax()]]),
            *self._sample_subsets(len(self.rows) // 2),
        ]
        return [
            expression
            for expression in candidates
            if all(
                actual is not None and are_tables_close(expected, actual, self.expected)
                for expected, actual in self._evaluate_subsets(expression, subsets)
            )
        ]

    @functools.cached_property
    def _is_affine(self) -> bool:
        # Any two vectors with the same two classes are affinely related, so a threshold would pass.
        if self.expected.nunique().min() < min(3, len(self.rows.drop_duplicates())):
            return False
        subsets = self._sample_subsets(4, 8, 16, len(self.rows) // 2)
        return all(
            expected.nunique().min() == 1
            or (actual is not None and _apply_affine_fit(actual, expected) is not None)
            for expected, actual in self._evaluate_subsets(self.expression, subsets)
        )

    def _extend_affinely(self, rows: Frame) -> Evaluation | None:
        """Return the values of `rows` on the training scale, or None if they depend on the other rows."""
        if not (result := self._evaluate_on_training_scale(rows, slice(None))):
            return None
        values, (half,) = result.table.iloc[:, 0].to_numpy(), self._sample_subsets(len(self.rows) // 2 + 1)
        for index in {values.argmin(), values.argmax()}:
            single = self._evaluate_on_training_scale(rows.iloc[[index]], half)
            if not single or not are_tables_close(result.table.iloc[[index]], single.table, self.expected):
                return None
        return result

    def _evaluate_on_training_scale(
        self, rows: Frame, training_indices: slice | np.ndarray
    ) -> Evaluation | None:
        expected = self.expected.iloc[training_indices]
        joint = self._evaluate_with_training(self.expression, rows, training_indices)
        if not joint or (table := _apply_affine_fit(joint.table, expected)) is None:
            return None
        return joint._replace(table=table[len(expected) :].reset_index(drop=True))

    def _sample_subsets(self, *sizes: int) -> list[np.ndarray]:
        generator = np.random.default_rng(0)
        return [generator.permutation(len(self.rows))[: max(size, 1)] for size in sizes]

    def _evaluate_subsets(
        self, expression: Expression, subsets: list[np.ndarray]
    ) -> Iterator[tuple[Frame, Frame | None]]:
        """Yield the training values of each subset, and its values when evaluated separately, or None."""
        for indices in subsets:
            result = _try_evaluate(expression, self.rows.iloc[indices].reset_index(drop=True))
            yield self.expected.iloc[indices], result and result.table

    def _evaluate_with_training(
        self, expression: Expression, rows: Frame, training_indices: slice | np.ndarray = slice(None)
    ) -> Evaluation | None:
        training_rows = self.rows[rows.columns].iloc[training_indices]
        joint_rows = import_optional("pandas").concat([training_rows, rows], ignore_index=True)
        return _try_evaluate(expression, joint_rows)

    def _read_rows(self, frame: Frame, expression: Expression) -> Frame:
        names = list(expression.columns.values())
        check_columns(frame, names)
        columns = {name: match_dtype(frame[name], self.rows[name]) for name in names}
        return import_optional("pandas").DataFrame(columns, frame.index)


def _try_evaluate(expression: Expression, rows: Frame) -> Evaluation | None:
    try:
        return expression.evaluate(rows)
    except ValueError:
        return None


def _apply_affine_fit(table: Frame, expected: Frame) -> Frame | None:
    """Map each column so that its first rows equal `expected`; None if no affine map does."""
    dtypes = (*table.dtypes, *expected.dtypes)
    if table.shape[1] != expected.shape[1] or any(dtype.kind not in "biuf" for dtype in dtypes):
        return None
    values, target = table.to_numpy(float), expected.to_numpy(float)
    with np.errstate(all="ignore"):
        centered = values - values[: len(target)].mean(0)
        leading = centered[: len(target)]
        slopes = np.sum(leading * (target - target.mean(0)), 0) / np.sum(leading**2, 0)
        mapped = import_optional("pandas").DataFrame(
            target.mean(0) + slopes * centered, columns=table.columns
        )
    return mapped if are_tables_close(expected, mapped[: len(target)]) else None
