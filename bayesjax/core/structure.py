"""What is known of a model beyond its density, from which methods are selected."""

import numpy as np
from jax.tree_util import Partial

from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import NumericArray


@frozen
class Conjugacy:
    """The declaration that a model is a regression with a conjugate posterior.

    Attributes:
        family: The name of the likelihood.
        describe: Maps the model's data to the arrays of the regression.
    """

    family: str = static()
    describe: Partial


@frozen
class Effects:
    """The block sparsity of the Hessian of the log posterior, in all coordinates but the hyperparameters.

    Grouped effects have no edges, a series has a path, and nested factors have a forest. Crossed factors
    have an edge for each observed pair of levels. Effects without sparsity are a single block.

    Attributes:
        blocks: Arrays of coordinates, each of shape ``(block_count, block_size)``. Every effect is in one
            row, and all coordinates of a row may interact.
        edges: The pairs of blocks that may interact, of shape ``(edge_count, 2)``. Blocks are numbered
            consecutively through `blocks`. A pair may repeat, so that the shape need not depend on the data.
    """

    blocks: tuple[NumericArray, ...]
    edges: NumericArray

    @staticmethod
    def from_blocks(*blocks: NumericArray) -> Effects:
        """Return effects whose blocks are independent given the hyperparameters."""
        return Effects(blocks, np.zeros((0, 2), int))


@frozen
class LabelSymmetry:
    """The posterior is invariant to a common permutation of one axis of some parameters.

    Attributes:
        label_count: The length of the axes.
        axes: The name of each permuted parameter, with its axis.
    """

    label_count: int = static()
    axes: tuple[tuple[str, int], ...] = static()


@frozen
class ModelStructure:
    """Sizes are static and indices are arrays, so a new grouping of the same size compiles nothing.

    Indices refer to the unconstrained vector. A front end sets `is_complete` only if it declares
    `hyperparameters`, `effects`, both sets of scales and `symmetries`. Otherwise those are detected.

    Attributes:
        hyperparameters: The few coordinates on which many others depend. None if they are unknown.
        effects: The other coordinates, and their dependence given the hyperparameters. None if it is unknown.
        candidate_hyperparameters: A hint for detection: the coordinates of the parameters on which the
            prior of other parameters depends.
        prior_scales: The coordinates that scale the curvature of others in the prior.
        posterior_scales: The same in the posterior.
        symmetries: The transformations that leave the posterior invariant.
        conjugacy: Set if the evidence has a conjugate form.
        has_separate_prior: False if `log_likelihood` holds the whole density.
        is_complete: Whether the dependence between coordinates is known. Until then, any method may apply.
        dim: The number of free coordinates.
        cost: The time of one evaluation, in array elements.
        is_differentiable: Whether the density has a gradient.
    """

    hyperparameters: NumericArray | None = None
    effects: Effects | None = None
    candidate_hyperparameters: NumericArray | None = None
    prior_scales: NumericArray | None = None
    posterior_scales: NumericArray | None = None
    symmetries: tuple[LabelSymmetry, ...] = ()
    conjugacy: Conjugacy | None = None
    has_separate_prior: bool = static(default=True)
    is_complete: bool = static(default=False)
    dim: int = static(default=0)
    cost: int = static(default=0)
    is_differentiable: bool = static(default=True)

    @property
    def has_independent_effects(self) -> bool:
        """Whether the effects are independent scalars given the hyperparameters. It reads only shapes."""
        if self.hyperparameters is None or self.effects is None:
            return False
        return len(self.effects.edges) == 0 and all(block.shape[1] == 1 for block in self.effects.blocks)
