"""Evaluation of a function at many points in bounded memory."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from bayesjax.numerics import devices
from bayesjax.numerics.types import PyTree

# On a CPU a chunk should stay in cache; on an accelerator it should be as large as memory allows.
_CPU_CHUNK_ELEMENTS = 2**17
_ACCELERATOR_CHUNK_ELEMENTS = 2**26


def footprint(function: Callable[..., PyTree], *args: PyTree) -> int:
    """Return the size of the largest array that `function` computes from its first argument, an array."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return _find_max_dependent_size(jaxpr, {jaxpr.invars[0]})


def chunked_map(function: Callable[[PyTree], PyTree], points: PyTree, element_count: int) -> PyTree:
    """Compute ``vmap(function)(points)`` in chunks; `element_count` is the size of one call's largest array.

    Under a mesh with the axis `devices.AXIS`, the points are sharded over the devices.
    """
    point_count, shard_count = len(jax.tree.leaves(points)[0]), devices.get_shard_count()
    if shard_count > 1:
        map_shards = devices.map_over_devices(lambda shard: chunked_map(function, shard, element_count))
        results = map_shards(_pad_points(points, -point_count % shard_count))
        return jax.tree.map(lambda array: array[:point_count], results)
    chunk_count = math.ceil(point_count / chunk_size(element_count))
    if chunk_count <= 1:
        return jax.vmap(function)(points)
    size = math.ceil(point_count / chunk_count)
    # Padding, unlike the remainder of lax.map, does not compile the function twice.
    padded = _pad_points(points, chunk_count * size - point_count)
    chunks = jax.tree.map(lambda array: array.reshape(chunk_count, size, *array.shape[1:]), padded)
    results = jax.lax.map(jax.vmap(function), chunks)
    return jax.tree.map(
        lambda array: array.reshape(chunk_count * size, *array.shape[2:])[:point_count], results
    )


def count_chunked_calls(counts: jax.Array, element_count: int) -> jax.Array:
    """Return the calls that `chunked_map` made, given those that each point's own loop needed.

    A vectorised loop evaluates every point of a chunk until the last of them has finished.
    """
    chunk_count = math.ceil(len(counts) / chunk_size(element_count))
    size = math.ceil(len(counts) / chunk_count)
    chunks = _pad_points(counts, chunk_count * size - len(counts)).reshape(chunk_count, size)
    return size * jnp.sum(jnp.max(chunks, 1), dtype=float)


def chunk_size(element_count: int) -> int:
    """Return the maximum number of points in one chunk of `chunked_map`."""
    max_element_count = _CPU_CHUNK_ELEMENTS if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_ELEMENTS
    return 2 ** int(math.log2(max(max_element_count / element_count, 8)))


def _pad_points(points: PyTree, count: int) -> PyTree:
    if not count:
        return points
    return jax.tree.map(lambda x: jnp.pad(x, [(0, count)] + [(0, 0)] * (x.ndim - 1), mode="edge"), points)


def _find_max_dependent_size(jaxpr: Jaxpr, dependent: set[Var]) -> int:
    max_size = 1
    for equation in jaxpr.eqns:
        is_dependent = [
            not isinstance(variable, Literal) and variable in dependent for variable in equation.invars
        ]
        if not any(is_dependent):
            continue
        dependent.update(equation.outvars)
        max_size = max(max_size, *(getattr(variable.aval, "size", 1) for variable in equation.outvars), 1)
        for body in jaxprs_in_params(equation.params):
            aligned = is_dependent if len(is_dependent) == len(body.invars) else [True] * len(body.invars)
            sources = {
                variable for variable, is_source in zip(body.invars, aligned, strict=True) if is_source
            }
            max_size = max(max_size, _find_max_dependent_size(body, sources))
    return max_size
