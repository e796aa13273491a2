"""Digests that identify what a jaxpr computes, whichever Python function it was traced from."""

import dataclasses
import functools
import hashlib
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from jax.typing import ArrayLike

from bayesjax.numerics.dataflow import Atom
from bayesjax.numerics.variates import is_typed_key

_MAX_CLOSURE_DEPTH = 4
_nested_structures: weakref.WeakKeyDictionary[Jaxpr, Structure] = weakref.WeakKeyDictionary()


class Structure(NamedTuple):
    """The operations of a jaxpr, without the values of its top-level constants.

    Attributes:
        digest: Of everything that can be inspected. It is the same in every process.
        opaque: Keys for the Python callables in it: callbacks and derivative rules.
    """

    digest: str
    opaque: tuple[Hashable, ...]


def describe_structure(jaxpr: Jaxpr) -> Structure:
    """Return the structure of `jaxpr`. Constants of nested jaxprs are part of it."""
    indices = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    parts, opaque = [str([variable.aval for variable in indices])], list[Hashable]()

    def describe_operands(operands: Iterable[Atom]) -> str:
        return str([x.aval if isinstance(x, Literal) else indices[x] for x in operands])

    for equation in jaxpr.eqns:
        parts += [equation.primitive.name, describe_operands(equation.invars)]
        parts += [_describe_parameter(item, opaque) for item in equation.params.items() if item[0] != "name"]
        indices |= {variable: len(indices) + index for index, variable in enumerate(equation.outvars)}
    parts.append(describe_operands(jaxpr.outvars))
    return Structure(compute_digest(parts), tuple(opaque))


def list_literals(jaxpr: Jaxpr) -> list[Literal]:
    """Return the top-level literals, in order of use."""
    operands = [x for equation in jaxpr.eqns for x in equation.invars] + list(jaxpr.outvars)
    return [x for x in operands if isinstance(x, Literal)]


def iterate_nested_jaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """Yield the bodies of every call, loop and branch, at any depth."""
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield inner
            yield from iterate_nested_jaxprs(inner)


def compute_array_digest(value: ArrayLike) -> str:
    """Return a digest of an array's dtype, shape and entries."""
    if is_typed_key(value):
        with jax.core.eval_context():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()}"


def compute_digest(parts: Iterable[str]) -> str:
    """Return a digest of a sequence of strings."""
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _describe_parameter(value: object, opaque: list[Hashable]) -> str:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        if value not in _nested_structures:
            constants = [*getattr(value, "consts", ()), *(literal.val for literal in list_literals(jaxpr))]
            inner = describe_structure(jaxpr)
            digest = compute_digest([inner.digest, *map(compute_array_digest, constants)])
            _nested_structures[value] = inner._replace(digest=digest)
        opaque += _nested_structures[value].opaque
        return _nested_structures[value].digest
    if isinstance(value, tuple | list):
        return f"({','.join(_describe_parameter(item, opaque) for item in value)})"
    if isinstance(value, np.ndarray | jax.Array):
        return compute_array_digest(value)
    if hasattr(value, "debug_info"):
        # A derivative rule is a new closure on each trace, so its source location identifies it.
        opaque.append(value.debug_info.func_src_info)
    elif (callable(value) and not isinstance(value, type)) or " at 0x" in repr(value):
        opaque.append(_make_callable_key(value, _MAX_CLOSURE_DEPTH))
    else:
        return repr(value)
    return type(value).__name__


def _make_callable_key(value: object, depth: int) -> Hashable | type:
    """Return a key that is equal for two closures of the same code over equal values."""
    if isinstance(value, np.ndarray):
        return compute_array_digest(value)
    if isinstance(value, jax.core.Tracer | Jaxpr | ClosedJaxpr) or depth == 0:
        return type(value)
    parts: Iterable[object]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        parts = [value.__code__, *cells, *(value.__defaults__ or ())]
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.items()]
    elif isinstance(value, tuple | list):
        parts = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))]
    elif type(value).__module__.startswith("jax._") and not isinstance(value, jax.Array):
        # JAX creates its internal objects anew on each trace.
        return type(value)
    else:
        return value if isinstance(value, Hashable) else id(value)
    return tuple(_make_callable_key(part, depth - 1) for part in parts)
