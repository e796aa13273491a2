"""Mixtures of proposals."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr
from jax.typing import ArrayLike

from bayesjax.core.proposal import Proposal
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Integer, PyTree, Real
from bayesjax.numerics.weights import log_sum_exp, normalize


@frozen
class Mixture(Proposal):
    """``sum_k weight_k q_k(x)`` for proposals of one family.

    Attributes:
        log_weights: Unnormalised, one for each component.
        components: A proposal whose arrays have a leading axis of components.
        count: If given, only this many leading components are in use, and the others cost nothing.

    Examples:
        >>> parts = [bj.variational.Gaussian(np.full(1, mean), np.ones(1)) for mean in (-3.0, 3.0)]
        >>> round(float(bj.variational.Mixture.of(parts).log_prob(np.zeros(1))), 4)
        -5.4189
    """

    log_weights: Array
    components: PyTree
    count: Array | None = None

    @staticmethod
    def of(proposals: list[Proposal], weights: ArrayLike | list[float] | None = None) -> Mixture:
        """Stack proposals of one family; the weights are equal by default."""
        log_weights = jnp.zeros(len(proposals)) if weights is None else jnp.log(jnp.asarray(weights, float))
        if log_weights.shape != (len(proposals),):
            raise ValueError(f"weights must have one entry for each of the {len(proposals)} proposals")
        return Mixture(log_weights, jax.tree.map(lambda *leaves: jnp.stack(leaves), *proposals))

    def component(self, index: Integer) -> PyTree:
        """Return the component at `index`, which may be traced."""
        return jax.tree.map(
            lambda leaf: leaf[index] if isinstance(index, int) else jnp.asarray(leaf)[index], self.components
        )

    @property
    def dim(self) -> int:
        return self.components.dim

    @property
    def noise_dim(self) -> int:
        return self.components.noise_dim + 1

    def transform(self, noise: Array) -> tuple[Array, Array]:
        cumulative = jnp.cumsum(normalize(self.log_weights))
        selected_index = jnp.sum(ndtr(noise[0]) * cumulative[-1] > cumulative)

        def select_point(index: Array, point: Array) -> Array:
            return jnp.where(index == selected_index, self.component(index).transform(noise[1:])[0], point)

        point = self._reduce_components(select_point, jnp.zeros(self.dim))
        return point, self.log_prob(point)

    def log_prob(self, point: Array) -> Array:
        log_weights = self.log_weights - log_sum_exp(self.log_weights)

        def add_component(index: Array, total: Array) -> Array:
            return jnp.logaddexp(total, log_weights[index] + self.component(index).log_prob(point))

        return self._reduce_components(add_component, jnp.array(-jnp.inf))

    def _reduce_components(self, body: Callable[[Array, Array], Array], initial: Array) -> Array:
        # A loop, unlike vmap, never holds a matrix for each point.
        return jax.lax.fori_loop(
            0, len(self.log_weights) if self.count is None else self.count, body, initial
        )


@frozen
class Defensive(Proposal):
    """``(1 - share) main(x) + share guard(x)``, for proposals of any two families.

    `main` is the primary component, `guard` the defensive one, and `share` its mixture weight. If `guard` is
    the prior, no importance weight exceeds the largest likelihood divided by `share`.

    Reference: Hesterberg (1995), Weighted average importance sampling and defensive mixture distributions,
    Technometrics 37.

    Examples:
        >>> narrow, wide = (bj.variational.Gaussian(np.zeros(1), np.full(1, sd)) for sd in (0.1, 10.0))
        >>> round(float(bj.variational.Defensive(narrow, wide, 0.1).log_prob(np.full(1, 10.0))), 4)
        -6.0241
    """

    main: Proposal
    guard: Proposal
    share: Real = 0.05

    @property
    def dim(self) -> int:
        return self.main.dim

    @property
    def noise_dim(self) -> int:
        return max(self.main.noise_dim, self.guard.noise_dim) + 1

    def transform(self, noise: Array) -> tuple[Array, Array]:
        primary, defensive = (q.transform(noise[1 : 1 + q.noise_dim])[0] for q in (self.main, self.guard))
        point = jnp.where(ndtr(noise[0]) < self.share, defensive, primary)
        return point, self.log_prob(point)

    def log_prob(self, point: Array) -> Array:
        defensive = jnp.where(self.share > 0, jnp.log(self.share) + self.guard.log_prob(point), -jnp.inf)
        return jnp.logaddexp(jnp.log1p(-self.share) + self.main.log_prob(point), defensive)
