"""The reversible-jump kernel, on states padded to the largest model."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.comparison.moves import DirectedMove
from bayesjax.core.model import Model
from bayesjax.core.proposal import Proposal
from bayesjax.numerics import variates
from bayesjax.numerics.control import get_array_module, select_tree
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import NumericArray
from bayesjax.planning.independence_proposal import IndependenceProposalFit, propose_random_walk

_DECISION_UNIFORM_COUNT = 6


class JumpState(NamedTuple):
    """A model's index, a padded unconstrained point, and the model's and its proposal's log densities."""

    model_index: NumericArray
    point: NumericArray
    log_density: NumericArray
    log_proposal: NumericArray


class JumpInfo(NamedTuple):
    """The indices of a step's initial and proposed models, and its acceptance probability."""

    source: Array
    target: Array
    acceptance: Array
    is_invalid: Array
    """Whether the log density was NaN or plus infinity."""


@frozen
class ModelSpace:
    """Models with their proposals. Those of one pytree structure are stacked, so that they compile once.

    Attributes:
        stacks: For each structure, the models and proposals along a leading axis.
        stack_indices: For each model, the index of its stack and its index in that stack.
        pools: Padded posterior points of each model.
        log_offsets: Subtracted from each model's log density, so that the chain visits all about equally.
        moves: The user's moves; with none, a jump draws from the target model's proposal.
    """

    stacks: tuple[tuple[Model, Proposal], ...]
    stack_indices: NumericArray
    pools: NumericArray
    log_offsets: NumericArray
    moves: tuple[DirectedMove, ...]
    noise_dim: int = static()
    peak_element_count: int = static()

    @staticmethod
    def create(
        models: Sequence[Model], fits: Sequence[IndependenceProposalFit], moves: tuple[DirectedMove, ...]
    ) -> ModelSpace:
        """Group the models by structure."""
        xp = get_array_module()
        groups: dict[Hashable, list[int]] = {}
        pairs = [(model, fit.proposal) for model, fit in zip(models, fits, strict=True)]
        for index, pair in enumerate(pairs):
            leaves, structure = jax.tree.flatten(pair)
            groups.setdefault((structure, tuple(map(jax.typeof, leaves))), []).append(index)
        stack_indices = np.zeros((len(pairs), 2), "int32")
        for stack_index, members in enumerate(groups.values()):
            stack_indices[members] = [(stack_index, index) for index in range(len(members))]
        max_dim, pools = max(model.dim for model in models), [fit.pilot.points for fit in fits]
        return ModelSpace(
            tuple(jax.tree.map(_stack_leaves, *(pairs[i] for i in members)) for members in groups.values()),
            stack_indices,
            xp.stack([xp.pad(pool, [(0, 0), (0, max_dim - pool.shape[1])]) for pool in pools]),
            xp.nan_to_num(xp.stack([fit.pilot.log_z for fit in fits]), neginf=0),
            moves,
            max(fit.proposal.noise_dim for fit in fits),
            sum(models[members[0]].footprint for members in groups.values()),
        )

    @property
    def model_count(self) -> int:
        return len(self.pools)

    @property
    def jump_probabilities(self) -> np.ndarray:
        """Entry (a, b) is the probability that a jump from model a proposes model b."""
        counts = np.zeros((self.model_count,) * 2) if self.moves else 1 - np.eye(self.model_count)
        for move in self.moves:
            counts[move.source, move.target] += 1
        return counts / np.maximum(counts.sum(1, keepdims=True), 1)

    def run_step(self, key: Array, state: JumpState) -> tuple[JumpState, JumpInfo]:
        """Propose a jump with probability 1/2, and else a random walk or an independent draw in the model.

        A state whose `log_density` is minus infinity is initial: the step only evaluates its densities.
        """
        uniform_key, move_key = variates.split(key)
        uniforms = variates.uniform(uniform_key, _DECISION_UNIFORM_COUNT + self.noise_dim)
        source, is_initial = state.model_index, state.log_density == -jnp.inf
        is_jump, is_independent = (uniforms[0] < 0.5) & ~is_initial, (uniforms[0] < 0.75) & ~is_initial
        point = propose_random_walk(jnp.asarray(self.pools)[source], state.point, uniforms[1:4])
        point = jnp.where(is_initial, state.point, point)
        if self.moves:
            target, mapped, log_ratio = self._propose_move(move_key, uniforms[1], state)
            point, log_ratio = jnp.where(is_jump, mapped, point), jnp.where(is_jump, log_ratio, 0)
            is_independent &= ~is_jump
        else:
            target = (source + 1 + (uniforms[1] * (self.model_count - 1)).astype(int)) % self.model_count
            log_ratio = jnp.zeros(())
        target = jnp.where(is_jump, target, source)

        def evaluate_target(stack: tuple[Model, Proposal], index: Array) -> JumpState:
            model, proposal = jax.tree.map(lambda leaf: leaf[0 if len(leaf) == 1 else index], stack)
            noise = variates.to_normal(uniforms[_DECISION_UNIFORM_COUNT:][: proposal.noise_dim])
            unpadded = jnp.where(is_independent, proposal.transform(noise)[0], point[: model.dim])
            padded = jnp.pad(unpadded, (0, len(point) - model.dim))
            return JumpState(target, padded, model.log_density(unpadded), proposal.log_prob(unpadded))

        branches = [functools.partial(evaluate_target, stack) for stack in self.stacks]
        proposed = lax.switch(self.stack_indices[target, 0], branches, self.stack_indices[target, 1])
        is_in_support = (log_ratio != -jnp.inf) & (proposed.log_density != -jnp.inf)
        log_ratio += jnp.where(is_independent, state.log_proposal - proposed.log_proposal, 0)
        log_ratio += (
            proposed.log_density - state.log_density + self.log_offsets[source] - self.log_offsets[target]
        )
        is_invalid = is_in_support & (jnp.isnan(log_ratio) | (proposed.log_density == jnp.inf))
        acceptance = jnp.where(is_in_support & ~is_invalid, jnp.exp(jnp.minimum(log_ratio, 0)), 0)
        info = JumpInfo(jnp.asarray(source), target, acceptance, is_invalid)
        return select_tree(uniforms[4] < acceptance, proposed, state), info

    def _propose_move(self, key: Array, uniform: Array, state: JumpState) -> tuple[Array, Array, Array]:
        sources, targets = jnp.array([(move.source, move.target) for move in self.moves]).T
        index = variates.categorical(uniform, 1.0 * (sources == state.model_index))
        point, log_ratio = lax.switch(index, [move.propose for move in self.moves], key, state.point)
        degree_ratio = jnp.sum(sources == state.model_index) / jnp.sum(sources == targets[index])
        return targets[index], point, log_ratio + jnp.log(degree_ratio)


def _stack_leaves(*leaves: NumericArray) -> NumericArray:
    """An array that all the models share is stored once."""
    xp = get_array_module()
    is_shared = all(leaf is leaves[0] for leaf in leaves)
    return xp.stack([xp.asarray(leaf) for leaf in (leaves[:1] if is_shared else leaves)])
