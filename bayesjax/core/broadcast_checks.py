"""Detection of a density that sums n x n terms because an (n, 1) column broadcasts against a vector."""

import functools
from typing import NamedTuple

from jax.core import AbstractValue
from jax.extend import source_info_util

from bayesjax.core.model import Model, ModelSignature
from bayesjax.core.model_jaxpr import select_names, trace_model
from bayesjax.numerics.dataflow import Step, propagate_facts

_COLUMN, _ROW, _MATRIX = (True, False), (False, True), (True, True)
# Any other parameter of an equation names axes, so the equation is not elementwise.
_ELEMENTWISE_PARAMS = {"accuracy", "new_dtype", "out_dtype", "rounding_method", "sharding", "weak_type", "y"}


class _Fact(NamedTuple):
    """The dataflow fact of an array.

    Attributes:
        sources: The names of the inputs that it depends on.
        varying_axes: Whether it varies along each axis. None means along every axis longer than 1.
        has_inserted_axis: Whether it is a column because the code made it one, as ``x[:, None]`` does.
        error: If it holds every pair of a column and a vector, the message for summing over it.
    """

    sources: frozenset[str] = frozenset()
    varying_axes: tuple[bool, ...] | None = None
    has_inserted_axis: bool = False
    error: str | None = None


def check_broadcasting(model: Model) -> None:
    """Raise if the density sums over every pair of an (n, 1) column and a vector of length n.

    Deliberate pairs, as in kernels, insert an axis, pair an array with itself, or reduce otherwise.
    """
    _check_signature(model.signature)


@functools.lru_cache(maxsize=256)
def _check_signature(signature: ModelSignature) -> None:
    traced = trace_model(signature)
    inputs = [_Fact(frozenset([name])) for name in traced.input_names]
    propagate_facts(traced.jaxpr, inputs, lambda _: _Fact(), _apply_equation)


def _apply_equation(step: Step[_Fact]) -> _Fact:
    equation, name = step.equation, step.equation.primitive.name
    sources = frozenset().union(*(fact.sources for fact in step.operands))
    if len(equation.outvars) != 1 or not step.operands:
        return _Fact(sources)
    shape: tuple[int, ...] = getattr(equation.outvars[0].aval, "shape", ())
    facts = [_resolve_axes(fact, x.aval) for fact, x in zip(step.operands, equation.invars, strict=True)]
    first, first_axes = facts[0], facts[0].varying_axes or ()

    if name == "reduce_sum" and first.error and shape == () and select_names(sources, "params"):
        raise ValueError(first.error)
    if name == "broadcast_in_dim":
        varies = dict(zip(equation.params["broadcast_dimensions"], first_axes, strict=True))
        axes = tuple(varies.get(axis, False) for axis in range(len(shape)))
        return _Fact(sources, axes, first.has_inserted_axis or len(first_axes) == 1, first.error)
    if name == "reshape":
        return _Fact(sources, has_inserted_axis=True)
    if len(shape) != 2 or name == "cholesky" or not set(equation.params) <= _ELEMENTWISE_PARAMS:
        return _Fact(sources)

    columns, rows, matrices = (
        [f for f in facts if f.varying_axes == axes] for axes in (_COLUMN, _ROW, _MATRIX)
    )
    has_inserted_axis = any(column.has_inserted_axis for column in columns)
    if matrices:
        return _Fact(sources, error=matrices[0].error if all(matrix.error for matrix in matrices) else None)
    if not columns or not rows:
        return _Fact(sources, (bool(columns), bool(rows)), has_inserted_axis)
    if shape[0] != shape[1] or has_inserted_axis or columns[0].sources == rows[0].sources:
        return _Fact(sources)
    return _Fact(sources, error=_format_message(step, columns[0], rows[0], shape[0]))


def _resolve_axes(fact: _Fact, array_type: AbstractValue) -> _Fact:
    shape = getattr(array_type, "shape", ())
    if fact.varying_axes is not None and len(fact.varying_axes) == len(shape):
        return fact
    return fact._replace(varying_axes=tuple(length > 1 for length in shape))


def _format_message(step: Step[_Fact], column: _Fact, row: _Fact, length: int) -> str:
    column_name, row_name = (
        " and ".join(select_names(side.sources, "data") + select_names(side.sources, "params"))
        or "a constant"
        for side in (column, row)
    )
    return (
        f"a column of shape ({length}, 1), made from {column_name}, broadcasts against a vector of shape "
        f"({length},), made from {row_name}, so the density sums {length} x {length} terms, at "
        f"{source_info_util.summarize(step.equation.source_info)}. Flatten the column with ravel(); if every "
        "pair is intended, insert the axis in the function, as in column.ravel()[:, None]"
    )
