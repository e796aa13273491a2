"""A proposal for hierarchical models, centred or not, that is found from the density alone.

Given a few hyperparameters, the effects of such a model are independent. One gradient then holds the
derivative of every effect's conditional density, so a few gradients fit them all, for each draw of the
hyperparameters. The fit follows a funnel to any depth, where a learned family can only extrapolate.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.density import Density
from bayesjax.core.model import Model
from bayesjax.core.proposal import Proposal
from bayesjax.numerics.chunking import chunked_map, count_chunked_calls
from bayesjax.numerics.normal import standard_normal_log_prob
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import NumericArray
from bayesjax.proposals.warped import apply_sinh, invert_sinh

_NODES = np.array([-math.sqrt(3), 0.0, math.sqrt(3)])
NODE_WEIGHTS = np.array([1, 4, 1]) / 6


class Conditionals(NamedTuple):
    """A skewed normal for each coordinate; those of the hyperparameters are unused."""

    mean: Array
    scale: Array
    skew: Array
    """The coefficient of z^2 - 1 in the map from normal noise."""


class _FitState(NamedTuple):
    conditionals: Conditionals
    trust_radius: Array
    """The limit on each coordinate's step, with the sign of its last step."""
    max_change: Array
    iteration: Array


@frozen
class Marginal(Density):
    """The density of the hyperparameters, with the effects integrated out by their variational bound.

    Attributes:
        model: The model.
        index: The coordinates of the hyperparameters.
        start: Where each fit of the conditionals starts.
        tolerance: The squared change at which a fit ends.
        max_iterations: The limit on its Newton steps.
    """

    model: Model
    index: NumericArray
    start: Conditionals
    tolerance: float = static(default=1e-5)
    max_iterations: int = static(default=40)

    @property
    def dim(self) -> int:
        return self.index.shape[0]

    @property
    def footprint(self) -> int:
        return len(_NODES) * self.model.footprint

    @property
    def is_effect(self) -> Array:
        """A mask of the coordinates that are not hyperparameters."""
        return jnp.ones(self.model.dim, bool).at[self.index].set(False)

    def join(self, hyperparameters: NumericArray, effects: Array) -> Array:
        """Return a point of the model."""
        return effects.at[self.index].set(hyperparameters)

    def log_density(self, point: Array) -> Array:
        return self._compute_bound(point)[0]

    def evaluate_and_count(self, points: NumericArray) -> tuple[Array, Array]:
        values, counts = chunked_map(self._compute_bound, points, self.footprint)
        return values, count_chunked_calls(counts + len(_NODES), self.footprint)

    def differentiate_and_count(self, points: NumericArray) -> tuple[Array, Array, Array]:
        differentiate = jax.value_and_grad(self._compute_bound, has_aux=True)
        (values, counts), gradients = chunked_map(differentiate, points, self.footprint)
        counts += len(_NODES) * self.model.gradient_call_count
        return values, gradients, count_chunked_calls(counts, self.footprint)

    def fit_conditionals(self, hyperparameters: NumericArray) -> tuple[Conditionals, Array]:
        """Take Newton steps on three-point Gauss-Hermite averages. Also return the evaluations."""
        is_effect = self.is_effect

        def take_step(state: _FitState) -> _FitState:
            old, radius = state.conditionals, state.trust_radius
            nodes = self.get_nodes(hyperparameters, old)
            below, middle, above = jax.vmap(jax.grad(self.model.log_density))(nodes)
            gradient = (below + 4 * middle + above) / 6
            curvature = (below - above) / (2 * _NODES[2]) * old.scale
            third_derivative = (below - 2 * middle + above) * old.scale / 6
            is_usable = is_effect & jnp.isfinite(gradient + curvature)
            # The curvature of a quadratic is exact on any scale. Elsewhere a partial step is stable.
            is_quadratic = jnp.abs(third_derivative) <= 0.1 * jnp.abs(curvature)
            ratio = jnp.where(curvature > 0, curvature, 0.25)
            ratio = jnp.where(is_quadratic & (ratio > 1), ratio, jnp.clip(ratio, 1e-4, 1e4) ** 0.75)
            ratio = jnp.where(is_usable, ratio, jnp.where(is_effect, 16, 1))
            scale = old.scale / jnp.sqrt(ratio)
            step = jnp.where(is_usable, gradient * old.scale**2 / jnp.maximum(jnp.abs(curvature), 1e-4), 0)
            # The limit on a step grows while steps keep their direction, and halves when they turn.
            limit = jnp.where(radius == 0, 4 * jnp.maximum(scale, old.scale), jnp.abs(radius))
            # A Gaussian conditional can lie a million standard deviations from the start.
            growth = jnp.where(jnp.abs(third_derivative) <= 1e-6 * curvature, 12, 3)
            limit *= jnp.where(step * radius > 0, growth, jnp.where(radius == 0, 1, 0.5))
            step = jnp.sign(step) * jnp.minimum(jnp.abs(step), limit)
            skew = jnp.where(is_usable, jnp.clip(third_derivative / ratio**1.5 / 3, -0.25, 0.25), 0)
            return _FitState(
                Conditionals(old.mean + step, scale, skew),
                trust_radius=jnp.sign(step) * jnp.maximum(jnp.abs(step), scale),
                max_change=jnp.max((step / scale) ** 2 + jnp.log(ratio) ** 2),
                iteration=state.iteration + 1,
            )

        final = jax.lax.while_loop(
            lambda state: (state.iteration < self.max_iterations) & (state.max_change > self.tolerance),
            take_step,
            _FitState(self.start, jnp.zeros(self.model.dim), jnp.array(jnp.inf), jnp.array(0)),
        )
        return final.conditionals, final.iteration * len(_NODES) * self.model.gradient_call_count

    def get_nodes(self, hyperparameters: NumericArray, conditionals: Conditionals) -> Array:
        """Return three points of the model, with every effect at its own Gauss-Hermite nodes."""
        effects = conditionals.mean + _NODES[:, None] * conditionals.scale
        return jax.vmap(self.join, (None, 0))(hyperparameters, effects)

    def _compute_bound(self, point: Array) -> tuple[Array, Array]:
        # The conditionals maximise the bound, so its gradient needs no derivative of them.
        conditionals, evaluations = jax.lax.stop_gradient(self.fit_conditionals(jax.lax.stop_gradient(point)))
        values = jax.vmap(self.model.log_density)(self.get_nodes(point, conditionals))
        entropies = jnp.log(conditionals.scale * math.sqrt(2 * math.pi * math.e))
        return NODE_WEIGHTS @ values + jnp.sum(jnp.where(self.is_effect, entropies, 0)), evaluations


