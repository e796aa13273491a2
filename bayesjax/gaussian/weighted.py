"""Importance samplers as maps of the unit cube."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from bayesjax.engine.result import MethodResult
from bayesjax.numerics import sobol
from bayesjax.numerics.sobol import NUM_REPLICATES
from bayesjax.numerics.types import Integer, NumericArray, Real

# The standard error of the count of an event that occurs in no draw.
UNSAMPLED_DRAW_COUNT = 2
# The limit on the work of one call, in the units of `WeightedSampler.cost`.
WORK_BUDGET = 2e10


class WeightedSampler(abc.ABC):
    """A pytree that maps uniform numbers to weighted draws. The mean weight is the integral to estimate."""

    has_bounded_weights: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def dim(self) -> int:
        """The count of uniform numbers for one draw."""

    @property
    @abc.abstractmethod
    def cost(self) -> float:
        """The work of one draw; a unit is roughly a nanosecond of one processor core."""

    @property
    def batch_size(self) -> int:
        """The number of draws to make at once: a power of two."""
        return 256 if self.cost < 8e3 else 128

    @abc.abstractmethod
    def draw(self, uniforms: Array, seed: Array | None = None) -> tuple[Array, Array]:
        """Return draws and log weights, one for each row of `uniforms`.

        Given a `seed`, only the mean weight is used, and the sampler may resample among the rows.
        """

    def enlarge_batches(self) -> WeightedSampler:
        """Return this sampler with larger batches, if it resamples and so benefits from them."""
        return self

    def compute_unsampled_error(self, draw_count: Array, log_mean: Array) -> Real:
        """Return the relative error from events too rare for `draw_count` draws, which no replicate shows."""
        return 0.0

    def get_rounding_error(self) -> Real:
        """Return the expected error in the log weights from rounding the parameters."""
        return 0.0

    def add_bias_error(self, result: MethodResult) -> MethodResult:
        """Add the bias of the weights to `result.stderr`."""
        return result


def choose_component(uniforms: Array, mixture_weights: NumericArray) -> Array:
    """Return a mixture component for each uniform number. An antithetic pair gets the same one."""
    return jnp.sum(jnp.abs(2 * uniforms[:, None] - 1) > jnp.cumsum(mixture_weights)[:-1], 1)


def generate_uniforms(key: Array, sampler: WeightedSampler, size: int, start: Integer = 0) -> Array:
    """Return antithetic Sobol points, which cancel much of the skewness that EP leaves in the log weight."""
    half = sobol.uniform(key, -(-size // 2), sampler.dim, num_replicates=NUM_REPLICATES, start=start // 2)
    return jnp.concatenate([half, 1 - half], 1)


@jax.jit(static_argnums=2)
def sample_weighted(key: Array, sampler: WeightedSampler, num_draws: int) -> tuple[Array, Array]:
    """Return at least `num_draws` draws and log weights from scrambled Sobol points, with no resampling."""
    uniforms = generate_uniforms(key, sampler, -(-num_draws // NUM_REPLICATES))
    values, log_weights = jax.lax.map(jax.checkpoint(sampler.draw), uniforms)
    return values.reshape(-1, values.shape[-1]), log_weights.ravel()
