"""Checks that a user's blocks are consistent with their model."""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.model import Model, Params
from bayesjax.numerics import variates
from bayesjax.numerics.control import copy_to_host, is_tracing
from bayesjax.numerics.types import Boolean
from bayesjax.samplers.gibbs import GibbsKernel
from bayesjax.samplers.gibbs_blocks import Block, Metropolis, compute_log_joint

MAX_LABEL_COUNT = 10


def check_blocks(model: Model, blocks: Sequence[Block | Metropolis], labels: tuple[str, ...]) -> None:
    """Raise ValueError unless `blocks` hold each parameter once, and `labels` can be summed over."""
    if not isinstance(blocks, list | tuple) or not all(isinstance(x, Block | Metropolis) for x in blocks):
        raise ValueError("blocks must be a list of results of gibbs.block and gibbs.metropolis")
    counts = collections.Counter(name for block in blocks for name in block.names)
    for argument, names in (("blocks", counts), ("labels", labels)):
        if unknown := [name for name in names if name not in model.params]:
            raise ValueError(
                f"{argument} name {unknown}, which are not among the parameters {list(model.params)}"
            )
    if missing := [name for name in model.params if name not in counts]:
        raise ValueError(f"no block updates the parameters {missing}")
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"the parameters {repeated} are in more than one block")
    dependent = [name for name, support in model.params.items() if support.depends is not None]
    if dependent and len(blocks) > 1 and any(isinstance(block, Metropolis) for block in blocks):
        raise ValueError(
            f"the supports of {dependent} depend on other parameters, so a Metropolis block must hold all "
            "parameters"
        )
    if labels:
        shapes = {model.params[name].shape[:1] for name in labels}
        if len(shapes) > 1 or not () < min(shapes) <= (MAX_LABEL_COUNT,):
            raise ValueError(
                f"labels must share a first axis of at most {MAX_LABEL_COUNT} components; got {shapes}"
            )
        if not isinstance(blocks[0], Block) or not set(blocks[0].names) <= set(labels):
            raise ValueError(f"with labels, the first block must be an exact draw of some of {list(labels)}")


def check_conditionals(kernel: GibbsKernel) -> Boolean:
    """Return whether a conditional contradicts the model. Outside a trace that raises ValueError.

    With no latent variables, a conditional's log density and the model's differ by a constant.
    """
    if kernel.ready_made or kernel.latent is not None:
        return np.False_
    is_inconsistent = copy_to_host(_find_inconsistent_blocks(jax.lax.stop_gradient(kernel)))
    if not is_tracing() and is_inconsistent.any():
        names = list(kernel.blocks[is_inconsistent.argmax()].names)
        raise ValueError(f"the conditional of block {names} is not proportional to the model's density")
    return is_inconsistent.any()


@jax.jit
def _find_inconsistent_blocks(kernel: GibbsKernel) -> Array:
    params, keys = kernel.init(jax.random.key(0)).params, variates.split(jax.random.key(1), 8)

    def compare_densities(block: Block, key: Array, params: Params) -> tuple[Array, Array]:
        new = params | block.sample(key, kernel.model, params, kernel.data)
        log_joint = compute_log_joint(kernel.model, new)
        return log_joint - jnp.sum(block.compute_log_terms(new, params, kernel.data)), jnp.abs(log_joint)

    def is_inconsistent(block: Block) -> Array:
        differences, magnitudes = jax.vmap(compare_densities, (None, 0, None))(block, keys, params)
        return jnp.ptp(differences) > 1e-3 + jnp.sqrt(jnp.finfo(differences.dtype).eps) * magnitudes.max()

    return jnp.array([isinstance(block, Block) and is_inconsistent(block) for block in kernel.blocks])