@frozen
class Hierarchical(Proposal):
    """``q(hyperparameters) prod_j q(effect_j | hyperparameters)``, with skewed normals fitted for each draw.

    Make one with ``bj.variational.fit(key, model, "hierarchical")``.

    Reference: Tan (2021), Use of model reparametrization to improve variational Bayes, JRSS B 83.

    Examples:
        >>> def funnel(x):
        ...     return -x[0] ** 2 / 2 - 4 * x[0] - jnp.sum(x[1:] ** 2) / 2 * jnp.exp(-2 * x[0])
        >>> model = bj.Model.from_log_density(funnel, np.zeros(5))
        >>> fit = bj.variational.fit(jax.random.key(0), model, "hierarchical")
        >>> fit.proposal.marginal.index, round(float(fit.elbo), 1)
        (array([0]...), 4.6)
    """

    marginal: Marginal
    hyperparameter_proposal: Proposal

    @property
    def dim(self) -> int:
        return self.marginal.model.dim

    @property
    def noise_dim(self) -> int:
        return self.hyperparameter_proposal.noise_dim + self.dim

    @property
    def footprint(self) -> int:
        return self.marginal.footprint

    def transform(self, noise: Array) -> tuple[Array, Array]:
        return self.transform_and_count(noise)[:2]

    def transform_and_count(self, noise: Array) -> tuple[Array, Array, Array]:
        hyperparameters, log_prob = self.hyperparameter_proposal.transform(noise[: -self.dim])
        (conditionals, evaluations), effect_noise = self._fit(hyperparameters), noise[-self.dim :]
        standard, derivative = apply_sinh(effect_noise, *_get_stretch_parameters(conditionals))
        effects = conditionals.mean + conditionals.scale * (standard - conditionals.skew)
        log_prob += self._compute_effect_log_prob(effect_noise, conditionals.scale * derivative)
        return self.marginal.join(hyperparameters, effects), log_prob, evaluations

    def log_prob(self, point: Array) -> Array:
        hyperparameters = jnp.asarray(point)[self.marginal.index]
        conditionals = self._fit(hyperparameters)[0]
        standard = (point - conditionals.mean) / conditionals.scale + conditionals.skew
        effect_noise, derivative = invert_sinh(standard, *_get_stretch_parameters(conditionals))
        log_prob = self._compute_effect_log_prob(effect_noise, conditionals.scale * derivative)
        return self.hyperparameter_proposal.log_prob(hyperparameters) + log_prob

    def _fit(self, hyperparameters: Array) -> tuple[Conditionals, Array]:
        coarse = dataclasses.replace(self.marginal, tolerance=0.05, max_iterations=8)
        return coarse.fit_conditionals(hyperparameters)

    def _compute_effect_log_prob(self, noise: Array, derivative: Array) -> Array:
        terms = standard_normal_log_prob(noise[:, None]) - jnp.log(derivative)
        return jnp.sum(jnp.where(self.marginal.is_effect, terms, 0))


def _get_stretch_parameters(conditionals: Conditionals) -> tuple[Array, Array]:
    """Return the tail scale and skew that give each quadratic term, with heavier tails than a logit's."""
    tail_scale = 0.3 / jnp.maximum(jnp.abs(conditionals.skew), 0.01)
    return tail_scale, 2 * tail_scale * conditionals.skew
