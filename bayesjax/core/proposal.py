"""The interface of a proposal distribution."""

import abc
import functools
from collections.abc import Callable

import jax
from jax import Array

from bayesjax.core.boundary import entry_point
from bayesjax.core.inputs import as_data
from bayesjax.numerics.types import Real


def _use_full_precision[**Arguments, Result](
    method: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    @functools.wraps(method)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return method(*args, **kwargs)

    return wrapper


class Proposal(abc.ABC):
    """A normalised density on a model's flat, unconstrained vector (see `Model.constrain`).

    A subclass is a pytree and implements the one-point case. Draws are a function of standard normal noise,
    so estimators can pass it Sobol points and fits can differentiate through it.

    Examples:
        >>> proposal = bj.variational.Gaussian(np.zeros(2), np.eye(2))
        >>> proposal.sample(jax.random.key(0), 10).shape
        (10, 2)
    """

    def __init_subclass__(cls) -> None:
        # At a GPU's default precision, the density of a draw would not be the one reported with it.
        for name in {"transform", "transform_and_count", "log_prob"} & vars(cls).keys():
            setattr(cls, name, _use_full_precision(vars(cls)[name]))

    @property
    @abc.abstractmethod
    def dim(self) -> int:
        """The length of a point."""

    @property
    def noise_dim(self) -> int:
        """The number of normal variates for one draw."""
        return self.dim

    @property
    def footprint(self) -> int:
        """Elements in the largest array that one draw allocates, which sets the size of a chunk."""
        return self.dim

    @abc.abstractmethod
    def transform(self, noise: Array) -> tuple[Array, Array]:
        """Map one noise vector to a draw and its log density."""

    @abc.abstractmethod
    def log_prob(self, point: Array) -> Array:
        """The log density at one point."""

    def transform_and_count(self, noise: Array) -> tuple[Array, Array, Real]:
        # A proposal that is fitted for each draw also returns its calls of the user's likelihood.
        return *self.transform(noise), 0

    @entry_point
    def sample(self, key: Array, num_draws: int) -> Array:
        """Independent draws, of shape ``(num_draws, dim)``."""
        return _sample_proposal(self, key, num_draws)


@jax.jit(static_argnums=2)
def _sample_proposal(proposal: Proposal, key: Array, num_draws: int) -> Array:
    return jax.vmap(proposal.transform)(jax.random.normal(key, (num_draws, proposal.noise_dim)))[0]


def check_proposal(proposal: object, dim: int, name: str = "proposal") -> Proposal:
    """Return `proposal` with validated arrays, or raise unless it is a `Proposal` of dimension `dim`."""
    if not isinstance(proposal, Proposal):
        raise ValueError(
            f"{name} must be a Proposal, such as a fit from bj.variational; got {type(proposal).__name__}"
        )
    checked: Proposal = as_data(proposal, name)
    if checked.dim != dim:
        raise ValueError(f"{name} has dimension {checked.dim}, but the model has {dim} free coordinates")
    return checked
