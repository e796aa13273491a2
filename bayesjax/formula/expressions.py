"""The Python expression of one factor, such as ``log(x)``, bound to columns and context values."""

import ast
import builtins
import copy
import dataclasses
import pickle
import types
import unicodedata
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
lazy import cloudpickle

from bayesjax.core.extras import import_optional
from bayesjax.core.labeled_inputs import align_arguments, is_labeled, to_pandas_frame
from bayesjax.formula.columns import check_columns, read_frame
from bayesjax.formula.syntax import parse_expression
from bayesjax.formula.types import Context, Factor, FormulaicObject, Frame, TransformState, UserValue

_RTOL = 1e-9
_LOOKUP_METHODS = ("map", "isin", "replace")


class Evaluation(NamedTuple):
    """The value of an expression.

    Attributes:
        table: A frame with one column for each output.
        is_matrix: Whether the outputs are named by subscript, as in ``poly(x, 2)[1]``.
        metadata: formulaic's description of the value, which holds the encoder of ``C()``.
        state: What stateful transforms such as ``scale`` have stored.
    """

    table: Frame
    is_matrix: bool
    metadata: FormulaicObject
    state: TransformState


class _Constants(dict[str, UserValue]):
    """Context values, which may be lambdas or modules that `pickle` rejects."""

    def __reduce__(self) -> tuple[Callable[[bytes], _Constants], tuple[bytes]]:
        needs_code = any(callable(value) or isinstance(value, types.ModuleType) for value in self.values())
        return _load_constants, ((cloudpickle if needs_code else pickle).dumps(dict(self)),)


def _load_constants(serialized: bytes) -> _Constants:
    return _Constants(pickle.loads(serialized))


