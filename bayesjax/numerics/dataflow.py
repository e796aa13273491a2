"""Which inputs each variable of a jaxpr depends on, through calls, loops and branches."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax.core import AbstractValue
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

type Atom = Var | Literal
type Path = tuple[tuple[int, int], ...]

_CALL_PRIMITIVES = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"})


class Step[Fact](NamedTuple):
    """An equation and the dataflow facts of its operands.

    Attributes:
        path: The index of each enclosing equation with that of its nested jaxpr; last, this equation's.
    """

    path: Path
    equation: JaxprEqn
    operands: list[Fact]


def propagate_facts[Fact](
    jaxpr: Jaxpr,
    inputs: Sequence[Fact],
    describe_constant: Callable[[AbstractValue], Fact],
    transfer: Callable[[Step[Fact]], Fact],
    path: Path = (),
) -> list[Fact]:
    """Abstract interpretation: call `transfer` on every equation, and return the facts of the outputs.

    A call's outputs take the facts of its body. The body of a loop or branch is visited once, and its outputs
    take the fact that `transfer` gives for the whole equation.
    """
    facts = dict(zip(jaxpr.invars, inputs, strict=True))

    def get_fact(variable: Atom) -> Fact:
        if not isinstance(variable, Literal) and variable in facts:
            return facts[variable]
        return describe_constant(variable.aval)

    for index, equation in enumerate(jaxpr.eqns):
        operands = [get_fact(variable) for variable in equation.invars]
        outputs = [transfer(Step((*path, (index, 0)), equation, operands))] * len(equation.outvars)
        for body_index, body in iterate_bodies(equation):
            # In a call, a scan, a branch and a while loop's body, the inputs are the last operands.
            body_inputs = operands[len(operands) - len(body.invars) :]
            body_path = (*path, (index, body_index))
            results = propagate_facts(body, body_inputs, describe_constant, transfer, body_path)
            if equation.primitive.name in _CALL_PRIMITIVES:
                outputs = results
        facts.update(zip(equation.outvars, outputs, strict=True))
    return [get_fact(variable) for variable in jaxpr.outvars]


def iterate_bodies(equation: JaxprEqn) -> Iterator[tuple[int, Jaxpr]]:
    """Yield the nested jaxprs of a call, a scan, a branch or a while loop's body, with their indices."""
    if equation.primitive.name == "while":
        yield 0, equation.params["body_jaxpr"].jaxpr
    elif equation.primitive.name in _CALL_PRIMITIVES | {"scan", "cond"}:
        yield from enumerate(jaxprs_in_params(equation.params))
