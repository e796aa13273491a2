"""The two kinds of block in a Gibbs sweep: an exact draw, and a random-walk Metropolis step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial

from bayesjax.core.model import Model, Params
from bayesjax.numerics import variates
from bayesjax.numerics.normal import log_pdf
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import PyTree


class Distribution(Protocol):
    """A NumPyro distribution, or any object with these methods. `log_prob` must be normalised."""

    def sample(self, key: Array, /) -> PyTree: ...

    def log_prob(self, value: PyTree, /) -> Array: ...


@frozen
class Block:
    """Parameters drawn together from their full conditional. Create one with `block`."""

    names: tuple[str, ...] = static()
    conditional: Partial
    is_array_valued: bool = static()
    """Whether the conditional's value is one array rather than a dict."""

    def sample(self, key: Array, model: Model, state: Params, data: PyTree) -> Params:
        """Return new values for the block."""
        value = self.conditional(state, data).sample(key)
        values = {self.names[0]: value} if self.is_array_valued else value
        return conform_values(model, values, self.names, "the block")

    def compute_log_terms(self, values: Params, state: Params, data: PyTree) -> Array:
        """Return the terms of the log conditional density at the block's entries of `values`."""
        value = values[self.names[0]] if self.is_array_valued else {name: values[name] for name in self.names}
        return self.conditional(state, data).log_prob(value)


@frozen
class Metropolis:
    """Parameters moved together by a random walk in unconstrained coordinates; see `metropolis`."""

    names: tuple[str, ...] = static()

    def get_indices(self, model: Model) -> np.ndarray:
        """Return the block's indices in the model's unconstrained vector."""
        return np.concatenate([np.arange(model.dim)[model.slices[name]] for name in self.names])

    def propose(self, key: Array, model: Model, params: Params, scale: Array) -> tuple[Params, Array]:
        """Return the block's values after a step from `params`, and the log acceptance probability."""
        point, indices = model.unconstrain(params), self.get_indices(model)
        proposed = point.at[indices].add(scale @ variates.normal(key, len(indices)))
        values = model.constrain(proposed)
        return {name: values[name] for name in self.names}, _compute_log_acceptance(model, point, proposed)

    def compute_log_transition(self, model: Model, params: Params, target: Params, scale: Array) -> Array:
        """Return the constrained log density of proposing and accepting the block's entries of `target`."""
        point = model.unconstrain(params)
        proposed = model.unconstrain(params | {name: target[name] for name in self.names})
        log_jacobian = sum(
            model.params[name].constrain(proposed[model.slices[name]], target, model.data)[1]
            for name in self.names
        )
        standard = solve_triangular(scale, (proposed - point)[self.get_indices(model)], lower=True)
        log_proposal = jnp.sum(log_pdf(standard) - jnp.log(jnp.diagonal(scale)))
        return _compute_log_acceptance(model, point, proposed) + log_proposal - log_jacobian


def block(names: str | Sequence[str], conditional: Callable[[Params, PyTree], Distribution]) -> Block:
    """A block drawn exactly from ``p(block | all other parameters, latent variables, y)``.

    Args:
        names: One parameter, or several.
        conditional: ``(state, data) -> distribution``, where `state` holds the parameters and the latent
            variables. A distribution is NumPyro's, or has ``sample(key)`` and a normalised
            ``log_prob(value)``. For several names a value is a dict.

    Reference: Gelfand and Smith (1990), Sampling-based approaches to calculating marginal densities, JASA 85.

    Examples:
        >>> import numpyro.distributions as dist
        >>> bj.gibbs.block("rate", lambda state, y: dist.Gamma(2 + y.sum(), 1 + len(y))).names
        ('rate',)
    """
    if not callable(conditional):
        raise ValueError(f"the conditional of block {names!r} must be a function; got {conditional!r}")
    conditional = conditional if isinstance(conditional, Partial) else Partial(conditional)
    return Block(_check_names(names), conditional, isinstance(names, str))


def metropolis(names: str | Sequence[str]) -> Metropolis:
    """A block moved by a normal random walk, accepted with probability ``min(1, p(new | y) / p(old | y))``.

    The walk's covariance is tuned during warm-up and is constant afterwards.

    Reference: Chib and Jeliazkov (2001), Marginal likelihood from the Metropolis-Hastings output, JASA 96.

    Examples:
        >>> bj.gibbs.metropolis(["shape", "rate"]).names
        ('shape', 'rate')
    """
    return Metropolis(_check_names(names))


def conform_values(model: Model, values: object, names: Iterable[str], source: str) -> Params:
    """Return `values` as floats. Raise ValueError unless it has exactly `names`, in the declared shapes."""
    names = list(names)
    if not isinstance(values, Mapping) or set(values) != set(names):
        actual = list(values) if isinstance(values, Mapping) else type(values).__name__
        raise ValueError(f"{source} must return a dict of exactly {names}; got {actual}")
    for name in names:
        if (shape := jnp.shape(values[name])) != (expected := model.params[name].shape):
            raise ValueError(f"{source} returned {name!r} with shape {shape}; the model declares {expected}")
    return {name: jnp.asarray(values[name], float) for name in names}


def compute_log_joint(model: Model, params: Params) -> Array:
    """Return ``log p(y, theta)`` on the constrained scale."""
    return model.log_prior(params, model.data) + model.log_likelihood(params, model.data)


def _check_names(names: str | Sequence[str]) -> tuple[str, ...]:
    items = tuple(names) if isinstance(names, list | tuple) else (names,)
    if not items or not all(isinstance(name, str) for name in items):
        raise ValueError(f"names must be a parameter's name or a list of them; got {names!r}")
    return items  # type: ignore[return-value]


def _compute_log_acceptance(model: Model, point: Array, proposed: Array) -> Array:
    old, new = jax.vmap(model.log_density)(jnp.stack([point, proposed]))
    return jnp.where(new == -jnp.inf, -jnp.inf, jnp.minimum(new - old, 0))
