"""Indices out of range, which JAX clamps or drops without an error.

The density is evaluated twice, with such indices redirected to the first entry and to the last. The two agree
unless an index is out of range and its value is used, so entries that the model masks are allowed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn
from jax.lax import GatherScatterMode

from bayesjax.core.model import Model, ModelSignature
from bayesjax.core.model_jaxpr import select_names, trace_model
from bayesjax.numerics.compilation import quick_jit
from bayesjax.numerics.control import is_tracing
from bayesjax.numerics.dataflow import Atom, Path, Step, iterate_bodies, propagate_facts
from bayesjax.numerics.offsets import make_distinct_offsets
from bayesjax.numerics.types import Boolean


class _IndexOperand(NamedTuple):
    """An operand that holds indices, and the length of the axis that each of its last entries addresses.

    Attributes:
        may_be_padded: Whether dropping large indices is an idiom, so that only codes without a 0 are invalid.
    """

    operand_index: int
    axis_lengths: tuple[int, ...]
    may_be_padded: bool = False


class _Site(NamedTuple):
    path: Path
    operand: _IndexOperand
    message: str


def has_index_out_of_range(model: Model) -> Boolean:
    """Whether the density uses an index out of range. Traceable; a no-op without indexing."""
    sites = _find_sites(model.signature)
    return _depends_on_redirection(model, sites) if sites else np.False_


def check_indices(model: Model) -> Boolean:
    """Like `has_index_out_of_range`, but outside a trace raise an error that names the array."""
    is_invalid = has_index_out_of_range(model)
    if not is_tracing() and is_invalid:
        sites = _find_sites(model.signature)
        site = next((site for site in sites if _depends_on_redirection(model, (site,))), sites[0])
        raise ValueError(site.message)
    return is_invalid


@functools.lru_cache(maxsize=256)
def _find_sites(signature: ModelSignature) -> tuple[_Site, ...]:
    """Return each use of indices that do not depend on the parameters."""
    traced, sites = trace_model(signature), []

    def record_sites(step: Step[frozenset[str]]) -> frozenset[str]:
        for operand in _find_index_operands(step.equation):
            if not select_names(step.operands[operand.operand_index], "params"):
                sites.append(_Site(step.path, operand, _format_message(step, operand)))
        return frozenset().union(*step.operands)

    inputs = [frozenset([name]) for name in traced.input_names]
    propagate_facts(traced.jaxpr, inputs, lambda _: frozenset[str](), record_sites)
    return tuple(sites)


def _find_index_operands(equation: JaxprEqn) -> list[_IndexOperand]:
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
    if name == "dynamic_slice":
        axes = [axis for axis, size in enumerate(params["slice_sizes"]) if size == 1 < shapes[0][axis]]
        return [_IndexOperand(1 + axis, (shapes[0][axis],)) for axis in axes]
    if name == "gather":
        axes = params["dimension_numbers"].start_index_map
        if all(params["slice_sizes"][axis] == 1 for axis in axes) and not _has_explicit_mode(equation):
            return [_IndexOperand(1, tuple(shapes[0][axis] for axis in axes))]
    if name == "scatter-add" and np.prod(shapes[1][:-1]) > 1 and params["mode"] != GatherScatterMode.CLIP:
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
        return [_IndexOperand(1, tuple(shapes[0][axis] for axis in axes), may_be_padded=True)]
    if name == "jit" and params["name"] == _get_one_hot_name() and np.prod(shapes[0]) > 1:
        class_count = int(np.prod(getattr(equation.outvars[0].aval, "shape", ())) // np.prod(shapes[0]))
        return [_IndexOperand(0, (class_count,), may_be_padded=True)]
    return []


@functools.cache
def _get_one_hot_name() -> str | None:
    """Return the name that a call of `jax.nn.one_hot` has in a jaxpr."""
    jaxpr = jax.make_jaxpr(lambda codes: jax.nn.one_hot(codes, 2))(np.zeros(2, np.int32)).jaxpr
    return jaxpr.eqns[-1].params.get("name")


def _has_explicit_mode(gather: JaxprEqn) -> bool:
    """Whether the caller of `gather` requested clipping or a fill value."""
    params = gather.params
    if params["mode"] == GatherScatterMode.CLIP:
        # vmap turns a scalar index into a clipping gather that collapses no axis.
        return bool(params["dimension_numbers"].collapsed_slice_dims)
    fill_value = params["fill_value"]
    # The default is NaN, or the smallest integer.
    return fill_value is not None and (fill_value > -(2**31) or fill_value == -np.inf)


def _format_message(step: Step[frozenset[str]], operand: _IndexOperand) -> str:
    index_names = (
        " or ".join(select_names(step.operands[operand.operand_index], "data")) or "a constant of the model"
    )
    is_read = step.equation.primitive.name in ("gather", "dynamic_slice")
    target = " and ".join(select_names(step.operands[0], "params")) if is_read else ""
    return (
        f"{index_names} has an index out of range for an axis of length "
        f"{' or '.join(map(str, operand.axis_lengths))}{target and f', in an array made from {target}'}, at "
        f"{source_info_util.summarize(step.equation.source_info)}. Indices start at 0: subtract 1 from codes "
        "that start at 1, or enlarge the array"
    )


@functools.partial(quick_jit, static_argnums=1)
def _depends_on_redirection(model: Model, sites: tuple[_Site, ...]) -> Array:
    traced = trace_model(model.signature)
    params = model.constrain(jnp.asarray(make_distinct_offsets(model.dim) / 2))
    first, last = (
        jnp.stack(
            jax.core.eval_jaxpr(
                _redirect_indices(traced.jaxpr, sites, (), to_last),
                traced.constants,
                *jax.tree.leaves((params, model)),
            )
        )
        for to_last in (False, True)
    )
    return ~jnp.allclose(first, last, rtol=16 * jnp.finfo(first.dtype).eps, atol=0, equal_nan=True)


def _redirect_indices(jaxpr: Jaxpr, sites: tuple[_Site, ...], path: Path, to_last: bool) -> Jaxpr:
    """Return `jaxpr`, which is at `path`, with the indices of `sites` mapped into range."""
    sites = tuple(site for site in sites if len(site.path) > len(path) and site.path[: len(path)] == path)
    equation_indices, equations = {site.path[len(path)][0] for site in sites}, []
    for index, equation in enumerate(jaxpr.eqns):
        if index not in equation_indices:
            equations.append(equation)
            continue
        operands = list(equation.invars)
        for operand in (site.operand for site in sites if site.path == (*path, (index, 0))):
            inserted, operands[operand.operand_index] = _build_redirection(
                operands[operand.operand_index], operand, to_last
            )
            equations += inserted
        bodies = {
            body: _redirect_indices(body, sites, (*path, (index, body_index)), to_last)
            for body_index, body in iterate_bodies(equation)
        }
        params = {name: _replace_bodies(value, bodies) for name, value in equation.params.items()}
        equations.append(equation.replace(invars=operands, params=params))
    return jaxpr.replace(eqns=equations) if sites else jaxpr


def _replace_bodies(value: object, bodies: dict[Jaxpr, Jaxpr]) -> object:
    if type(value) is tuple:
        return tuple(_replace_bodies(item, bodies) for item in value)
    if isinstance(value, Jaxpr):
        return bodies.get(value, value)
    return value


def _build_redirection(variable: Atom, operand: _IndexOperand, to_last: bool) -> tuple[list[JaxprEqn], Atom]:
    """Return equations that map the indices in `variable` into range, and their output variable."""

    def redirect(indices: Array) -> Array:
        lengths = jnp.stack(operand.axis_lengths).squeeze().astype(indices.dtype)
        is_outside = indices >= lengths
        is_outside = is_outside & (indices.min() > 0) if operand.may_be_padded else is_outside | (indices < 0)
        return jnp.where(is_outside, (lengths - 1) * to_last, indices)

    body = jax.make_jaxpr(redirect)(variable.aval).jaxpr
    equations = [
        equation.replace(invars=[variable if x is body.invars[0] else x for x in equation.invars])
        for equation in body.eqns
    ]
    return equations, body.outvars[0]