@dataclasses.dataclass(frozen=True)
class Expression:
    """Code whose free variables are resolved.

    Attributes:
        name: The factor as the formula spells it.
        source: The code, with an identifier for each column.
        columns: The column name of each such identifier.
        constants: The values of the other identifiers.
        state: The state of stateful transforms; empty until they have been fitted.
    """

    name: str
    source: str
    columns: dict[str, str]
    constants: _Constants
    state: TransformState = dataclasses.field(default_factory=dict)

    @property
    def is_column(self) -> bool:
        """Whether the expression is one column, unchanged."""
        return self.source in self.columns

    def evaluate(self, rows: Frame) -> Evaluation:
        """Evaluate on a frame that has a default index. Integer arithmetic does not overflow."""
        integer_columns = [name for name in self.columns.values() if rows[name].dtype.kind == "i"]
        if self.is_column or not integer_columns:
            return self._evaluate_without_casting(rows)

        # Integers stay integers where possible, since they name levels and index arrays. Floats detect an
        # overflow, and Python's unbounded integers are used if the two differ.
        def evaluate_as(dtype: type) -> Evaluation | None:
            try:
                return self._evaluate_without_casting(rows.astype(dict.fromkeys(integer_columns, dtype)))
            except ValueError:
                return None

        float_result = evaluate_as(float)
        if float_result is None:
            return self._evaluate_without_casting(rows)
        integer_result = evaluate_as(np.int64)
        if integer_result and are_tables_close(integer_result.table, float_result.table):
            return integer_result
        return (evaluate_as(object) if is_table_finite(float_result.table) else None) or float_result

    def freeze_aggregates(self, rows: Frame) -> Expression:
        """Replace each summary of the rows, such as ``x.mean()``, by its value on `rows`."""
        freezer = _AggregateFreezer(self, rows)
        tree = freezer.visit(ast.parse(self.source, mode="eval").body)
        identifiers = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        columns = {key: name for key, name in self.columns.items() if key in identifiers}
        return Expression(self.name, ast.unparse(tree), columns, freezer.constants)

    def run_source(self, source: str, rows: Frame, state: TransformState) -> UserValue:
        """Return the unconverted value of `source`, a part of this expression."""
        variables = {key: rows[name] for key, name in self.columns.items()}
        if source in variables:
            return variables[source]
        namespace = import_optional("formulaic.transforms").TRANSFORMS | self.constants | variables
        stateful_eval = import_optional("formulaic.utils.stateful_transforms").stateful_eval
        try:
            with np.errstate(all="ignore"):
                return stateful_eval(source, namespace, None, state, None)
        except Exception as error:  # The formula can call any function.
            if isinstance(error, NameError):
                raise ValueError(
                    f"term {self.name!r} uses the unknown name {error.name!r}. Use a function of np, as in "
                    "np.sqrt(x), C() for a factor, or pass the name in context"
                ) from None
            dtypes = {name: str(rows[name].dtype) for name in self.columns.values()}
            raise ValueError(
                f"term {self.name!r} cannot be evaluated on the columns {dtypes}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def _evaluate_without_casting(self, rows: Frame) -> Evaluation:
        state = copy.deepcopy(self.state)
        value = import_optional("formulaic").FactorValues(self.run_source(self.source, rows, state))
        metadata, value = value.__formulaic_metadata__, value.__wrapped__
        if self.is_column:
            return Evaluation(value.to_frame(), False, metadata, state)
        if isinstance(value, np.ndarray) and value.ndim == 2:
            value = dict(zip(metadata.column_names or range(value.shape[1]), value.T, strict=True))
        is_matrix = hasattr(value, "keys") and np.ndim(value) != 1
        outputs = {}
        for key, output in value.items() if is_matrix else [(self.name, value)]:
            if np.shape(output) not in ((), (len(rows),)):
                raise ValueError(
                    f"term {self.name!r} has shape {np.shape(output)}, but the frame has {len(rows)} rows"
                )
            outputs[key] = getattr(output, "array", output) if np.ndim(output) else [output] * len(rows)
        return Evaluation(to_pandas_frame(outputs), is_matrix, metadata, state)


def are_tables_close(first: Frame, second: Frame, reference: Frame | None = None) -> bool:
    """Whether two frames are equal up to rounding, relative to the columns of `reference` or of `first`."""
    if first.shape != second.shape:
        return False
    if not all(dtype.kind in "biuf" for dtype in (*first.dtypes, *second.dtypes)):
        return np.array_equal(first.to_numpy(object), second.to_numpy(object))
    first, second = first.to_numpy(float), second.to_numpy(float)
    magnitudes = np.abs(first if reference is None else reference.to_numpy(float)).max(0)
    with np.errstate(invalid="ignore"):
        return bool((np.abs(first - second) <= _RTOL * magnitudes).all())


def is_table_finite(table: Frame) -> bool:
    """Whether a frame has no missing or infinite value."""
    return not (table.isna().any(axis=None) or table.isin([np.inf, -np.inf]).any(axis=None))


def bind_expression(factor: Factor, frame: Frame, context: Context) -> Expression:
    """Resolve the names in `factor`. Context vectors of a value per row are added to `frame`."""
    resolver = _NameResolver(frame, context)
    if factor.eval_method.value == "lookup":
        tree = resolver.resolve_column(factor.expr)
    else:
        tree = resolver.resolve_tree(parse_expression(factor.expr))
    check_columns(frame, resolver.columns.values())
    expression = Expression(factor.expr, ast.unparse(tree), resolver.columns, resolver.constants)
    if not any(isinstance(node, ast.BinOp) for node in ast.walk(tree)):
        return expression
    tree = _BooleanArithmetic(expression, frame.reset_index(drop=True)).visit(tree)
    return dataclasses.replace(expression, source=ast.unparse(tree))


class _NameResolver(ast.NodeTransformer):
    """Replaces each reference to a column by a plain identifier, and collects the context values in use."""

    def __init__(self, frame: Frame, context: Context) -> None:
        self.frame, self.context = frame, context
        self.columns: dict[str, str] = {}
        self.constants = _Constants()
        self.local_names: set[str] = set()
        self.constant_nodes: set[ast.AST] = set()

    def resolve_tree(self, tree: ast.expr) -> ast.expr:
        for node in ast.walk(tree):
            match node:
                case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
                    self.local_names.add(name)
                case ast.Subscript(slice=ast.Constant(value=str())):
                    pass  # A column of a frame in the context has one value per row.
                # A lookup table or a list of levels has as many entries as rows only by coincidence.
                case ast.Subscript(value=table) | ast.keyword(arg="levels" | "bins" | "knots", value=table):
                    self.constant_nodes.add(table)
                case ast.Call(func=ast.Attribute(attr=method), args=arguments) if method in _LOOKUP_METHODS:
                    self.constant_nodes.update(arguments)
        return self.visit(tree)

    def resolve_column(self, name: str) -> ast.expr:
        if name not in self.frame and name in self.context:
            return self._resolve_context(name, may_be_column=True)
        identifiers = {column: key for key, column in self.columns.items()}
        identifier = identifiers.get(name, f"_column_{len(self.columns)}")
        self.columns[identifier] = name
        return ast.Name(identifier)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                return self.resolve_column(_find_name(name, self.frame) or name)
            # A column named exp or scale does not shadow the function.
            case ast.Call(func=ast.Name(id=name)):
                if key := _find_name(name, self.context):
                    self.constants[name] = self.context[key]
                node.args = [self.visit(argument) for argument in node.args]
                node.keywords = [self.visit(keyword) for keyword in node.keywords]
                return node
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        # R's column names contain dots.
        name = ast.unparse(node)
        if name in self.frame and name.partition(".")[0] not in self.frame:
            return self.resolve_column(name)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self.local_names:
            return node
        if name := _find_name(node.id, self.frame):
            return self.resolve_column(name)
        if name := _find_name(node.id, self.context):
            return self._resolve_context(name, may_be_column=node not in self.constant_nodes)
        is_global = node.id in import_optional("formulaic.transforms").TRANSFORMS or hasattr(
            builtins, node.id
        )
        return node if is_global else self.resolve_column(node.id)

    def _resolve_context(self, name: str, may_be_column: bool) -> ast.expr:
        value = self.context[name]
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", None)
        if may_be_column and isinstance(shape, tuple) and shape[:1] == (len(self.frame),):
            _, value = align_arguments({"frame": self.frame, f"context[{name!r}]": value})
            if len(shape) == 1:
                self.frame[name] = read_frame({name: value})[name].array
                return self.resolve_column(name)
            if is_labeled(value):
                value = to_pandas_frame(value).reset_index(drop=True)
        identifier = f"_constant_{len(self.constants)}"
        is_container = isinstance(value, list | dict | np.ndarray) or is_labeled(value)
        self.constants[identifier] = copy.deepcopy(value) if is_container else value
        return ast.Name(identifier)


def _find_name(identifier: str, names: Collection[str]) -> str | None:
    """Find the name that Python's parser normalises to `identifier`, as it does a micro sign to mu."""
    if identifier in names:
        return identifier
    return next((name for name in names if unicodedata.normalize("NFKC", str(name)) == identifier), None)


class _BooleanArithmetic(ast.NodeTransformer):
    """Makes booleans add as 0 and 1, where NumPy computes a logical or, and rejects ``^`` on numbers."""

    def __init__(self, expression: Expression, rows: Frame) -> None:
        self.expression, self.rows = expression, rows

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Add | ast.Sub | ast.BitXor):
            return node
        are_boolean = self._is_boolean(node.right) and self._is_boolean(node.left)
        if isinstance(node.op, ast.BitXor) and not are_boolean:
            raise ValueError(f"'^' in term {self.expression.name!r} is exclusive or; for a power, write **")
        if are_boolean and not isinstance(node.op, ast.BitXor):
            node.left = ast.BinOp(node.left, ast.Mult(), ast.Constant(1))
        return node

    def _is_boolean(self, node: ast.expr) -> bool:
        try:
            return np.asarray(self.expression.run_source(ast.unparse(node), self.rows, {})).dtype == bool
        except ValueError:
            return False


