"""The kernel of Gibbs and Metropolis-within-Gibbs samplers, composed from blocks."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from bayesjax.core.model import Model, Params
from bayesjax.numerics import variates
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import Integer, PyTree, Real
from bayesjax.samplers.gibbs_blocks import Block, Metropolis, conform_values
from bayesjax.samplers.mode_jumps import ModeJumps


class GibbsState(NamedTuple):
    """The parameters, and a Cholesky factor of the step's covariance for each Metropolis block."""

    params: Params
    scales: dict[int, Array]


class GibbsInfo(NamedTuple):
    """The sweep's latent variables, and each Metropolis block's acceptance probability."""

    latent: Params
    acceptance: dict[int, Array]


@frozen
class GibbsKernel:
    """A model with a sweep over blocks of its parameters. `Gibbs` documents the fields."""

    model: Model
    blocks: tuple[Block | Metropolis, ...]
    data: PyTree
    latent: Partial | None = None
    start: Partial | None = None
    labels: tuple[str, ...] = static(default=())
    ready_made: bool = static(default=False)
    jumps: ModeJumps | None = None

    @property
    def metropolis_indices(self) -> dict[int, np.ndarray]:
        # By block index, the unconstrained coordinates of each Metropolis block.
        blocks = enumerate(self.blocks)
        return {i: block.get_indices(self.model) for i, block in blocks if isinstance(block, Metropolis)}

    def init(self, key: Array) -> GibbsState:
        """Return a random initial state."""
        model = self.model
        if self.start is not None:
            params = self.start(key, self.data)
        else:
            points = 4 * variates.uniform(key, 8, model.dim) - 2
            params = model.constrain(points[jnp.argmax(jnp.isfinite(model.log_densities(points)))])
        params = conform_values(model, params, model.params, "start")
        if self.jumps is not None:
            at_mode = model.constrain(self.jumps.unwhiten(0, variates.normal(key, model.dim)))
            params = {name: jnp.where(self.jumps.is_active, at_mode[name], params[name]) for name in params}
        scales = {i: 0.3 * jnp.eye(len(indices)) for i, indices in self.metropolis_indices.items()}
        return GibbsState(params, scales)

    def step(self, key: Array, state: GibbsState, num_fixed: Integer = 0) -> tuple[GibbsState, GibbsInfo]:
        """Run one sweep: the latent variables, then each block but the first `num_fixed`."""
        keys = variates.split(key, 3 * len(self.blocks) + 1)
        params, acceptance = self._jump_between_modes(key, state.params, num_fixed), {}
        latent = {} if self.latent is None else self.latent(keys[-1], params, self.data)

        def update_block(index: int, params: Params, latent: Params) -> tuple[Params, Params, Real]:
            block = self.blocks[index]
            if isinstance(block, Block):
                values = block.sample(keys[3 * index], self.model, params | latent, self.data)
                return params | values, latent, 1.0
            values, log_acceptance = block.propose(keys[3 * index], self.model, params, state.scales[index])
            is_accepted = jnp.log(variates.uniform(keys[3 * index + 1])) < log_acceptance
            params = params | {name: jnp.where(is_accepted, values[name], params[name]) for name in values}
            if self.latent is not None:
                # The step had the latent variables integrated out, so their previous values are stale.
                latent = self.latent(keys[3 * index + 2], params, self.data)
            return params, latent, jnp.exp(log_acceptance)

        for index, block in enumerate(self.blocks):
            params, latent, probability = lax.cond(
                index >= num_fixed,
                functools.partial(update_block, index),
                lambda *x: (*x, 1.0),
                params,
                latent,
            )
            if isinstance(block, Metropolis):
                acceptance[index] = probability
        return GibbsState(params, state.scales), GibbsInfo(latent, acceptance)

    def position(self, params: Params) -> Array:
        """Return the unconstrained vector, with any components sorted by the first labelled parameter."""
        if self.labels:
            sort_keys = params[self.labels[0]]
            order = jnp.argsort(sort_keys.reshape(len(sort_keys), -1)[:, 0])
            params = params | {name: params[name][order] for name in self.labels}
        return self.model.unconstrain(params)

    def _jump_between_modes(self, key: Array, params: Params, num_fixed: Integer) -> Params:
        """The jump has the latent variables integrated out, so it must precede their draw."""
        if self.jumps is None:
            return params
        model = self.model
        sizes = np.array([sum(model.params[name].size for name in block.names) for block in self.blocks])
        fixed_count = jnp.sum(sizes * (np.arange(len(sizes)) < num_fixed))
        point, is_accepted = self.jumps.propose(
            variates.fold_in(key, 2**29), model, model.unconstrain(params), fixed_count
        )
        if any(support.depends is not None for support in model.params.values()):
            # Fixed coordinates do not fix a parameter whose support depends on the others.
            is_accepted &= num_fixed == 0
        proposed = model.constrain(point)
        return {
            name: jnp.where(is_accepted & (index >= num_fixed), proposed[name], params[name])
            for index, block in enumerate(self.blocks)
            for name in block.names
        }
