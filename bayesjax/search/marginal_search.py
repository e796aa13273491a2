"""The search for the modes of a hierarchy's hyperparameters, with its effects integrated out."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.model import Model
from bayesjax.core.modes import Modes
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.status import Status, get_first_failure
from bayesjax.numerics import sobol
from bayesjax.numerics.chunking import chunked_map, count_chunked_calls
from bayesjax.numerics.control import copy_to_host, get_array_module
from bayesjax.numerics.types import Integer, NumericArray
from bayesjax.proposals.hierarchical import NODE_WEIGHTS, Conditionals, Marginal
from bayesjax.search.mode_merging import add_evaluations
from bayesjax.search.mode_search import SearchOptions, find_modes


def fit_marginal(
    key: Array, model: Model, prior_scan: PriorScan, index: NumericArray
) -> tuple[Marginal, Modes]:
    """Find the modes of the coordinates `index`, and start later fits of the effects from the best mode's.

    Outside a trace the search runs in NumPy, so that only the density and its gradient are compiled.
    """
    xp, prior_scan, index = get_array_module(), copy_to_host(prior_scan), copy_to_host(index)
    centre, scale, is_constrained = (
        xp.asarray(values)[index] for values in (prior_scan.centre, prior_scan.scale, model.is_constrained)
    )
    marginal = Marginal(
        model, index, Conditionals(prior_scan.centre, prior_scan.scale / 8, 0 * prior_scan.centre)
    )
    sample = functools.partial(_sample_initial_points, key, marginal, prior_scan)
    with np.errstate(all="ignore"):
        modes = find_modes(marginal, sample, centre, scale, is_constrained, SearchOptions(is_thorough=False))
    start, modes = copy_to_host(_fit_at_best_mode(key, marginal, prior_scan, modes))
    return dataclasses.replace(marginal, start=start), modes


@jax.jit(static_argnums=4)
def _sample_initial_points(
    key: Array, marginal: Marginal, prior_scan: PriorScan, index: Integer, count: int
) -> Array:
    points = prior_scan.sample_initial_points(sobol.derive_seed(key, index), marginal.model, count)
    return points[:, marginal.index]


@jax.jit
def _fit_at_best_mode(
    key: Array, marginal: Marginal, prior_scan: PriorScan, modes: Modes
) -> tuple[Conditionals, Modes]:
    model, position = marginal.model, modes.position[0]
    # One normal for each effect is wrong if a conditional has several modes, so fit from other starts too.
    starts = jnp.vstack(
        [prior_scan.centre, prior_scan.sample_initial_points(sobol.derive_seed(key, 3), model, 15)]
    )

    def fit_from(start: Array) -> tuple[Conditionals, Array]:
        return dataclasses.replace(marginal, start=marginal.start._replace(mean=start)).fit_conditionals(
            position
        )

    fits, counts = chunked_map(fit_from, starts, marginal.footprint)
    first = jax.tree.map(lambda part: part[0], fits)
    nodes = jax.vmap(marginal.get_nodes, (None, 0))(position, fits)
    _, gradients, evaluations = model.differentiate_and_count(nodes.reshape(-1, model.dim))
    # An unconverged fit does not indicate a second conditional mode.
    has_converged = jnp.abs(NODE_WEIGHTS @ gradients.reshape(nodes.shape) * fits.scale) < 0.5
    is_other_mode = marginal.is_effect & has_converged & (jnp.abs(fits.mean - first.mean) > first.scale)
    status = get_first_failure(
        (modes.status != int(Status.OK), modes.status), (jnp.any(is_other_mode), Status.MISSED_MASS)
    )
    evaluations += count_chunked_calls(counts, marginal.footprint)
    return first, add_evaluations(modes._replace(status=status), evaluations)
