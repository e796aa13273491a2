"""A proposal for hierarchies whose effects interact: random slopes, crossed groups, shrinkage, latent series.

Given its few scale parameters such a posterior is close to a Gaussian, which is fitted for each draw of them.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from bayesjax.core.model import Model
from bayesjax.core.prior_scan import PriorScan
from bayesjax.core.proposal import Proposal
from bayesjax.numerics import newton, sobol
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Integer, NumericArray, Real
from bayesjax.proposals.warped import LIGHT_TAILS, Warped

_MAX_STEPS = 10
_START_COUNT, _MIN_AGREEING_STARTS = 8, 6


class _FitState(NamedTuple):
    conditional: Warped
    change: Array
    iteration: Array


@frozen
class Nested(Proposal):
    """``q(scales) q(rest | scales)``, the conditional a Gaussian with light warping, fitted for each draw.

    Attributes:
        model: The model.
        index: The coordinates of the scales.
        scale_proposal: Their proposal.
        start: The conditional at typical scales, from which every other is fitted.

    Reference: Rue, Martino and Chopin (2009), Approximate Bayesian inference for latent Gaussian models by
    using integrated nested Laplace approximations, JRSS B 71.
    """

    model: Model
    index: NumericArray
    scale_proposal: Proposal
    start: Warped

    @property
    def dim(self) -> int:
        return self.model.dim

    @property
    def noise_dim(self) -> int:
        return self.scale_proposal.noise_dim + self.start.dim

    @property
    def footprint(self) -> int:
        return 2 * self.dim * max(self.model.footprint, self.dim)

    def transform(self, noise: Array) -> tuple[Array, Array]:
        return self.transform_and_count(noise)[:2]

    def transform_and_count(self, noise: Array) -> tuple[Array, Array, Array]:
        scales, log_prob = self.scale_proposal.transform(noise[: -self.start.dim])
        conditional, evaluations = self._fit_conditional(scales)
        rest, conditional_log_prob = conditional.transform(noise[-self.start.dim :])
        return self._join(scales, rest), log_prob + conditional_log_prob, evaluations

    def log_prob(self, point: Array) -> Array:
        scales, rest = point[self.index], point[self._get_other_indices()]
        return self.scale_proposal.log_prob(scales) + self._fit_conditional(scales)[0].log_prob(rest)

    @jax.jit
    def find_start(
        self, key: Array, prior_scan: PriorScan, scales: NumericArray
    ) -> tuple[Warped, Array, Real]:
        """Return the conditional at its mode, whether all starts reach that mode, and the evaluations."""
        join, others = jax.vmap(lambda rest: self._join(scales, rest)), self._get_other_indices()

        def compute_gradients(rests: NumericArray) -> tuple[Array, Real]:
            _, gradients, evaluations = self.model.differentiate_and_count(join(rests))
            return gradients[:, others], evaluations

        def draw_starts(iteration: Integer) -> Array:
            seed = sobol.derive_seed(key, iteration)
            return prior_scan.sample_initial_points(seed, self.model, _START_COUNT)[:, others]

        maxima = newton.maximize(
            lambda rests: self.model.evaluate_and_count(join(rests)),
            compute_gradients,
            draw_starts,
            prior_scan.centre[others],
            prior_scan.scale[others],
        )
        best = jnp.argmax(maxima.value)
        root = jnp.linalg.cholesky(maxima.basis[best] @ maxima.basis[best].T)
        start = Warped(maxima.position[best], root, tails=jnp.asarray(LIGHT_TAILS, float))
        agrees = jnp.sum(jax.vmap(start.whiten)(jnp.asarray(maxima.position)) ** 2, 1) < 1
        is_unimodal = (jnp.sum(agrees) >= _MIN_AGREEING_STARTS) & jnp.all(agrees | ~maxima.converged)
        return start, maxima.converged[best] & is_unimodal, maxima.evaluations

    def _get_other_indices(self) -> Array:
        return jnp.delete(jnp.arange(self.dim), self.index, assume_unique_indices=True)

    def _get_join_order(self) -> Array:
        return jnp.argsort(jnp.concatenate([self.index, self._get_other_indices()]))

    def _join(self, scales: NumericArray, rest: Array) -> Array:
        order = self._get_join_order()
        return jnp.concatenate([scales, rest])[order]

    def _fit_conditional(self, scales: Array) -> tuple[Warped, Array]:
        """Take Newton steps on derivatives averaged over one standard deviation along each axis."""
        size = self.start.dim
        order = self._get_join_order()
        compute_gradients = jax.vmap(
            jax.grad(lambda rest: self.model.log_density(jnp.append(scales, rest)[order]))
        )

        def take_step(state: _FitState) -> _FitState:
            old = state.conditional
            gradients = compute_gradients(old.mean + jnp.vstack([0 * old.mean, old.scale.T, -old.scale.T]))
            gradients = gradients @ old.scale
            middle, above, below = gradients[0], gradients[1 : size + 1], gradients[size + 1 :]
            curvature = (below - above + (below - above).T) / 4
            # Factoring in reverse order keeps the scale lower triangular.
            root = jnp.linalg.cholesky(curvature[::-1, ::-1])[::-1, ::-1]
            diagonal_root = jnp.diag(jnp.fmax(jnp.abs(jnp.diagonal(curvature)), 4) ** 0.5)
            root = jnp.where(jnp.all(jnp.isfinite(root)), root, diagonal_root)
            rescale = solve_triangular(root, np.eye(size), lower=False).T
            # The skew of the others shifts the mean, but is a guide only once the scale is right.
            is_scaled = jnp.max(jnp.abs(jnp.log(jnp.diagonal(root)))) < 0.7
            third_derivative = (above + below) / 2 - middle
            gradient = middle + is_scaled * jnp.sum(third_derivative, 0)
            step = jnp.nan_to_num(gradient @ rescale, posinf=0, neginf=0)
            # A step is short if it is so by either the old scale or the new.
            length = jnp.minimum(jnp.linalg.norm(step), jnp.linalg.norm(rescale @ step))
            # Newton's step is exact for a Gaussian conditional, however far it lies from the start.
            is_gaussian = is_scaled & (jnp.max(jnp.abs(third_derivative)) < 1e-6 + 1e-9 * length)
            limit = jnp.where(is_gaussian, jnp.inf, 3 * np.sqrt(size) * (1 + state.iteration))
            step *= jnp.minimum(1, limit / (length + 1e-30))
            scale = old.scale @ rescale
            conditional = dataclasses.replace(old, mean=old.mean + scale @ step, scale=scale)
            return _FitState(conditional, jnp.mean(step**2) + jnp.where(is_scaled, 0, 1), state.iteration + 1)

        final = jax.lax.while_loop(
            lambda state: (state.iteration < _MAX_STEPS) & (state.change > 0.01),
            take_step,
            _FitState(self.start, jnp.array(jnp.inf), jnp.array(0)),
        )
        return final.conditional, final.iteration * (2 * size + 1) * self.model.gradient_call_count