class _AggregateFreezer(ast.NodeTransformer):
    """Replaces each outermost subexpression that reads columns but has no row axis by a constant."""

    def __init__(self, expression: Expression, rows: Frame) -> None:
        self.expression, self.rows, self.constants = expression, rows, _Constants(expression.constants)

    def visit(self, node: ast.AST) -> ast.AST:
        reads_columns = any(getattr(child, "id", None) in self.expression.columns for child in ast.walk(node))
        if not isinstance(node, ast.Call | ast.Attribute | ast.Subscript) or not reads_columns:
            return self.generic_visit(node)
        match node:
            # A statistic of each row's group is a lookup in an aggregate.
            case ast.Call(func=ast.Attribute(value=ast.Call(args=[groups]) as grouped, attr="transform")):
                aggregate = ast.Call(ast.Attribute(grouped, "agg"), node.args, node.keywords)
                lookup = f"({ast.unparse(groups)}).astype(object).map({ast.unparse(aggregate)})"
                return self.generic_visit(parse_expression(lookup))
        try:
            value = self.expression.run_source(ast.unparse(node), self.rows, {})
        except ValueError:
            return self.generic_visit(node)
        pandas = import_optional("pandas")
        is_array = isinstance(value, np.ndarray | pandas.Series | pandas.Index)
        is_aggregate = len(self.rows) not in value.shape if is_array else pandas.api.types.is_scalar(value)
        if not is_aggregate:
            return self.generic_visit(node)
        identifier = f"_constant_{len(self.constants)}"
        self.constants[identifier] = value
        return ast.Name(identifier)
