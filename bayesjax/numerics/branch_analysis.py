"""Taint analysis of a jaxpr: which inputs decide a branch together with the first input."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from bayesjax.numerics.dataflow import Atom

# The indices of the inputs on which a variable depends.
type Taint = frozenset[int]

_UNTAINTED: Taint = frozenset()
# Marks the direct result of `abs`, so that ``x / abs(x)`` is recognised as a sign.
_ABSOLUTE_VALUE: Taint = frozenset({-1})
_DISCONTINUOUS_PRIMITIVES = frozenset({"floor", "ceil", "round", "sign", "rem", "atan2"})
_CUSTOM_DERIVATIVE_PREFIXES = ("custom_jvp", "custom_vjp")
_CALL_PRIMITIVES = frozenset({"jit", "pjit", "closed_call", "remat2", "checkpoint", "cond", "scan"})


def find_branching_inputs(jaxpr: Jaxpr, input_indices: Sequence[int]) -> list[int]:
    """Return those of `input_indices` that reach a discontinuous operation together with input 0.

    A function with a custom derivative is taken to be continuous.
    """
    tracked = {0, *input_indices}
    taints = [frozenset({index} & tracked) for index in range(len(jaxpr.invars))]
    branching_inputs: set[int] = set()
    _propagate_taints(jaxpr, taints, branching_inputs)
    return [index for index in input_indices if index in branching_inputs]


def _propagate_taints(jaxpr: Jaxpr, input_taints: Sequence[Taint], branching_inputs: set[int]) -> list[Taint]:
    """Return the outputs' taints, and add that of each discontinuous operation to `branching_inputs`."""
    taints: dict[Atom, Taint] = dict(zip(jaxpr.invars, input_taints, strict=True))

    def get_taint(variable: Atom) -> Taint:
        return _UNTAINTED if isinstance(variable, Literal) else taints.get(variable, _UNTAINTED)

    for equation in jaxpr.eqns:
        operands = [get_taint(variable) for variable in equation.invars]
        if any(operands):
            taints.update(
                zip(equation.outvars, _apply_equation(equation, operands, branching_inputs), strict=True)
            )
    return [get_taint(variable) for variable in jaxpr.outvars]


def _apply_equation(equation: JaxprEqn, operands: list[Taint], branching_inputs: set[int]) -> list[Taint]:
    name, output_count = equation.primitive.name, len(equation.outvars)
    combined = _UNTAINTED.union(*operands) - _ABSOLUTE_VALUE
    if name == "stop_gradient":
        return [combined & {0}] * output_count
    if name == "abs":
        return [combined | _ABSOLUTE_VALUE]
    bodies = list(jaxprs_in_params(equation.params))
    if name in _CALL_PRIMITIVES:
        results = [_apply_call(name, body, operands, branching_inputs) for body in bodies]
        return [_UNTAINTED.union(*alternatives) for alternatives in zip(*results, strict=True)]
    if not name.startswith(_CUSTOM_DERIVATIVE_PREFIXES):
        for body in bodies:
            _propagate_taints(body, [combined] * len(body.invars), branching_inputs)
    if 0 in combined and _is_discontinuous(equation, operands):
        branching_inputs.update(combined)
    return [combined] * output_count


def _apply_call(name: str, body: Jaxpr, operands: list[Taint], branching_inputs: set[int]) -> list[Taint]:
    if name == "cond":
        return [operands[0] | taint for taint in _propagate_taints(body, operands[1:], branching_inputs)]
    while True:
        results = _propagate_taints(body, operands, branching_inputs)
        if name != "scan":
            return results
        # The parameters that locate the carry differ between JAX versions, so it is matched by shape.
        shapes = [getattr(variable.aval, "shape", None) for variable in body.outvars]
        updated = [
            taint.union(*(result for result, shape in zip(results, shapes, strict=True) if shape == expected))
            for taint, expected in zip(
                operands, (getattr(v.aval, "shape", ()) for v in body.invars), strict=True
            )
        ]
        if updated == operands:
            return results
        operands = updated


def _is_discontinuous(equation: JaxprEqn, operands: list[Taint]) -> bool:
    name = equation.primitive.name
    if name == "div":
        return operands[1] >= _ABSOLUTE_VALUE
    if name in _DISCONTINUOUS_PRIMITIVES or (name == "sort" and len(operands) > 1):
        return True
    if name in ("eq", "ne"):
        # Tests for NaN and infinity occur in most densities, and only propagate a value that is not finite.
        first, second = equation.invars
        if first is second or any(isinstance(v, Literal) and np.isinf(v.val).all() for v in (first, second)):
            return False
    has_float_operand = any(
        _is_float(v) and taint for v, taint in zip(equation.invars, operands, strict=True)
    )
    return has_float_operand and not all(map(_is_float, equation.outvars))


def _is_float(variable: Atom) -> bool:
    return jnp.issubdtype(getattr(variable.aval, "dtype", bool), jnp.inexact)
