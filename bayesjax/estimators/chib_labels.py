"""Label switching in Chib's method: its detection, and the ordinate averaged over labellings."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.model import Model, Params
from bayesjax.estimators.gibbs import Gibbs
from bayesjax.numerics.types import PyTree
from bayesjax.numerics.weights import log_sum_exp
from bayesjax.samplers.gibbs_blocks import Block, compute_log_joint
from bayesjax.samplers.gibbs_checks import check_blocks

_TEST_POINT_COUNT = 4


def list_label_candidates(sampler: Gibbs) -> list[tuple[str, ...]]:
    """Return the sets of parameters that share a leading size, which may index mixture components."""
    if sampler.ready_made or sampler.labels:
        return []
    shapes = {name: support.shape[:1] for name, support in sampler.model.params.items()}
    distinct = sorted({shape for shape in shapes.values() if shape > (1,)})
    return [tuple(name for name in shapes if shapes[name] == shape) for shape in distinct]


@jax.jit(static_argnums=2)
def detect_label_symmetry(model: Model, draws: Params, names: tuple[str, ...]) -> tuple[Array, Array]:
    """Return whether a cyclic shift of `names` preserves the density, and whether it is far from the chains.

    If both hold, each chain has visited only one labelling.
    """
    shifted = draws | {name: jnp.roll(draws[name], 1, 2) for name in names}
    test_points = jax.tree.map(
        lambda *pair: jnp.concatenate([x[:_TEST_POINT_COUNT, -1] for x in pair]), draws, shifted
    )
    before, after = jax.vmap(compute_log_joint, (None, 0))(model, test_points).reshape(2, -1)
    is_symmetric = jnp.all(
        jnp.abs(before - after) < 100 * jnp.finfo(before.dtype).eps * (10 + jnp.abs(before))
    )
    changes = [shifted[name] - draws[name] for name in names]
    is_far = [jnp.mean(jnp.abs(change.mean(1)) > 2 * change.std(1), 0).max() > 0.5 for change in changes]
    return is_symmetric, jnp.any(jnp.stack(is_far))


def add_labels(sampler: Gibbs, names: tuple[str, ...]) -> Gibbs:
    """Return `sampler` with the labels `names`. Raise ValueError if its first block does not permit them."""
    labels = tuple(sorted(names, key=lambda name: name not in sampler.blocks[0].names))
    try:
        check_blocks(sampler.model, sampler.blocks, labels)
    except ValueError as error:
        raise ValueError(
            f"the model is a mixture in {list(names)}, whose labels can switch: {error}"
        ) from None
    return dataclasses.replace(sampler, labels=labels, jumps=None)


def average_over_labellings(block: Block, point: Params, state: Params, data: PyTree) -> Array:
    """Return the log of the mean conditional density of `block` over the k! permutations of `point`.

    The sum is a permanent, which a recursion over subsets computes in k 2^k steps.
    """
    count = len(point[block.names[0]])

    def compute_row(component: Array) -> Array:
        values = {name: jnp.broadcast_to(point[name][component], point[name].shape) for name in block.names}
        log_terms = block.compute_log_terms(values, state, data)
        if jnp.shape(log_terms)[:1] != (count,):
            raise ValueError(
                f"with labels, log_prob of block {list(block.names)} must return a term for each component"
            )
        return log_terms.reshape(count, -1).sum(1)

    log_matrix, log_permanents = jax.vmap(compute_row)(jnp.arange(count)), jnp.zeros(1)
    subset_indices: dict[tuple[int, ...], int] = {(): 0}
    for row in range(count):
        subsets = list(itertools.combinations(range(count), row + 1))
        minors = np.array([[subset_indices[s[:i] + s[i + 1 :]] for i in range(row + 1)] for s in subsets])
        log_permanents = log_sum_exp(log_permanents[minors] + log_matrix[row][np.array(subsets)], 1)
        subset_indices = {subset: index for index, subset in enumerate(subsets)}
    return log_permanents[0] - math.lgamma(count + 1)
