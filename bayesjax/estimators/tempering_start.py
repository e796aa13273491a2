"""The distribution from which tempering starts.

The path from a prior that conflicts with the data has a first-order phase transition. The particles stay in
the mode on the prior's side, and the estimate is too low with a small standard error. Tempering then starts
from the modes instead.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.model import Model
from bayesjax.core.modes import Modes
from bayesjax.core.prior_mass import needs_normalization
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.proposal import Proposal
from bayesjax.core.status import Status
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.compilation import quick_jit
from bayesjax.numerics.control import copy_to_host, get_array_module, is_concrete
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Boolean
from bayesjax.proposals.gaussian import StudentT
from bayesjax.proposals.mode_mixture import build_differentiable_mixture
from bayesjax.proposals.prior import Prior

# A smaller decrease of the log density over 40 units may be rounding.
_MIN_TAIL_DECREASE = 1e-5
_TAIL_POSITIONS = np.array([40.0, 80.0, -40.0, -80.0])


@frozen
class _Choice(Proposal):
    """One of two proposals, chosen by a traced condition."""

    condition: Boolean
    if_true: Proposal
    if_false: Proposal

    @property
    def dim(self) -> int:
        return self.if_true.dim

    @property
    def noise_dim(self) -> int:
        return max(self.if_true.noise_dim, self.if_false.noise_dim)

    def transform(self, noise: Array) -> tuple[Array, Array]:
        return jax.lax.cond(
            self.condition,
            lambda: self.if_true.transform(noise[: self.if_true.noise_dim]),
            lambda: self.if_false.transform(noise[: self.if_false.noise_dim]),
        )

    def log_prob(self, point: Array) -> Array:
        return jax.lax.cond(self.condition, self.if_true.log_prob, self.if_false.log_prob, point)


def build_default_start(model: Model, prior_scan: PriorScan) -> tuple[Proposal, int]:
    """Return the prior if it can be sampled and is normalised, else a heavy-tailed density on its scale.

    Also return the evaluations that this took.
    """
    if model.sample_prior is not None and not model.improper and not needs_normalization(model):
        return Prior(model), 0
    scale, constrained_count = prior_scan.scale, int(model.is_constrained.sum())
    if constrained_count:
        scale = get_array_module().maximum(
            scale, copy_to_host(_measure_tail_lengths(model, prior_scan.centre))
        )
    return StudentT(prior_scan.centre, scale, df=4), len(_TAIL_POSITIONS) * constrained_count


def choose_start(default: Proposal, prior_scan: PriorScan, modes: Modes | None) -> Proposal:
    """Return a mixture at the modes if all were found and one is far in the prior's tail, else `default`."""
    if modes is None:
        return default
    dim = default.dim
    distances = (((modes.position - prior_scan.centre) / prior_scan.scale) ** 2).sum(1)
    is_far = (distances > dim + 5 * np.sqrt(2 * dim) + 10) & modes.has_mass
    # The scan caps the scale of a constrained axis, so a vague prior can be flat at such a distance.
    is_far &= copy_to_host(_compute_log_density_decrease(default, prior_scan.centre, modes.position)) > 2
    condition = is_far.any() & (modes.status == int(Status.OK))
    if is_concrete(condition):
        return copy_to_host(build_differentiable_mixture(modes)) if condition else default
    return _Choice(condition, build_differentiable_mixture(modes), default)


@jax.jit
def _compute_log_density_decrease(proposal: Proposal, centre: Array, points: Array) -> Array:
    return proposal.log_prob(centre) - jax.vmap(proposal.log_prob)(points)


@quick_jit
def _measure_tail_lengths(model: Model, centre: Array) -> Array:
    """Return the decay length of the posterior along each constrained axis, towards its bounds.

    Under a Beta(0.01, 0.01) prior it can be 100, which a start on the scale of the scan would miss.
    """

    def evaluate_axis(axis: Array) -> Array:
        return jax.vmap(model.log_density)(
            jnp.where(np.arange(model.dim) == axis, _TAIL_POSITIONS[:, None], centre)
        )

    values = chunked_map(
        evaluate_axis, jnp.asarray(np.flatnonzero(model.is_constrained)), 4 * model.footprint
    )
    decrease = values[:, ::2] - values[:, 1::2]
    lengths = jnp.where(decrease > _MIN_TAIL_DECREASE, 40 / decrease, 0).max(1)
    return jnp.zeros_like(centre).at[model.is_constrained].set(lengths.astype(centre.dtype))
