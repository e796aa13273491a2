"""The derivative of log Z: the posterior mean of the derivative of the log joint density.

The identity omits a boundary term for a value that moves a discontinuity, so that derivative is NaN.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from bayesjax.core.model import Model
from bayesjax.estimators.discontinuities import find_moving_values
from bayesjax.numerics.branch_analysis import find_branching_inputs
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.derivatives import invalidate_tangent, keep_derivative
from bayesjax.numerics.types import PyTree
from bayesjax.numerics.weights import log_sum_exp


@jax.jit
def compute_gradient_term(model: Model, points: Array, log_weights: Array) -> Array:
    """Zero, with the derivatives of log Z in the leaves of `model`, from weighted posterior `points`."""
    log_weights = jnp.where(log_weights < jnp.inf, log_weights, -jnp.inf)
    # A point of zero weight may have a NaN derivative, which a weight of zero would not remove.
    points = jnp.where(log_weights[:, None] > -jnp.inf, points, points[jnp.argmax(log_weights)])
    # With the checkpoint and no use of the values, a gradient is one pass, a chunk at a time.
    values = chunked_map(jax.checkpoint(model.log_density), points, model.footprint)
    term = keep_derivative(log_sum_exp(log_weights + keep_derivative(values)))
    leaves, structure = jax.tree.flatten(model)
    # The product makes the mixed second derivatives NaN as well.
    return term + (1 + term) * _compute_boundary_term(structure, leaves, points, log_weights)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_boundary_term(
    structure: PyTree, leaves: list[Array], points: Array, log_weights: Array
) -> Array:
    """Zero, with a NaN derivative in the elements of a model's `leaves` that move a discontinuity."""
    # Depending on every leaf makes this batched whenever its tangent is.
    floats = [leaf for leaf in (*leaves, points, log_weights) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return jnp.where(False, sum(map(jnp.sum, floats)), 0).astype(log_weights.dtype)


@functools.partial(_compute_boundary_term.defjvp, symbolic_zeros=True)
def _differentiate_boundary_term(
    structure: PyTree, primals: PyTree, tangents: PyTree
) -> tuple[Array, PyTree]:
    leaves, points, log_weights = jax.lax.stop_gradient(primals)
    leaf_tangents = tangents[0]

    def compute_log_density(point: Array, *leaves: Array) -> Array:
        return structure.unflatten(leaves).log_density(point)

    perturbed = [index for index, tangent in enumerate(leaf_tangents, 1) if type(tangent) is not SymbolicZero]
    jaxpr = jax.make_jaxpr(compute_log_density)(points[0], *leaves).jaxpr
    indices = [index - 1 for index in find_branching_inputs(jaxpr, perturbed)]

    def evaluate_with_values(values: list[Array], point: Array) -> Array:
        replacements = dict(zip(indices, values, strict=True))
        return compute_log_density(point, *(replacements.get(i, leaf) for i, leaf in enumerate(leaves)))

    term = _compute_boundary_term(structure, *primals)
    if not indices:
        return term, SymbolicZero(jax.typeof(term))
    values, element_count = [leaves[index] for index in indices], structure.unflatten(leaves).footprint
    masks = find_moving_values(evaluate_with_values, values, points, log_weights, element_count)
    parts = (jnp.where(mask, leaf_tangents[index], 0) for index, mask in zip(indices, masks, strict=True))
    return term, jnp.stack([jnp.sum(invalidate_tangent(part)) for part in parts]).sum(dtype=term.dtype)
