"""Parse a formula, and resolve the operators whose formula and arithmetic meanings differ."""

import ast
import itertools
import re
from collections.abc import Iterable

from bayesjax.core.extras import import_optional
from bayesjax.formula.types import Factor, FormulaicObject

_FORM = "formula must have the form 'response ~ terms'"
_ARITHMETIC_OPERATORS = (ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.FloorDiv)


def parse_formula(formula: str, column_names: Iterable[str]) -> tuple[Factor, FormulaicObject]:
    """Return formulaic's factor for the response and its terms for the right side."""
    formulaic = import_optional("formulaic")
    try:
        tokens = list(import_optional("formulaic.parser.algos.tokenize").tokenize(formula))
        _check_operators(formula, tokens)
        parsed = formulaic.Formula(
            _wrap_arithmetic_response(formula, tokens),
            _context={"__formulaic_variables_available__": list(column_names)},
        )
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(f"formula {formula!r} cannot be parsed: {str(error).splitlines()[0]}") from None
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    is_simple = all(isinstance(side, formulaic.SimpleFormula) and len(side) for side in sides)
    if not is_simple or len(parsed.lhs) > 1:
        raise ValueError(f"{_FORM}, with one response and no random effects; got {formula!r}")
    return parsed.lhs[0].factors[0], parsed.rhs


def parse_expression(source: str) -> ast.expr:
    """Parse Python code in which a column name may be quoted in backticks."""
    return ast.parse(re.sub(r"`([^`]*)`", lambda match: f"Q({match[1]!r})", source.strip()), mode="eval").body


def _check_operators(formula: str, tokens: list[FormulaicObject]) -> None:
    for operand, operator in itertools.pairwise(tokens):
        if operator.kind.value != "operator":
            continue
        # formulaic expands x ** 2 as x + x:x, which equals x.
        is_right_side = "~" in formula[: operand.source_start]
        is_variable = operand.kind.value in ("name", "python") and operand.token != "."
        if operator.token in ("**", "^") and is_right_side and is_variable:
            raise ValueError(
                f"{operator.token!r} in formula {formula!r} expands interactions, so it leaves "
                f"{operand.token} unchanged; for a power, write I({operand.token} ** 2)"
            )
        if "|" in operator.token:
            raise ValueError(f"{_FORM}, with no random effects; got {formula!r}")


def _wrap_arithmetic_response(formula: str, tokens: list[FormulaicObject]) -> str:
    """Put an arithmetic left side in I(), since formulaic reads ``a - b`` as a without the term b."""
    tilde = next((token for token in tokens if token.kind.value == "operator" and "~" in token.token), None)
    if tilde is None or tokens.index(tilde) <= 1:
        return formula
    split_index = formula.index("~", tilde.source_start)
    response = formula[:split_index].strip()
    try:
        node = parse_expression(response)
    except SyntaxError:
        node = None
    if node is None or (isinstance(node, ast.BinOp) and not isinstance(node.op, _ARITHMETIC_OPERATORS)):
        raise ValueError(
            f"{_FORM}, with one response; got {formula!r}. Write a sum as I(a + b), a power as I(a ** 2), "
            "and a name with spaces in backticks"
        )
    return f"I({response}) {formula[split_index:]}"
